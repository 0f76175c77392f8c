//! A codec that only tests have, to show what a new one takes: bytes that count upwards, as their first.

pub(super) struct Counting;

impl ChunkCodec for Counting {
    fn name(&self) -> &'static str {
        "counting"
    }

    fn encode(&self, _: ChunkOf<'_>, content: &Content) -> Result<Option<Payload>> {
        let Content::Dense { cells, .. } = content else { return Ok(None) };
        let counts = cells.len() > 16 && cells.is_sorted_by(|a, b| a.wrapping_add(1) == *b);
        Ok(counts.then(|| Payload::Dense(vec![cells[0]].into())))
    }

    fn decode(&self, chunk: ChunkOf<'_>, extent: &[u64], payload: &Payload, base: Option<Content>) -> Result<Content> {
        decode_dense(chunk, extent, payload, base, |input, cells| {
            let first = input.byte()?;
            cells.iter_mut().enumerate().for_each(|(index, cell)| *cell = first.wrapping_add(index as u8));
            Ok(())
        })
    }
}
