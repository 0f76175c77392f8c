//! Re-encodes the states of one chunk: the newest whole, older ones as backward deltas.
//!
//! Counting states from the newest, state `p` takes as base the state `p` with its lowest non-zero
//! digit decreased by one. The number of deltas is then the digit sum of `p`, and the largest
//! radix that keeps it within the bound gives the shortest links. Where that delta is large, the
//! states further up its chain are measured too, and the smallest wins.

use std::sync::Arc;

use ndlake_array::Result;

use super::census::Use;
use crate::chunk::codec::table::FeatureSet;
use crate::chunk::coder::{Coder, Encoded};
use crate::chunk::content::Content;
use crate::chunk::spec::Codec;
use crate::history::entry::RowId;
use crate::rows::row::{Lineage, MAX_CHAIN, PackedRow, Row, delta_pays};

const MIN_RADIX: usize = 4;

fn radix_for(states: usize) -> usize {
    let digit_sum = |position: usize, radix: usize| {
        std::iter::successors(Some(position), |rest| Some(rest / radix).filter(|&rest| rest > 0))
            .map(|rest| rest % radix)
            .sum::<usize>()
    };
    (MIN_RADIX..=MAX_CHAIN + 1)
        .rev()
        .find(|&radix| (0..states).all(|position| digit_sum(position, radix) <= MAX_CHAIN))
        .unwrap_or(MIN_RADIX)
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
    radix: usize,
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
            radix: radix_for(states),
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
        let (content, old) = (Arc::new(self.decode(rows)?), &rows[rows.len() - 1].header);
        let whole = self.coder.whole(&content, self.features)?;
        let position = self.chain.last().map_or(0, |link| link.position + 1);
        let bases: &[Link] = match usage {
            _ if usage.at_head || self.coder.spec.codec == Codec::Raw => &[],
            Use { linked: true, .. } => self.newest.as_slice(),
            _ => {
                let stride = std::iter::successors(Some(1), |stride| Some(stride * self.radix))
                    .find(|stride| position == 0 || !position.is_multiple_of(stride * self.radix))
                    .unwrap_or(1);
                let affordable = (self.memory / content.byte_size().max(1) as u64).max(2) as usize;
                &self.chain[..self.chain.partition_point(|link| link.position + stride <= position).min(affordable)]
            }
        };
        let (depth, encoded) = self.smallest(bases, &content, &whole)?.unwrap_or((0, whole));
        let chain: Vec<RowId> = bases[..depth].iter().map(|link| link.id).collect();
        let bytes = bases[..depth].last().map_or(0, |link| link.bytes) + encoded.size();
        let link = Link { id: old.id(), content, position: if depth == 0 { 0 } else { position }, bytes };
        if depth == 0 || !usage.linked {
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
