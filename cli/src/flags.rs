//! How the command spells the settings that the library's errors and warnings recommend.

use std::collections::BTreeSet;

use ndlake_core::{Error, Setting};

/// The flag for a setting, if the command has one.
fn flag(setting: Setting) -> Option<&'static str> {
    Some(match setting {
        Setting::AllowLinks => "--allow-links PREFIX",
        Setting::Copied => "--copied",
        Setting::Materialize => "ndlake compact --materialize",
        Setting::Replace => "--force",
        Setting::Prefix => "--prefix",
        Setting::Combine => "--append or --stack",
        Setting::Position => "--at",
        Setting::Shape => "--update or --shape",
        Setting::Dtype => "--dtype float64",
        Setting::IndexBase => "--index-base 0",
        Setting::Coordinates => "--coordinates or --coordinates=false",
        Setting::Header => "--header",
        Setting::DecimalComma => "--decimal-comma",
        Setting::FollowLinks => "--follow-links",
        _ => return None,
    })
}

/// The message of an error, with the flag that would avoid it.
pub fn explained(error: &Error) -> String {
    match error.setting().and_then(flag) {
        Some(flag) => format!("{error} (use {flag})"),
        None => error.to_string(),
    }
}

/// Appends to the last warning a line that names the flags for `settings`, which the warnings recommend.
pub fn with_flags(mut warnings: Vec<String>, settings: &BTreeSet<Setting>) -> Vec<String> {
    let flags = Vec::from_iter(settings.iter().copied().filter_map(flag));
    if !flags.is_empty()
        && let Some(last) = warnings.last_mut()
    {
        last.push_str(&format!("\nsee {}", flags.join("; ")));
    }
    warnings
}
