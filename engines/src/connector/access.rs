//! Options, and the handles through which a process reaches a lake.
//!
//! A handle has caches and a memory budget. Each task has one to itself, and leaves it to a later task when it ends.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Deref;

use ndlake_core::{At, Error, Lake, Options, Result, Snapshot, fail};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::options::Settings;

/// The memory budget of each task.
const TASK_BUDGET: usize = 128 << 20;

const OF_CATALOGS: &[&str] = &["location", "branch", "partitionBytes", "allowLinks"];
pub(super) const OF_READS: &[&str] = &[
    "branch",
    "version",
    "versionAsOf",
    "timestampAsOf",
    "changesSince",
    "variables",
    "slice",
    "rows",
    "partitionBytes",
    "maxVersionsPerTrigger",
    "allowLinks",
];
pub(super) const OF_WRITES: &[&str] = &[
    "branch",
    "message",
    "idempotencyKey",
    "index",
    "shape",
    "chunks",
    "layout",
    "dtype",
    "codec",
    "tolerance",
    "allowLinks",
];

type Texts = BTreeMap<String, String>;

/// Reads a request from Java. The error has no part of it, since it may hold secrets.
pub(super) fn parsed<T: DeserializeOwned>(request: &str) -> Result<T> {
    serde_json::from_str(request).map_err(|error| {
        Error::Invalid(format!("the connector's request cannot be read at its byte {}", error.column()))
    })
}

/// An option's name as [`Settings`] has it.
fn key_of(name: &str) -> String {
    name.to_lowercase().replace('_', "")
}

fn check_name(name: &str, known: &[&str]) -> Result<()> {
    let likeness =
        |other: &&&str| (100.0 * strsim::normalized_damerau_levenshtein(&key_of(name), &key_of(other))) as u32;
    match known.iter().max_by_key(likeness) {
        Some(same) if key_of(same) == key_of(name) => Ok(()),
        Some(alike) if likeness(&alike) >= 60 => {
            fail!(Invalid, "there is no option {name:?} here; did you mean {alike}?")
        }
        _ => fail!(Invalid, "there is no option {name:?} here; there are {}", known.join(", ")),
    }
}

/// A lake and options as the user has given them.
#[derive(Clone, Deserialize)]
pub(super) struct Given {
    location: String,
    catalog: Texts,
    options: Texts,
}

/// All that it takes to open a lake.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Access {
    location: String,
    storage: Texts,
    links: Option<String>,
}

impl Given {
    /// Whether the read or the write itself has an option.
    pub fn has_option(&self, key: &str) -> bool {
        self.options.keys().any(|name| key_of(name) == key)
    }

    /// Checks the options against the names `known`, and parts those for the storage from the others.
    pub fn sorted_out(&self, known: &[&str]) -> Result<(Access, Settings)> {
        let mut storage = Texts::new();
        let mut settings = Texts::new();
        for (given, known) in [(&self.catalog, OF_CATALOGS), (&self.options, known)] {
            for (name, value) in given {
                let lower = name.to_lowercase();
                // Spark hides the value of any option that has the word "secret" in its name.
                match lower.strip_prefix("storage.").or(lower.strip_prefix("secret.")) {
                    Some(own) if key_of(own) == "allowlinks" => settings.insert(key_of(own), value.clone()),
                    Some(own) => storage.insert(own.to_owned(), value.clone()),
                    None => check_name(name, known).map(|()| settings.insert(key_of(name), value.clone()))?,
                };
            }
        }

        // The executors have other working folders.
        let location = match ndlake_core::local_path(&self.location)? {
            Some(path) => std::path::absolute(&path).map_err(|error| Error::io(&path, &error))?.display().to_string(),
            None => self.location.clone(),
        };
        Ok((Access { location, storage, links: settings.remove("allowlinks") }, Settings(settings)))
    }
}

/// The option `allowLinks` as JSON.
#[derive(Deserialize)]
#[serde(untagged)]
enum Links {
    Prefixes(Vec<String>),
    WithStorage(BTreeMap<String, Option<Texts>>),
}

/// The handles that no task has now, from the least recently used on.
static IDLE: Mutex<VecDeque<(Access, Lake)>> = Mutex::new(VecDeque::new());

/// A handle that becomes idle when it is dropped.
pub(super) struct Borrowed(Access, Lake);

impl Deref for Borrowed {
    type Target = Lake;

    fn deref(&self) -> &Lake {
        &self.1
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        let most = std::thread::available_parallelism().map_or(1, usize::from) + 1;
        let mut idle = IDLE.lock();
        idle.push_back((self.0.clone(), self.1.clone()));
        let oldest = (idle.len() > most).then(|| idle.pop_front());
        // Dropping a handle may wait for its checkpoint.
        drop(idle);
        drop(oldest);
    }
}

impl Access {
    fn options(&self) -> Result<Options> {
        let mut options = Options::default();
        options.conventions = ndlake_dataset::CF;
        options.memory_budget = TASK_BUDGET;
        options.storage = self.storage.clone();
        match self.links.as_deref().map(|links| (links, serde_json::from_str(links))) {
            None | Some(("", _)) => {}
            Some((_, Ok(Links::Prefixes(prefixes)))) => options.allow_links = prefixes,
            Some((_, Ok(Links::WithStorage(prefixes)))) => {
                options.allow_links = prefixes.keys().cloned().collect();
                options.link_storage = prefixes.into_iter().filter_map(|(prefix, own)| Some((prefix, own?))).collect();
            }
            Some((links, _)) if links.starts_with(['[', '{']) => {
                fail!(Invalid, "the option allowLinks is one prefix, or a JSON list of them")
            }
            Some((prefix, _)) => options.allow_links = vec![prefix.to_owned()],
        }
        Ok(options)
    }

    fn open(&self) -> Result<Borrowed> {
        Ok(Borrowed(self.clone(), Lake::open_with(&self.location, self.options()?)?))
    }

    /// An idle handle, if `suits` holds for it. One may have outlived its lake, and is then dropped.
    fn idle(&self, suits: impl Fn(&Lake) -> bool) -> Option<Borrowed> {
        let (access, lake) = {
            let mut all = IDLE.lock();
            let position = all.iter().rposition(|(access, _)| access == self)?;
            all.remove(position)?
        };
        suits(&lake).then(|| Borrowed(access, lake))
    }

    /// A handle that has seen every commit so far.
    pub fn newest(&self) -> Result<Borrowed> {
        self.idle(|lake| lake.refresh().is_ok()).map_or_else(|| self.open(), Ok)
    }

    /// A handle that has seen the history for which `mark` was made.
    pub fn continuing(&self, mark: &str) -> Result<Borrowed> {
        if let Some(lake) = self.idle(|lake| lake.continues(mark).unwrap_or(false)) {
            return Ok(lake);
        }
        let lake = self.open()?;
        if !lake.continues(mark)? {
            fail!(Stale, "{:?} is another lake than the one that the query began with", self.location);
        }
        Ok(lake)
    }
}

/// A lake at one version.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Pin {
    pub access: Access,
    pub mark: String,
    /// 0 in a lake without versions.
    pub version: u64,
    /// If only changes are read, the version since which they count. 0 is the empty lake.
    pub since: Option<u64>,
}

/// The number of a version, a tag or a branch, where 0 stands for the empty lake.
fn number_of(lake: &Lake, at: &str) -> Result<u64> {
    match At::parse(at.trim()) {
        // Such a version may have expired.
        At::Version(number) if number == 0 || lake.count_versions()?.all >= number => Ok(number),
        at => Ok(lake.at(at)?.version().number),
    }
}

impl Pin {
    /// Settles the versions that the options of a read ask for. `timestampAsOf` must have its zone.
    pub fn new(given: &Given) -> Result<Pin> {
        let (access, settings) = given.sorted_out(OF_READS)?;
        let lake = access.newest()?;
        let mut since = settings.text("changessince").map(|at| number_of(&lake, at)).transpose()?;
        let branch = At::Name(settings.branch().to_owned());
        let version = match ["version", "versionasof", "timestampasof"].map(|name| settings.text(name)) {
            [None, None, None] if !lake.exists() => 0,
            [None, None, None] => lake.at(branch)?.version().number,
            [None, None, Some(time)] => lake.at(branch.as_of(time)?)?.version().number,
            [Some(at), None, None] | [None, Some(at), None] => match (lake.at(at.trim()), at.split_once("..")) {
                (Err(_), Some((old, new))) if since.is_none() => {
                    since = Some(number_of(&lake, old)?);
                    lake.at(new.trim())?.version().number
                }
                (found, _) => found?.version().number,
            },
            _ => fail!(Invalid, "give only one of the options version, versionAsOf and timestampAsOf"),
        };
        Ok(Pin { mark: lake.mark(), access, version, since })
    }

    pub fn lake(&self) -> Result<Borrowed> {
        self.access.continuing(&self.mark)
    }
}

/// The snapshot of a version; `None` for the version 0.
pub(super) fn snapshot_at(lake: &Lake, version: u64) -> Result<Option<Snapshot>> {
    (version > 0).then(|| lake.at(version).or_else(|_| lake.refresh().and_then(|()| lake.at(version)))).transpose()
}
