//! Stopping a long call from outside.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ndlake_array::{Error, Result};

/// How often a thread that waits asks its hook.
pub(crate) const POLL: Duration = Duration::from_millis(50);

thread_local! {
    static INTERRUPT: RefCell<Option<Rc<dyn Fn() -> bool>>> = const { RefCell::new(None) };
}

pub(crate) fn can_be_interrupted() -> bool {
    INTERRUPT.with_borrow(Option::is_some)
}

/// Lets `work` go on for a few seconds after an interrupt, for what would else leave files behind.
pub(crate) fn unhurried<T>(work: impl FnOnce() -> T) -> T {
    const GRACE: Duration = Duration::from_secs(3);
    let Some(stop) = INTERRUPT.with_borrow(Clone::clone) else { return work() };
    let asked = OnceCell::new();
    with_interrupt(move || stop() && asked.get_or_init(Instant::now).elapsed() > GRACE, work)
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
