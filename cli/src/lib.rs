//! The `ndlake` command. It is a library only so that the Python package can carry it too.

#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod args;
mod cells;
mod commands;
mod commit;
mod context;
mod flags;
mod print;
mod results;
mod units;

use std::ffi::OsString;

use clap::{CommandFactory, Parser};
use ndlake_core::{Error, Fault};

use crate::commands::Command;
use crate::context::{Context, Globals};

/// The system's allocator returns chunk-sized buffers to the kernel, and then pays a page fault for every 4 KiB of the
/// next one. The allocator is set in the library, not in `main.rs`, so that the Python module uses it too.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Versioned dense and sparse tensors in a Delta Lake table.
///
/// LAKE is a folder or an s3://, gs:// or az:// URL. The first write creates it.
#[derive(Parser)]
#[command(
    name = "ndlake",
    bin_name = "ndlake",
    version,
    after_help = "Examples:
  ndlake demo
  ndlake write ./lake temps temps.npy --dims t,y,x
  ndlake slice ./lake temps '0,::2,-1' --version 1
  ndlake sql ./lake 'SELECT t, avg(value) FROM temps GROUP BY t'"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    globals: Globals,
}

/// Runs the command line, and returns the exit status: 0, 1 for a failure, 2 for wrong usage.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let Cli { command, globals } = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(usage) => return usage.print().map_or(1, |()| usage.exit_code() as u8),
    };
    silence_panics();

    let context = Context::new(globals);
    let work = std::panic::AssertUnwindSafe(|| {
        ndlake_runtime::log::start_from_environment()?;
        context.interruptible(|| command.run(&context, Cli::command))
    });
    let result = std::panic::catch_unwind(work).unwrap_or_else(|_| {
        Err(Error::Invalid("ndlake has a bug; run it again with NDLAKE_DEBUG=1 and report what that prints".into()))
    });

    let status = match result {
        Ok(()) => 0,
        // The program that reads our output, such as `head`, wants no more of it.
        Err(error) if error.is(Fault::ClosedPipe) => 0,
        Err(error) => {
            report_failure(&context, &error);
            1
        }
    };
    context.finish();
    status
}

/// Hides panic messages unless `NDLAKE_DEBUG` is set. Some dependencies panic on a corrupt file, and those panics are
/// caught and reported as ordinary errors.
fn silence_panics() {
    let previous_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        if std::env::var_os("NDLAKE_DEBUG").is_some() {
            previous_hook(info);
        }
    }));
}

/// Prints the error, and makes sure that the user learns of any commit that came before it.
fn report_failure(context: &Context, error: &Error) {
    let mut message = flags::explained(error);
    let mentions_commit = matches!(error, Error::Unfinished { .. } | Error::OutcomeUnknown(_));
    if context.has_committed() && !mentions_commit {
        message.push_str("; a change had been committed by then, which the log shows");
    }
    context.warn("error", &message);
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;
    use clap::builder::StyledStr;

    use super::Cli;

    fn is_blank(help: Option<&StyledStr>) -> bool {
        help.is_none_or(|text| text.to_string().trim().is_empty())
    }

    /// Names the commands and arguments without help, in `command` and all its subcommands.
    fn without_help(command: &clap::Command, path: &str) -> Vec<String> {
        let mut missing = Vec::new();
        if is_blank(command.get_about()) {
            missing.push(path.to_owned());
        }
        for argument in command.get_arguments() {
            if is_blank(argument.get_help()) {
                missing.push(format!("{path}: {}", argument.get_id()));
            }
        }
        for subcommand in command.get_subcommands() {
            missing.extend(without_help(subcommand, &format!("{path} {}", subcommand.get_name())));
        }
        missing
    }

    #[test]
    fn every_command_and_argument_has_help() {
        let missing = without_help(&Cli::command(), "ndlake");
        assert!(missing.is_empty(), "these need a doc comment:\n{}", missing.join("\n"));
    }

    #[test]
    fn missing_help_is_named_at_any_depth() {
        let inner = clap::Command::new("inner").arg(clap::Arg::new("bare")).arg(clap::Arg::new("fine").help("Fine"));
        let outer = clap::Command::new("outer").about("Outer").subcommand(inner);
        assert_eq!(without_help(&outer, "outer"), ["outer inner", "outer inner: bare"]);
    }
}
