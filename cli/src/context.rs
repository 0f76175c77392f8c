//! What every command shares: global flags, the open lake, progress, reports and Ctrl-C.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use ndlake_core::{Lake, Options, Result};

use crate::print;
use crate::units::parse_size;

/// The flags that every command takes.
#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Globals {
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    /// At the end, print counts of requests, bytes and chunks as one JSON line on standard error
    #[arg(long, global = true)]
    stats: bool,
    /// The memory budget for buffers and caches
    #[arg(
        long,
        global = true,
        env = "NDLAKE_MEMORY",
        value_name = "SIZE",
        default_value = "512MiB",
        value_parser = parse_size
    )]
    memory: u64,
    /// Allow reading the linked files (see import --link) under this folder or URL prefix; can be repeated
    #[arg(long, global = true, value_name = "PREFIX")]
    allow_links: Vec<String>,
    /// For a new lake: a chunk with its deltas may take at most this many times the bytes of the whole chunk
    /// [default: 2]
    #[arg(long, global = true, value_name = "FACTOR", hide_short_help = true)]
    chain_factor: Option<f64>,
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Installs the Ctrl-C handler, and forgets any earlier Ctrl-C. The first Ctrl-C lets the command clean up; a second
/// one ends it at once.
pub fn catch_interrupt() {
    extern "C" fn on_interrupt(signal: libc::c_int) {
        INTERRUPTED.store(true, Relaxed);
        // SAFETY: `signal` may be called from a signal handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    INTERRUPTED.store(false, Relaxed);
    // SAFETY: the handler only stores to an atomic and calls `signal`.
    unsafe { libc::signal(libc::SIGINT, on_interrupt as extern "C" fn(libc::c_int) as libc::sighandler_t) };
}

/// The state of one run of a command.
pub struct Context {
    globals: Globals,
    /// The lake, once the command has opened it.
    lake: OnceLock<Lake>,
}

impl Context {
    pub fn new(globals: Globals) -> Self {
        Context { globals, lake: OnceLock::new() }
    }

    pub fn is_json(&self) -> bool {
        self.globals.json
    }

    /// The options for opening a lake, from the global flags.
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.memory_budget = self.globals.memory as usize;
        options.chain_factor = self.globals.chain_factor;
        options.allow_links = self.globals.allow_links.clone();
        options
    }

    /// Opens the command's lake, and keeps it for progress and statistics. A command opens only one lake this way.
    pub fn open(&self, location: &str) -> Result<&Lake> {
        let lake = ndlake_dataset::open(location, self.options())?;
        Ok(self.lake.get_or_init(|| lake))
    }

    /// Runs `work` so that Ctrl-C makes the library calls in it fail as interrupted.
    pub fn interruptible<T>(&self, work: impl FnOnce() -> T) -> T {
        catch_interrupt();
        ndlake_core::with_interrupt(|| INTERRUPTED.load(Relaxed), work)
    }

    /// Runs `work`. On a terminal, shows meanwhile how many bytes the lake has processed, out of `total` if it is
    /// known.
    pub fn progress<T>(&self, label: &'static str, total: Option<u64>, work: impl FnOnce() -> T) -> T {
        let Some(lake) = self.lake.get().filter(|_| std::io::stderr().is_terminal()) else { return work() };
        let template = if total.is_some() {
            "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}"
        } else {
            "{spinner} {msg} {bytes} {bytes_per_sec}"
        };
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::no_length().with_message(label).with_style(style);
        let bytes_before = lake.stats().bytes_processed;

        // Nothing is sent on this channel. The bar stops when the sender is dropped, even if `work` panics.
        let (running, ended) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while ended.recv_timeout(Duration::from_millis(100)) == Err(mpsc::RecvTimeoutError::Timeout) {
                    if let Some(total) = total {
                        bar.set_length(total);
                    }
                    let processed = lake.stats().bytes_processed - bytes_before;
                    bar.set_position(processed.min(total.unwrap_or(u64::MAX)));
                }
                bar.finish_and_clear();
            });
            let _running = running;
            work()
        })
    }

    /// Prints the command's result: `value` as JSON with `--json`, and otherwise `text()`.
    pub fn report(&self, value: &impl serde::Serialize, text: impl FnOnce() -> String) -> Result<()> {
        let report = if self.globals.json { print::safe_json(&serde_json::json!(value).to_string()) } else { text() };
        print::ignore_closed_pipe(print::line(&report))
    }

    /// Prints `text` on standard error, after a `level` such as "note", "warning" or "error".
    pub fn warn(&self, level: &str, text: &str) {
        print::warn(level, text)
    }

    /// Whether the command has changed the lake.
    pub fn has_committed(&self) -> bool {
        self.lake.get().is_some_and(|lake| lake.stats().commits > 0)
    }

    /// Waits for the lake's background work, and prints its warnings and the `--stats` line.
    pub fn finish(self) {
        if let Some(lake) = self.lake.get() {
            lake.settle();
            for warning in lake.take_warnings() {
                print::warn("warning", &warning);
            }
        }
        if self.globals.stats {
            let stats = self.lake.get().map(Lake::stats).unwrap_or_default();
            print::note(&serde_json::json!(stats).to_string());
        }
    }
}
