//! Writing tensors as deltas against similar ones elsewhere in the lake, such as a fine-tuned model against its
//! original.
//!
//! A tensor's *namesake* is the tensor that has the same name relative to another group, or in another version.

use ndlake_array::{DType, Result, fail};

use super::transaction::{Like, Transaction};
use crate::attributes::Attributes;
use crate::chunk::spec::TensorSpec;
use crate::history::name::group_prefix;
use crate::history::version::At;
use crate::read::snapshot::Snapshot;
use crate::read::tensor::Tensor;

fn has_tensors(snapshot: &Snapshot, group: &str) -> Result<bool> {
    Ok(snapshot.entry(group.trim_matches('/'))?.is_some() || !snapshot.first_names(group, 1)?.is_empty())
}

impl Transaction {
    /// Stores the tensors that are written from now on as deltas against similar ones, such as a fine-tuned model
    /// against its original.
    ///
    /// Each dense tensor that is written whole in `group` is stored against its *namesake*, the tensor with the same
    /// relative name in `like`, if that has the same dtype and shape. `like` is a group of the base version, or else a
    /// version, tag or branch, or `VERSION:GROUP`. Passing `None` ends this.
    ///
    /// The commit fails if no tensor has had a namesake, since all of them were then stored whole.
    pub fn write_like(&mut self, group: &str, like: Option<&str>) -> Result<()> {
        self.like = None;
        let Some(like) = like else { return Ok(()) };
        let Some(base) = &self.base else { fail!(Invalid, "the lake is empty, so nothing can be like {like:?}") };

        let (snapshot, from) = if has_tensors(base, like)? {
            (base.clone(), like)
        } else {
            let (version, from) = like.split_once(':').unwrap_or((like, group));
            (Snapshot::at(&self.lake, &At::parse(version))?, from)
        };
        if !has_tensors(&snapshot, from)? {
            fail!(Invalid, "version {} has no tensor in the group {from:?}", snapshot.version().number);
        }

        self.like = Some(Like { snapshot, namesake_prefix: group_prefix(from), written_prefix: group_prefix(group) });
        self.unused_like.get_or_insert_with(|| like.to_owned());
        Ok(())
    }

    /// The tensor against which [`Transaction::write_like`] would store a dense `name` of this dtype and shape, if any.
    ///
    /// If `name` exists already it keeps its fill value and codec, so the namesake must have those too.
    pub fn namesake(&self, name: &str, dtype: DType, shape: &[u64]) -> Result<Option<Tensor>> {
        let Some(like) = &self.like else { return Ok(None) };
        let Some(rest) = name.strip_prefix(&like.written_prefix) else { return Ok(None) };
        let Some(namesake) = like.snapshot.find_tensor(&format!("{}{rest}", like.namesake_prefix))? else {
            return Ok(None);
        };

        let spec = namesake.spec();
        let agrees = |own: TensorSpec| own.codec == spec.codec && (own.dtype != dtype || own.fill == spec.fill);
        let fits = spec.dtype == dtype && spec.shape == shape && !spec.layout.is_sparse();
        Ok((fits && self.find(name)?.is_none_or(agrees)).then_some(namesake))
    }

    /// Makes `name` a copy of its namesake, if it has one, so that the write that follows stores deltas.
    ///
    /// Returns the description that the write takes its defaults from. The attributes, dimension names and tolerance in
    /// it are never the namesake's.
    pub(super) fn start_from_namesake(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[u64],
    ) -> Result<Option<TensorSpec>> {
        let own = self.find(name)?;
        let Some(namesake) = self.namesake(name, dtype, shape)? else { return Ok(own) };
        self.copy_from(&namesake, name)?;
        self.unused_like = None;

        let mut spec =
            TensorSpec { attributes: Attributes::new(), dims: Vec::new(), tolerance: None, ..namesake.spec().clone() };
        if let Some(own) = own {
            spec.attributes = self.lake.options().conventions.inherited(&own, dtype, shape);
            spec.tolerance = own.tolerance;
            if own.dims.len() == shape.len() {
                spec.dims = own.dims;
            }
        }
        Ok(Some(spec))
    }

    /// Refuses a transaction that was to store deltas, and has stored all whole.
    pub(super) fn check_like_was_used(&self) -> Result<()> {
        match &self.unused_like {
            Some(like) => fail!(
                Invalid,
                "nothing that was written is like {like:?}: no dense tensor that was written whole has a namesake there with its dtype and shape"
            ),
            None => Ok(()),
        }
    }
}
