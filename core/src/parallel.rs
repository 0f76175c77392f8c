//! Threads: a pool for cells, a runtime for the network, and a way to interrupt both.

use std::cell::RefCell;
use std::future::Future;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use parking_lot::Mutex;

use crate::{Error, Fault, Result};

/// A value that a forked child builds anew, because threads do not survive a fork.
struct PerProcess<T> {
    slot: OnceLock<(u32, T, Box<PerProcess<T>>)>,
}

impl<T> PerProcess<T> {
    const fn new() -> Self {
        Self { slot: OnceLock::new() }
    }

    fn get(&self, build: impl Fn() -> T) -> &T {
        let pid = std::process::id();
        let mut link = self;
        loop {
            let (owner, value, next) = link.slot.get_or_init(|| (pid, build(), Box::new(Self::new())));
            if *owner == pid {
                return value;
            }
            link = next;
        }
    }
}

fn thread_failure(cause: impl ToString) -> Error {
    Error::Storage { fault: Fault::Other, path: "worker thread".into(), detail: cause.to_string() }
}

fn pool() -> Result<&'static rayon::ThreadPool> {
    static POOL: PerProcess<Result<rayon::ThreadPool>> = PerProcess::new();
    let build =
        || rayon::ThreadPoolBuilder::new().thread_name(|i| format!("ndlake-{i}")).build().map_err(thread_failure);
    POOL.get(build).as_ref().map_err(Clone::clone)
}

fn runtime() -> Result<&'static tokio::runtime::Runtime> {
    static RUNTIME: PerProcess<Result<tokio::runtime::Runtime>> = PerProcess::new();
    let build = || {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.thread_name("ndlake-io").enable_all().build().map_err(thread_failure)
    };
    RUNTIME.get(build).as_ref().map_err(Clone::clone)
}

thread_local! {
    static INTERRUPT: RefCell<Option<Rc<dyn Fn() -> bool>>> = const { RefCell::new(None) };
}

/// Runs `work`, asking `stop` on this thread between chunks and while waiting for the store.
/// Once it says true, the running call ends with [`Error::Interrupted`].
pub fn with_interrupt<T>(stop: impl Fn() -> bool + 'static, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Rc<dyn Fn() -> bool>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            INTERRUPT.set(self.0.take());
        }
    }
    let _restore = Restore(INTERRUPT.replace(Some(Rc::new(stop))));
    work()
}

/// Asks this thread's [`with_interrupt`] hook, if there is one. For long loops in sources and sinks.
pub fn check_interrupt() -> Result<()> {
    match INTERRUPT.with_borrow(Clone::clone) {
        Some(stop) if stop() => Err(Error::Interrupted),
        _ => Ok(()),
    }
}

/// Runs `job(0)` to `job(count - 1)` on all cores. Jobs start in order, which lets a fetch run
/// just ahead of them. The calling thread takes part, and the first error stops the rest.
pub(crate) fn for_each(count: usize, job: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    let next = AtomicUsize::new(0);
    let failure = Mutex::new(None);
    let work = || {
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            if index >= count {
                return;
            }
            if let Err(error) = check_interrupt().and_then(|()| job(index)) {
                next.fetch_max(count, Ordering::Relaxed);
                failure.lock().get_or_insert(error);
            }
        }
    };
    if count > 1 {
        let pool = pool()?;
        pool.in_place_scope(|scope| {
            for _ in 1..pool.current_num_threads().min(count) {
                scope.spawn(|_| work());
            }
            work();
        });
    } else {
        work();
    }
    failure.into_inner().map_or(Ok(()), Err)
}

/// [`for_each`] in which a thread takes several neighbouring jobs at once. Threads that touch one
/// fresh huge page together each have the kernel clear a page, and all but one in vain.
pub(crate) fn for_each_apart(count: usize, job: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    let run = if count < 32 { 1 } else { (count / 16 / pool()?.current_num_threads()).clamp(1, 32) };
    for_each(count.div_ceil(run), |index| (index * run..count).take(run).try_for_each(&job))
}

/// [`for_each`] over `items`, which each job may change.
pub(crate) fn for_each_of<T: Send>(
    items: impl IntoIterator<Item = T>,
    job: impl Fn(usize, &mut T) -> Result<()> + Sync,
) -> Result<()> {
    let items: Vec<Mutex<T>> = items.into_iter().map(Mutex::new).collect();
    for_each(items.len(), |index| job(index, &mut items[index].lock()))
}

/// [`for_each`] that keeps the results, in order.
pub(crate) fn map<T: Send>(count: usize, job: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    let results: Vec<Mutex<Option<T>>> = (0..count).map(|_| Mutex::new(None)).collect();
    for_each(count, |index| {
        *results[index].lock() = Some(job(index)?);
        Ok(())
    })?;
    Ok(results.into_iter().filter_map(Mutex::into_inner).collect())
}

pub(crate) fn sort<T: Ord + Send>(items: &mut [T]) -> Result<()> {
    use rayon::slice::ParallelSliceMut;
    pool()?.install(|| items.par_sort_unstable());
    Ok(())
}

/// Work that has been started. Starting several before waiting for any makes one round trip.
pub(crate) enum Pending<T> {
    Ready(Result<T>),
    Running(mpsc::Receiver<Result<T>>),
}

impl<T: Send + 'static> Pending<T> {
    pub fn spawn(future: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::channel();
        match runtime() {
            Ok(runtime) => {
                // A closed channel means that nobody wants the result any more.
                runtime.spawn(async move { sender.send(future.await).ok() });
                Pending::Running(receiver)
            }
            Err(error) => Pending::Ready(Err(error)),
        }
    }

    /// For calls that block on the disk.
    pub fn blocking(work: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::channel();
        match std::thread::Builder::new().spawn(move || sender.send(work()).ok()) {
            Ok(_) => Pending::Running(receiver),
            Err(error) => Pending::Ready(Err(thread_failure(error))),
        }
    }

    pub fn wait(self) -> Result<T> {
        let receiver = match self {
            Pending::Ready(result) => return result,
            Pending::Running(receiver) => receiver,
        };
        loop {
            match receiver.recv_timeout(Duration::from_millis(50)) {
                Ok(result) => return result,
                Err(mpsc::RecvTimeoutError::Timeout) => check_interrupt()?,
                Err(error) => return Err(thread_failure(error)),
            }
        }
    }
}

/// Cuts `items` into runs whose sizes add up to about `limit`.
pub(crate) fn batches<T>(items: &[T], limit: u64, size: impl Fn(&T) -> u64) -> Vec<&[T]> {
    let mut sum = 0u64;
    let same_batch = |last: &T, _: &T| {
        sum = sum.saturating_add(size(last).max(1024));
        sum < limit || std::mem::take(&mut sum) == 0
    };
    items.chunk_by(same_batch).collect()
}
