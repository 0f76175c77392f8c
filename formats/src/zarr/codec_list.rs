//! Reading the list of codecs in an array's metadata, in either version of Zarr.

use serde_json::Value;

/// The name of a codec of either version, without the prefix `numcodecs.`.
pub(crate) fn codec_name(codec: &Value) -> &str {
    codec["id"]
        .as_str()
        .or(codec["name"].as_str())
        .or(codec.as_str())
        .unwrap_or_default()
        .trim_start_matches("numcodecs.")
}

/// The codecs in an array's metadata of either version, in the order of writing.
pub(crate) fn codecs(metadata: &Value) -> Vec<Value> {
    let listed = ["codecs", "filters"].into_iter().filter_map(|key| metadata[key].as_array()).flatten();
    listed.chain(metadata.get("compressor")).filter(|codec| !codec.is_null()).cloned().collect()
}

/// `codecs`, and at any depth those that a shard lists for its inner chunks.
pub(crate) fn with_inner(mut codecs: Vec<Value>) -> Vec<Value> {
    let mut next = 0;
    while let Some(codec) = codecs.get(next) {
        let inner = codec["configuration"]["codecs"].as_array().cloned().unwrap_or_default();
        codecs.extend(inner);
        next += 1;
    }
    codecs
}

/// Whether a codec of version 3 stores numbers with their highest byte first.
pub(crate) fn is_big_endian(codec: &Value) -> bool {
    codec["configuration"]["endian"] == "big"
}
