//! How the command spells the settings that the library's errors and warnings recommend.

use std::collections::BTreeSet;

use ndlake_core::{Error, Setting};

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
        _ => return None,
    })
}

/// The message of an error, with the flag that it asks for.
pub fn explained(error: &Error) -> String {
    match error.setting().and_then(flag) {
        Some(flag) => format!("{error} (use {flag})"),
        None => error.to_string(),
    }
}

/// Adds to the last of `warnings` the flags that would settle them.
pub fn with_flags(mut warnings: Vec<String>, settings: &BTreeSet<Setting>) -> Vec<String> {
    let flags = Vec::from_iter(settings.iter().copied().filter_map(flag));
    if let Some(last) = warnings.last_mut().filter(|_| !flags.is_empty()) {
        last.push_str(&format!("\nsee {}", flags.join("; ")));
    }
    warnings
}
