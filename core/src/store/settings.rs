//! What the clients of all clouds share: their retries, and how storage options combine with the environment.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use ndlake_array::{Error, Result};
use object_store::RetryConfig;

/// 5xx and broken connections are retried this much, and then reported.
pub(crate) fn retries() -> RetryConfig {
    RetryConfig { max_retries: 6, retry_timeout: Duration::from_secs(120), ..RetryConfig::default() }
}

pub(crate) fn bad_option(cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("cannot set up the object store: {cause}"))
}

/// What a setting of a cloud's client is about.
#[derive(PartialEq)]
pub(super) enum Topic {
    /// Credentials, or the choice to send none.
    Identity,
    Bucket,
    Other,
}

/// The settings of a client, to be applied in order: the variables that begin with `prefix`, and then `options`.
///
/// The URL alone names the bucket. If the options have any credentials, those in the environment are ignored,
/// since a client prefers some kinds of credentials to others, wherever they come from.
pub(super) fn gather<Key: FromStr<Err: std::fmt::Display>>(
    prefix: &str,
    options: &BTreeMap<String, String>,
    bucket: &str,
    topic: impl Fn(&Key) -> Topic,
) -> Result<Vec<(Key, String)>> {
    let mut given = Vec::new();
    for (name, value) in options {
        let key: Key = name.to_lowercase().parse().map_err(bad_option)?;
        if topic(&key) == Topic::Bucket && value != bucket {
            return Err(bad_option(format_args!("the option {name} says {value:?}, but the URL names {bucket:?}")));
        }
        given.push((key, value.clone()));
    }

    let has_identity = given.iter().any(|(key, _)| topic(key) == Topic::Identity);
    let variable = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        let key = name.to_str().filter(|name| name.starts_with(prefix))?.to_lowercase().parse().ok()?;
        Some((key, value.into_string().ok()?))
    };
    let applies = |(key, _): &(Key, String)| match topic(key) {
        Topic::Identity => !has_identity,
        Topic::Bucket => false,
        Topic::Other => true,
    };
    let from_environment = std::env::vars_os().filter_map(variable).filter(applies);
    Ok(from_environment.chain(given).collect())
}
