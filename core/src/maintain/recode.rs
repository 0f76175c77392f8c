//! Re-encodes the states of one chunk, which are its contents in different versions: the newest whole, and older ones
//! as backward deltas.
//!
//! States are encoded from the newest on, and a state's position is its number in that order. Its depth is the number
//! of deltas between it and a whole row. Each state takes the one before it as its base, for as long as the bound on
//! depth allows. The next state then gets a skip link: its base is where that run began. Where a delta is large, states
//! further up its chain are tried as the base too, and the smallest delta wins.
//!
//! A state is at the head if the newest version of `main` uses it. A state that wants a skip link to the head, as those
//! of tagged versions do by default, is one delta on the first whole row if that pays. A state that is only a shorter
//! extent of the one before it is a delta without cells. Neither kind is a base for others.
//!
//! If a whole row of the chunk stays as it is, the states may begin from that *anchor*.

use std::sync::Arc;

use ndlake_array::{Result, volume};

use super::inventory::Need;
use crate::chunk::codec::table::FeatureSet;
use crate::chunk::coder::{Coder, Encoded};
use crate::chunk::content::Content;
use crate::chunk::spec::Codec;
use crate::delta::features::CROPPED_TEXT;
use crate::history::entry::RowId;
use crate::rows::row::{Lineage, MAX_CHAIN, PackedRow, Row, delta_pays};

/// How many states a state at `depth` can serve as a direct or indirect base, counting itself, if skip links nest at
/// most `levels - 1` deep. It is the binomial coefficient of `MAX_CHAIN - depth + levels` over `levels`.
fn reach(depth: usize, levels: usize) -> usize {
    (1..=levels).fold(1usize, |count, level| count.saturating_mul(MAX_CHAIN - depth + level) / level)
}

/// For each state, from the newest on, the position of its base. Few long skips cost less than many short ones.
fn bases_for(states: usize) -> Vec<usize> {
    /// Appends the bases of the `count - 1` states that follow the last one in `bases`, which is at `depth`.
    fn place(bases: &mut Vec<usize>, count: usize, depth: usize) {
        let Some(levels @ 1..) = (0..).find(|&levels| count <= reach(depth, levels)) else { return };
        let own = bases.len() - 1;
        // The first `near` states, counting `own`, build on `own`. The next one skips back to `own`, and the rest build
        // on that one.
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
struct State {
    id: RowId,
    content: Arc<Content>,
    /// The number of the state, counted from the whole row of its chain.
    position: usize,
    /// The stored bytes of the state's chain, its own row included.
    bytes: u64,
}

/// Encodes the states of one chunk in turn, from the newest to the oldest.
pub(super) struct Recoder<'a> {
    coder: Coder<'a>,
    features: &'a FeatureSet,
    /// A chain may take at most this many times the bytes of a whole row.
    chain_factor: f64,
    /// The most bytes of decoded states to hold at once.
    memory: u64,
    /// For each position, the position of the base to try first.
    planned_bases: Vec<usize>,
    /// The whole row of the newest state, which is the base of the states that want a skip link to the head.
    first_whole: Option<State>,
    /// Whether the chain begins with an anchor that is not at the head.
    is_on_old_anchor: bool,
    /// The new chain that the next state may build on: a whole row first, the latest state last.
    chain: Vec<State>,
    /// The whole row of the old chain that was decoded last. Old chains mostly start from the same row.
    decoded_root: Option<(RowId, Content)>,
}

impl<'a> Recoder<'a> {
    pub fn new(coder: Coder<'a>, states: usize, features: &'a FeatureSet, chain_factor: f64, memory: u64) -> Self {
        Recoder {
            coder,
            features,
            chain_factor,
            memory,
            planned_bases: bases_for(states),
            first_whole: None,
            is_on_old_anchor: false,
            chain: Vec::new(),
            decoded_root: None,
        }
    }

    /// Decodes a state from its old chain.
    fn decode(&mut self, rows: &[Arc<Row>]) -> Result<Content> {
        let root_id = rows[0].header.id();
        let root = match self.decoded_root.take().filter(|(id, _)| *id == root_id) {
            Some((_, content)) => content,
            None => rows[0].decode(self.coder, None)?,
        };
        self.decoded_root = Some((root_id, root.clone()));
        Row::decode_chain(self.coder, Some(root), &rows[1..])
    }

    /// Makes the whole row of `rows` the anchor. Call it before the first state.
    pub fn stand_on(&mut self, rows: &[Arc<Row>], need: Need) -> Result<()> {
        let header = &rows[0].header;
        self.chain =
            vec![State { id: header.id(), content: Arc::new(self.decode(rows)?), position: 0, bytes: header.size }];
        self.is_on_old_anchor = !need.at_head;
        Ok(())
    }

    /// The new row for the next older state, given its old chain.
    pub fn next(&mut self, rows: &[Arc<Row>], need: Need) -> Result<PackedRow> {
        let content = Arc::new(self.decode(rows)?);
        let old = &rows[rows.len() - 1].header;
        let coder = self.coder;
        let pack = |bases: &[State], encoded| {
            let chain = bases.iter().map(|base| base.id).collect();
            PackedRow::new(old.tensor_id, old.id(), coder, encoded, Lineage { chain, step: 0, settled: true })
        };
        if let Some((bases, encoded)) = self.as_crop(&content, need)? {
            return Ok(pack(bases, encoded));
        }

        let whole = coder.whole(&content, self.features)?;
        let position = if need.at_head { 0 } else { self.chain.last().map_or(0, |state| state.position + 1) };
        let candidates = self.candidate_chain(need, position, &content);
        // The head is read most, so it stands on a row of the past only while that costs a read little.
        let suits = |(_, delta): &(usize, Encoded)| {
            !(need.at_head && self.is_on_old_anchor) || 4 * delta.size() <= whole.size()
        };
        let (depth, encoded) = self.smallest_delta(candidates, &content, &whole)?.filter(suits).unwrap_or((0, whole));
        let bases = &candidates[..depth];
        let bytes = bases.last().map_or(0, |base| base.bytes) + encoded.size();
        let row = pack(bases, encoded);

        // A delta with a skip link to the head stands aside, and older states do not build on it.
        let stands_aside = depth > 0 && need.wants_skip_link && !need.at_head;
        if !stands_aside {
            self.chain.truncate(depth);
            self.chain.push(State { id: old.id(), content, position: if depth == 0 { 0 } else { position }, bytes });
            self.is_on_old_anchor &= depth > 0;
            self.first_whole.get_or_insert_with(|| self.chain[0].clone());
        }
        Ok(row)
    }

    /// The chain and the delta of a state that is only a shorter extent of the latest one; `None` for any other state.
    fn as_crop(&self, content: &Content, need: Need) -> Result<Option<(&[State], Encoded)>> {
        let spec = self.coder.spec;
        let bases = if need.wants_skip_link { self.skip_link_base() } else { &self.chain };
        let may_crop = !need.at_head
            && spec.codec != Codec::Raw
            && (!spec.dtype.is_text() || self.features.contains(CROPPED_TEXT));
        if !may_crop
            || bases.len() > MAX_CHAIN
            || !bases.last().is_some_and(|base| content.is_crop_of(&base.content, spec))
        {
            return Ok(None);
        }
        Ok(self.coder.crop(content, self.features)?.map(|delta| (bases, delta)))
    }

    fn skip_link_base(&self) -> &[State] {
        self.first_whole.as_ref().map_or(&self.chain[..], std::slice::from_ref)
    }

    /// The chain on which the state at `position` may stand, from a whole row to the planned base.
    fn candidate_chain(&self, need: Need, position: usize, content: &Content) -> &[State] {
        if self.coder.spec.codec == Codec::Raw {
            return &[];
        }
        if need.at_head {
            // The rows at the head come first, so any earlier whole row is the anchor, or another tensor's.
            return &self.chain[..self.chain.len().min(1)];
        }
        if need.wants_skip_link {
            return self.skip_link_base();
        }
        let base = self.planned_bases.get(position).copied().unwrap_or(0);
        let planned_depth = if self.is_bound_by_bytes() {
            self.chain.len()
        } else {
            self.chain.partition_point(|state| state.position <= base)
        };
        let affordable_depth = (self.memory / content.byte_size().max(1) as u64).max(2) as usize;
        &self.chain[..planned_depth.min(affordable_depth)]
    }

    /// Whether the deltas are so large that the chain will end before it is too deep. Skip links then only cost bytes.
    fn is_bound_by_bytes(&self) -> bool {
        let smallest_delta = self.chain.windows(2).map(|pair| pair[1].bytes - pair[0].bytes).min();
        let room = || (self.chain_factor - 1.0) * self.chain[0].bytes as f64;
        smallest_delta.is_some_and(|bytes| (bytes * MAX_CHAIN as u64) as f64 > room())
    }

    /// Tries the last, the last but one and the first of `bases`, and returns the smallest delta with its depth.
    /// `None` if it is better to store `whole`.
    fn smallest_delta(&self, bases: &[State], content: &Content, whole: &Encoded) -> Result<Option<(usize, Encoded)>> {
        // The bound on a chain's bytes goes by its longest state, since a shorter one takes its cells from that.
        let longer = bases.first().filter(|first| volume(first.content.extent()) > volume(content.extent()));
        let factor =
            self.chain_factor * longer.map_or(1.0, |first| (first.bytes as f64 / whole.size() as f64).max(1.0));
        let pays = |depth: usize, size| delta_pays(size, bases[depth - 1].bytes, depth, whole.size(), factor);
        let mut depths = vec![bases.len(), bases.len().saturating_sub(1), bases.len().min(1)];
        depths.dedup();

        let mut best: Option<(usize, Encoded)> = None;
        for (index, depth) in depths.into_iter().filter(|&depth| depth > 0).enumerate() {
            if best.as_ref().is_some_and(|(_, delta)| delta.size() * 16 < whole.size()) {
                break;
            }
            if !pays(depth, 0) {
                continue;
            }
            let Some(delta) = self.coder.delta(&bases[depth - 1].content, content, self.features)? else { continue };
            let is_smallest = best.as_ref().is_none_or(|(_, best)| delta.size() <= best.size());
            // Once the planned base is out of bounds, a distant base must save a lot to be
            // better than a whole row, on which the older states could build cheaply.
            let beats_whole = index == 0 || best.is_some() || delta.size() * 3 < whole.size() * 2;
            if pays(depth, delta.size()) && is_smallest && beats_whole {
                best = Some((depth, delta));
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
