//! A model's folder, with the shards that its index names.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::Path;

use ndlake_core::{Attributes, DenseSource, Error, Region, Result, Slice, fail};
use serde_json::{Value, json};

use super::binary;
use super::output::{Output, safe_path};
use crate::input::invalid;
use crate::model::{INDEX, WEIGHTS, check_shard};

type Named = (String, Slice);

fn create(folder: &Path, name: &str, write: impl FnOnce(&mut Output<'_>) -> Result<()>) -> Result<()> {
    let path = &folder.join(name);
    let failed = |error| Error::io(path, &error);
    std::fs::create_dir_all(path.parent().unwrap_or(folder)).map_err(failed)?;
    let mut file = BufWriter::new(std::fs::File::create_new(path).map_err(failed)?);
    write(&mut Output { writer: &mut file, path }).and_then(|()| file.flush().map_err(failed))
}

/// A tensor that the index does not name goes to its last shard. The index is rewritten only if it no longer holds.
pub(super) fn write(weights: &[Named], files: &[Named], groups: &[(String, Attributes)], folder: &Path) -> Result<()> {
    let index = files
        .iter()
        .find(|file| file.0 == INDEX)
        .map(|file| file.1.read(&Region::whole(file.1.shape()))?.into_bytes().map(Vec::from))
        .transpose()?;
    let mut parsed =
        index.as_deref().map_or(Ok(json!({"weight_map": {}})), serde_json::from_slice::<Value>).map_err(invalid)?;
    let Ok(listed) = serde_json::from_value::<BTreeMap<String, String>>(parsed["weight_map"].clone()) else {
        fail!(Invalid, "{INDEX} has no weight_map")
    };
    let (last, mut shards) =
        (listed.values().max().map_or(WEIGHTS, String::as_str), BTreeMap::<&str, Vec<Named>>::new());
    weights
        .iter()
        .for_each(|own| shards.entry(listed.get(&own.0).map_or(last, String::as_str)).or_default().push(own.clone()));
    for (shard, slices) in &shards {
        check_shard(shard).and_then(|()| create(folder, shard, |out| binary::safetensors(slices, groups, out)))?;
    }
    let map = json!(BTreeMap::from_iter(
        shards.iter().flat_map(|(shard, slices)| slices.iter().map(move |own| (&own.0, shard)))
    ));
    let is_outdated = std::mem::replace(&mut parsed["weight_map"], map.clone()) != map;
    files.iter().try_for_each(|(name, slice)| match name == INDEX && is_outdated {
        true => create(folder, name, |out| out.put(format!("{parsed:#}\n"))),
        false => create(folder, &safe_path(name), |out| out.put_dense(slice)),
    })
}
