//! A codec that only tests have, to show what adding one takes. It accepts a chunk whose bytes count upwards by one,
//! and stores only the first byte.

use ndlake_array::Result;

use super::contract::{ChunkCodec, ChunkOf, decode_dense};
use crate::chunk::content::Content;
use crate::chunk::page::Payload;

pub(super) struct Counting;

impl ChunkCodec for Counting {
    fn name(&self) -> &'static str {
        "counting"
    }

    fn encode(&self, _: ChunkOf<'_>, content: &Content) -> Result<Option<Payload>> {
        let Content::Dense { cells, .. } = content else { return Ok(None) };
        let counts_upwards = cells.len() > 16 && cells.is_sorted_by(|a, b| a.wrapping_add(1) == *b);
        Ok(counts_upwards.then(|| Payload::Bytes(vec![cells[0]].into())))
    }

    fn decode(&self, chunk: ChunkOf<'_>, extent: &[u64], payload: &Payload, base: Option<Content>) -> Result<Content> {
        decode_dense(chunk, extent, payload, base, |input, cells| {
            let first = input.byte()?;
            for (index, cell) in cells.iter_mut().enumerate() {
                *cell = first.wrapping_add(index as u8);
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use ndlake_core as released;

    use crate::{Array, DType, Lake, Selection, WriteOptions};

    fn write(lake: &Lake, name: &str, first: u8) {
        let mut tx = lake.begin().unwrap();
        let cells = Vec::from_iter(first..first + 100);
        tx.write(name, &Array::new(DType::UInt8, &[100], &cells[..]).unwrap(), &WriteOptions::default()).unwrap();
        tx.commit("").unwrap();
        assert_eq!(
            Lake::open(lake.location())
                .unwrap()
                .head()
                .unwrap()
                .tensor(name)
                .unwrap()
                .read(&Selection::all(&[100]))
                .unwrap(),
            cells
        );
    }

    fn assert_refused(location: &str) {
        let error = released::Lake::open(location).and_then(|lake| lake.head()).unwrap_err();
        assert!(
            matches!(&error, released::Error::Unsupported(text) if text.contains("countingCodec") && text.contains("upgrade ndlake")),
            "{error}"
        );
    }

    #[test]
    fn a_new_lake_names_the_feature_once_it_uses_it() {
        let folder = tempfile::tempdir().unwrap();
        let lake = Lake::open(folder.path().to_str().unwrap()).unwrap();
        lake.begin().unwrap().commit("").unwrap();
        assert!(
            lake.features().unwrap().used.is_empty() && released::Lake::open(lake.location()).unwrap().head().is_ok()
        );
        write(&lake, "x", 3);
        assert_eq!(lake.features().unwrap().used, ["countingCodec"]);
        assert_eq!(lake.verify().unwrap().damage, []);
        assert_refused(lake.location());
    }

    #[test]
    fn an_older_lake_gains_it_only_by_an_upgrade() {
        let folder = tempfile::tempdir().unwrap();
        let location = folder.path().to_str().unwrap();
        released::Lake::open(location).unwrap().begin().unwrap().commit("").unwrap();
        let lake = Lake::open(location).unwrap();
        write(&lake, "x", 3);
        write(&lake, "y", 4);
        lake.compact(&Default::default()).unwrap();
        assert_eq!(lake.features().unwrap().available, ["countingCodec"]);
        assert_eq!([lake.upgrade().unwrap(), lake.upgrade().unwrap()], [vec!["countingCodec"], vec![]]);
        assert_eq!(released::Lake::open(location).unwrap().verify().unwrap().damage, []);
        write(&lake, "z", 5);
        assert_refused(location);
    }
}
