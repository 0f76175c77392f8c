//! Re-encodes the states of one chunk: the newest whole, older ones as backward deltas.
//!
//! A state stands on the one before it for as long as the bound on chains allows. The next then skips back to
//! where that run began. Where a delta is large, the states further up its chain are measured too, and the smallest wins.

use std::sync::Arc;

use ndlake_array::Result;

use super::census::Use;
use crate::chunk::codec::table::FeatureSet;
use crate::chunk::coder::{Coder, Encoded};
use crate::chunk::content::Content;
use crate::chunk::spec::Codec;
use crate::history::entry::RowId;
use crate::rows::row::{Lineage, MAX_CHAIN, PackedRow, Row, delta_pays};

/// How many states a link at this depth can lead to, itself included, if no path skips at more than `levels - 1` scales.
fn reach(depth: usize, levels: usize) -> usize {
    (1..=levels).fold(1usize, |count, level| count.saturating_mul(MAX_CHAIN - depth + level) / level)
}

/// For each state, from the newest on, the position of its base. Few long skips cost less than many short ones.
fn bases_for(states: usize) -> Vec<usize> {
    /// Gives bases to the `count - 1` states after the last one placed.
    fn place(bases: &mut Vec<usize>, count: usize, depth: usize) {
        let Some(levels @ 1..) = (0..).find(|&levels| count <= reach(depth, levels)) else { return };
        let own = bases.len() - 1;
        let near = reach(depth, levels - 1).min(count - reach(depth + 1, levels - 1));
        place(bases, near, depth);
        bases.push(own);
        place(bases, count - near, depth + 1);
    }
    let mut bases = vec![0];
    place(&mut bases, states, 0);
    bases
}
/// A state that later ones may use as their base.
#[derive(Clone)]
struct Link {
    id: RowId,
    content: Arc<Content>,
    position: usize,
    /// The bytes of its chain, itself included.
    bytes: u64,
}

pub(super) struct Recoder<'a> {
    coder: Coder<'a>,
    features: &'a FeatureSet,
    chain_factor: f64,
    /// Bounds the decoded states held at once.
    memory: u64,
    bases: Vec<usize>,
    /// The newest state, for direct links.
    newest: Option<Link>,
    /// The chain of the state before this one.
    chain: Vec<Link>,
    /// The whole row that old chains mostly start from.
    decoded_root: Option<(RowId, Content)>,
}

impl<'a> Recoder<'a> {
    pub fn new(coder: Coder<'a>, states: usize, features: &'a FeatureSet, chain_factor: f64, memory: u64) -> Self {
        Recoder {
            coder,
            features,
            chain_factor,
            memory,
            bases: bases_for(states),
            newest: None,
            chain: Vec::new(),
            decoded_root: None,
        }
    }

    fn decode(&mut self, rows: &[Arc<Row>]) -> Result<Content> {
        let id = rows[0].header.id();
        let root = match self.decoded_root.take().filter(|root| root.0 == id) {
            Some((_, content)) => content,
            None => rows[0].decode(self.coder, None)?,
        };
        Row::decode_chain(self.coder, Some(self.decoded_root.insert((id, root)).1.clone()), &rows[1..])
    }

    /// The new row for the next older state, given its old chain.
    pub fn next(&mut self, rows: &[Arc<Row>], usage: Use) -> Result<PackedRow> {
        let content = Arc::new(self.decode(rows)?);
        let old = &rows[rows.len() - 1].header;
        let whole = self.coder.whole(&content, self.features)?;
        let position = if usage.at_head { 0 } else { self.chain.last().map_or(0, |link| link.position + 1) };
        let bases: &[Link] = match usage {
            _ if self.coder.spec.codec == Codec::Raw => &[],
            // The rows at the head come first, so this is another tensor's, which is whole.
            Use { at_head: true, .. } => &self.chain[..self.chain.len().min(1)],
            Use { linked: true, .. } => self.newest.as_slice(),
            _ => {
                let base = self.bases.get(position).copied().unwrap_or(0);
                let affordable = (self.memory / content.byte_size().max(1) as u64).max(2) as usize;
                &self.chain[..self.chain.partition_point(|link| link.position <= base).min(affordable)]
            }
        };
        let (depth, encoded) = self.smallest(bases, &content, &whole)?.unwrap_or((0, whole));
        let chain: Vec<RowId> = bases[..depth].iter().map(|link| link.id).collect();
        let bytes = bases[..depth].last().map_or(0, |link| link.bytes) + encoded.size();
        let link = Link { id: old.id(), content, position: if depth == 0 { 0 } else { position }, bytes };
        if depth == 0 || !usage.linked || usage.at_head {
            self.newest.get_or_insert_with(|| link.clone());
            self.chain.truncate(depth);
            self.chain.push(link);
        }
        Ok(PackedRow::new(old.tensor_id, old.id(), self.coder, encoded, Lineage { chain, step: 0, settled: true }))
    }

    /// The smallest delta within the bounds on the last, the last but one or the first of `bases`,
    /// with the number of rows that it stands on.
    fn smallest(&self, bases: &[Link], content: &Content, whole: &Encoded) -> Result<Option<(usize, Encoded)>> {
        let pays =
            |depth: usize, size| delta_pays(size, bases[depth - 1].bytes, depth, whole.size(), self.chain_factor);
        let mut depths = vec![bases.len(), bases.len().saturating_sub(1), bases.len().min(1)];
        depths.dedup();
        let mut best: Option<(usize, Encoded)> = None;
        for (index, depth) in depths.into_iter().filter(|&depth| depth > 0).enumerate() {
            if best.as_ref().is_some_and(|(_, delta)| delta.size() * 16 < whole.size()) {
                break;
            }
            let delta = pays(depth, 0)
                .then(|| self.coder.delta(&bases[depth - 1].content, content, self.features))
                .transpose()?
                .flatten();
            match delta.filter(|delta| {
                pays(depth, delta.size()) && best.as_ref().is_none_or(|(_, best)| delta.size() <= best.size())
            }) {
                // Once the planned link is out of bounds, a distant base must save a lot to be
                // better than a whole row, on which the older states could build cheaply.
                Some(delta) if index == 0 || best.is_some() || delta.size() * 3 < whole.size() * 2 => {
                    best = Some((depth, delta))
                }
                _ => {}
            }
        }
        Ok(best)
    }
}

#[test]
fn no_planned_chain_is_too_long_and_a_short_history_has_no_skip() {
    for states in (1..400).chain([100_000]) {
        let bases = bases_for(states);
        let mut depths = vec![0];
        bases[1..].iter().for_each(|&base| depths.push(depths[base] + 1));
        assert_eq!((bases.len(), depths.into_iter().max() <= Some(MAX_CHAIN)), (states, true));
    }
    assert_eq!(bases_for(17)[1..], Vec::from_iter(0..16));
}
