//! Attributes, and the notes that the lake and its adapters keep among them.

/// JSON attributes of a tensor or group.
pub type Attributes = serde_json::Map<String, serde_json::Value>;

/// How the key of a note begins.
pub(crate) const NOTE_PREFIX: &str = "_ndlake:";

/// The kind of sparse array that Python wrote a tensor from. It does not hold for dense cells that replace those.
pub(crate) const SPARSE_KIND: &str = "_ndlake:sparse";

/// `new`, with the notes of `old` that it does not have itself.
pub(crate) fn with_notes_of(old: &Attributes, mut new: Attributes) -> Attributes {
    for (key, note) in old.iter().filter(|(key, _)| key.starts_with(NOTE_PREFIX)) {
        new.entry(key).or_insert_with(|| note.clone());
    }
    new
}
