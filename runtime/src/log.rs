//! Printing the events of `tracing`, for the command and for Python. A Rust program installs its own subscriber.

use ndlake_array::{Result, fail};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

const VARIABLE: &str = "NDLAKE_LOG";

/// Prints events on standard error, from the level that `NDLAKE_LOG` names on: `info` for retries, and `debug` for
/// each request too. Without the variable, it does nothing.
pub fn start_from_environment() -> Result<()> {
    let Some(value) = std::env::var_os(VARIABLE).filter(|value| !value.is_empty()) else { return Ok(()) };
    let Ok(level) = value.to_string_lossy().parse::<LevelFilter>() else {
        fail!(Invalid, "{VARIABLE} is {value:?}; set it to debug, info or off")
    };
    // No other library's events are shown, since those of HTTP clients and of the AWS SDK can hold keys.
    let targets = Targets::new().with_target("ndlake", level).with_target("object_store::client::retry", level);
    let printer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).with_ansi(false);
    // This fails if the log has been started before, as when Python runs the command.
    let _ = tracing_subscriber::registry().with(printer).with(targets).try_init();
    Ok(())
}
