//! The variables that lack the joined dimension, which every file must repeat.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};

use ndlake_core::{Result, Source, TensorSpec, Transaction, WriteOptions, fail, slabs};

use super::committed;
use super::meaning::check_meaning;

fn digest(source: Source<'_>) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    match source {
        Source::Dense(source) => slabs(source.shape(), 1 << 20)
            .try_for_each(|slab| source.read(&slab)?.into_bytes().map(|cells| hasher.write(&cells)))?,
        Source::Sparse(_) => fail!(Invalid, "a sparse tensor must have the dimension that is appended to"),
    }
    Ok(hasher.finish())
}

/// Their digests, by name.
#[derive(Default)]
pub(crate) struct Repeated(HashMap<String, u64>);

impl Repeated {
    /// Notes a variable that this transaction creates.
    pub fn begin(&mut self, name: &str, source: Source<'_>) -> Result<()> {
        self.0.insert(name.to_owned(), digest(source)?);
        Ok(())
    }

    /// Refuses a variable that differs from the stored one.
    pub fn check(
        &mut self,
        tx: &Transaction,
        name: &str,
        stored: &TensorSpec,
        source: Source<'_>,
        own: &WriteOptions,
    ) -> Result<()> {
        check_meaning(stored, own, &[])?;
        let known = self.0.get(name).copied().map_or_else(|| digest(Source::Dense(&committed(tx, name)?)), Ok)?;
        self.0.insert(name.to_owned(), known);
        if (source.dtype(), source.shape()) != (stored.dtype, Some(stored.shape.clone())) || digest(source)? != known {
            fail!(
                Invalid,
                "its values differ from the stored ones, so the file would be misaligned; reorder or regrid the file first"
            );
        }
        Ok(())
    }
}
