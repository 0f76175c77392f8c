//! Reading a model's folder: the weights of each of its subfolders, and its small files.

use std::collections::{BTreeMap, BTreeSet};

use ndlake_core::{Attributes, DType, Error, LayoutChoice, Result, fail};

use super::read;
use crate::common::model::{FILE_NOTE, INDEX_ENDING, WEIGHTS, WEIGHTS_NOTE};
use crate::source::blob::Blob;
use crate::source::input::{Input, InputTensor, join};
use crate::source::raw::RawArray;

/// What Transformers, PEFT and Diffusers call their weights, in the order in which one is chosen.
const USUAL_WEIGHTS: [&str; 3] = [WEIGHTS, "adapter_model.safetensors", "diffusion_pytorch_model.safetensors"];
/// The prefixes of files that hold the same weights for other libraries. Beside safetensors, they are skipped without a
/// warning.
const COPIES: [&str; 7] = [
    "pytorch_model",
    "tf_model",
    "flax_model",
    "rust_model",
    "model.onnx",
    "adapter_model.bin",
    "diffusion_pytorch_model.bin",
];
/// The endings of the files that are kept as they are.
const KEPT: [&str; 9] = ["json", "txt", "md", "model", "spm", "tiktoken", "jinja", "py", "yaml"];

/// The files of one folder, by their names.
type Folder<'a> = BTreeMap<&'a str, &'a Blob>;

/// The name of the folder's weights or of their index; `None` if it has none, or several with no usual name.
fn choose_weights<'a>(folder: &Folder<'a>) -> Option<&'a str> {
    // Saving a model as one file leaves the index of an earlier save behind, so the file comes first.
    let usual = USUAL_WEIGHTS.into_iter().flat_map(|name| [name.to_owned(), format!("{name}{INDEX_ENDING}")]);
    let only = |ending: &str| match Vec::from_iter(folder.keys().filter(|name| name.ends_with(ending)))[..] {
        [only] => Some(*only),
        _ => None,
    };
    usual
        .filter_map(|name| folder.get_key_value(&*name).map(|(name, _)| *name))
        .next()
        .or_else(|| only(&format!(".safetensors{INDEX_ENDING}")))
        .or_else(|| only(".safetensors"))
}

/// Reads the weights called `chosen`, and returns them with the names of the files that held them.
fn open_weights(folder: &Folder<'_>, chosen: &str) -> Result<(Input, BTreeSet<String>)> {
    if !chosen.ends_with(INDEX_ENDING) {
        return Ok((read::open(folder[chosen])?, [chosen.to_owned()].into()));
    }
    let mut shards = BTreeSet::new();
    let weights = read::open_index(folder[chosen], |shard| {
        shards.insert(shard.to_owned());
        folder
            .get(shard)
            .map(|&blob| blob.clone())
            .ok_or_else(|| Error::bad_file(format_args!("the shard {shard:?} is missing")))
    })?;
    Ok((weights, shards))
}

/// Moves the weights of the file `chosen` into the group of their folder.
fn place_weights(weights: &mut Input, path: &str, chosen: &str) {
    for name in weights.tensors.iter_mut().filter_map(|tensor| tensor.name.as_mut()).chain(&mut weights.skipped) {
        *name = join(path, name);
    }
    weights.groups.push((String::new(), Attributes::from_iter([(WEIGHTS_NOTE.to_owned(), chosen.into())])));
    for (group, _) in &mut weights.groups {
        *group = path.to_owned();
    }
}

/// A file that is kept as it is, as a tensor of its bytes.
fn file_tensor(path: String, blob: &Blob) -> Result<InputTensor> {
    let mut file = InputTensor::dense(Some(path), RawArray::new(blob, 0, DType::UInt8, vec![blob.len])?)?;
    file.options.layout = LayoutChoice::Ftsf;
    file.options.attributes = Some(Attributes::from_iter([(FILE_NOTE.to_owned(), true.into())]));
    Ok(file)
}

/// Opens a model. `files` are all files in and below its folder, by their paths. Hidden files are ignored.
pub(crate) fn open(files: &BTreeMap<String, Blob>) -> Result<Input> {
    let mut folders = BTreeMap::<&str, Folder<'_>>::new();
    for (path, blob) in files.iter().filter(|(path, _)| !path.split('/').any(|part| part.starts_with('.'))) {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        folders.entry(folder).or_default().insert(name, blob);
    }
    if folders.values().all(|folder| choose_weights(folder).is_none()) {
        fail!(BadFile, "the folder is neither a Zarr store nor a safetensors model; name the files in it");
    }

    let mut input = Input::default();
    let mut skipped = Vec::new();
    for (path, mut folder) in folders {
        if let Some(chosen) = choose_weights(&folder) {
            let (mut weights, weight_files) =
                open_weights(&folder, chosen).map_err(|error| error.about(join(path, chosen).escape_debug()))?;
            place_weights(&mut weights, path, chosen);
            input.extend(weights);

            // What remains in the folder is either kept as a file, or skipped with a warning.
            let stale_index = format!("{chosen}{INDEX_ENDING}");
            let is_copy =
                |name: &str| !name.contains(".safetensors") && COPIES.iter().any(|start| name.starts_with(start));
            folder.retain(|name, _| {
                !weight_files.contains(*name) && *name != stale_index && (is_kept(name) || !is_copy(name))
            });
        }
        for (name, blob) in folder {
            if is_kept(name) {
                input.tensors.push(file_tensor(join(path, name), blob)?);
            } else {
                skipped.push(join(path, name));
            }
        }
    }
    input.warnings.extend(skipped.iter().map(|path| {
        format!("skipped {path:?}: a model keeps one set of safetensors in each folder, and its text files")
    }));
    Ok(input)
}

/// Whether a file of this name is stored with the model, such as its configuration or its tokenizer.
fn is_kept(name: &str) -> bool {
    name.rsplit_once('.').map_or(name == "LICENSE", |(_, ending)| KEPT.contains(&ending))
}
