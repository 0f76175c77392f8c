//! What every kind of store has: files, and ways to put them.

#[derive(Debug, Clone)]
pub(crate) struct Object {
    pub path: String,
    pub size: u64,
    /// Microseconds since 1970.
    pub modified: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Put {
    /// Atomically, and only if the path is free.
    Create,
    /// Atomically, over whatever is there.
    Replace,
    /// Under a name that nobody else knows yet.
    Fresh,
}
