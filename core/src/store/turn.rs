//! Taking turns on a disk, by an advisory lock on a folder. It only spares writers work that a race would waste, so a
//! writer that cannot get the lock goes on without it.

use std::fs::{File, TryLockError};
use std::time::{Duration, Instant};

use ndlake_array::Result;

use super::backend::{Backend, Store};
use crate::random::up_to;
use ndlake_runtime::interrupt::check_interrupt;

/// A holder that changes nothing in the folder for this long may have been suspended, and is no longer waited for.
const PATIENCE: Duration = Duration::from_secs(1);
/// Others may keep changing a folder whose holder is suspended.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_millis(32);

/// A turn, which ends when it is dropped. It holds no lock on an object store, or on a disk that has no locks.
pub(crate) struct FolderTurn(Option<File>);

impl FolderTurn {
    /// Takes the turn for a folder of the lake, unless another has it.
    pub fn try_take(store: &Store, folder: &str) -> Option<FolderTurn> {
        let Backend::Local(local) = &store.backend else { return Some(FolderTurn(None)) };
        let Ok(file) = File::open(local.root.join(folder)) else { return Some(FolderTurn(None)) };
        match file.try_lock() {
            Ok(()) => Some(FolderTurn(Some(file))),
            Err(TryLockError::WouldBlock) => None,
            Err(TryLockError::Error(_)) => Some(FolderTurn(None)),
        }
    }

    /// Waits for the turn for a folder of the lake, for as long as its holders keep changing the folder.
    pub fn take(store: &Store, folder: &str) -> Result<FolderTurn> {
        let mut pause = Duration::from_millis(1);
        let mut last_change = None;
        let began = Instant::now();
        let mut changed_at = began;
        while changed_at.elapsed() < PATIENCE && began.elapsed() < LONGEST_WAIT {
            if let Some(turn) = FolderTurn::try_take(store, folder) {
                return Ok(turn);
            }
            check_interrupt()?;
            std::thread::sleep(up_to(pause));
            pause = LONGEST_PAUSE.min(2 * pause);

            let change = store.stamp(folder).wait().ok().map(|stamp| stamp.modified);
            if change != last_change {
                last_change = change;
                changed_at = Instant::now();
            }
        }
        Ok(FolderTurn(None))
    }
}

impl Drop for FolderTurn {
    fn drop(&mut self) {
        // Closing the file would not end the lock if a forked child has it open too.
        if let Some(file) = &self.0 {
            let _ = file.unlock();
        }
    }
}
