//! Repairing a transaction's deltas when maintenance has run between writing and committing them.
//!
//! A delta is read by applying its *chain*: a whole row, and then deltas up to this one. Maintenance may re-encode or
//! drop the committed rows of a chain. A delta is *stale* if its chain now has other rows or more bytes than when it
//! was made, and its chunk is then stored again, whole.
//!
//! A row is *staged* if the transaction has written it. The change of a staged delta keeps the size of the rows before
//! it as `base_bytes`, and its entry lists their writes as `chain_writes`, which is empty for a whole row.

use std::collections::BTreeMap;

use ndlake_array::{Error, Fault, Result};

use super::encode::{Encoder, Outcome};
use super::transaction::Transaction;
use crate::delta::live_file::FileKind;
use crate::delta::state::LogState;
use crate::history::draft::Change;
use crate::history::entry::ChunkEntry;
use crate::metadata::attempt::Attempt;
use crate::rows::fetch::Fetch;
use crate::rows::locate::{Chain, Locator};
use crate::rows::packer::Staged;
use crate::rows::row::Row;
use crate::stream::{batched, filtered};
use ndlake_runtime::parallel;

/// Finds the stale deltas of one tensor, and encodes their chunks again.
struct Repair<'a> {
    encoder: Encoder<'a>,
    /// The files that the transaction has written.
    staged: &'a Staged,
    /// The state of the log against which the deltas were made.
    old_state: &'a LogState,
    /// The state of the log on which the commit will land.
    new_state: &'a LogState,
}

/// Whether the last row of `chain` still stands on the rows that it names, and those take at most `base_bytes`.
fn is_unchanged(chain: &Chain, base_bytes: u64) -> bool {
    let Some((delta, bases)) = chain.split_last() else { return false };
    let bytes: u64 = bases.iter().map(|base| base.header().size).sum();
    bases.iter().map(|base| base.header().id()).eq(delta.header().chain.iter().copied()) && bytes <= base_bytes
}

/// Blames a missing row on maintenance, not on damage.
fn stale_if_missing(error: Error) -> Error {
    if matches!(error, Error::Damaged(_)) || error.is(Fault::NotFound) {
        Error::Stale(format!("maintenance removed a row that this write builds on ({error})"))
    } else {
        error
    }
}

impl Repair<'_> {
    fn chains(&self, state: &LogState, entries: &[&ChunkEntry]) -> Result<Vec<Result<Chain>>> {
        let Encoder { table, spec, tensor_id, .. } = self.encoder;
        Locator::chains(table, state, self.staged, tensor_id, spec, entries)
    }

    /// Encodes whole each chunk of `changes` whose delta is stale. Returns the origin and the new row of each.
    fn redo(&self, changes: &BTreeMap<Vec<u64>, Change>) -> Result<Vec<(Vec<u64>, Outcome)>> {
        let entries: Vec<&ChunkEntry> = changes.values().filter_map(Change::staged).collect();
        let mut stale = Vec::new();
        let mut chains = Vec::new();
        for (&entry, chain) in entries.iter().zip(self.chains(self.new_state, &entries)?) {
            if !chain.as_ref().is_ok_and(|chain| is_unchanged(chain, changes[&entry.origin].base_bytes)) {
                stale.push(entry);
                chains.push(chain);
            }
        }

        // A base that has been dropped may still be in the files that the transaction began with.
        if chains.iter().any(Result::is_err) {
            let old_chains = self.chains(self.old_state, &stale)?;
            chains = chains.into_iter().zip(old_chains).map(|(new, old)| new.or(old)).collect();
        }

        let encoder = self.encoder;
        let fetch = Fetch::new(encoder.table, chains);
        parallel::map(stale.len(), |index| {
            let origin = &stale[index].origin;
            let rows = fetch.take(index).map_err(stale_if_missing)?;
            let content = Row::decode_chain(encoder.coder(origin), None, &rows)?;
            Ok((origin.clone(), encoder.whole(origin, &changes[origin], &content)?))
        })
    }
}

impl Transaction {
    /// Replaces every delta that is stale in the attempt's state by a whole row, and uploads those rows.
    pub(super) fn redo_stale_deltas(&mut self, attempt: &Attempt) -> Result<()> {
        let table = &*self.lake.table;
        let staged = Staged { files: self.packer.files.clone(), ..Staged::default() };
        for draft in self.drafts.values_mut() {
            let Some(tensor) = draft.after.as_ref().filter(|entry| !entry.is_group()) else { continue };
            let spec = tensor.spec()?;
            let encoder = Encoder {
                table,
                ids: &self.ids,
                unlinked: &self.unlinked,
                features: &self.features,
                spec: &spec,
                tensor_id: tensor.tensor_id,
            };
            let repair = Repair { encoder, staged: &staged, old_state: &self.state, new_state: &attempt.state };

            let in_memory_before = draft.changes.len_in_memory();
            let deltas = filtered(draft.changes.iter(), |(_, change)| {
                change.staged().is_some_and(|entry| !entry.chain_writes.is_empty())
            });
            let batches = batched(deltas, table.batch_bytes(), |(_, change)| {
                change.staged().map_or(0, ChunkEntry::cell_count) * spec.cell_bytes().max(16)
            });
            for batch in batches {
                for (origin, Outcome { change, row }) in repair.redo(&BTreeMap::from_iter(batch?))? {
                    draft.changes.insert(origin, change)?;
                    if let Some(row) = row {
                        self.packer.push(FileKind::of(&spec.layout), row)?;
                    }
                }
            }
            if draft.changes.len_in_memory() > in_memory_before {
                draft.changes.spill()?;
            }
        }

        self.epoch = attempt.head.epoch;
        self.state = attempt.state.clone();
        self.packer.seal_and_wait()
    }
}
