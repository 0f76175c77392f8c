//! Sizes and ages as people write them.

use std::time::Duration;

fn with_unit(text: &str, units: &[(&str, u64)]) -> Option<u64> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number: f64 = text[..text.len() - unit.len()].parse().ok()?;
    units
        .iter()
        .find(|known| known.0 == unit.trim() || number == 0.0 && unit.is_empty())
        .map(|known| (number * known.1 as f64) as u64)
}

pub fn parse_size(text: &str) -> Result<u64, String> {
    with_unit(
        text.to_uppercase().trim_end_matches(['I', 'B']),
        &[("", 1), ("K", 1 << 10), ("M", 1 << 20), ("G", 1 << 30)],
    )
    .ok_or("write it like 512MiB or 2GiB".to_owned())
}

/// Capitals are refused, since `6M` could mean months.
pub fn parse_age(text: &str) -> Result<Duration, String> {
    with_unit(text, &[("s", 1), ("m", 60), ("h", 3600), ("d", 86_400), ("w", 604_800)])
        .map(Duration::from_secs)
        .ok_or("write it like 90s, 15m (minutes), 24h, 30d or 2w".to_owned())
}
