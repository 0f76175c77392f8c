//! The one error type of the library.

use std::fmt;
use std::sync::Arc;

use crate::region::Region;
use crate::setting::Setting;

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Unless it is [`Error::OutcomeUnknown`] or [`Error::Unfinished`], a write has changed
/// nothing. Maintenance can always be run again.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument makes no sense, in a way that has no kind of its own.
    #[error("{0}")]
    Invalid(String),
    /// A file that was to be read is corrupt, or is in no format that ndlake reads. Other files may be sound.
    #[error("{0}")]
    BadFile(String),
    /// New cells do not fit the stored ones: their shape, dtype, labels or units differ. Convert them, or store them
    /// under another name.
    #[error("{0}")]
    Mismatch(String),
    /// A name is taken. Choose another, or remove what has it.
    #[error("{0}")]
    Exists(String),
    /// An SQL statement is wrong.
    #[error("{0}")]
    Query(String),
    /// The call is ambiguous or unsafe as it stands, and may be made again with a setting.
    #[error("{cause}")]
    #[non_exhaustive]
    NeedsSetting {
        /// What is in doubt, and what to do about it.
        cause: String,
        /// The setting that would let the call go on. A program can add how its own users spell it.
        setting: Setting,
    },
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
    #[error("there is no tensor {name:?} at version {version}{}", after_semicolon(.hint))]
    #[non_exhaustive]
    UnknownTensor {
        /// The name asked for.
        name: String,
        /// The version searched.
        version: u64,
        /// What may have been meant, such as the same name in another letter case.
        hint: Option<String>,
    },
    /// No version has this number, name or time.
    #[error("{0}")]
    UnknownVersion(String),
    /// The version existed, and has been expired.
    #[error("version {0} has expired")]
    Expired(u64),
    /// The version is kept, but this tensor has been expired in it.
    #[error("{name:?} has expired at version {version}, because old states of {expired:?} were given up")]
    #[non_exhaustive]
    ExpiredTensor {
        /// The tensor that was to be read.
        name: String,
        /// The version at which it was to be read.
        version: u64,
        /// The name that expiry was given: that of the tensor, or of a group around it.
        expired: String,
    },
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
        /// The operating system's own error, if it was one.
        #[source]
        cause: Option<Arc<std::io::Error>>,
    },
    /// The store failed at a moment when the commit may have landed.
    #[error("the outcome of the commit is unknown ({0}); check the log, or repeat it with the same idempotency key")]
    OutcomeUnknown(String),
    /// The hook given to `with_interrupt` asked to stop.
    #[error("interrupted")]
    Interrupted,
    /// A call of several commits failed after one that readers can see.
    #[error("{cause}; {done}")]
    #[non_exhaustive]
    Unfinished {
        /// What has been committed, and how to go on.
        done: String,
        /// Why the rest has not.
        #[source]
        cause: Box<Error>,
    },
}

/// What a caller can do about an [`Error`]. Each is an exception class in Python.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Class {
    /// Change the request.
    Invalid,
    /// Change the index.
    OutOfRange,
    /// Name another lake, tensor or version.
    NotFound,
    /// Do the work again.
    Conflict,
    /// Repair the lake.
    Damaged,
    /// See to the disk or the store.
    Storage,
    /// Look whether the commit has landed.
    OutcomeUnknown,
    /// Nothing: it was asked for.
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
    #[error("the range lies beyond the end of the file")]
    BeyondEnd,
    #[error("the disk is full")]
    Full,
    #[error("the reader has closed the pipe")]
    ClosedPipe,
    #[error("storage failed")]
    Other,
}

/// One place that two writers or two branches both changed.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conflict {
    /// The tensor's name.
    pub tensor: String,
    /// The chunk or the cell that both changed, or `None` if it concerns the tensor as a whole.
    pub region: Option<Region>,
    /// What happened.
    pub reason: String,
}

impl Conflict {
    /// A conflict over one chunk of a tensor, or over all of it.
    pub fn new(tensor: &str, region: Option<Region>, reason: &str) -> Self {
        Conflict { tensor: tensor.to_owned(), region, reason: reason.to_owned() }
    }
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

fn after_semicolon(text: &Option<String>) -> String {
    text.as_ref().map_or(String::new(), |text| format!("; {text}"))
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
    pub fn io(path: impl AsRef<std::path::Path>, error: &std::io::Error) -> Self {
        use std::io::ErrorKind as Kind;
        let fault = match error.kind() {
            Kind::NotFound => Fault::NotFound,
            Kind::AlreadyExists => Fault::AlreadyExists,
            Kind::PermissionDenied | Kind::ReadOnlyFilesystem => Fault::Denied,
            Kind::StorageFull | Kind::QuotaExceeded | Kind::FileTooLarge => Fault::Full,
            Kind::BrokenPipe => Fault::ClosedPipe,
            _ => Fault::Other,
        };
        let cause = error.raw_os_error().map_or_else(|| error.kind().into(), std::io::Error::from_raw_os_error);
        Error::Storage {
            fault,
            path: path.as_ref().display().to_string(),
            detail: error.to_string(),
            cause: Some(Arc::new(cause)),
        }
    }

    /// A failure of an object store, or of anything else that is not the operating system.
    pub fn storage(fault: Fault, path: impl Into<String>, detail: impl fmt::Display) -> Self {
        Error::Storage { fault, path: path.into(), detail: detail.to_string(), cause: None }
    }

    /// An [`Error::Invalid`] that has another library's message.
    pub fn invalid(cause: impl fmt::Display) -> Self {
        Error::Invalid(cause.to_string())
    }

    /// An [`Error::BadFile`] that has another library's message.
    pub fn bad_file(cause: impl fmt::Display) -> Self {
        Error::BadFile(cause.to_string())
    }

    /// An [`Error::NeedsSetting`].
    pub fn needs_setting(setting: Setting, cause: String) -> Self {
        Error::NeedsSetting { cause, setting }
    }

    /// An [`Error::NotALake`].
    pub fn not_a_lake(location: &str, reason: &str) -> Self {
        Error::NotALake { location: location.to_owned(), reason: reason.to_owned() }
    }

    /// An [`Error::UnknownTensor`].
    pub fn unknown_tensor(name: &str, version: u64) -> Self {
        Error::UnknownTensor { name: name.to_owned(), version, hint: None }
    }

    /// An [`Error::ExpiredTensor`].
    pub fn expired_tensor(name: &str, version: u64, expired: &str) -> Self {
        Error::ExpiredTensor { name: name.to_owned(), version, expired: expired.to_owned() }
    }

    /// Adds to an [`Error::UnknownTensor`] what may have been meant. Any other error stays as it is.
    pub fn with_hint(self, hint: Option<String>) -> Self {
        match self {
            Error::UnknownTensor { name, version, .. } => Error::UnknownTensor { name, version, hint },
            other => other,
        }
    }

    /// The setting with which the call may be made again, if there is one.
    pub fn setting(&self) -> Option<Setting> {
        match self {
            Error::NeedsSetting { setting, .. } => Some(*setting),
            Error::Unfinished { cause, .. } => cause.setting(),
            _ => None,
        }
    }

    /// Says what had been committed before this went wrong.
    pub fn after(self, done: String) -> Self {
        Error::Unfinished { done, cause: Box::new(self) }
    }

    /// The error of this library that another library has wrapped, however deeply.
    pub fn within(error: &(dyn std::error::Error + 'static)) -> Option<Self> {
        let io = error.downcast_ref::<std::io::Error>().or(error.downcast_ref::<Arc<std::io::Error>>().map(|io| &**io));
        // An I/O error's `source` skips the error that it holds.
        let inner = io.and_then(|io| Some(io.get_ref()? as _)).or(error.source());
        error.downcast_ref::<Error>().cloned().or_else(|| Error::within(inner?))
    }

    /// What a caller can do about it.
    pub fn class(&self) -> Class {
        match self {
            Error::Invalid(_)
            | Error::BadFile(_)
            | Error::Mismatch(_)
            | Error::Exists(_)
            | Error::Query(_)
            | Error::NeedsSetting { .. }
            | Error::Limit(_)
            | Error::Unsupported(_) => Class::Invalid,
            Error::OutOfRange(_) => Class::OutOfRange,
            Error::NotALake { .. }
            | Error::UnknownTensor { .. }
            | Error::UnknownVersion(_)
            | Error::Expired(_)
            | Error::ExpiredTensor { .. } => Class::NotFound,
            Error::Conflict(_) | Error::Stale(_) => Class::Conflict,
            Error::Damaged(_) => Class::Damaged,
            Error::Storage { .. } => Class::Storage,
            Error::OutcomeUnknown(_) => Class::OutcomeUnknown,
            Error::Interrupted => Class::Interrupted,
            Error::Unfinished { cause, .. } => cause.class(),
        }
    }

    /// Puts `subject`, such as a file or a tensor, in front of a message that lacks it.
    pub fn about(mut self, subject: impl fmt::Display) -> Self {
        if let Error::Invalid(text)
        | Error::BadFile(text)
        | Error::Mismatch(text)
        | Error::Exists(text)
        | Error::Query(text)
        | Error::NeedsSetting { cause: text, .. }
        | Error::OutOfRange(text)
        | Error::Limit(text)
        | Error::Damaged(text) = &mut self
        {
            let prefix = format!("{subject}: ");
            if !text.starts_with(&prefix) {
                text.insert_str(0, &prefix);
            }
        }
        self
    }

    /// Whether it is a storage failure of this kind.
    pub fn is(&self, wanted: Fault) -> bool {
        matches!(self, Error::Storage { fault, .. } if *fault == wanted)
    }
}

/// Reports a library's failure to decode stored bytes as damage.
pub fn damaged(cause: impl fmt::Display) -> Error {
    Error::Damaged(cause.to_string())
}

/// Returns early with a formatted error: `fail!(Limit, "...")` of that variant, or `fail!(needs setting, "...")`.
#[macro_export]
macro_rules! fail {
    (needs $setting:expr, $($text:tt)*) => {
        return Err($crate::Error::needs_setting($setting, format!($($text)*)))
    };
    ($variant:ident, $($text:tt)*) => {
        return Err($crate::Error::$variant(format!($($text)*)))
    };
}
