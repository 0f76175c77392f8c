//! What belongs to one process. A forked child inherits memory and open files but no threads, so it
//! must neither use nor free its parent's locks, connections, runtimes and unfinished files.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use once_cell::race::OnceBox;

/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Tells a process from the children that it forks, without a system call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Process(u32);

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

/// A lazily made value of which each process has its own, such as a thread pool or a connection.
///
/// A forked child does not see its parent's value, and never drops it.
pub struct PerProcess<T>(OnceBox<Node<T>>);

/// One process's value, in a list that runs from the oldest ancestor to the current process.
struct Node<T> {
    owner: Process,
    value: OnceLock<T>,
    next: PerProcess<T>,
}

impl<T> Drop for Node<T> {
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
    /// Creates one in which no process has a value yet.
    pub const fn new() -> Self {
        PerProcess(OnceBox::new())
    }

    /// The cell that holds this process's value. Finding it takes no lock, because a thread of the parent could have
    /// held that lock at the fork.
    pub fn slot(&self) -> &OnceLock<T> {
        let owner = Process::current();
        let mut list = self;
        loop {
            let node = list.0.get_or_init(|| Box::new(Node { owner, value: OnceLock::new(), next: Self::new() }));
            if node.owner == owner {
                return &node.value;
            }
            list = &node.next;
        }
    }

    /// This process's value, which starts as `T::default()`.
    pub fn get(&self) -> &T
    where
        T: Default,
    {
        self.slot().get_or_init(T::default)
    }
}
