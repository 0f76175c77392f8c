//! Versions, and the ways to name one.

use std::collections::{HashMap, HashSet};
use std::fmt;

use chrono::{DateTime, NaiveDate, NaiveDateTime, Utc};
use ndlake_array::{Result, fail};

use super::tree::PageRef;

/// The default branch.
pub(crate) const MAIN: &str = "main";

/// One atomic change to any number of tensors.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
pub struct Version {
    /// 1, 2, 3, ... across the lake.
    pub number: u64,
    /// None for the first version, two for a merge. The first is on the same branch.
    pub parents: Vec<u64>,
    /// Later than that of every parent.
    pub time: DateTime<Utc>,
    /// Who made it.
    pub author: String,
    /// Why.
    pub message: String,
    /// How many tensors it added, changed or removed.
    pub tensors_changed: u64,
    /// The size of the data files that it added.
    pub bytes_added: u64,
    /// Whether only this stub is left.
    pub expired: bool,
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
    /// A number, tag or branch.
    pub fn parse(text: &str) -> At {
        text.parse().map_or_else(|_| At::Name(text.to_owned()), At::Version)
    }

    /// This line of history at a time such as `2025-01-31`, `2025-01-31 12:00` (both UTC) or RFC 3339.
    pub fn as_of(self, time: &str) -> Result<At> {
        let text = time.trim().trim_end_matches(" UTC").replacen(' ', "T", 1);
        let naive = |format| NaiveDateTime::parse_from_str(&text, format).ok();
        let midnight = || text.parse::<NaiveDate>().ok().and_then(|date| date.and_hms_opt(0, 0, 0));
        let local = || naive("%Y-%m-%dT%H:%M:%S%.f").or_else(|| naive("%Y-%m-%dT%H:%M")).or_else(midnight);
        match text.parse::<DateTime<Utc>>().ok().or_else(|| local().map(|time| time.and_utc())) {
            Some(time) => Ok(At::Time(time, Box::new(self))),
            None => fail!(
                Invalid,
                "cannot read the time {time:?}; write it like 2025-01-31, 2025-01-31 12:00:00 (UTC) or 2025-01-31T12:00:00+01:00"
            ),
        }
    }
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
    /// This version's number and those of all its ancestors. `all[i]` must be version `i + 1`.
    pub(crate) fn ancestry(&self, all: &[Version]) -> HashSet<u64> {
        let mut seen = HashSet::from([self.number]);
        for version in all.iter().take(self.number as usize).rev() {
            if seen.contains(&version.number) {
                seen.extend(&version.parents);
            }
        }
        seen
    }
}

/// Version `tip`, its first parent, and so on.
pub(crate) fn first_parents(all: &[Version], tip: u64) -> impl Iterator<Item = &Version> + Clone {
    let get = |number: u64| all.get((number as usize).wrapping_sub(1));
    std::iter::successors(get(tip), move |version| {
        get(*version.parents.first().filter(|&&parent| parent < version.number)?)
    })
}

/// The common ancestors of two versions from which no other one descends, newest first, given their ancestries.
pub(crate) fn merge_bases(all: &[Version], a: &HashSet<u64>, b: &HashSet<u64>) -> Vec<u64> {
    let common = || all.iter().rev().filter(|version| a.contains(&version.number) && b.contains(&version.number));
    let parents: HashSet<&u64> = common().flat_map(|version| &version.parents).collect();
    common().map(|version| version.number).filter(|number| !parents.contains(number)).collect()
}

/// The versions that are a merge base of some two of `tips`, in one pass over the history.
pub(crate) fn all_merge_bases(all: &[Version], tips: &[u64]) -> Vec<u64> {
    // A set has one bit for each tip.
    let union = |sets: &mut dyn Iterator<Item = &Vec<u64>>| {
        sets.fold(vec![0; tips.len().div_ceil(64)], |all, set| {
            all.iter().zip(set).map(|(a, b)| a | b).collect::<Vec<u64>>()
        })
    };
    let has = |set: &[u64], tip: usize| set[tip / 64] >> (tip % 64) & 1 == 1;
    // For each version, the tips that reach it through each of its children, or that stand on it.
    let mut ways: HashMap<u64, Vec<Vec<u64>>> = HashMap::new();
    for (index, &tip) in tips.iter().enumerate() {
        let mut own = vec![0; tips.len().div_ceil(64)];
        own[index / 64] = 1 << (index % 64);
        ways.entry(tip).or_default().push(own);
    }
    let mut bases = Vec::new();
    for version in all.iter().rev() {
        let Some(own) = ways.remove(&version.number) else { continue };
        let reached = union(&mut own.iter());
        // It is a base of two tips that share none of these ways.
        let misses_one = |tip| has(&reached, tip) && union(&mut own.iter().filter(|way| has(way, tip))) != reached;
        if !own.contains(&reached) && (0..tips.len()).any(misses_one) {
            bases.push(version.number);
        }
        version.parents.iter().for_each(|&parent| ways.entry(parent).or_default().push(reached.clone()));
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
        let tips: Vec<u64> = tips.iter().map(|tip| 1 + tip % all.len() as u64).collect();
        let lines: Vec<_> = tips.iter().map(|&tip| all[tip as usize - 1].ancestry(&all)).collect();
        let pairs = (0..tips.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
        let expected: HashSet<u64> = pairs.flat_map(|(a, b)| merge_bases(&all, &lines[a], &lines[b])).collect();
        assert_eq!(HashSet::from_iter(all_merge_bases(&all, &tips)), expected);
    }
}
