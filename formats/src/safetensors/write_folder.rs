//! Writing a model's folder, with its subfolders and the shards that each index names.
//!
//! An *index* is a JSON file such as `model.safetensors.index.json`, whose `weight_map` names the shard of each tensor.
//! The lake keeps it, like the model's other small files, as a tensor of bytes.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::Path;

use ndlake_core::{Attributes, DenseSource, Error, Region, Result, Slice, fail};
use serde_json::{Value, json};

use crate::common::model::{INDEX_ENDING, WEIGHTS, WEIGHTS_NOTE, check_shard};
use crate::sink::output::{Output, safe_path};
use crate::source::input::join;

type Named = (String, Slice);
type Group = (String, Attributes);

/// Creates the file `name` below `folder`, and has `write` fill it.
fn create(folder: &Path, name: &str, write: impl FnOnce(&mut Output<'_>) -> Result<()>) -> Result<()> {
    let path = &folder.join(name);
    let failed = |error| Error::io(path, &error);
    std::fs::create_dir_all(path.parent().unwrap_or(folder)).map_err(failed)?;
    let mut file = BufWriter::new(std::fs::File::create_new(path).map_err(failed)?);
    write(&mut Output { writer: &mut file, path })?;
    file.flush().map_err(failed)
}

/// Writes the weights of one folder as the shards of `index`. A tensor that the index does not name goes to the last
/// shard. Returns a new text for the index if its `weight_map` no longer matches the shards.
fn write_shards(weights: &[Named], metadata: &[Group], index: &Named, folder: &Path) -> Result<Option<String>> {
    let (index_name, index_slice) = index;
    let bytes = index_slice.read(&Region::whole(index_slice.shape()))?.into_bytes()?;
    let mut parsed: Value = serde_json::from_slice(&bytes).map_err(Error::invalid)?;
    let Ok(listed) = serde_json::from_value::<BTreeMap<String, String>>(parsed["weight_map"].clone()) else {
        fail!(Invalid, "{index_name} has no weight_map")
    };

    let last = listed.values().max().map_or(WEIGHTS, String::as_str);
    let mut shards = BTreeMap::<&str, Vec<Named>>::new();
    for (name, slice) in weights {
        let shard = listed.get(name).map_or(last, String::as_str);
        shards.entry(shard).or_default().push((name.clone(), slice.clone()));
    }
    for (shard, slices) in &shards {
        check_shard(shard)?;
        create(folder, shard, |out| super::write::write(slices, metadata, out))?;
    }

    let mut written = BTreeMap::new();
    for (shard, slices) in &shards {
        for (name, _) in slices {
            written.insert(name, shard);
        }
    }
    let weight_map = json!(written);
    if parsed["weight_map"] == weight_map {
        return Ok(None);
    }
    parsed["weight_map"] = weight_map;
    Ok(Some(format!("{parsed:#}\n")))
}

/// Groups the weights by the folder that they were imported from, and names each relative to that folder.
fn by_folder<'a>(weights: &'a [Named], groups: &[Group]) -> BTreeMap<&'a str, Vec<Named>> {
    let is_folder = |path: &&str| groups.iter().any(|(group, own)| group == path && own.contains_key(WEIGHTS_NOTE));
    let mut folders = BTreeMap::<&str, Vec<Named>>::new();
    for (name, slice) in weights {
        let folder = name.rmatch_indices('/').map(|(end, _)| &name[..end]).find(is_folder).unwrap_or_default();
        let inner = name[folder.len()..].trim_start_matches('/');
        folders.entry(folder).or_default().push((inner.to_owned(), slice.clone()));
    }
    folders
}

/// Writes a model into the folder `top`. `files` are the tensors that hold the bytes of the model's small files.
pub(crate) fn write(weights: &[Named], files: &[Named], groups: &[Group], top: &Path) -> Result<()> {
    let mut new_indices = BTreeMap::new();
    for (path, weights) in by_folder(weights, groups) {
        let group = groups.iter().find(|(group, _)| group == path);
        let attributes = group.map(|(_, attributes)| attributes.clone()).unwrap_or_default();
        let usual = format!("{WEIGHTS}{INDEX_ENDING}");
        let name = attributes.get(WEIGHTS_NOTE).and_then(Value::as_str).unwrap_or(&usual).to_owned();
        let metadata = [(String::new(), attributes)];
        let folder = top.join(safe_path(path));
        match files.iter().find(|(file, _)| name.ends_with(INDEX_ENDING) && *file == join(path, &name)) {
            Some(index) => {
                if let Some(text) = write_shards(&weights, &metadata, index, &folder)? {
                    new_indices.insert(&index.0, text);
                }
            }
            None => {
                let name = name.trim_end_matches(INDEX_ENDING);
                check_shard(name)?;
                create(&folder, name, |out| super::write::write(&weights, &metadata, out))?;
            }
        }
    }

    for (name, slice) in files {
        create(top, &safe_path(name), |out| match new_indices.get(name) {
            Some(text) => out.put(text),
            None => out.put_dense(slice),
        })?;
    }
    Ok(())
}
