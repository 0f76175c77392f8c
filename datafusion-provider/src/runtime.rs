//! Running a query from blocking code, so that an interrupt stops it and never hides a commit.

use std::cell::Cell;
use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use ndlake_core::{Error, check_interrupt, with_interrupt};
use ndlake_runtime::process::PerProcess;
use tokio::runtime::Runtime;
use tokio::task::JoinError;

use crate::error::LakeResult;

/// The stack of each query thread. DataFusion recurses, with large frames, for each term of a chain such as
/// `a + b + c`. Only the pages that are touched take memory.
const STACK_BYTES: usize = 256 << 20;
/// How long a stopped query's threads get to remove their temporary files.
const GRACE: Duration = Duration::from_secs(2);

/// Adds one to a counter for as long as the guard lives.
pub(crate) struct CountGuard(Arc<AtomicUsize>);

impl CountGuard {
    fn new(count: &Arc<AtomicUsize>) -> CountGuard {
        count.fetch_add(1, SeqCst);
        CountGuard(count.clone())
    }
}

impl Drop for CountGuard {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// The threads of all queries of a process.
struct Threads {
    runtime: Runtime,
    /// The calls of [`run`] that are under way.
    queries: Arc<AtomicUsize>,
    /// The blocking threads that work for any query, also for one that has ended.
    busy: Arc<AtomicUsize>,
}

thread_local! {
    static IS_QUERY_THREAD: Cell<bool> = const { Cell::new(false) };
}

impl Threads {
    fn shared() -> LakeResult<&'static Threads> {
        static THREADS: PerProcess<LakeResult<Threads>> = PerProcess::new();
        let start = || {
            let mut builder = tokio::runtime::Builder::new_multi_thread();
            builder.enable_all().thread_name("ndlake-sql").thread_stack_size(STACK_BYTES).max_blocking_threads(1 << 14);
            let runtime = builder
                .on_thread_start(|| IS_QUERY_THREAD.set(true))
                .build()
                .map_err(|error| Error::io("threads", &error))?;
            Ok(Threads { runtime, queries: Arc::default(), busy: Arc::default() })
        };
        THREADS.slot().get_or_init(start).as_ref().map_err(Clone::clone)
    }

    /// After the last running query, waits up to [`GRACE`] for the tasks that may still hold temporary files, since the
    /// process may be about to end.
    fn settle(&self) {
        let began = Instant::now();
        let has_work = || self.runtime.metrics().num_alive_tasks() + self.busy.load(SeqCst) > 0;
        while self.queries.load(SeqCst) == 0 && has_work() && began.elapsed() < GRACE {
            std::thread::sleep(Duration::from_micros(50).max(began.elapsed() / 8));
        }
    }
}

/// A guard for work that is about to go to a blocking thread. [`run`] waits a little for such work, even if nobody
/// wants its result. `None` on a thread that does not belong to the queries' runtime.
pub(crate) fn busy() -> Option<CountGuard> {
    if !IS_QUERY_THREAD.get() {
        return None;
    }
    let threads = Threads::shared().ok()?;
    Some(CountGuard::new(&threads.busy))
}

/// The writes of one call of [`run`].
#[derive(Default)]
struct Writes {
    must_stop: AtomicBool,
    running: Arc<AtomicUsize>,
    has_committed: AtomicBool,
    /// The error of a commit that may have landed.
    unknown_outcome: OnceLock<Error>,
}

tokio::task_local! {
    static WRITES: Arc<Writes>;
}

/// Polls `future` on this thread until it is ready, or until `go_on` fails, which is asked at least every 20 ms. No
/// timer is used, since a busy runtime would have no thread to drive one.
pub(crate) fn wait<T>(future: impl Future<Output = T>, mut go_on: impl FnMut() -> LakeResult<()>) -> LakeResult<T> {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark()
        }
    }
    let mut future = pin!(future);
    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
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

/// Runs a write on a blocking thread. The write is interrupted with the query, or when the future is dropped. `commits`
/// says that a success cannot be undone, so that [`run`] must not report a plain interrupt after it.
pub(crate) async fn write_apart<T: Send + 'static>(
    commits: bool,
    write: impl FnOnce() -> LakeResult<T> + Send + 'static,
) -> LakeResult<T> {
    let waiting = Arc::new(AtomicUsize::new(0));
    let _waiter = CountGuard::new(&waiting);
    let writes = WRITES.try_with(Arc::clone).unwrap_or_default();

    let guarded_write = move || {
        // The write is counted before it checks `must_stop`, so either it sees that flag or `run` waits for it.
        let _running = CountGuard::new(&writes.running);
        let watched = writes.clone();
        let stop = move || watched.must_stop.load(SeqCst) || waiting.load(SeqCst) == 0;
        let result = with_interrupt(stop, || check_interrupt().and_then(|()| write()));
        match &result {
            Ok(_) if commits => writes.has_committed.store(true, SeqCst),
            Err(error @ Error::OutcomeUnknown(_)) => {
                let _ = writes.unknown_outcome.set(error.clone());
            }
            _ => {}
        }
        result
    };

    // A write may have committed before its panic.
    joined(tokio::task::spawn_blocking(guarded_write).await, Error::OutcomeUnknown)
}

/// Runs blocking work that changes nothing. Under [`run`] the query has a thread to itself, and needs no other.
pub(crate) async fn read_apart<T: Send + 'static>(
    read: impl FnOnce() -> LakeResult<T> + Send + 'static,
) -> LakeResult<T> {
    match WRITES.try_with(Arc::clone) {
        Ok(writes) => tokio::task::block_in_place(|| with_interrupt(move || writes.must_stop.load(SeqCst), read)),
        Err(_) => write_apart(false, read).await,
    }
}

/// Runs a query from blocking code until it ends, or this thread's [`with_interrupt`] hook says to stop.
/// A statement that has committed by then gives its result.
///
/// All queries of a process share one set of threads, whose stacks hold any query that [`parse`](crate::parse())
/// accepts. A step that does not yield cannot keep the caller waiting, and a panic in any of them is an error.
pub fn run<T: Send + 'static>(future: impl Future<Output = LakeResult<T>> + Send + 'static) -> LakeResult<T> {
    let threads = Threads::shared()?;
    let query = CountGuard::new(&threads.queries);
    let writes = Arc::new(Writes::default());
    let (keep_going, abandoned) = tokio::sync::oneshot::channel::<()>();
    let own_writes = writes.clone();
    let busy = CountGuard::new(&threads.busy);

    // Planning blocks on the store, so it has a thread to itself and holds up no other query.
    let task = threads.runtime.spawn_blocking(move || {
        let _busy = busy;
        threads.runtime.block_on(async {
            tokio::select! {
                result = WRITES.scope(own_writes, future) => result,
                _ = abandoned => Err(Error::Interrupted),
            }
        })
    });

    let mut commit_seen_at = None;
    // After an interrupt, wait for the writes that are running. If one has committed, the query gets `GRACE` to return
    // its result.
    let go_on = || {
        if check_interrupt().is_ok() && !writes.must_stop.load(SeqCst) {
            return Ok(());
        }
        writes.must_stop.store(true, SeqCst);
        match (writes.running.load(SeqCst), writes.has_committed.load(SeqCst)) {
            (0, false) => Err(writes.unknown_outcome.get().cloned().unwrap_or(Error::Interrupted)),
            (0, true) if commit_seen_at.get_or_insert_with(Instant::now).elapsed() > GRACE => {
                Err(Error::Interrupted.after("a change had been committed by then".into()))
            }
            _ => Ok(()),
        }
    };

    let result = wait(task, go_on);
    drop(keep_going);
    drop(query);
    threads.settle();
    joined(result?, |panic| Error::Unsupported(format!("the query has met a bug, which should be reported: {panic}")))
}
