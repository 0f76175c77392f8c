//! Settles a new tensor's layout from the options, the tensor it replaces and the data.

use ndlake_array::MAX_CHUNK_BYTES;
use ndlake_array::chunking::{default_chunks, slab, text_chunks};
use ndlake_array::text::Lengths;
use ndlake_array::{Cells, DenseSource, Region, Result, fail, volume};

use super::options::{Duplicates, LayoutChoice, WriteOptions};
use super::source::{read_checked, text_lengths};
use super::spool::Spool;
use crate::chunk::choose::{self, block_origin};
use crate::chunk::content::SPARSE_ROW_CELLS;
use crate::chunk::spec::{Codec, Layout, TensorSpec};

/// Smaller tensors stay in the form they came in: the choice would save next to nothing.
const WORTH_CONVERTING_CELLS: u64 = 1 << 16;
/// A dense source turns sparse below this share of non-fill cells, and a sparse one dense above the next.
const SPARSE_BELOW: f64 = 0.02;
const DENSE_ABOVE: f64 = 0.3;

/// What is known before the cells are seen.
pub(super) struct LayoutRequest<'a> {
    kind: LayoutChoice,
    options: &'a WriteOptions,
    /// The tensor being replaced, if its layout could be kept.
    old: Option<&'a TensorSpec>,
}

fn kind_of(layout: &Layout) -> LayoutChoice {
    match layout {
        Layout::Ftsf(_) => LayoutChoice::Ftsf,
        Layout::Bsgs(_) => LayoutChoice::Bsgs,
        Layout::Csf(_) => LayoutChoice::Csf,
    }
}

impl<'a> LayoutRequest<'a> {
    pub fn new(options: &'a WriteOptions, old: Option<&'a TensorSpec>, rank: usize, is_dense: bool) -> Result<Self> {
        let old = old.filter(|old| old.shape.len() == rank);
        let chosen_before = old.filter(|old| old.layout_reason.is_none()).map(|old| kind_of(&old.layout));
        let kind = match (options.layout, &options.chunks, &options.axis_order) {
            (LayoutChoice::Auto | LayoutChoice::Csf, None, Some(_)) => LayoutChoice::Csf,
            (LayoutChoice::Csf, Some(_), _) | (_, _, Some(_)) => {
                fail!(Invalid, "ftsf and bsgs take a chunk shape, and csf an axis order")
            }
            (LayoutChoice::Auto, Some(_), _) => chosen_before
                .filter(|&kind| kind != LayoutChoice::Csf)
                .unwrap_or(if is_dense { LayoutChoice::Ftsf } else { LayoutChoice::Bsgs }),
            (LayoutChoice::Auto, ..) => chosen_before.unwrap_or_default(),
            (kind, ..) => kind,
        };
        Ok(LayoutRequest { kind, options, old })
    }

    /// The old layout, if it is of this kind and was made for a tensor like this one.
    fn kept(&self, kind: LayoutChoice, spec: &TensorSpec) -> Option<Layout> {
        let is_alike =
            |old: &TensorSpec| old.dtype.size() == spec.dtype.size() && old.shape.get(1..) == spec.shape.get(1..);
        let old = self.old.filter(|old| {
            kind_of(&old.layout) == kind && (old.layout_reason.is_none() || kind == LayoutChoice::Csf || is_alike(old))
        })?;
        Some(old.layout.clone())
    }

    fn settle(&self, spec: &mut TensorSpec, layout: Layout, reason: String) {
        (spec.layout, spec.layout_reason) = (layout, Some(reason).filter(|_| self.kind == LayoutChoice::Auto));
    }

    /// `lengths` are those of the cells, if they are text.
    fn settle_dense(&self, spec: &mut TensorSpec, reason: &str, lengths: Option<Lengths>) {
        let room = lengths.as_ref().map_or(u64::MAX, |lengths| lengths.fitting(MAX_CHUNK_BYTES as u64));
        let kept = self
            .kept(LayoutChoice::Ftsf, spec)
            .filter(|kept| kept.chunks().is_some_and(|chunks| volume(chunks) <= room));
        let layout =
            self.options.chunks.clone().map(Layout::Ftsf).or(kept).unwrap_or_else(|| {
                Layout::Ftsf(lengths.map_or_else(
                    || default_chunks(&spec.shape, spec.dtype),
                    |lengths| text_chunks(&spec.shape, &lengths),
                ))
            });
        self.settle(spec, layout, reason.to_owned());
    }

    /// Settles on FTSF and says true, or leaves the choice until the cells have been spooled.
    pub fn settle_for_dense(&self, spec: &mut TensorSpec, source: Option<&dyn DenseSource>) -> Result<bool> {
        let may_be_sparse = self.kind == LayoutChoice::Auto
            && spec.codec == Codec::Auto
            && !spec.dtype.is_text()
            && self.old.map_or(!self.options.keep_kind, |old| old.layout.is_sparse());
        let is_dense = match (self.kind, source) {
            (LayoutChoice::Bsgs | LayoutChoice::Csf, _) => false,
            (_, Some(source)) if may_be_sparse && volume(&spec.shape) >= WORTH_CONVERTING_CELLS => {
                !looks_sparse(source, &spec.fill)?
            }
            _ => true,
        };
        if is_dense {
            let unsettled = source.filter(|_| spec.dtype.is_text() && self.options.chunks.is_none());
            self.settle_dense(spec, "the input is dense", unsettled.map(text_lengths).transpose()?);
        }
        Ok(is_dense)
    }

    pub fn settle_for_cells(&self, spec: &mut TensorSpec, spool: &mut Spool) -> Result<()> {
        let density = spool.count as f64 / spec.shape.iter().map(|&len| len as f64).product::<f64>();
        let share = if density < 1e-5 {
            "under 0.001% of the cells are set".to_owned()
        } else {
            format!("{:.3}% of the cells are set", 100.0 * density)
        };
        let natural = Layout::Csf((0..spec.shape.len()).collect());
        let may_be_dense = self.old.map_or(!self.options.keep_kind, |old| !old.layout.is_sparse());
        let is_full = density >= 1.0 || density > DENSE_ABOVE && spool.count >= WORTH_CONVERTING_CELLS;
        let is_full = may_be_dense && is_full || spec.shape.is_empty();
        let kept_block = self.options.chunks.clone().map(Layout::Bsgs).or_else(|| {
            self.kept(LayoutChoice::Bsgs, spec).filter(|kept| choose::is_roomy(kept, &spool.sample, spool.count))
        });
        let kept_order =
            self.options.axis_order.clone().map(Layout::Csf).or_else(|| self.kept(LayoutChoice::Csf, spec));
        if self.kind == LayoutChoice::Ftsf || self.kind == LayoutChoice::Auto && (is_full || spec.dtype.is_text()) {
            self.settle_dense(spec, &share, spec.dtype.is_text().then(|| Lengths::of(&spool.texts)));
            return Ok(());
        }
        let (layout, reason) = match (self.kind, kept_block, kept_order) {
            (LayoutChoice::Csf, _, order) => (order.unwrap_or(natural), share),
            (LayoutChoice::Bsgs, block, _) => (
                block.unwrap_or_else(|| Layout::Bsgs(choose::block_shape(&spec.shape, &spool.sample, spool.count))),
                share,
            ),
            (_, Some(kept), _) | (_, _, Some(kept)) => {
                (kept, self.old.and_then(|old| old.layout_reason.clone()).unwrap_or(share))
            }
            _ if spool.count <= 2 * SPARSE_ROW_CELLS as u64 => {
                (natural, format!("only {} cells are set, and ranges adapt as more arrive", spool.count))
            }
            _ => {
                let block = choose::block_shape(&spec.shape, &spool.sample, spool.count);
                let [bsgs, csf] =
                    choose::estimate(spec, &block, trial_block(spec, &block, spool)?, &spool.sample, spool.count)?;
                let reason =
                    format!("{share}; estimated {:.0} KiB as bsgs and {:.0} KiB as csf", bsgs / 1024.0, csf / 1024.0);
                (if bsgs < csf { Layout::Bsgs(block) } else { natural }, reason)
            }
        };
        self.settle(spec, layout, reason);
        Ok(())
    }
}

/// The sorted cells of the block around a typical cell.
fn trial_block(spec: &TensorSpec, block: &[u64], spool: &mut Spool) -> Result<Cells> {
    let origin = block_origin(spool.sample.point(spool.sample.len() / 2), block);
    let mut trial = Spool::new(spec.dtype, block.len(), usize::MAX);
    trial.push(&spool.find(16 * SPARSE_ROW_CELLS, &Region { origin, extent: block.to_vec() })?)?;
    let mut sorted = trial.held.empty();
    let spec = TensorSpec { layout: Layout::Bsgs(block.to_vec()), ..spec.clone() };
    super::sort::drain(trial, &spec, Duplicates::Last, usize::MAX, &mut |cells| {
        sorted = cells;
        Ok(())
    })?;
    Ok(sorted)
}

/// Whether some cells are set in boxes spread over the source, but few in each. A source that is
/// all fill, or full in places, is likely to be filled in later, and chunks suit that.
fn looks_sparse(source: &dyn DenseSource, fill: &[u8]) -> Result<bool> {
    const BOXES: u64 = 16;
    let shape = source.shape();
    let mut is_any_set = false;
    let extent = slab(&vec![1; shape.len()], shape, WORTH_CONVERTING_CELLS / 4);
    let grid = Region::whole(&shape.iter().zip(&extent).map(|(len, step)| len.div_ceil(*step)).collect::<Vec<_>>());
    let boxes = BOXES.min(grid.volume());
    let mut index = vec![0; shape.len()];
    for number in 0..boxes {
        grid.point_at(
            (u128::from(grid.volume() - 1) * u128::from(number) / u128::from((boxes - 1).max(1))) as u64,
            &mut index,
        );
        let region = Region::of_chunk(
            &index.iter().zip(&extent).map(|(index, step)| index * step).collect::<Vec<_>>(),
            &extent,
            shape,
        );
        let cells = read_checked(source, &region)?.into_bytes()?;
        let limit = (SPARSE_BELOW * volume(&extent) as f64) as usize;
        let set = cells.chunks_exact(fill.len()).filter(|cell| *cell != fill).take(limit + 1).count();
        if set > limit {
            return Ok(false);
        }
        is_any_set |= set > 0;
    }
    Ok(is_any_set)
}
