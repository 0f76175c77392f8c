//! Which files a tensor links to.

use std::path::Path;

use ndlake_array::{Error, Result, Selection};

use super::plan::BATCH;
use super::row_reader::RowReader;
use super::tensor::Tensor;
use crate::chunk::codec::link::pieces_of;
use crate::delta::features::Features;
use crate::rows::packer::Staged;
use crate::stream::counted;

impl Tensor {
    /// Refuses a file or folder on disk that it links into, since that is about to be replaced.
    pub fn check_not_linked_to(&self, path: &Path) -> Result<()> {
        let (table, spec, staged) = (&*self.lake.table, self.spec(), &Staged::default());
        let has_links = Features::of(&table.state()).used.iter().any(|feature| feature == "linkedChunks");
        let Some(real) = path.canonicalize().ok().filter(|_| has_links) else { return Ok(()) };
        let reader = RowReader { table, staged, tensor_id: self.entry.tensor_id, spec, only: None };
        for chunks in counted(self.stored(&Selection::all(self.shape()))?, BATCH) {
            let chunks = chunks?;
            let entries =
                Vec::from_iter(chunks.iter().flat_map(|chunk| &chunk.entry).filter(|entry| entry.is_unseen()));
            reader.visit_after(&entries, |_| None, |_| false, |index, chain| {
                let link = chain.iter().find(|row| row.header.codec.is_link());
                let mut pieces = link.map_or(Ok(Vec::new()), |row| pieces_of(&row.payload, &entries[index].extent, spec.dtype.size()))?;
                pieces.dedup_by(|a, b| a.file == b.file);
                let is_inside = |url: &str| Path::new(url).canonicalize().is_ok_and(|own| own.starts_with(&real));
                match pieces.iter().flat_map(|piece| &piece.file).find(|file| is_inside(&file.url)) {
                    Some(file) => Err(Error::Invalid(format!(
                        "{:?} has cells only in {:?}, which the output would replace; choose another name, or first compact with --materialize",
                        self.name(), file.url
                    ))),
                    None => Ok(()),
                }
            })?;
        }
        Ok(())
    }
}
