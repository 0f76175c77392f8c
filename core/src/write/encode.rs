//! The encode stage: the new content of some chunks becomes rows, whole or as skip-link deltas.

use crate::chunk::rounding::Rounding;
use std::collections::HashSet;
use std::sync::Arc;

use ndlake_array::{Cells, Result};
use parking_lot::Mutex;

use crate::chunk::codec::table::FeatureSet;
use crate::chunk::coder::Coder;
use crate::chunk::content::Content;
use crate::chunk::spec::{Codec, TensorSpec};
use crate::delta::live_file::FileKind;
use crate::delta::table::DeltaTable;
use crate::history::draft::{Change, Draft};
use crate::history::entry::{ChunkEntry, RowId};
use crate::meter::Counter;
use crate::parallel;
use crate::read::row_reader::RowReader;
use crate::rows::packer::Packer;
use crate::rows::row::{Lineage, PackedRow, Row, RowIds, delta_pays};

/// One chunk to rewrite.
pub(super) struct Job {
    pub origin: Vec<u64>,
    /// Whether the new content depends on the old.
    pub needs_old: bool,
}

/// Changes the chunks of one tensor in a transaction.
pub(super) struct Editor<'a> {
    pub encoder: Encoder<'a>,
    pub draft: &'a mut Draft,
    pub packer: &'a Mutex<Packer>,
    /// Whether a copy in this transaction may share staged rows, so that none can be dropped.
    pub shares_rows: bool,
    /// Whether listed cells are added to the stored ones.
    pub adds: bool,
    /// Encoded rows that the packer gets while the next batch is encoded.
    pub unpacked: Vec<PackedRow>,
}

#[derive(Clone, Copy)]
pub(super) struct Encoder<'a> {
    pub table: &'a DeltaTable,
    pub ids: &'a RowIds,
    /// Counts the chunks that a source could link, and that are copied.
    pub unlinked: &'a Counter,
    /// Those that the codecs may use.
    pub features: &'a FeatureSet,
    pub spec: &'a TensorSpec,
    pub tensor_id: i64,
}

pub(super) type Outcome = (Change, Option<PackedRow>);

/// A row that a delta could stand on.
struct Base<'a> {
    chain: &'a [Arc<Row>],
    content: Content,
    step: u64,
}

/// The n-th change of a chunk takes as base the change numbered n with its lowest non-zero digit decreased by one,
/// which is in the chain of change n - 1. Returns how much of that chain to keep, and n.
///
/// Digits are bits, except while the changes are small: then most stand on their parent, which takes far less space.
fn skip_link(chain: &[Arc<Row>], is_staged: bool) -> (usize, u64) {
    let Some((root, last)) = chain.first().zip(chain.last()).map(|(root, last)| (&root.header, &last.header)) else {
        return (0, 1);
    };
    // A second write in one transaction is still the same change.
    if is_staged {
        return (chain.len() - 1, last.step);
    }
    let step = last.step + 1;
    let is_small = chain[1..].iter().any(|row| 16 * row.header.size <= root.size);
    let distance = match step.trailing_zeros() {
        0..3 if is_small => 1,
        3..5 if is_small => 8,
        zeros => 1 << zeros,
    };
    (chain.iter().take_while(|row| row.header.step <= step - distance).count().max(1), step)
}

impl Encoder<'_> {
    pub fn coder<'a>(&'a self, origin: &'a [u64]) -> Coder<'a> {
        Coder { spec: self.spec, origin }
    }

    /// The outcome if no new row is needed; else the hash of `content`.
    fn without_row(&self, origin: &[u64], state: &Change, content: &Content) -> Result<Outcome, [u8; 32]> {
        self.table.meter().bytes_processed.add(content.byte_size() as u64);
        let becomes = |after| Ok((Change { before: state.before.clone(), after, base_bytes: 0 }, None));
        if content.is_fill(&self.spec.fill) {
            return becomes(None);
        }
        let hash = self.coder(origin).hash(content);
        match [&state.before, &state.after].map(|entry| entry.as_ref().is_some_and(|entry| entry.hash == hash)) {
            [true, _] => becomes(state.before.clone()),
            [_, true] => Ok((state.clone(), None)),
            _ => Err(hash),
        }
    }

    fn with_row(
        &self,
        origin: &[u64],
        state: &Change,
        content: &Content,
        hash: [u8; 32],
        base: Option<Base<'_>>,
    ) -> Result<Outcome> {
        let coder = self.coder(origin);
        let mut entry = ChunkEntry::describe(self.coder(origin), content, hash);
        let mut encoded = coder.whole(content, self.features)?;
        let mut lineage = Lineage::default();
        let mut base_bytes = 0;
        let mut home = origin;
        if let Some(base) = base {
            let bytes = base.chain.iter().map(|row| row.header.size).sum();
            let pays = |size| delta_pays(size, bytes, base.chain.len(), encoded.size(), self.table.chain_factor());
            if let Some(delta) = pays(0)
                .then(|| coder.delta(&base.content, content, self.features))
                .transpose()?
                .flatten()
                .filter(|delta| pays(delta.size()))
            {
                lineage = Lineage {
                    chain: base.chain.iter().map(|row| row.header.id()).collect(),
                    step: base.step,
                    settled: false,
                };
                // All rows of a chain are filed under one origin, also after the chunk has moved.
                (encoded, base_bytes, home) = (delta, bytes, &base.chain[0].header.origin);
            }
        }
        (entry.row, entry.chain_writes) = (self.ids.next(), lineage.chain.iter().map(|id| id.write_id).collect());
        let row = PackedRow::new(self.tensor_id, entry.row, self.coder(home), encoded, lineage);
        if home != origin {
            entry.last = home.to_vec();
        }
        Ok((Change { before: state.before.clone(), after: Some(Box::new(entry)), base_bytes }, Some(row)))
    }

    /// Stores `content` whole.
    pub fn whole(&self, origin: &[u64], state: &Change, content: &Content) -> Result<Outcome> {
        self.with_row(origin, state, content, self.coder(origin).hash(content), None)
    }
}

impl Editor<'_> {
    /// Hands the encoded rows to the packer.
    pub fn pack(&mut self) -> Result<()> {
        let kind = FileKind::of(&self.encoder.spec.layout);
        let mut packer = self.packer.lock();
        self.unpacked.drain(..).try_for_each(|row| packer.push(kind, row))
    }

    /// Lends a reader that sees this transaction's rows among `entries` too.
    pub fn with_reader<T>(
        &mut self,
        entries: &[&ChunkEntry],
        read: impl FnOnce(&RowReader<'_>) -> Result<T>,
    ) -> Result<T> {
        let changes = self.draft.changes.get_many(&entries.iter().map(|entry| &entry.origin).collect::<Vec<_>>())?;
        let ids: HashSet<RowId> = changes.iter().flatten().filter_map(Change::staged).map(|entry| entry.row).collect();
        if !ids.is_empty() {
            self.pack()?;
        }
        let Encoder { table, spec, tensor_id, .. } = self.encoder;
        let staged = self.packer.lock().expose(&ids)?;
        read(&RowReader { table, staged: &staged, tensor_id, spec, only: None })
    }

    /// Gives each job's chunk the content that `make` returns, from the job's index and the old
    /// content if it is needed and there is any. `meanwhile` runs beside the first jobs.
    pub fn rewrite(
        &mut self,
        jobs: &[Job],
        make: impl Fn(usize, Option<Content>) -> Result<Content> + Sync,
        meanwhile: impl FnOnce() -> Result<()> + Send,
    ) -> Result<()> {
        let encoder = self.encoder;
        let rounding = Rounding::of(encoder.spec, || encoder.table.options.conventions.landmarks(encoder.spec));
        let make = |index, old| {
            make(index, old).map(|content| rounding.iter().fold(content, |content, rule| rule.apply(content)))
        };
        let states = self.draft.look_up(encoder.table, &jobs.iter().map(|job| &job.origin).collect::<Vec<_>>())?;
        let outcomes: Vec<Mutex<Option<Outcome>>> = jobs.iter().map(|_| Mutex::new(None)).collect();
        let changed: Vec<Mutex<Option<(Content, _)>>> = jobs.iter().map(|_| Mutex::new(None)).collect();

        // First what needs no fetch: new chunks, and those whose hash shows them unchanged.
        let chores = Mutex::new(Some((&mut *self, meanwhile)));
        parallel::for_each(jobs.len() + 1, |number| {
            let Some(index) = number.checked_sub(1) else {
                return chores
                    .lock()
                    .take()
                    .map_or(Ok(()), |(editor, meanwhile)| editor.pack().and_then(|()| meanwhile()));
            };
            let origin = &jobs[index].origin;
            let state = &states[index];
            if !jobs[index].needs_old || state.after.is_none() {
                let content = make(index, None)?;
                match encoder.without_row(origin, state, &content) {
                    Ok(outcome) => *outcomes[index].lock() = Some(outcome),
                    Err(hash) if state.latest().is_some() && encoder.spec.codec != Codec::Raw => {
                        *changed[index].lock() = Some((content, hash))
                    }
                    Err(hash) => *outcomes[index].lock() = Some(encoder.with_row(origin, state, &content, hash, None)?),
                }
            }
            Ok(())
        })?;

        let open = (0..jobs.len()).filter(|&index| outcomes[index].lock().is_none());
        let (open, entries): (Vec<usize>, Vec<&ChunkEntry>) =
            open.filter_map(|index| Some((index, states[index].latest()?))).unzip();
        let with_chain = |number: usize, chain: &[Arc<Row>]| {
            let index = open[number];
            let origin = &jobs[index].origin;
            let state = &states[index];
            let coder = encoder.coder(&jobs[index].origin);
            // What a user writes never depends on a linked file.
            let (kept, step) =
                if chain[0].header.codec.is_link() { (0, 0) } else { skip_link(chain, state.staged().is_some()) };
            let base = (kept > 0 && encoder.spec.codec != Codec::Raw)
                .then(|| Row::decode_chain(coder, None, &chain[..kept]))
                .transpose()?;
            let (content, known) = match changed[index].lock().take() {
                Some((content, hash)) => (content, Err(hash)),
                None => {
                    let content = make(
                        index,
                        Some(Row::decode_chain(coder, base.clone(), &chain[if base.is_some() { kept } else { 0 }..])?),
                    )?;
                    let known = encoder.without_row(origin, state, &content);
                    (content, known)
                }
            };
            let base = base.map(|content| Base { chain: &chain[..kept], content, step });
            *outcomes[index].lock() =
                Some(known.or_else(|hash| encoder.with_row(origin, state, &content, hash, base))?);
            Ok(())
        };
        let needs_old = |number: usize| jobs[open[number]].needs_old && states[open[number]].after.is_some();
        self.with_reader(&entries, |reader| reader.visit_after(&entries, |_| None, needs_old, with_chain))?;
        self.record(jobs.iter().zip(&states).zip(outcomes.into_iter().filter_map(Mutex::into_inner)))
    }

    /// Notes what has become of each chunk, given its state before.
    pub fn record<'j>(&mut self, outcomes: impl Iterator<Item = ((&'j Job, &'j Change), Outcome)>) -> Result<()> {
        let mut superseded = HashSet::new();
        for ((job, state), (change, row)) in outcomes {
            superseded.extend(
                state.staged().filter(|_| !self.shares_rows && change.after != state.after).map(|entry| entry.row),
            );
            self.unpacked.extend(row);
            self.draft.changes.insert(job.origin.clone(), change)?;
        }
        self.packer.lock().forget(&superseded);
        Ok(())
    }

    /// What a chunk with no row holds.
    pub fn nothing(spec: &TensorSpec) -> Content {
        match spec.layout.is_sparse() {
            true => Content::Sparse(Cells::new(spec.dtype, spec.shape.len())),
            false => Content::Dense {
                extent: vec![0; spec.shape.len()],
                cells: if spec.shape.is_empty() { spec.fill.clone() } else { Vec::new() },
            },
        }
    }
}
