//! Chooses the layout of a tensor that is written whole, from the options, the tensor that it replaces, and the cells.
//!
//! FTSF is dense chunks, BSGS sparse blocks, and CSF sparse ranges of coordinates. A tensor has a `layout_reason` only
//! if ndlake chose its layout, so a layout without one was the user's choice and is kept where possible.
//!
//! A *spool* is the list of the new cells, with their count and a random sample. To *settle* is to put the chosen
//! layout in the tensor's spec.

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
/// A dense source is stored as sparse if less than this share of its cells differ from the fill value.
const SPARSE_BELOW: f64 = 0.02;
/// A sparse source is stored as dense if it lists more than this share of the cells.
const DENSE_ABOVE: f64 = 0.3;

/// What is known about the layout before the cells are seen.
pub(super) struct LayoutRequest<'a> {
    /// `Auto` if neither the options nor an earlier choice of the user decide it.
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
    /// `is_dense` decides whether a chunk shape that is given without a layout means FTSF or BSGS.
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

    /// The old layout, if it is of this kind and still suits: the user chose it, it is CSF, or the cell size and all
    /// axes but the first are as before.
    fn kept(&self, kind: LayoutChoice, spec: &TensorSpec) -> Option<Layout> {
        let is_alike =
            |old: &TensorSpec| old.dtype.size() == spec.dtype.size() && old.shape.get(1..) == spec.shape.get(1..);
        let old = self.old.filter(|old| {
            kind_of(&old.layout) == kind && (old.layout_reason.is_none() || kind == LayoutChoice::Csf || is_alike(old))
        })?;
        Some(old.layout.clone())
    }

    /// Puts the layout in `spec`, with the reason if the choice was ndlake's.
    fn settle(&self, spec: &mut TensorSpec, layout: Layout, reason: String) {
        spec.layout = layout;
        spec.layout_reason = (self.kind == LayoutChoice::Auto).then_some(reason);
    }

    /// Settles on FTSF, with the given, the old or the default chunk shape. `lengths` are those of the cells, if they
    /// are text.
    fn settle_dense(&self, spec: &mut TensorSpec, reason: &str, lengths: Option<Lengths>) {
        let room = lengths.as_ref().map_or(u64::MAX, |lengths| lengths.fitting(MAX_CHUNK_BYTES as u64));
        let kept = self
            .kept(LayoutChoice::Ftsf, spec)
            .filter(|kept| kept.chunks().is_some_and(|chunks| volume(chunks) <= room));
        let given = self.options.chunks.clone().map(Layout::Ftsf);
        let layout = match (given.or(kept), lengths) {
            (Some(layout), _) => layout,
            (None, Some(lengths)) => Layout::Ftsf(text_chunks(&spec.shape, &lengths)),
            (None, None) => Layout::Ftsf(default_chunks(&spec.shape, spec.dtype)),
        };
        self.settle(spec, layout, reason.to_owned());
    }

    /// Settles on FTSF and returns true if that suits a dense source, or without one, a tensor that is all fill.
    /// Otherwise the caller spools the cells and calls [`LayoutRequest::settle_for_cells`].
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
            let lengths = match source {
                Some(source) if spec.dtype.is_text() && self.options.chunks.is_none() => Some(text_lengths(source)?),
                _ => None,
            };
            self.settle_dense(spec, "the input is dense", lengths);
        }
        Ok(is_dense)
    }

    /// Settles the layout from the number of spooled cells and a sample of them.
    pub fn settle_for_cells(&self, spec: &mut TensorSpec, spool: &mut Spool) -> Result<()> {
        let density = spool.count as f64 / spec.shape.iter().map(|&len| len as f64).product::<f64>();
        let share = if density < 1e-5 {
            "under 0.001% of the cells are set".to_owned()
        } else {
            format!("{:.3}% of the cells are set", 100.0 * density)
        };

        let may_be_dense = self.old.map_or(!self.options.keep_kind, |old| !old.layout.is_sparse());
        let is_full = density >= 1.0 || density > DENSE_ABOVE && spool.count >= WORTH_CONVERTING_CELLS;
        let suits_dense = may_be_dense && is_full || spec.shape.is_empty() || spec.dtype.is_text();
        if self.kind == LayoutChoice::Ftsf || self.kind == LayoutChoice::Auto && suits_dense {
            self.settle_dense(spec, &share, spec.dtype.is_text().then(|| Lengths::of(&spool.texts)));
            return Ok(());
        }

        let kept_block = self.options.chunks.clone().map(Layout::Bsgs).or_else(|| {
            self.kept(LayoutChoice::Bsgs, spec).filter(|kept| choose::is_roomy(kept, &spool.sample, spool.count))
        });
        let kept_order =
            self.options.axis_order.clone().map(Layout::Csf).or_else(|| self.kept(LayoutChoice::Csf, spec));
        let natural = Layout::Csf((0..spec.shape.len()).collect());
        let (layout, reason) = match (self.kind, kept_block, kept_order) {
            (LayoutChoice::Csf, _, order) => (order.unwrap_or(natural), share),
            (LayoutChoice::Bsgs, Some(block), _) => (block, share),
            (LayoutChoice::Bsgs, None, _) => {
                (Layout::Bsgs(choose::block_shape(&spec.shape, &spool.sample, spool.count)), share)
            }
            (_, Some(kept), _) | (_, _, Some(kept)) => {
                (kept, self.old.and_then(|old| old.layout_reason.clone()).unwrap_or(share))
            }
            _ if spool.count <= 2 * SPARSE_ROW_CELLS as u64 => {
                (natural, format!("only {} cells are set, and ranges adapt as more arrive", spool.count))
            }
            _ => {
                let block = choose::block_shape(&spec.shape, &spool.sample, spool.count);
                let trial = trial_block(spec, &block, spool)?;
                let [bsgs, csf] = choose::estimate(spec, &block, trial, &spool.sample, spool.count)?;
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

/// Whether a dense source should be stored as sparse: in boxes spread over it, some cells differ from `fill`, but few
/// in each box. A source that is all fill, or full in places, is likely to be filled in later, and dense chunks suit
/// that.
fn looks_sparse(source: &dyn DenseSource, fill: &[u8]) -> Result<bool> {
    const BOXES: u64 = 16;
    let shape = source.shape();
    let extent = slab(&vec![1; shape.len()], shape, WORTH_CONVERTING_CELLS / 4);
    let grid = Region::whole(&shape.iter().zip(&extent).map(|(len, step)| len.div_ceil(*step)).collect::<Vec<_>>());
    let boxes = BOXES.min(grid.volume());

    let mut is_any_set = false;
    let mut index = vec![0; shape.len()];
    for number in 0..boxes {
        let position = u128::from(grid.volume() - 1) * u128::from(number) / u128::from((boxes - 1).max(1));
        grid.point_at(position as u64, &mut index);
        let origin: Vec<u64> = index.iter().zip(&extent).map(|(index, step)| index * step).collect();
        let region = Region::of_chunk(&origin, &extent, shape);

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
