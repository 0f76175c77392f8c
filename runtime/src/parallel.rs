//! ndlake's threads: a rayon *pool* that encodes and decodes cells, and a tokio *runtime* for the network. Each process
//! makes its own, so both work in a forked child.

use std::collections::BTreeMap;
use std::future::Future;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, mpsc};

use ndlake_array::{Error, Fault, Result};
use parking_lot::Mutex;

use crate::interrupt::{POLL, can_be_interrupted, check_interrupt, unhurried, with_interrupt};
use crate::process::PerProcess;

fn thread_failure(cause: impl ToString) -> Error {
    Error::storage(Fault::Other, "worker thread", cause.to_string())
}

fn pool() -> Result<&'static rayon::ThreadPool> {
    static POOL: PerProcess<Result<rayon::ThreadPool>> = PerProcess::new();
    let build =
        || rayon::ThreadPoolBuilder::new().thread_name(|i| format!("ndlake-{i}")).build().map_err(thread_failure);
    POOL.slot().get_or_init(build).as_ref().map_err(Clone::clone)
}

fn runtime() -> Result<&'static tokio::runtime::Runtime> {
    static RUNTIME: PerProcess<Result<tokio::runtime::Runtime>> = PerProcess::new();
    let build = || {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.thread_name("ndlake-io").enable_all().build().map_err(thread_failure)
    };
    RUNTIME.slot().get_or_init(build).as_ref().map_err(Clone::clone)
}

/// Runs `helper` on `count` threads of the pool and `own` on this thread, and waits for all. If this thread is
/// interrupted while it waits, so are the helpers.
fn run_with_helpers(count: usize, helper: impl Fn() + Sync, own: impl FnOnce()) -> Result<()> {
    let pool = pool()?;
    let stop = Arc::new(AtomicBool::new(false));
    // Nothing is ever sent: the channel closes when the last helper has dropped its sender.
    let (running, ended) = mpsc::channel::<()>();
    pool.in_place_scope(|scope| {
        for running in std::iter::repeat_n(running, count) {
            let stop = stop.clone();
            let helper = &helper;
            scope.spawn(move |_| {
                let _running = running;
                with_interrupt(move || stop.load(Relaxed), helper)
            });
        }
        own();
        // A thread of the pool must wait in the scope, where it takes up other jobs.
        if can_be_interrupted() && pool.current_thread_index().is_none() {
            while ended.recv_timeout(POLL) == Err(mpsc::RecvTimeoutError::Timeout) {
                stop.fetch_or(check_interrupt().is_err(), Relaxed);
            }
        }
    });
    Ok(())
}

/// Runs `work` on ndlake's thread pool, so that any rayon calls in it use that pool. Unlike rayon's global pool, it
/// still works in a forked child.
pub fn in_pool<T: Send>(work: impl Fn() -> Result<T> + Sync) -> Result<T> {
    if pool()?.current_thread_index().is_some() {
        return work();
    }
    let result = Mutex::new(Err(Error::Interrupted));
    run_with_helpers(1, || *result.lock() = work(), || ())?;
    result.into_inner()
}

/// Runs `job(0)` to `job(count - 1)` on all cores. Jobs start in order, which lets a fetch run
/// just ahead of them. The calling thread takes part. After an error no further job starts, and the error of the earliest
/// job is returned, so it does not depend on the speed of the threads.
pub fn for_each(count: usize, job: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    let next = AtomicUsize::new(0);
    let failures = Mutex::new(BTreeMap::new());
    let work = || {
        loop {
            let index = next.fetch_add(1, Relaxed);
            if index >= count {
                return;
            }
            if let Err(error) = check_interrupt().and_then(|()| job(index)) {
                next.fetch_max(count, Relaxed);
                failures.lock().insert(index, error);
            }
        }
    };
    if count > 1 {
        run_with_helpers(pool()?.current_num_threads().min(count) - 1, work, work)?
    } else {
        work()
    }
    failures.into_inner().into_values().next().map_or(Ok(()), Err)
}

/// [`for_each`] in which a thread takes several neighbouring jobs at once, so that threads write far apart. When
/// several threads first touch one huge page together, the kernel clears a page for each, and keeps only one.
pub fn for_each_apart(count: usize, job: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    let run_length = if count < 32 { 1 } else { (count / 16 / pool()?.current_num_threads()).clamp(1, 32) };
    for_each(count.div_ceil(run_length), |index| (index * run_length..count).take(run_length).try_for_each(&job))
}

/// [`for_each`] over `items`, which each job may change.
pub fn for_each_of<T: Send>(
    items: impl IntoIterator<Item = T>,
    job: impl Fn(usize, &mut T) -> Result<()> + Sync,
) -> Result<()> {
    let items: Vec<Mutex<T>> = items.into_iter().map(Mutex::new).collect();
    for_each(items.len(), |index| job(index, &mut items[index].lock()))
}

/// [`for_each`] that keeps the results, in order.
pub fn map<T: Send>(count: usize, job: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    let results: Vec<Mutex<Option<T>>> = (0..count).map(|_| Mutex::new(None)).collect();
    for_each(count, |index| {
        *results[index].lock() = Some(job(index)?);
        Ok(())
    })?;
    Ok(results.into_iter().filter_map(Mutex::into_inner).collect())
}

/// An unstable sort on all cores.
pub fn sort<T: Ord + Send>(items: &mut [T]) -> Result<()> {
    use rayon::slice::ParallelSliceMut;
    pool()?.install(|| items.par_sort_unstable());
    Ok(())
}

/// Work that has been started. Starting several before waiting for any makes one round trip.
pub enum Pending<T> {
    Ready(Result<T>),
    Running(mpsc::Receiver<Result<T>>),
}

impl<T: Send + 'static> Pending<T> {
    /// Starts `future` on the network runtime.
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

    /// Starts `work` on a thread of its own. It is for calls that block on the disk.
    pub fn blocking(work: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::channel();
        match std::thread::Builder::new().spawn(move || sender.send(work()).ok()) {
            Ok(_) => Pending::Running(receiver),
            Err(error) => Pending::Ready(Err(thread_failure(error))),
        }
    }

    /// [`Pending::wait`] that goes on for a few seconds after an interrupt. An upload that was left running would land
    /// after its file has been discarded.
    pub fn wait_despite_interrupt(self) -> Result<T> {
        unhurried(|| self.wait())
    }

    /// Waits for the result. An interrupt ends the wait, but not the work.
    pub fn wait(self) -> Result<T> {
        let receiver = match self {
            Pending::Ready(result) => return result,
            Pending::Running(receiver) => receiver,
        };
        loop {
            match receiver.recv_timeout(POLL) {
                Ok(result) => return result,
                Err(mpsc::RecvTimeoutError::Timeout) => check_interrupt()?,
                Err(error) => return Err(thread_failure(error)),
            }
        }
    }
}

/// Waits for every upload, even after one has failed, and returns the first error.
pub fn wait_for_all(uploads: impl IntoIterator<Item = Pending<()>>) -> Result<()> {
    unhurried(|| uploads.into_iter().map(Pending::wait).fold(Ok(()), Result::and))
}

#[test]
fn the_earliest_job_gives_the_error_though_it_fails_last() {
    let (later_has_failed, signal) = mpsc::channel();
    let signal = Mutex::new(signal);
    let result = for_each(2, |index| {
        if index == 0 {
            // With one core the later job never starts.
            signal.lock().recv_timeout(std::time::Duration::from_secs(1)).ok();
            std::thread::sleep(POLL);
        } else {
            later_has_failed.send(()).ok();
        }
        Err(Error::Invalid(format!("job {index}")))
    });
    assert_eq!(result.map_err(|error| error.to_string()), Err("job 0".to_owned()));
}
