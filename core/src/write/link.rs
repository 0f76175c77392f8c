//! In place of the encode stage: chunks become rows that say where their cells lie in other files.

use std::sync::Arc;

use ndlake_array::{Array, DType, DenseSource, Piece, Region, Result, fail};
use parking_lot::Mutex;

use super::encode::{Editor, Encoder, Job, Outcome};
use crate::chunk::codec::link::{payload_of, pieces_of};
use crate::chunk::codec::table::RowCodec;
use crate::chunk::coder::Encoded;
use crate::chunk::spec::Codec;
use crate::history::draft::Change;
use crate::history::entry::ChunkEntry;
use crate::parallel;
use crate::rows::row::{Lineage, PackedRow, Row};

/// A chunk that is cut across more chunks of its file than this would be slow to read, and so is copied.
const MAX_PIECES: usize = 4096;

/// Stored chunks at another place, as a source of nothing but their links.
pub(super) struct Relinked {
    pub dtype: DType,
    pub shape: Vec<u64>,
    /// With its pieces, if it is linked.
    pub chunks: Vec<(Region, Option<Vec<Piece>>)>,
}

impl DenseSource for Relinked {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        fail!(Invalid, "the cells of {region} are not at hand")
    }

    fn pieces(&self, region: &Region) -> Result<Option<Vec<Piece>>> {
        let inside = self.chunks.iter().filter(|(chunk, _)| chunk.overlaps(region));
        Ok(inside.map(|(_, pieces)| pieces.as_deref()).collect::<Option<Vec<_>>>().map(|all| all.concat()))
    }
}

impl Encoder<'_> {
    /// Whether the source has links, and the tensor takes them.
    pub(super) fn links_to(&self, source: &dyn DenseSource) -> Result<bool> {
        let spec = self.spec;
        let first = Region::whole(&vec![1; source.shape().len()]);
        let takes_links = spec.codec == Codec::Auto && spec.tolerance.is_none() && !spec.dtype.is_text();
        Ok(takes_links && !source.shape().contains(&0) && source.pieces(&first)?.is_some())
    }

    /// `pieces` are those that the chunk has, and the source's cells go to `bounds`. `None` if they must be copied.
    /// `stored` has the pieces of the chunk's committed row and of its current one, where those are links.
    fn linked(
        &self,
        (origin, state): (&[u64], &Change),
        mut pieces: Vec<Piece>,
        stored: [&Option<Vec<Piece>>; 2],
        source: &dyn DenseSource,
        bounds: &Region,
    ) -> Result<Option<Outcome>> {
        let spec = self.spec;
        let cell = self.spec.dtype.size();
        let chunk = Region::of_chunk(origin, &spec.grid(), &spec.shape);
        let from = |mut region: Region, corner: &[u64]| {
            region.origin.iter_mut().zip(corner).for_each(|(at, low)| *at -= low);
            region
        };
        let part = chunk.intersection(bounds);
        let in_source = from(part.clone(), &bounds.origin);
        let in_chunk = from(part, origin);
        let Some(new) = source.pieces(&in_source)? else { return Ok(None) };
        pieces.retain(|old| old.region.intersection(&in_chunk) != old.region);
        for mut piece in new.iter().filter_map(|piece| piece.cropped(&in_source, cell)) {
            piece.region = from(piece.region.shifted(&bounds.origin), origin);
            if piece.value != spec.fill || pieces.iter().any(|below| below.region.overlaps(&piece.region)) {
                pieces.push(piece);
            }
        }
        if pieces.len() > MAX_PIECES || pieces.iter().all(|piece| piece.file.is_none()) {
            self.unlinked.add(u64::from(pieces.len() > MAX_PIECES));
            return Ok(None);
        }
        let payload = payload_of(&pieces)?;
        let codec = RowCodec::named("link")?;
        pieces_of(&payload, &chunk.extent, cell)
            .map_err(|_| ndlake_array::Error::Invalid(format!("the chunk {in_source} does not fit its file")))?;
        let mut hasher = blake3::Hasher::new_derive_key("ndlake link");
        hasher.update(payload.bytes()?).update(bytemuck::cast_slice(&chunk.extent));
        hasher.update(&spec.fill).update(spec.dtype.to_string().as_bytes());
        let fresh_hash: [u8; 32] = hasher.finalize().into();
        let becomes = |after| Change { before: state.before.clone(), after, base_bytes: 0 };
        for (entry, stored) in [&state.before, &state.after].into_iter().zip(stored) {
            let Some(entry) = entry else { continue };
            // A relink changes a row's pieces and leaves its entry, so the hash alone does not tell where it leads.
            let is_same = match stored {
                Some(stored) => entry.extent == chunk.extent && payload_of(stored)?.bytes()? == payload.bytes()?,
                None => entry.hash == fresh_hash,
            };
            if is_same {
                return Ok(Some((becomes(Some(entry.clone())), None)));
            }
            if entry.hash == fresh_hash {
                // Merges go by the hash, and must see that the chunk has changed.
                hasher.update(&entry.row.write_id.to_le_bytes());
            }
        }
        let hash = hasher.finalize().into();
        let encoded = Encoded::new(codec, &chunk.extent, &payload, codec.form())?;
        let entry = ChunkEntry { row: self.ids.next(), ..ChunkEntry::unseen(chunk, hash) };
        let lineage = Lineage { settled: true, ..Lineage::default() };
        let row = PackedRow::new(self.tensor_id, entry.row, self.coder(origin), encoded, lineage);
        Ok(Some((becomes(Some(entry.into())), Some(row))))
    }
}

impl Editor<'_> {
    /// The pieces of each entry whose row is a link.
    pub(super) fn pieces_of(&mut self, entries: &[Option<&ChunkEntry>]) -> Result<Vec<Option<Vec<Piece>>>> {
        let found = Vec::from_iter(entries.iter().map(|_| Mutex::new(None)));
        let cell = self.encoder.spec.dtype.size();
        let unseen =
            |(index, entry): (usize, &Option<_>)| Some((index, entry.filter(|entry: &&ChunkEntry| entry.is_unseen())?));
        let (places, entries): (Vec<usize>, Vec<&ChunkEntry>) = entries.iter().enumerate().filter_map(unseen).unzip();
        let note = |number: usize, chain: &[Arc<Row>]| {
            if let [row] = chain
                && row.header.codec.is_link()
            {
                *found[places[number]].lock() = Some(pieces_of(&row.payload, &entries[number].extent, cell)?);
            }
            Ok(())
        };
        self.with_reader(&entries, |reader| reader.visit_after(&entries, |_| None, |_| false, note))?;
        Ok(found.into_iter().map(Mutex::into_inner).collect())
    }

    /// Links the jobs' chunks to the source, whose cells go to `bounds`. Returns those that must be copied.
    pub(super) fn link(&mut self, jobs: Vec<Job>, bounds: &Region, source: &dyn DenseSource) -> Result<Vec<Job>> {
        let encoder = self.encoder;
        let states = self.draft.look_up(encoder.table, &Vec::from_iter(jobs.iter().map(|job| &job.origin)))?;
        let current = self.pieces_of(&Vec::from_iter(states.iter().map(|state| state.after.as_deref())))?;
        let replaced = states.iter().map(|state| state.before.as_deref().filter(|_| state.before != state.after));
        let replaced = self.pieces_of(&Vec::from_iter(replaced))?;
        let outcomes = parallel::map(jobs.len(), |index| {
            let state = &states[index];
            let kept = match &current[index] {
                _ if !jobs[index].needs_old || state.after.is_none() => Vec::new(),
                Some(pieces) => pieces.clone(),
                // A chunk that keeps some of its cells can be linked only if those are.
                None => {
                    encoder.unlinked.add(1);
                    return Ok(None);
                }
            };
            let committed = if state.before == state.after { &current[index] } else { &replaced[index] };
            encoder.linked((&jobs[index].origin, state), kept, [committed, &current[index]], source, bounds)
        })?;
        let is_linked = Vec::from_iter(outcomes.iter().map(Option::is_some));
        self.record(jobs.iter().zip(&states).zip(outcomes).filter_map(|(job, outcome)| Some((job, outcome?))))?;
        self.pack()?;
        Ok(jobs.into_iter().zip(is_linked).filter_map(|(job, is_linked)| (!is_linked).then_some(job)).collect())
    }
}
