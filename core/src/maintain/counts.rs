//! A count for every row and page, of which nearly all are 1 and take no room. The ids of one write are consecutive, so
//! the others form few runs, even after a large tensor has been copied.

use ndlake_array::Result;
use serde::{Deserialize, Serialize};

use crate::history::entry::RowId;
use crate::stream::joined;

/// Ids of one write with consecutive ordinals, which all have one count.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Run {
    first: RowId,
    len: i64,
    count: i64,
}

impl Run {
    fn id(&self, index: i64) -> RowId {
        RowId { ordinal: self.first.ordinal + index, ..self.first }
    }
}

/// The counts above 1, in sorted runs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Counts(Vec<Run>);

impl Counts {
    pub fn get(&self, id: RowId) -> i64 {
        let before = &self.0[..self.0.partition_point(|run| run.first <= id)];
        before.last().filter(|run| id < run.id(run.len)).map_or(1, |run| run.count)
    }

    /// These counts with the sorted `updates`; `None` if that takes more than `most_runs`. A count of 0 is forgotten.
    pub fn updated(
        &self,
        updates: impl Iterator<Item = Result<(RowId, i64)>>,
        most_runs: usize,
    ) -> Result<Option<Counts>> {
        let old = self.0.iter().flat_map(|run| (0..run.len).map(|index| Ok((run.id(index), run.count))));
        let mut runs: Vec<Run> = Vec::new();
        for pair in joined(old, updates, |(a, _), (b, _)| a.cmp(b)) {
            let (old, new) = pair?;
            let Some((id, count @ 2..)) = new.or(old) else { continue };
            match runs.last_mut() {
                Some(run) if (run.id(run.len), run.count) == (id, count) => run.len += 1,
                _ => runs.push(Run { first: id, len: 1, count }),
            }
            if runs.len() > most_runs {
                return Ok(None);
            }
        }
        Ok(Some(Counts(runs)))
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::mutation::seeded(64))]
    #[test]
    fn they_follow_a_plain_map(rounds in proptest::collection::vec(proptest::collection::btree_map((0..3i64, 0..12i64), 0..4i64, 0..30), 1..5)) {
        let id = |(write_id, ordinal)| RowId { write_id, ordinal };
        let mut counts = Counts::default();
        let mut model = std::collections::BTreeMap::new();
        for updates in rounds {
            counts = counts.updated(updates.iter().map(|(&key, &count)| Ok((id(key), count))), 99)?.unwrap();
            model.extend(updates);
            for key in (0..4).flat_map(|write_id| (0..13).map(move |ordinal| (write_id, ordinal))) {
                assert_eq!(counts.get(id(key)), model.get(&key).map_or(1, |&count| count.max(1)));
            }
        }
    }
}
