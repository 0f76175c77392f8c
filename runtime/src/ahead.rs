//! Work that makes items on a thread of its own, just ahead of a reader in another language.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};

use ndlake_array::{Error, Fault, Result};
use parking_lot::Mutex;

use crate::interrupt::{POLL, check_interrupt, with_interrupt};

/// Hands an item to the reader. It fails once nobody reads any more.
pub type Sink<T> = Box<dyn Fn(T) -> Result<()> + Send + Sync>;

/// The reader's end. Dropping it stops the work.
pub struct Ahead<T> {
    /// The work ends by sending `Ok(None)` or an error. If the channel closes without either, items have been lost.
    receiver: Mutex<mpsc::Receiver<Result<Option<T>>>>,
    /// How the work ended, which every later call of `next` repeats.
    ending: OnceLock<Result<()>>,
    is_dropped: Arc<AtomicBool>,
}

fn error_of_panic(payload: Box<dyn Any + Send>) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    Error::Unsupported(format!("ndlake has failed because of a bug: {}", text.unwrap_or("a panic")))
}

/// Runs `work`, and turns a panic into an error.
pub fn catching<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| Err(error_of_panic(payload)))
}

impl<T: Send + 'static> Ahead<T> {
    /// Starts `work`.
    pub fn of(work: impl FnOnce(Sink<T>) -> Result<()> + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::sync_channel(2);
        let is_dropped = Arc::new(AtomicBool::new(false));
        let must_stop = is_dropped.clone();
        let items = sender.clone();
        let sink: Sink<T> = Box::new(move |item| items.send(Ok(Some(item))).map_err(|_| Error::Interrupted));
        let started = std::thread::Builder::new().name("ndlake-ahead".to_owned()).spawn(move || {
            let ended = catching(|| with_interrupt(move || must_stop.load(Relaxed), || work(sink)));
            // A closed channel means that nobody reads any more.
            let _ = sender.send(ended.map(|()| None));
        });
        let failure = started.err().map(|cause| Err(Error::storage(Fault::Other, "worker thread", cause.to_string())));
        Ahead { receiver: Mutex::new(receiver), ending: failure.map(OnceLock::from).unwrap_or_default(), is_dropped }
    }

    /// Waits for the next item, or for an interrupt. Returns `None` after the last.
    pub fn next(&self) -> Result<Option<T>> {
        loop {
            if let Some(ending) = self.ending.get() {
                return ending.clone().map(|()| None);
            }
            let receiver = self.receiver.lock();
            let ending = match receiver.recv_timeout(POLL) {
                Ok(Ok(Some(item))) => return Ok(Some(item)),
                Ok(Ok(None)) => Ok(()),
                Ok(Err(error)) => Err(error),
                Err(mpsc::RecvTimeoutError::Disconnected) => {
                    Err(Error::Unsupported("the query's thread has ended before its last row".into()))
                }
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    // The check may wait for Python's GIL, so the lock is released first.
                    drop(receiver);
                    check_interrupt()?;
                    continue;
                }
            };
            self.ending.get_or_init(|| ending);
        }
    }
}

impl<T> Drop for Ahead<T> {
    fn drop(&mut self) {
        self.is_dropped.store(true, Relaxed);
    }
}

#[test]
fn a_panic_is_an_error_after_the_items_before_it() {
    let items = Ahead::of(|sink| {
        sink(1)?;
        panic!("no {}", "luck")
    });
    assert_eq!(items.next().unwrap(), Some(1));
    assert!(items.next().unwrap_err().to_string().ends_with("no luck"));
    assert!(items.next().is_err());
}

#[test]
fn dropping_the_reader_stops_work_that_gives_no_items() {
    let (running, ended) = mpsc::channel::<()>();
    drop(Ahead::<()>::of(move |_| {
        let _running = running;
        loop {
            check_interrupt()?;
        }
    }));
    assert_eq!(ended.recv(), Err(mpsc::RecvError));
}
