//! What every command shares: global flags, the open lake, progress, reports and Ctrl-C.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use ndlake_core::{Lake, Options, Result};

use crate::print::{self};
use crate::units::parse_size;

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Globals {
    /// Print the report as JSON
    #[arg(long, global = true)]
    json: bool,
    /// End standard error with a JSON line of requests, bytes and chunks
    #[arg(long, global = true)]
    stats: bool,
    /// The memory budget for buffers and caches
    #[arg(long, global = true, env = "NDLAKE_MEMORY", value_name = "SIZE", default_value = "512MiB", value_parser = parse_size)]
    memory: u64,
    /// Follow links to files under this folder or URL prefix; repeat it for several
    #[arg(long, global = true, value_name = "PREFIX")]
    allow_links: Vec<String>,
    /// For a new lake: how many times a whole chunk's bytes a read may fetch [default: 2]
    #[arg(long, global = true, value_name = "FACTOR", hide_short_help = true)]
    chain_factor: Option<f64>,
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// The first Ctrl-C lets the command clean up; a second one ends it at once.
pub fn catch_interrupt() {
    extern "C" fn note(signal: libc::c_int) {
        INTERRUPTED.store(true, Relaxed);
        // SAFETY: `signal` may be called from a signal handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    INTERRUPTED.store(false, Relaxed);
    // SAFETY: the handler only stores to an atomic and calls `signal`.
    unsafe { libc::signal(libc::SIGINT, note as extern "C" fn(libc::c_int) as libc::sighandler_t) };
}

pub struct Context {
    globals: Globals,
    lake: OnceLock<Lake>,
}

impl Context {
    pub fn new(globals: Globals) -> Self {
        Context { globals, lake: OnceLock::new() }
    }

    pub fn is_json(&self) -> bool {
        self.globals.json
    }

    pub fn options(&self) -> Options {
        let mut options = Options::default();
        (options.memory_budget, options.chain_factor) = (self.globals.memory as usize, self.globals.chain_factor);
        options.allow_links = self.globals.allow_links.clone();
        options
    }

    pub fn open(&self, location: &str) -> Result<&Lake> {
        let lake = ndlake_dataset::open(location, self.options())?;
        Ok(self.lake.get_or_init(|| lake))
    }

    pub fn interruptible<T>(&self, work: impl FnOnce() -> T) -> T {
        catch_interrupt();
        ndlake_core::with_interrupt(|| INTERRUPTED.load(Relaxed), work)
    }

    /// Shows on a terminal how many bytes `work` has been through, of `total` if that is known.
    pub fn progress<T>(&self, label: &'static str, total: Option<u64>, work: impl FnOnce() -> T) -> T {
        let Some(lake) = self.lake.get().filter(|_| std::io::stderr().is_terminal()) else { return work() };
        let template = if total.is_some() {
            "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}"
        } else {
            "{spinner} {msg} {bytes} {bytes_per_sec}"
        };
        let bar = ProgressBar::no_length()
            .with_message(label)
            .with_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()));
        let start = lake.stats().bytes_processed;
        let (running, ended) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while ended.recv_timeout(Duration::from_millis(100)) == Err(mpsc::RecvTimeoutError::Timeout) {
                    total.into_iter().for_each(|total| bar.set_length(total));
                    bar.set_position((lake.stats().bytes_processed - start).min(total.unwrap_or(u64::MAX)));
                }
                bar.finish_and_clear();
            });
            let _running = running;
            work()
        })
    }

    /// Prints `value` with `--json`, and else the text.
    pub fn report(&self, value: &impl serde::Serialize, text: impl FnOnce() -> String) -> Result<()> {
        print::unless_closed(print::line(&if self.globals.json {
            print::safe_json(&serde_json::json!(value).to_string())
        } else {
            text()
        }))
    }

    pub fn warn(&self, level: &str, text: &str) {
        print::warn(level, text)
    }

    /// Whether the command has changed the lake.
    pub fn has_committed(&self) -> bool {
        self.lake.get().is_some_and(|lake| lake.stats().commits > 0)
    }

    pub fn finish(self) {
        if let Some(lake) = self.lake.get() {
            lake.settle();
            lake.take_warnings().iter().for_each(|warning| print::warn("warning", warning));
        }
        if self.globals.stats {
            print::note(&serde_json::json!(self.lake.get().map(Lake::stats).unwrap_or_default()).to_string());
        }
    }
}
