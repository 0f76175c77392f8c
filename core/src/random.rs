//! Random bits for names, ids and waits.
//!
//! Each call asks the operating system. A generator with a state repeats itself in a forked child, and any
//! dependency can give `uuid` such a generator by turning on one of its features.

use std::time::Duration;

#[expect(clippy::expect_used, reason = "no name is safe without it, and std's hash maps panic likewise")]
fn random_bytes<const COUNT: usize>() -> [u8; COUNT] {
    let mut bytes = [0; COUNT];
    getrandom::fill(&mut bytes).expect("the operating system gives random bytes");
    bytes
}

pub(crate) fn random_bits() -> u64 {
    u64::from_le_bytes(random_bytes())
}

/// A random time, so that writers that wait do not wake together.
pub(crate) fn up_to(most: Duration) -> Duration {
    most.mul_f64((random_bits() % 1000) as f64 / 1000.0)
}

/// A UUID of version 4, as text.
pub(crate) fn random_uuid() -> String {
    uuid::Builder::from_random_bytes(random_bytes()).into_uuid().to_string()
}
