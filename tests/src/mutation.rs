//! Mutation tests: corrupt inputs for a parser, under a cap on memory and time. The core's own tests share this file.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::Value;

/// For one allocation, and for all that the tests of a process hold together.
const MAX_BYTES: (usize, usize) = (256 << 20, 2 << 30);
/// Only a hang takes this long, however busy the machine is.
const PATIENCE: Duration = Duration::from_secs(120);

struct Capped(AtomicUsize);

#[global_allocator]
static ALLOCATOR: Capped = Capped(AtomicUsize::new(0));

impl Capped {
    fn grant(&self, size: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
        if size > MAX_BYTES.0 || self.0.load(Relaxed) + size > MAX_BYTES.1 {
            return std::ptr::null_mut();
        }
        self.0.fetch_add(size, Relaxed);
        allocate()
    }
}

// SAFETY: it hands each call to the system's allocator, or reports failure.
unsafe impl GlobalAlloc for Capped {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        self.grant(layout.size(), || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        self.grant(layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The same cases in every run. `NDLAKE_TEST_EFFORT` multiplies their number, and `PROPTEST_RNG_SEED` draws others.
pub fn seeded(cases: u32) -> Config {
    let effort = std::env::var("NDLAKE_TEST_EFFORT").map_or(1, |effort| effort.parse().unwrap());
    let rng_seed =
        Some(Config::default().rng_seed).filter(|seed| *seed != RngSeed::Random).unwrap_or(RngSeed::Fixed(1));
    Config { cases: cases * effort, rng_seed, failure_persistence: None, ..Config::default() }
}

/// One fault in an input.
#[derive(Debug, Clone, Copy)]
pub struct Mutation {
    target: Index,
    place: Index,
    kind: u8,
    byte: u8,
}

const EXTREMES: [i128; 12] =
    [0, 1, 2, -1, 33, 255, 1 << 20, (1 << 31) - 1, 1 << 40, (1 << 63) - 1, -(1 << 63), (1 << 64) - 1];

impl Mutation {
    /// Which of several inputs to corrupt.
    pub fn pick(&self, count: usize) -> usize {
        self.target.index(count)
    }

    /// Half of the faults are in the first bytes, where lengths are.
    pub fn of_bytes(&self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        let Mutation { kind, byte, .. } = *self;
        if bytes.is_empty() {
            return vec![byte];
        }
        let at = self.place.index(if kind < 128 { bytes.len().min(24) } else { bytes.len() });
        match kind % 6 {
            0 => bytes.truncate(at),
            1 => bytes[at] ^= 1 << (byte % 8),
            2 => bytes[at] = byte,
            3 => drop(bytes.remove(at)),
            4 => drop(bytes.splice(at..at, [0xff; 9][..1 + usize::from(byte % 9)].iter().copied())),
            _ => drop(bytes.splice(at..at, EXTREMES[usize::from(byte) % EXTREMES.len()].to_string().bytes())),
        }
        bytes
    }

    /// Changes one number, list or text, so that the JSON stays well-formed. A hash counts as one value.
    pub fn of_json(&self, json: &Value) -> Value {
        fn visit(value: &mut Value, each: &mut dyn FnMut(&mut Value)) {
            match value {
                Value::Object(fields) => return fields.values_mut().for_each(|field| visit(field, each)),
                Value::Array(items) if items.len() != 32 => items.iter_mut().take(3).for_each(|item| visit(item, each)),
                _ => {}
            }
            each(value);
        }
        let mut json = json.clone();
        let mut count = 0;
        visit(&mut json, &mut |_| count += 1);
        let victim = self.place.index(count);
        let mut number = 0;
        visit(&mut json, &mut |value| {
            number += 1;
            match value {
                _ if number != victim + 1 => {}
                Value::Array(items) if self.kind % 3 == 2 => items.push(items.first().cloned().unwrap_or(1.into())),
                Value::Array(items) if self.kind % 3 == 1 => items.reverse(),
                Value::Array(items) => drop(items.pop()),
                Value::String(text) => *text = String::from_utf8_lossy(&self.of_bytes(text.as_bytes())).into_owned(),
                Value::Bool(flag) => *flag ^= true,
                _ => {
                    *value =
                        serde_json::from_str(&EXTREMES[usize::from(self.byte) % EXTREMES.len()].to_string()).unwrap()
                }
            }
        });
        json
    }
}

/// Runs `accepts` on mutations, which must not panic, abort or hang. To show that the faults reach
/// the parser, it must refuse some and accept some.
pub fn survives(cases: u32, accepts: impl Fn(Mutation) -> bool) {
    let (progress, watched) = mpsc::channel();
    std::thread::spawn(move || {
        let mut last = None;
        loop {
            match watched.recv_timeout(PATIENCE) {
                Ok(mutation) => last = Some(mutation),
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    std::io::Write::write_all(
                        &mut std::io::stderr(),
                        format!("a parser hangs on {last:?}\n").as_bytes(),
                    )
                    .unwrap();
                    std::process::abort();
                }
            }
        }
    });
    let mutations =
        any::<(Index, Index, u8, u8)>().prop_map(|(target, place, kind, byte)| Mutation { target, place, kind, byte });
    let outcomes = [Cell::new(0), Cell::new(0)];
    // A single fault is as small as a case gets.
    TestRunner::new(Config { max_shrink_iters: 0, ..seeded(cases) })
        .run(&mutations, |mutation| {
            progress.send(mutation).unwrap();
            outcomes[usize::from(accepts(mutation))].update(|count| count + 1);
            Ok(())
        })
        .unwrap();
    assert!(outcomes.iter().all(|count| count.get() > 0), "refused and accepted: {outcomes:?}");
}
