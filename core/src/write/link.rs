//! Linking, which takes the place of the encode stage: a chunk gets a row that says where its cells lie in outside
//! files.
//!
//! Such a *link* is a list of *pieces*. Each piece is a box of the chunk, with either its place in a file or one value
//! for all its cells. A later piece hides an earlier one.
//!
//! The *state* of a chunk is its entry as committed (`before`), and as the transaction has it so far (`after`). A *job*
//! is one chunk to write, and `needs_old` says that some of its cells stay.

use std::sync::Arc;

use ndlake_array::{Array, DType, DenseSource, Error, Piece, Region, Result, fail};
use parking_lot::Mutex;

use super::encode::{Editor, Encoder, Job, Outcome};
use crate::chunk::codec::link::{payload_of, pieces_of};
use crate::chunk::codec::table::RowCodec;
use crate::chunk::coder::Encoded;
use crate::chunk::spec::Codec;
use crate::history::draft::Change;
use crate::history::entry::ChunkEntry;
use crate::rows::row::{Lineage, PackedRow, Row};
use ndlake_runtime::parallel;

/// A chunk that is cut across more chunks of its file than this would be slow to read, and so is copied.
const MAX_PIECES: usize = 4096;

/// A source made of stored chunks that have been moved or cropped. It can give their pieces, but no cells.
pub(super) struct Relinked {
    pub dtype: DType,
    pub shape: Vec<u64>,
    /// The box of each chunk, and its pieces if it is linked.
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
        let all: Option<Vec<&[Piece]>> = inside.map(|(_, pieces)| pieces.as_deref()).collect();
        Ok(all.map(|all| all.concat()))
    }
}

/// A chunk that is about to be linked, as it is stored so far.
struct StoredChunk<'a> {
    origin: &'a [u64],
    state: &'a Change,
    /// The pieces of the committed row, if that is a link.
    committed_pieces: Option<&'a [Piece]>,
    /// The pieces of the row that the transaction has so far, if that is a link.
    current_pieces: Option<&'a [Piece]>,
}

/// `region` in coordinates that count from `corner`.
pub(super) fn relative_to(mut region: Region, corner: &[u64]) -> Region {
    for (at, low) in region.origin.iter_mut().zip(corner) {
        *at -= low;
    }
    region
}

impl Encoder<'_> {
    /// Whether the source has links, and the tensor's codec, tolerance and dtype allow them.
    pub(super) fn links_to(&self, source: &dyn DenseSource) -> Result<bool> {
        let spec = self.spec;
        let first_cell = Region::whole(&vec![1; source.shape().len()]);
        let takes_links = spec.codec == Codec::Auto && spec.tolerance.is_none() && !spec.dtype.is_text();
        Ok(takes_links && !source.shape().contains(&0) && source.pieces(&first_cell)?.is_some())
    }

    /// Lays the source's pieces over `pieces`, which are those that the chunk keeps, and makes a link of the result.
    /// The source's cells go to the box `bounds` of the tensor. Returns `None` if the chunk must be copied instead.
    fn linked(
        &self,
        stored: &StoredChunk<'_>,
        mut pieces: Vec<Piece>,
        source: &dyn DenseSource,
        bounds: &Region,
    ) -> Result<Option<Outcome>> {
        let spec = self.spec;
        let cell_size = spec.dtype.size();
        let chunk = Region::of_chunk(stored.origin, &spec.grid(), &spec.shape);
        let written = chunk.intersection(bounds);
        let in_source = relative_to(written.clone(), &bounds.origin);
        let in_chunk = relative_to(written, stored.origin);
        let Some(new_pieces) = source.pieces(&in_source)? else { return Ok(None) };

        pieces.retain(|old| old.region.intersection(&in_chunk) != old.region);
        for mut piece in new_pieces.iter().filter_map(|piece| piece.cropped(&in_source, cell_size)) {
            piece.region = relative_to(piece.region.shifted(&bounds.origin), stored.origin);
            // A piece of nothing but fill is needed only to hide another.
            if piece.value != spec.fill || pieces.iter().any(|below| below.region.overlaps(&piece.region)) {
                pieces.push(piece);
            }
        }

        if pieces.len() > MAX_PIECES {
            self.unlinked.add(1);
            return Ok(None);
        }
        if pieces.iter().all(|piece| piece.file.is_none()) {
            return Ok(None);
        }
        self.link_row(stored, chunk, &pieces, &in_source).map(Some)
    }

    /// Gives the chunk a row that lists `pieces`, unless it has such a row already. Errors name the chunk by
    /// `in_source`, its box in the source.
    fn link_row(
        &self,
        stored: &StoredChunk<'_>,
        chunk: Region,
        pieces: &[Piece],
        in_source: &Region,
    ) -> Result<Outcome> {
        let spec = self.spec;
        let state = stored.state;
        let payload = payload_of(pieces)?;
        let codec = RowCodec::named("link")?;
        pieces_of(&payload, &chunk.extent, spec.dtype.size())
            .map_err(|_| Error::Invalid(format!("the chunk {in_source} does not fit its file")))?;

        let mut hasher = blake3::Hasher::new_derive_key("ndlake link");
        hasher.update(payload.bytes()?).update(bytemuck::cast_slice(&chunk.extent));
        hasher.update(&spec.fill).update(spec.dtype.to_string().as_bytes());
        let fresh_hash: [u8; 32] = hasher.finalize().into();

        let becomes = |after| Change { before: state.before.clone(), after, base_bytes: 0 };
        for (entry, old_pieces) in [(&state.before, stored.committed_pieces), (&state.after, stored.current_pieces)] {
            let Some(entry) = entry else { continue };
            // Relinking points a row to moved files and leaves the hash in its entry, so the pieces are compared too.
            let is_same = match old_pieces {
                Some(old_pieces) => {
                    entry.extent == chunk.extent && payload_of(old_pieces)?.bytes()? == payload.bytes()?
                }
                None => entry.hash == fresh_hash,
            };
            if is_same {
                return Ok(Outcome { change: becomes(Some(entry.clone())), row: None });
            }
            if entry.hash == fresh_hash {
                // The pieces differ, though the hash is the same. Merges compare hashes, so the new one must differ.
                hasher.update(&entry.row.write_id.to_le_bytes());
            }
        }

        let hash = hasher.finalize().into();
        let encoded = Encoded::new(codec, &chunk.extent, &payload, codec.form())?;
        let key = spec.key(stored.origin);
        let entry = ChunkEntry { row: self.ids.next(), origin: key.clone(), ..ChunkEntry::for_link(chunk, hash) };
        let entry = entry.moved_to(stored.origin.to_vec());
        let lineage = Lineage { settled: true, ..Lineage::default() };
        let row = PackedRow::new(self.tensor_id, entry.row, self.coder(&key), encoded, lineage);
        Ok(Outcome { change: becomes(Some(entry.into())), row: Some(row) })
    }
}

impl Editor<'_> {
    /// For each of `entries`, its pieces if its row is a link.
    pub(super) fn pieces_of(&mut self, entries: &[Option<&ChunkEntry>]) -> Result<Vec<Option<Vec<Piece>>>> {
        let found = Vec::from_iter(entries.iter().map(|_| Mutex::new(None)));
        let cell_size = self.encoder.spec.dtype.size();

        // Only an entry that was made for a link can have one, so no other row is fetched.
        let mut indices: Vec<usize> = Vec::new();
        let mut candidates: Vec<&ChunkEntry> = Vec::new();
        for (index, &entry) in entries.iter().enumerate() {
            if let Some(entry) = entry.filter(|entry| entry.is_for_link()) {
                indices.push(index);
                candidates.push(entry);
            }
        }

        let note = |number: usize, chain: &[Arc<Row>]| {
            if let [row] = chain
                && row.header.codec.is_link()
            {
                *found[indices[number]].lock() = Some(pieces_of(&row.payload, &candidates[number].extent, cell_size)?);
            }
            Ok(())
        };
        self.with_reader(&candidates, |reader| reader.visit_after(&candidates, |_| None, |_| false, note))?;
        Ok(found.into_iter().map(Mutex::into_inner).collect())
    }

    /// Links the jobs' chunks to `source`, whose cells go to the box `bounds` of the tensor. Returns the jobs whose
    /// chunks must be copied instead.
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
                // A chunk that keeps some of its cells can be linked only if those cells are linked too.
                None => {
                    encoder.unlinked.add(1);
                    return Ok(None);
                }
            };
            let committed = if state.before == state.after { &current[index] } else { &replaced[index] };
            let stored = StoredChunk {
                origin: &jobs[index].origin,
                state,
                committed_pieces: committed.as_deref(),
                current_pieces: current[index].as_deref(),
            };
            encoder.linked(&stored, kept, source, bounds)
        })?;

        let is_linked = Vec::from_iter(outcomes.iter().map(Option::is_some));
        self.record(jobs.iter().zip(&states).zip(outcomes).filter_map(|(job, outcome)| Some((job, outcome?))))?;
        self.pack()?;
        Ok(jobs.into_iter().zip(is_linked).filter_map(|(job, is_linked)| (!is_linked).then_some(job)).collect())
    }
}
