//! Attributes, and the *notes* among them: keys under which the lake and its adapters keep what only they need.

/// The attributes of a tensor or a group: a JSON object of metadata, such as units.
pub type Attributes = serde_json::Map<String, serde_json::Value>;

/// How the key of a note begins.
pub(crate) const NOTE_PREFIX: &str = "_ndlake:";

/// The note that says which kind of sparse array Python wrote a tensor from. A dense write drops it.
pub(crate) const SPARSE_KIND: &str = "_ndlake:sparse";

/// `new`, with the notes of `old` that it does not have itself.
pub(crate) fn with_notes_of(old: &Attributes, mut new: Attributes) -> Attributes {
    for (key, note) in old.iter().filter(|(key, _)| key.starts_with(NOTE_PREFIX)) {
        new.entry(key).or_insert_with(|| note.clone());
    }
    new
}
