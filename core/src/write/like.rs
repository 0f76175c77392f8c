//! Writing tensors as deltas against their namesakes elsewhere in the lake.

use ndlake_array::{DType, Error, Result, fail};

use super::transaction::{Like, Transaction};
use crate::chunk::spec::TensorSpec;
use crate::history::name::is_within;
use crate::history::version::At;
use crate::read::snapshot::Snapshot;
use crate::read::tensor::Tensor;

fn prefix(group: &str) -> String {
    Some(group.trim_matches('/')).filter(|group| !group.is_empty()).map_or(String::new(), |group| format!("{group}/"))
}

impl Transaction {
    /// From now on, a dense tensor that is written whole in `group` is stored as deltas against its namesake in `like`,
    /// if that has its dtype and shape. `like` is a group, or else a version, tag or branch, or `VERSION:GROUP`.
    /// `None` ends this. If no tensor has had a namesake by then, the transaction cannot commit.
    pub fn write_like(&mut self, group: &str, like: Option<&str>) -> Result<()> {
        self.like = None;
        let Some(like) = like else { return Ok(()) };
        let Some(base) = &self.base else { fail!(Invalid, "the lake is empty, so nothing can be like {like:?}") };
        let has = |snapshot: &Snapshot, group: &str| Ok(snapshot.names()?.iter().any(|name| is_within(name, group)));
        let (snapshot, from) = match like.split_once(':').unwrap_or((like, group)) {
            _ if has(base, like)? => (base.clone(), like),
            (version, from) => (Snapshot::at(&self.lake, &At::parse(version))?, from),
        };
        if !has(&snapshot, from)? {
            fail!(Invalid, "version {} has no tensor in the group {from:?}", snapshot.version().number);
        }
        self.like = Some(Like { snapshot, from: prefix(from), to: prefix(group) });
        self.unused_like.get_or_insert_with(|| like.to_owned());
        Ok(())
    }

    /// The tensor against which a dense `name` of this dtype and shape would be stored. One that the transaction
    /// already has keeps its fill value and codec, so the namesake must have those too.
    pub fn namesake(&self, name: &str, dtype: DType, shape: &[u64]) -> Result<Option<Tensor>> {
        let Some((like, rest)) = self.like.as_ref().and_then(|like| Some((like, name.strip_prefix(&like.to)?))) else {
            return Ok(None);
        };
        let namesake = match like.snapshot.tensor(&format!("{}{rest}", like.from)) {
            Err(Error::UnknownTensor { .. }) => return Ok(None),
            found => found?,
        };
        let spec = namesake.spec();
        let agrees = |own: TensorSpec| own.codec == spec.codec && (own.dtype != dtype || own.fill == spec.fill);
        let fits = spec.dtype == dtype && spec.shape == shape && !spec.layout.is_sparse();
        Ok((fits && self.find(name)?.is_none_or(agrees)).then_some(namesake))
    }

    /// Makes `name` a copy of its namesake, if it has one. Gives the description to write over, in which
    /// only the way of storing is the namesake's.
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
        let conventions = self.lake.options().conventions;
        let (attributes, dims, tolerance) = own
            .map_or_else(Default::default, |own| (conventions.inherited(&own, dtype, shape), own.dims, own.tolerance));
        let dims = if dims.len() == shape.len() { dims } else { Vec::new() };
        Ok(Some(TensorSpec { attributes, dims, tolerance, ..namesake.spec().clone() }))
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
