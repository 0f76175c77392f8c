//! What belongs to one process. A forked child inherits memory and open files but no threads, so it
//! must neither use nor free its parent's locks, connections, runtimes and unfinished files.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use once_cell::race::OnceBox;

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Tells a process from the children that it forks, without a system call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        #[cfg(unix)]
        {
            static IS_WATCHING: AtomicBool = AtomicBool::new(false);
            extern "C" fn in_child() {
                FORKS.fetch_add(1, Relaxed);
            }
            if !IS_WATCHING.load(Relaxed) {
                // SAFETY: the handler only adds to an atomic. If threads race here it runs twice, which does no harm.
                IS_WATCHING.store(unsafe { libc::pthread_atfork(None, None, Some(in_child)) } == 0, Relaxed);
            }
        }
        Process(FORKS.load(Relaxed))
    }

    pub fn is_current(self) -> bool {
        self == Process::current()
    }
}

/// A value that each process makes for itself. A child leaks its parent's.
pub struct PerProcess<T>(OnceBox<Link<T>>);

struct Link<T> {
    owner: Process,
    value: OnceLock<T>,
    next: PerProcess<T>,
}

impl<T> Drop for Link<T> {
    fn drop(&mut self) {
        if !self.owner.is_current() {
            std::mem::forget(self.value.take());
        }
    }
}

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> PerProcess<T> {
    /// No process has a value yet.
    pub const fn new() -> Self {
        PerProcess(OnceBox::new())
    }

    /// Finding it takes no lock, which a thread of the parent could have held at the fork.
    pub fn slot(&self) -> &OnceLock<T> {
        let owner = Process::current();
        let mut links = self;
        loop {
            let link = links.0.get_or_init(|| Box::new(Link { owner, value: OnceLock::new(), next: Self::new() }));
            if link.owner == owner {
                return &link.value;
            }
            links = &link.next;
        }
    }

    /// The value of this process, which starts as the default.
    pub fn get(&self) -> &T
    where
        T: Default,
    {
        self.slot().get_or_init(T::default)
    }
}
