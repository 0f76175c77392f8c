//! The running tasks, which Java knows by numbers. Unlike a pointer, a number that is used after its task has been closed
//! only gives an error.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use arrow::buffer::Buffer;
use ndlake_core::{Error, Result, fail};
use ndlake_engines::connector::{Counts, Reader, Spool, Storer};
use ndlake_runtime::ahead::Ahead;
use parking_lot::Mutex;

/// The first two kinds give bytes, and the others take them.
pub enum Task {
    Read(Reader),
    Job(Ahead<Vec<u8>>),
    Spool(Box<Mutex<Spool>>),
    Store(Box<Mutex<Storer>>),
}

impl Task {
    pub fn next(&self) -> Result<Option<Vec<Buffer>>> {
        match self {
            Task::Read(reader) => reader.next(),
            Task::Job(items) => Ok(items.next()?.map(|item| vec![item.into()])),
            _ => fail!(Invalid, "this task gives no bytes"),
        }
    }

    pub fn counts(&self) -> Counts {
        if let Task::Read(reader) = self { reader.counts() } else { Counts::default() }
    }

    pub fn push(&self, bytes: Vec<u8>) -> Result<()> {
        match self {
            Task::Spool(spool) => spool.lock().push(&bytes),
            Task::Store(storer) => storer.lock().push(bytes),
            _ => fail!(Invalid, "this task takes no bytes"),
        }
    }

    pub fn finish(&self) -> Result<Vec<u8>> {
        match self {
            Task::Spool(spool) => spool.lock().finish(),
            Task::Store(storer) => storer.lock().finish(),
            _ => fail!(Invalid, "this task takes no bytes"),
        }
    }
}

static TASKS: Mutex<BTreeMap<i64, Arc<Task>>> = Mutex::new(BTreeMap::new());

pub fn add(task: Task) -> i64 {
    static NEXT: AtomicI64 = AtomicI64::new(1);
    let number = NEXT.fetch_add(1, Relaxed);
    TASKS.lock().insert(number, Arc::new(task));
    number
}

pub fn get(number: i64) -> Result<Arc<Task>> {
    TASKS.lock().get(&number).cloned().ok_or_else(|| Error::Invalid("the task has been closed".to_owned()))
}

/// Drops a task, once no other thread is in a call with it.
pub fn remove(number: i64) {
    let task = TASKS.lock().remove(&number);
    drop(task);
}

pub fn count() -> usize {
    TASKS.lock().len()
}
