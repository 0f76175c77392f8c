//! Versions, the ways to name one, and searches of their ancestry.
//!
//! A *tip* is the newest version of a branch. A parameter `all` is the whole history, in which `all[i]` is version
//! `i + 1`.

use std::collections::{HashMap, HashSet};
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

    /// This version's number and those of all its ancestors. `all[i]` must be version `i + 1`.
    pub(crate) fn ancestry(&self, all: &[Version]) -> HashSet<VersionNumber> {
        let mut seen = HashSet::from([self.id()]);
        for version in all.iter().take(self.number as usize).rev() {
            if seen.contains(&version.id()) {
                seen.extend(version.parent_ids());
            }
        }
        seen
    }
}

/// Version `tip`, its first parent, and so on.
pub(crate) fn first_parents(all: &[Version], tip: VersionNumber) -> impl Iterator<Item = &Version> + Clone {
    let get = |number: VersionNumber| all.get(number.index());
    std::iter::successors(get(tip), move |version| {
        let parent = version.first_parent().filter(|&parent| parent < version.id())?;
        get(parent)
    })
}

/// The merge bases of two versions whose ancestries are `a` and `b`, newest first. A merge base is a common ancestor
/// from which no other common ancestor descends.
pub(crate) fn merge_bases(
    all: &[Version],
    a: &HashSet<VersionNumber>,
    b: &HashSet<VersionNumber>,
) -> Vec<VersionNumber> {
    let common = || all.iter().rev().filter(|version| a.contains(&version.id()) && b.contains(&version.id()));
    let parents: HashSet<VersionNumber> = common().flat_map(Version::parent_ids).collect();
    common().map(Version::id).filter(|number| !parents.contains(number)).collect()
}

/// A set of tips, with one bit for each index into the list of tips.
#[derive(Clone, PartialEq)]
struct TipSet(Vec<u64>);

impl TipSet {
    fn empty(tip_count: usize) -> Self {
        TipSet(vec![0; tip_count.div_ceil(64)])
    }

    fn union<'a>(tip_count: usize, sets: impl Iterator<Item = &'a TipSet>) -> Self {
        let mut all = TipSet::empty(tip_count);
        for set in sets {
            for (bits, more) in all.0.iter_mut().zip(&set.0) {
                *bits |= *more;
            }
        }
        all
    }

    fn insert(&mut self, tip: usize) {
        self.0[tip / 64] |= 1 << (tip % 64);
    }

    fn contains(&self, tip: usize) -> bool {
        self.0[tip / 64] >> (tip % 64) & 1 == 1
    }
}

/// The versions that are a merge base of some two of `tips`, found in one pass over the history.
pub(crate) fn all_merge_bases(all: &[Version], tips: &[VersionNumber]) -> Vec<VersionNumber> {
    // A route to a version is a child of it, or a tip that is the version itself. Each has the tips that arrive by it.
    let mut routes_to: HashMap<VersionNumber, Vec<TipSet>> = HashMap::new();
    for (index, &tip) in tips.iter().enumerate() {
        let mut route = TipSet::empty(tips.len());
        route.insert(index);
        routes_to.entry(tip).or_default().push(route);
    }

    let mut bases = Vec::new();
    for version in all.iter().rev() {
        let Some(routes) = routes_to.remove(&version.id()) else { continue };
        let arrived = TipSet::union(tips.len(), routes.iter());

        // The version is a merge base of two tips that both arrive here but share no route.
        let misses_another_tip = |tip: usize| {
            let own_routes = routes.iter().filter(|route| route.contains(tip));
            arrived.contains(tip) && TipSet::union(tips.len(), own_routes) != arrived
        };
        if !routes.contains(&arrived) && (0..tips.len()).any(misses_another_tip) {
            bases.push(version.id());
        }

        for parent in version.parent_ids() {
            routes_to.entry(parent).or_default().push(arrived.clone());
        }
    }
    bases
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::mutation::seeded(200))]
    #[test]
    fn the_bases_of_all_tips_are_those_of_each_pair(parents in proptest::collection::vec(proptest::collection::vec(0..99u64, 1..3), 1..25), tips in proptest::collection::vec(0..99u64, 0..7)) {
        let version = |(number, parents): (u64, Vec<u64>)| Version {
            number, parents: parents.iter().filter(|_| number > 1).map(|parent| 1 + parent % (number - 1)).collect(), time: DateTime::default(),
            author: String::new(), message: String::new(), tensors_changed: 0, bytes_added: 0, expired: false, catalog: PageRef::default(),
        };
        let all: Vec<Version> = (1..).zip(parents).map(version).collect();
        let tips: Vec<VersionNumber> = tips.iter().map(|tip| VersionNumber(1 + tip % all.len() as u64)).collect();
        let lines: Vec<_> = tips.iter().map(|&tip| all[tip.index()].ancestry(&all)).collect();
        let pairs = (0..tips.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
        let expected: HashSet<VersionNumber> = pairs.flat_map(|(a, b)| merge_bases(&all, &lines[a], &lines[b])).collect();
        assert_eq!(HashSet::from_iter(all_merge_bases(&all, &tips)), expected);
    }
}
