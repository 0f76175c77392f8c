//! Versions, and the ways to name one.

use std::fmt;

use chrono::{DateTime, NaiveDate, NaiveDateTime, Utc};
use ndlake_array::{Result, fail};

use super::ids::VersionNumber;
use super::tree::PageRef;

/// The default branch.
pub(crate) const MAIN: &str = "main";

/// One atomic change to any number of tensors.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
pub struct Version {
    /// 1, 2, 3, ... across the lake.
    pub number: u64,
    /// The versions that this one was made from: none for the first version, and two for a merge. The first parent is
    /// on the same branch.
    pub parents: Vec<u64>,
    /// When the version was made. It is later than the time of every parent.
    pub time: DateTime<Utc>,
    /// Who made the version.
    pub author: String,
    /// The commit message.
    pub message: String,
    /// How many tensors the version added, changed or removed.
    pub tensors_changed: u64,
    /// The size of the data files that the version added.
    pub bytes_added: u64,
    /// Whether the version has expired, so that its tensors can no longer be read.
    pub expired: bool,
    /// The root page of the version's catalog.
    #[serde(skip)]
    pub(crate) catalog: PageRef,
}

/// Which version to read.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum At {
    /// The head of `main`.
    #[default]
    Head,
    /// A version number.
    Version(u64),
    /// A tag, or the head of a branch.
    Name(String),
    /// The last version made at or before a time, on the line that leads to the inner version.
    Time(DateTime<Utc>, Box<At>),
}

impl At {
    /// Reads `text` as a version number if it is one, and otherwise as the name of a tag or branch.
    pub fn parse(text: &str) -> At {
        text.parse().map_or_else(|_| At::Name(text.to_owned()), At::Version)
    }

    /// The last version on this line of history at a time such as `2025-01-31`, `2025-01-31 12:00` (both UTC) or one
    /// in RFC 3339.
    pub fn as_of(self, time: &str) -> Result<At> {
        match parse_time(time) {
            Some(time) => Ok(At::Time(time, Box::new(self))),
            None => fail!(
                Invalid,
                "cannot read the time {time:?}; write it like 2025-01-31, 2025-01-31 12:00:00 (UTC) or 2025-01-31T12:00:00+01:00"
            ),
        }
    }
}

/// Parses a date, or a date with a time of day. Without an offset it is in UTC.
fn parse_time(time: &str) -> Option<DateTime<Utc>> {
    let text = time.trim().trim_end_matches(" UTC").replacen(' ', "T", 1);
    if let Ok(time) = text.parse::<DateTime<Utc>>() {
        return Some(time);
    }

    for format in ["%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%dT%H:%M"] {
        if let Ok(time) = NaiveDateTime::parse_from_str(&text, format) {
            return Some(time.and_utc());
        }
    }

    let midnight = text.parse::<NaiveDate>().ok()?.and_hms_opt(0, 0, 0)?;
    Some(midnight.and_utc())
}

impl From<u64> for At {
    fn from(number: u64) -> At {
        At::Version(number)
    }
}

impl From<&str> for At {
    fn from(text: &str) -> At {
        At::parse(text)
    }
}

impl fmt::Display for At {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            At::Head => f.write_str(MAIN),
            At::Version(number) => write!(f, "{number}"),
            At::Name(name) => f.write_str(name),
            At::Time(time, line) => write!(f, "{line} as of {time}"),
        }
    }
}

impl Version {
    /// The field `number`, in the type that this crate uses.
    pub(crate) fn id(&self) -> VersionNumber {
        VersionNumber(self.number)
    }

    /// The field `parents`, in the type that this crate uses.
    pub(crate) fn parent_ids(&self) -> impl Iterator<Item = VersionNumber> + '_ {
        self.parents.iter().copied().map(VersionNumber)
    }

    /// The version before this one on its branch.
    pub(crate) fn first_parent(&self) -> Option<VersionNumber> {
        self.parent_ids().next()
    }
}
