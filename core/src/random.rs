//! Random bits for names and ids.

/// Random bits from the operating system; a seeded generator would repeat itself after a fork.
pub(crate) fn random_bits() -> u64 {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    high.rotate_left(32) ^ low
}
