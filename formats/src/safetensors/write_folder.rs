//! A model's folder, with its subfolders and the shards that each index names.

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

fn create(folder: &Path, name: &str, write: impl FnOnce(&mut Output<'_>) -> Result<()>) -> Result<()> {
    let path = &folder.join(name);
    let failed = |error| Error::io(path, &error);
    std::fs::create_dir_all(path.parent().unwrap_or(folder)).map_err(failed)?;
    let mut file = BufWriter::new(std::fs::File::create_new(path).map_err(failed)?);
    write(&mut Output { writer: &mut file, path }).and_then(|()| file.flush().map_err(failed))
}

/// Writes the weights of one folder as the shards of `index`. A tensor that it does not name goes to its last shard.
/// Returns the index anew if it no longer holds.
fn write_shards(weights: &[Named], metadata: &[Group], index: &Named, folder: &Path) -> Result<Option<String>> {
    let bytes = index.1.read(&Region::whole(index.1.shape()))?.into_bytes()?;
    let mut parsed: Value = serde_json::from_slice(&bytes).map_err(Error::invalid)?;
    let Ok(listed) = serde_json::from_value::<BTreeMap<String, String>>(parsed["weight_map"].clone()) else {
        fail!(Invalid, "{} has no weight_map", index.0)
    };
    let last = listed.values().max().map_or(WEIGHTS, String::as_str);
    let mut shards = BTreeMap::<&str, Vec<Named>>::new();
    for own in weights {
        shards.entry(listed.get(&own.0).map_or(last, String::as_str)).or_default().push(own.clone());
    }
    for (shard, slices) in &shards {
        check_shard(shard).and_then(|()| create(folder, shard, |out| super::write::write(slices, metadata, out)))?;
    }
    let map = json!(BTreeMap::from_iter(
        shards.iter().flat_map(|(shard, slices)| slices.iter().map(move |own| (&own.0, shard)))
    ));
    let is_outdated = std::mem::replace(&mut parsed["weight_map"], map.clone()) != map;
    Ok(is_outdated.then(|| format!("{parsed:#}\n")))
}

/// The weights by the folder that they came from, each under its name in there.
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

pub(crate) fn write(weights: &[Named], files: &[Named], groups: &[Group], top: &Path) -> Result<()> {
    let mut new_indices = BTreeMap::new();
    for (path, weights) in by_folder(weights, groups) {
        let attributes = groups.iter().find(|group| group.0 == path).map(|group| group.1.clone()).unwrap_or_default();
        let usual = format!("{WEIGHTS}{INDEX_ENDING}");
        let name = attributes.get(WEIGHTS_NOTE).and_then(Value::as_str).unwrap_or(&usual).to_owned();
        let metadata = [(String::new(), attributes)];
        let folder = top.join(safe_path(path));
        match files.iter().find(|file| name.ends_with(INDEX_ENDING) && file.0 == join(path, &name)) {
            Some(index) => {
                let rewritten = write_shards(&weights, &metadata, index, &folder)?;
                new_indices.extend(rewritten.map(|text| (&index.0, text)));
            }
            None => {
                let name = name.trim_end_matches(INDEX_ENDING);
                check_shard(name)?;
                create(&folder, name, |out| super::write::write(&weights, &metadata, out))?;
            }
        }
    }
    files.iter().try_for_each(|(name, slice)| {
        create(top, &safe_path(name), |out| match new_indices.get(name) {
            Some(text) => out.put(text),
            None => out.put_dense(slice),
        })
    })
}
