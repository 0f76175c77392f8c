//! Running a query from blocking code, so that an interrupt stops it and never hides a commit.

use std::cell::RefCell;
use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use ndlake_core::{Error, check_interrupt, with_interrupt};
use tokio::task::JoinError;

use crate::exec::LakeResult;

/// Only what is touched takes memory. DataFusion recurses once for each link of a chain, with large frames.
const STACK_BYTES: usize = 256 << 20;
/// How long a stopped query's threads get to remove their temporary files.
const GRACE: Duration = Duration::from_secs(2);

/// The writes of one [`block_on`].
#[derive(Default)]
struct Writes {
    must_stop: AtomicBool,
    running: AtomicUsize,
    has_committed: AtomicBool,
    /// The error of a commit that may have landed.
    doubt: OnceLock<Error>,
}

thread_local! {
    static WRITES: RefCell<Option<Arc<Writes>>> = const { RefCell::new(None) };
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0()
    }
}

/// Polls `future` on this thread, asking `go_on` between polls and every few milliseconds.
/// It needs no timer, for which a busy runtime would have no thread.
pub(crate) fn wait<T>(future: impl Future<Output = T>, mut go_on: impl FnMut() -> LakeResult<()>) -> LakeResult<T> {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark()
        }
    }
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(std::thread::current()))));
    loop {
        go_on()?;
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Ok(value);
        }
        std::thread::park_timeout(Duration::from_millis(20));
    }
}

/// A task's result. `failed` makes the error for a panic from its message.
fn joined<T>(result: Result<LakeResult<T>, JoinError>, failed: fn(String) -> Error) -> LakeResult<T> {
    result.unwrap_or_else(|error| Err(if error.is_panic() { failed(error.to_string()) } else { Error::Interrupted }))
}

/// Runs a write on a blocking thread. It is interrupted with the query, or when the future is dropped.
pub(crate) async fn write_apart<T: Send + 'static>(
    write: impl FnOnce() -> LakeResult<T> + Send + 'static,
) -> LakeResult<T> {
    let is_abandoned = Arc::new(AtomicBool::new(false));
    let _abandon = {
        let flag = is_abandoned.clone();
        OnDrop(move || flag.store(true, SeqCst))
    };
    let watched = move || {
        let writes = WRITES.with_borrow(Clone::clone).unwrap_or_default();
        // Counted before it looks, so either it sees the order to stop or `block_on` waits for it.
        writes.running.fetch_add(1, SeqCst);
        let _ended = {
            let writes = writes.clone();
            OnDrop(move || {
                writes.running.fetch_sub(1, SeqCst);
            })
        };
        let watched = writes.clone();
        let stop = move || watched.must_stop.load(SeqCst) || is_abandoned.load(SeqCst);
        with_interrupt(stop, || check_interrupt().and_then(|()| write())).inspect_err(|error| {
            if matches!(error, Error::OutcomeUnknown(_)) {
                writes.doubt.get_or_init(|| error.clone());
            }
        })
    };
    // A write may have committed before its panic.
    joined(tokio::task::spawn_blocking(watched).await, Error::OutcomeUnknown)
}

/// For a write of [`write_apart`] that has committed.
pub(crate) fn note_commit() {
    WRITES.with_borrow(|writes| writes.iter().for_each(|writes| writes.has_committed.store(true, SeqCst)));
}

/// Runs a future until it ends, or this thread's [`with_interrupt`] hook says to stop. An `INSERT`
/// that has committed by then gives its result. A runtime of its own costs little, and a forked child
/// inherits none.
fn block_on<T>(future: impl Future<Output = LakeResult<T>>) -> LakeResult<T> {
    let writes = Arc::new(Writes::default());
    let shared = writes.clone();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .thread_stack_size(STACK_BYTES)
        .on_thread_start(move || WRITES.set(Some(shared.clone())))
        .build()
        .map_err(|error| Error::io("threads", &error))?;
    let mut ended = None;
    let go_on = || {
        if check_interrupt().is_ok() && !writes.must_stop.load(SeqCst) {
            return Ok(());
        }
        writes.must_stop.store(true, SeqCst);
        match (writes.running.load(SeqCst), writes.has_committed.load(SeqCst)) {
            (0, false) => Err(writes.doubt.get().cloned().unwrap_or(Error::Interrupted)),
            (0, true) if ended.get_or_insert_with(Instant::now).elapsed() > GRACE => {
                Err(Error::Interrupted.after("a change had been committed by then".into()))
            }
            _ => Ok(()),
        }
    };
    let result = {
        let _entered = runtime.enter();
        wait(future, go_on)
    };
    runtime.shutdown_timeout(GRACE);
    result?
}

/// Runs a query from blocking code until it ends, or this thread's [`with_interrupt`] hook says to stop.
///
/// It runs on threads whose stacks hold any query that [`parse`](crate::parse()) accepts, so a step that does not
/// yield cannot keep the caller waiting. A panic in any of them is an error.
pub fn run<T: Send + 'static>(future: impl Future<Output = LakeResult<T>> + Send + 'static) -> LakeResult<T> {
    let failed = |panic| Error::Unsupported(format!("the query has met a bug, which should be reported: {panic}"));
    block_on(async { joined(tokio::spawn(future).await, failed) })
}
