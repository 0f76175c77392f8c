//! The one error type of the library.

use std::fmt;

use crate::tensor::Region;

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Unless it is [`Error::OutcomeUnknown`], a write has changed nothing.
/// Maintenance keeps the steps that it has finished, and can be run again.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or an input file makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// An index or a region lies outside a tensor.
    #[error("{0}")]
    OutOfRange(String),
    /// A stated limit would be exceeded.
    #[error("{0}")]
    Limit(String),
    /// The location holds no lake.
    #[error("{location} is not a lake: {reason}")]
    #[non_exhaustive]
    NotALake {
        /// The path or URL.
        location: String,
        /// What was found there.
        reason: String,
    },
    /// No tensor has this name.
    #[error("there is no tensor {name:?} at version {version}")]
    #[non_exhaustive]
    UnknownTensor {
        /// The name asked for.
        name: String,
        /// The version searched.
        version: u64,
    },
    /// No version has this number, name or time.
    #[error("{0}")]
    UnknownVersion(String),
    /// The version existed, and has been expired.
    #[error("version {0} has expired")]
    Expired(u64),
    /// The lake or the store needs something that this release cannot do.
    #[error("{0}")]
    Unsupported(String),
    /// Stored data is missing or corrupt.
    #[error("damaged lake: {0}")]
    Damaged(String),
    /// Someone else changed the same cells.
    #[error("conflict: {}", list_conflicts(.0))]
    Conflict(Vec<Conflict>),
    /// Maintenance removed something that the write depends on. Repeating the write is safe.
    #[error("{0}; nothing was committed, so repeat the operation")]
    Stale(String),
    /// The disk or object store failed.
    #[error("{fault} ({path}): {detail}")]
    #[non_exhaustive]
    Storage {
        /// The kind of failure.
        fault: Fault,
        /// The file or object.
        path: String,
        /// What the store said, without secrets.
        detail: String,
    },
    /// The store failed at a moment when the commit may have landed.
    #[error("the outcome of the commit is unknown ({0}); check the log, or repeat it with the same idempotency key")]
    OutcomeUnknown(String),
    /// The hook given to [`with_interrupt`](crate::with_interrupt) asked to stop.
    #[error("interrupted")]
    Interrupted,
}

/// The kinds of storage failure.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Fault {
    #[error("file not found")]
    NotFound,
    #[error("file already exists")]
    AlreadyExists,
    #[error("access denied")]
    Denied,
    #[error("the bucket does not exist")]
    NoBucket,
    #[error("no credentials")]
    NoCredentials,
    #[error("the disk is full")]
    Full,
    #[error("storage failed")]
    Other,
}

/// One place that two writers or two branches both changed.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conflict {
    /// The tensor's name.
    pub tensor: String,
    /// The chunk that both changed, or `None` if it concerns the tensor as a whole.
    pub region: Option<Region>,
    /// What happened.
    pub reason: String,
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tensor {:?}", self.tensor)?;
        if let Some(region) = &self.region {
            write!(f, " {region}")?;
        }
        write!(f, ": {}", self.reason)
    }
}

fn list_conflicts(conflicts: &[Conflict]) -> String {
    const SHOWN: usize = 10;
    let mut parts: Vec<String> = conflicts.iter().take(SHOWN).map(Conflict::to_string).collect();
    if conflicts.len() > SHOWN {
        parts.push(format!("and {} more", conflicts.len() - SHOWN));
    }
    parts.join("; ")
}

impl Error {
    /// Classifies an operating-system error about `path`.
    #[doc(hidden)]
    pub fn io(path: impl AsRef<std::path::Path>, error: &std::io::Error) -> Self {
        use std::io::ErrorKind as Kind;
        let fault = match error.kind() {
            Kind::NotFound => Fault::NotFound,
            Kind::AlreadyExists => Fault::AlreadyExists,
            Kind::PermissionDenied | Kind::ReadOnlyFilesystem => Fault::Denied,
            Kind::StorageFull | Kind::QuotaExceeded => Fault::Full,
            _ => Fault::Other,
        };
        Error::Storage { fault, path: path.as_ref().display().to_string(), detail: error.to_string() }
    }

    /// Puts `subject`, such as a file or a tensor, in front of a message that lacks it.
    #[doc(hidden)]
    pub fn about(self, subject: impl fmt::Display) -> Self {
        match self {
            Error::Invalid(text) => Error::Invalid(format!("{subject}: {text}")),
            Error::OutOfRange(text) => Error::OutOfRange(format!("{subject}: {text}")),
            Error::Limit(text) => Error::Limit(format!("{subject}: {text}")),
            Error::Damaged(text) => Error::Damaged(format!("{subject}: {text}")),
            other => other,
        }
    }

    pub(crate) fn is(&self, wanted: Fault) -> bool {
        matches!(self, Error::Storage { fault, .. } if *fault == wanted)
    }
}

/// Reports a library's failure to decode stored bytes as damage.
pub(crate) fn damaged(cause: impl fmt::Display) -> Error {
    Error::Damaged(cause.to_string())
}

/// Returns early with a formatted error of the named variant.
#[macro_export]
#[doc(hidden)]
macro_rules! fail {
    ($variant:ident, $($text:tt)*) => {
        return Err($crate::Error::$variant(format!($($text)*)))
    };
}
