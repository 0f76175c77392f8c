//! Rules that say which versions to keep, and the table property in which a lake stores its own.

use std::collections::BTreeMap;
use std::time::Duration;

use ndlake_array::{Result, damaged, fail};
use serde::{Deserialize, Serialize};

use crate::delta::state::LogState;
use crate::handle::{Lake, change};
use crate::history::name::check_tensor;
use crate::metadata::attempt::Step;
use crate::metadata::records;
use crate::read::snapshot::Snapshot;

const PROPERTY: &str = "ndlake.retention";
/// Each rule costs every run of maintenance a look at the history.
const MAX_RULES: usize = 1000;

/// Which versions to keep of a lake, or which states of a tensor or a group. With both limits, one stays if either keeps
/// it. Tagged versions, the heads of branches and their merge bases always stay.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Retention {
    /// Keep this many of the newest on each branch, following first parents. For a tensor or a group, only the versions
    /// that changed it count.
    pub keep_last: Option<u64>,
    /// Keep those that were the newest at some time within this age. It is serialized in seconds.
    #[serde(serialize_with = "in_seconds")]
    pub older_than: Option<Duration>,
}

fn in_seconds<S: serde::Serializer>(age: &Option<Duration>, to: S) -> Result<S::Ok, S::Error> {
    age.map(|age| age.as_secs_f64()).serialize(to)
}

impl Retention {
    pub(super) fn check(&self) -> Result<()> {
        if self.keep_last == Some(0) || (self.keep_last.is_none() && self.older_than.is_none()) {
            fail!(Invalid, "say which versions to keep: at least the last one, or those younger than some age");
        }
        Ok(())
    }
}

/// By the name of a tensor or a group. The empty name is for whole versions.
pub(super) type Rules = BTreeMap<String, Retention>;

/// A rule as the property has it. One with a limit that this release does not know might keep more, so it is refused.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Stored {
    #[serde(skip_serializing_if = "Option::is_none")]
    keep_last: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    older_than_seconds: Option<f64>,
}

/// The name under which a rule for `name` is stored.
pub(super) fn rule_name(name: &str) -> Result<&str> {
    let trimmed = name.trim_matches('/');
    if !trimmed.is_empty() {
        check_tensor(trimmed)?;
    }
    Ok(trimmed)
}

pub(crate) fn stored_rules(state: &LogState) -> Result<Rules> {
    let text = state.setting(PROPERTY).unwrap_or("{}");
    let parse = || {
        let mut rules = Rules::new();
        for (name, stored) in serde_json::from_str::<BTreeMap<String, Stored>>(text).ok()? {
            let older_than = stored.older_than_seconds.map(Duration::try_from_secs_f64).transpose().ok()?;
            let rule = Retention { keep_last: stored.keep_last, older_than };
            rule.check().ok()?;
            rules.insert(rule_name(&name).ok()?.to_owned(), rule);
        }
        Some(rules)
    };
    parse().map_or_else(|| fail!(Unsupported, "cannot read the table property {PROPERTY} = {text:?}"), Ok)
}

/// Stores the rule for `name`, or with `None` removes it.
pub(crate) fn set_rule(lake: &Lake, name: &str, rule: Option<Retention>) -> Result<()> {
    let name = rule_name(name)?;
    rule.as_ref().map(Retention::check).transpose()?;
    // The version that the handle knows as the newest may have expired since.
    records::current_commit(&lake.table)?;
    if rule.is_some() && !name.is_empty() && !Snapshot::at(lake, &Default::default())?.has(name)? {
        lake.table.store.warn(format!("main has no tensor or group {name:?}; the rule applies once there is one"));
    }
    change(lake, "SET TBLPROPERTIES", |attempt| {
        let mut rules = stored_rules(&attempt.state)?;
        if rules.remove(name) == rule {
            return Ok(Step::Skip(()));
        }
        rules.extend(rule.map(|rule| (name.to_owned(), rule)));
        if rules.len() > MAX_RULES {
            fail!(Limit, "a lake can have {MAX_RULES} rules of retention; give one to a whole group");
        }
        let stored = |Retention { keep_last, older_than }| Stored {
            keep_last,
            older_than_seconds: older_than.map(|age| age.as_secs_f64()),
        };
        let rules = BTreeMap::from_iter(rules.into_iter().map(|(name, rule)| (name, stored(rule))));
        attempt.properties.push((PROPERTY, serde_json::to_string(&rules).map_err(damaged)?));
        Ok(Step::Commit(()))
    })
}
