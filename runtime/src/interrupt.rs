//! Stopping a long call from outside. A thread can have a *hook*, a function that long calls poll to learn whether they
//! should stop.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ndlake_array::{Error, Result};

/// How often a waiting thread polls its hook.
pub const POLL: Duration = Duration::from_millis(50);

thread_local! {
    static INTERRUPT: RefCell<Option<Rc<dyn Fn() -> bool>>> = const { RefCell::new(None) };
}

/// Whether this thread has a hook.
pub(crate) fn can_be_interrupted() -> bool {
    INTERRUPT.with_borrow(Option::is_some)
}

/// Runs `work` so that an interrupt stops it only after a few seconds. It is for work that would leave files behind.
pub(crate) fn unhurried<T>(work: impl FnOnce() -> T) -> T {
    const GRACE: Duration = Duration::from_secs(3);
    let Some(stop) = INTERRUPT.with_borrow(Clone::clone) else { return work() };
    let first_noticed = OnceCell::new();
    with_interrupt(move || stop() && first_noticed.get_or_init(Instant::now).elapsed() > GRACE, work)
}

/// Runs `work`, and lets `stop` cancel the ndlake calls that it makes, for example on Ctrl-C.
///
/// `stop` is called on this thread, between chunks and while waiting for the store. Once it returns true, the running
/// call ends with [`Error::Interrupted`].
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

/// Fails with [`Error::Interrupted`] if this thread runs inside [`with_interrupt`] and has been asked to stop. Call it
/// in the long loops of your own sources and sinks.
pub fn check_interrupt() -> Result<()> {
    match INTERRUPT.with_borrow(Clone::clone) {
        Some(stop) if stop() => Err(Error::Interrupted),
        _ => Ok(()),
    }
}

/// Sleeps for `time`, or fails like [`check_interrupt`].
pub fn sleep(time: Duration) -> Result<()> {
    let end = Instant::now() + time;
    while let Some(rest) = end.checked_duration_since(Instant::now()) {
        check_interrupt()?;
        std::thread::sleep(rest.min(POLL));
    }
    Ok(())
}
