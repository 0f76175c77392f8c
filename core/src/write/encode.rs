//! The encode stage: the new content of some chunks becomes rows, each either whole or a delta.
//!
//! A delta stands on a *base*, an earlier state of its chunk. Its *chain* is the rows that a reader applies in turn: a
//! whole row first, the delta last. Its *step* counts the chunk's changes since that whole row. A *skip link* points to
//! a base that may be older than the previous state, which keeps chains short.
//!
//! The *state* of a chunk is a [`Change`]: its entry as committed (`before`), and as the transaction has it so far
//! (`after`). A row is *staged* if this transaction has written it.

use std::collections::HashSet;
use std::sync::Arc;

use ndlake_array::{Cells, Result};
use parking_lot::Mutex;

use crate::chunk::codec::table::FeatureSet;
use crate::chunk::coder::Coder;
use crate::chunk::content::Content;
use crate::chunk::rounding::Rounding;
use crate::chunk::spec::{Codec, TensorSpec};
use crate::delta::live_file::FileKind;
use crate::delta::table::DeltaTable;
use crate::history::draft::{Change, Draft};
use crate::history::entry::{ChunkEntry, RowId};
use crate::history::ids::TensorId;
use crate::meter::Counter;
use crate::read::row_reader::RowReader;
use crate::rows::packer::Packer;
use crate::rows::row::{Lineage, PackedRow, Row, RowIds, delta_pays};
use ndlake_runtime::parallel;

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
    /// Whether a copied tensor or a moved chunk may share staged rows, so that an overwritten one cannot be dropped.
    pub shares_rows: bool,
    /// Whether listed cells are added to the stored ones.
    pub adds_to_stored: bool,
    /// Encoded rows that the packer gets while the next batch is encoded.
    pub unpacked: Vec<PackedRow>,
}

/// Turns the chunks of one tensor into rows. All threads share it.
#[derive(Clone, Copy)]
pub(super) struct Encoder<'a> {
    pub table: &'a DeltaTable,
    pub ids: &'a RowIds,
    /// Counts the chunks that are copied, though their source offers links to its cells in outside files.
    pub unlinked: &'a Counter,
    /// The features that the codecs may use.
    pub features: &'a FeatureSet,
    pub spec: &'a TensorSpec,
    pub tensor_id: TensorId,
}

/// What has become of one chunk.
pub(super) struct Outcome {
    pub change: Change,
    /// The new row, unless the chunk is all fill or keeps a row that it had.
    pub row: Option<PackedRow>,
}

/// What the new content of a chunk needs.
enum Need {
    /// The content is all fill, or the same as that of the committed or the staged row.
    NoRow(Change),
    Row {
        hash: [u8; 32],
    },
}

/// New content that needs a row, and has to wait for a base to be fetched.
struct AwaitingBase {
    content: Content,
    hash: [u8; 32],
}

/// A row that a delta could stand on.
struct Base<'a> {
    chain: &'a [Arc<Row>],
    content: Content,
    /// The step that the delta would have.
    step: u64,
}

/// Which earlier state of a chunk its next delta stands on.
struct SkipLink {
    /// How many leading rows of the chunk's chain make up the base; 0 if there is none.
    base_rows: usize,
    /// The step of the new delta.
    step: u64,
}

/// Chooses the base for the next change of a chunk whose latest row has this chain.
///
/// The base of step n is step n with its lowest set bit cleared, so 12 stands on 8, and 13 on 12. That step is in the
/// chain of step n - 1. If the chain has a small delta, skips are rarer, which takes far less space: a multiple of 32
/// keeps this rule, another multiple of 8 skips back 8 steps, and every other step stands on the one before it.
fn skip_link(chain: &[Arc<Row>], is_staged: bool) -> SkipLink {
    let (Some(root), Some(last)) = (chain.first(), chain.last()) else {
        return SkipLink { base_rows: 0, step: 1 };
    };
    // A second write in one transaction is still the same change.
    if is_staged {
        return SkipLink { base_rows: chain.len() - 1, step: last.header.step };
    }

    let step = last.header.step + 1;
    let is_small = chain[1..].iter().any(|row| 16 * row.header.size <= root.header.size);
    let distance = match step.trailing_zeros() {
        0..3 if is_small => 1,
        3..5 if is_small => 8,
        zeros => 1 << zeros,
    };
    let base_rows = chain.iter().take_while(|row| row.header.step <= step - distance).count().max(1);
    SkipLink { base_rows, step }
}

impl Encoder<'_> {
    pub fn coder<'a>(&'a self, origin: &'a [u64]) -> Coder<'a> {
        Coder { spec: self.spec, origin }
    }

    /// Compares the new content of a chunk with the rows that the chunk already has.
    fn need(&self, origin: &[u64], state: &Change, content: &Content) -> Need {
        self.table.meter().bytes_processed.add(content.byte_size() as u64);
        let becomes = |after| Need::NoRow(Change { before: state.before.clone(), after, base_bytes: 0 });
        if content.is_fill(&self.spec.fill) {
            return becomes(None);
        }

        let hash = self.coder(origin).hash(content);
        if state.before.as_ref().is_some_and(|entry| entry.hash == hash) {
            becomes(state.before.clone())
        } else if state.after.as_ref().is_some_and(|entry| entry.hash == hash) {
            Need::NoRow(state.clone())
        } else {
            Need::Row { hash }
        }
    }

    /// Encodes `content` as a delta on `base` if that pays, and otherwise whole.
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
        let key = self.spec.key(origin);
        let mut row_origin = &key;

        if let Some(base) = base {
            let chain_bytes: u64 = base.chain.iter().map(|row| row.header.size).sum();
            let whole_bytes = encoded.size();
            let pays = |size| delta_pays(size, chain_bytes, base.chain.len(), whole_bytes, self.table.chain_factor());
            // If not even an empty delta would pay, none is computed.
            if pays(0)
                && let Some(delta) = coder.delta(&base.content, content, self.features)?
                && pays(delta.size())
            {
                let chain = base.chain.iter().map(|row| row.header.id()).collect();
                lineage = Lineage { chain, step: base.step, settled: false };
                encoded = delta;
                base_bytes = chain_bytes;
                // All rows of a chain are stored under one origin, even if the chunk has since moved to another. The
                // entry of a moved chunk keeps that first origin in `last`.
                row_origin = &base.chain[0].header.origin;
            }
        }

        entry.row = self.ids.next();
        entry.chain_writes = lineage.chain.iter().map(|id| id.write_id).collect();
        let row = PackedRow::new(self.tensor_id, entry.row, self.coder(row_origin), encoded, lineage);
        if row_origin != origin && !self.spec.layout.is_sparse() {
            entry.last = row_origin.to_vec();
        }
        let change = Change { before: state.before.clone(), after: Some(Box::new(entry)), base_bytes };
        Ok(Outcome { change, row: Some(row) })
    }

    /// Encodes `content` as a whole row.
    pub fn whole(&self, origin: &[u64], state: &Change, content: &Content) -> Result<Outcome> {
        self.with_row(origin, state, content, self.coder(origin).hash(content), None)
    }
}

/// One call of [`Editor::rewrite`]. Each list has one item for each job.
struct Rewrite<'a, Make> {
    encoder: Encoder<'a>,
    jobs: &'a [Job],
    states: &'a [Change],
    make: Make,
    awaiting_base: Vec<Mutex<Option<AwaitingBase>>>,
    outcomes: Vec<Mutex<Option<Outcome>>>,
}

impl<Make: Fn(usize, Option<Content>) -> Result<Content>> Rewrite<'_, Make> {
    /// Whether a job's new content is made from stored content.
    fn reads_old(&self, index: usize) -> bool {
        self.jobs[index].needs_old && self.states[index].after.is_some()
    }

    /// Does as much of a job as needs no fetch. That finishes new chunks, and those whose hash shows them unchanged.
    fn start(&self, index: usize) -> Result<()> {
        if self.reads_old(index) {
            return Ok(());
        }
        let origin = &self.jobs[index].origin;
        let state = &self.states[index];
        let content = (self.make)(index, None)?;
        // A refresh mostly changes every cell of a chunk that it replaces, so it leaves the deltas to compaction.
        let wants_base = self.encoder.spec.codec != Codec::Raw && self.encoder.spec.derived.is_none();
        let outcome = match self.encoder.need(origin, state, &content) {
            Need::NoRow(change) => Outcome { change, row: None },
            Need::Row { hash } if state.latest().is_some() && wants_base => {
                *self.awaiting_base[index].lock() = Some(AwaitingBase { content, hash });
                return Ok(());
            }
            Need::Row { hash } => self.encoder.with_row(origin, state, &content, hash, None)?,
        };
        *self.outcomes[index].lock() = Some(outcome);
        Ok(())
    }

    /// Finishes a job, given the chain of its chunk's latest row.
    fn finish(&self, index: usize, chain: &[Arc<Row>]) -> Result<()> {
        let origin = &self.jobs[index].origin;
        let state = &self.states[index];
        let coder = self.encoder.coder(origin);

        // A link, which refers to cells in an outside file, is never a base. Cells that a user writes must stay
        // readable without that file.
        let SkipLink { base_rows, step } = if chain[0].header.codec.is_link() {
            SkipLink { base_rows: 0, step: 0 }
        } else {
            skip_link(chain, state.staged().is_some())
        };
        // Other engines take a text from the last row of a chain that lists it, even if a later row has cropped it away.
        let spec = self.encoder.spec;
        let has_cropped_text =
            spec.dtype.is_text() && chain[..base_rows].windows(2).any(|pair| pair[1].header.crops(&pair[0].header));
        let has_base = base_rows > 0 && spec.codec != Codec::Raw && !has_cropped_text;
        let base = if has_base { Some(Row::decode_chain(coder, None, &chain[..base_rows])?) } else { None };

        let awaiting = self.awaiting_base[index].lock().take();
        let (content, need) = match awaiting {
            Some(AwaitingBase { content, hash }) => (content, Need::Row { hash }),
            None => {
                let remaining_rows = if has_base { &chain[base_rows..] } else { chain };
                let old = Row::decode_chain(coder, base.clone(), remaining_rows)?;
                let content = (self.make)(index, Some(old))?;
                let need = self.encoder.need(origin, state, &content);
                (content, need)
            }
        };

        let base = base.map(|content| Base { chain: &chain[..base_rows], content, step });
        let outcome = match need {
            Need::NoRow(change) => Outcome { change, row: None },
            Need::Row { hash } => self.encoder.with_row(origin, state, &content, hash, base)?,
        };
        *self.outcomes[index].lock() = Some(outcome);
        Ok(())
    }
}

impl Editor<'_> {
    /// Hands the encoded rows to the packer.
    pub fn pack(&mut self) -> Result<()> {
        let kind = FileKind::of(&self.encoder.spec.layout);
        let mut packer = self.packer.lock();
        for row in self.unpacked.drain(..) {
            packer.push(kind, row)?;
        }
        Ok(())
    }

    /// Lends a reader for `entries`, after making the staged rows among them readable.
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

    /// Gives each job's chunk the content that `make` returns, rounded to the tensor's tolerance.
    ///
    /// `make` gets the job's index, and the old content if the job needs it and the chunk has any. `meanwhile` runs
    /// once, in parallel with the first jobs.
    pub fn rewrite(
        &mut self,
        jobs: &[Job],
        make: impl Fn(usize, Option<Content>) -> Result<Content> + Sync,
        meanwhile: impl FnOnce() -> Result<()> + Send,
    ) -> Result<()> {
        let encoder = self.encoder;
        let rounding = Rounding::of(encoder.spec, || encoder.table.options.conventions.landmarks(encoder.spec));
        let make_rounded = |index: usize, old: Option<Content>| -> Result<Content> {
            let content = make(index, old)?;
            Ok(match &rounding {
                Some(rounding) => rounding.apply(content),
                None => content,
            })
        };
        let states = self.draft.look_up(encoder.table, &jobs.iter().map(|job| &job.origin).collect::<Vec<_>>())?;
        let rewrite = Rewrite {
            encoder,
            jobs,
            states: &states,
            make: make_rounded,
            awaiting_base: jobs.iter().map(|_| Mutex::new(None)).collect(),
            outcomes: jobs.iter().map(|_| Mutex::new(None)).collect(),
        };

        // Task 0 packs the rows of the previous call and runs `meanwhile`. Each other task starts a job.
        let side_task = Mutex::new(Some((&mut *self, meanwhile)));
        parallel::for_each(jobs.len() + 1, |task| {
            if task > 0 {
                return rewrite.start(task - 1);
            }
            let Some((editor, meanwhile)) = side_task.lock().take() else { return Ok(()) };
            editor.pack()?;
            meanwhile()
        })?;

        // The other jobs need their chunk's stored rows, as the old content or as a base.
        let unfinished = (0..jobs.len()).filter(|&index| rewrite.outcomes[index].lock().is_none());
        let (indices, entries): (Vec<usize>, Vec<&ChunkEntry>) =
            unfinished.filter_map(|index| Some((index, states[index].latest()?))).unzip();
        let follows_link = |number: usize| rewrite.reads_old(indices[number]);
        let finish = |number: usize, chain: &[Arc<Row>]| rewrite.finish(indices[number], chain);
        self.with_reader(&entries, |reader| reader.visit_after(&entries, |_| None, follows_link, finish))?;

        let outcomes = rewrite.outcomes.into_iter().filter_map(Mutex::into_inner);
        self.record(jobs.iter().zip(&states).zip(outcomes))
    }

    /// Puts each job's outcome in the draft. Each job comes with its chunk's previous state, whose staged row is
    /// dropped if nothing refers to it any more.
    pub fn record<'j>(&mut self, outcomes: impl Iterator<Item = ((&'j Job, &'j Change), Outcome)>) -> Result<()> {
        let mut superseded = HashSet::new();
        for ((job, state), Outcome { change, row }) in outcomes {
            if let Some(entry) = state.staged()
                && !self.shares_rows
                && change.after != state.after
            {
                superseded.insert(entry.row);
            }
            self.unpacked.extend(row);
            self.draft.changes.insert(job.origin.clone(), change)?;
        }
        self.packer.lock().forget(&superseded);
        Ok(())
    }

    /// Content without cells, which removes the chunk that it is given to.
    pub fn empty_content(spec: &TensorSpec) -> Content {
        if spec.layout.is_sparse() {
            return Content::Sparse(Cells::new(spec.dtype, spec.shape.len()));
        }
        // A scalar has one cell even when its extent is empty.
        let cells = if spec.shape.is_empty() { spec.fill.clone() } else { Vec::new() };
        Content::Dense { extent: vec![0; spec.shape.len()], cells }
    }
}
