//! The `ndlake` command. It is a library only so that the Python package can carry it too.

#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod args;
mod commands;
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

/// Here, so that the Python module has it too. The system's allocator returns chunk-sized buffers
/// to the kernel, and then pays a page fault for every 4 KiB of the next one.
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
    // Libraries that panic on a corrupt file are caught and reported as errors; only the rest is a bug.
    let reporter = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        if std::env::var_os("NDLAKE_DEBUG").is_some() {
            reporter(info);
        }
    }));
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
        // The reader, such as `head`, has had enough.
        Err(error) if error.is(Fault::ClosedPipe) => 0,
        Err(error) => {
            let is_told =
                !context.has_committed() || matches!(error, Error::Unfinished { .. } | Error::OutcomeUnknown(_));
            let addition = if is_told { "" } else { "; a change had been committed by then, which the log shows" };
            context.warn("error", &format!("{}{addition}", flags::explained(&error)));
            1
        }
    };
    context.finish();
    status
}
