//! Parses sizes and ages as people write them, such as `512MiB` and `30d`.

use std::time::Duration;

/// Parses a number that is followed by one of `units`, and multiplies it by that unit's factor. Zero needs no unit.
fn with_unit(text: &str, units: &[(&str, u64)]) -> Option<u64> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number: f64 = text[..text.len() - unit.len()].parse().ok()?;
    let is_bare_zero = number == 0.0 && unit.is_empty();
    let &(_, factor) = units.iter().find(|&&(name, _)| name == unit.trim() || is_bare_zero)?;
    Some((number * factor as f64) as u64)
}

/// Parses a number of bytes. `K`, `KB` and `KiB` all mean 1024 bytes, in upper or lower case.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let units = [("", 1), ("K", 1 << 10), ("M", 1 << 20), ("G", 1 << 30)];
    with_unit(text.to_uppercase().trim_end_matches(['I', 'B']), &units).ok_or("write it like 512MiB or 2GiB".to_owned())
}

const AGE_UNITS: [(&str, u64); 5] = [("s", 1), ("m", 60), ("h", 3600), ("d", 86_400), ("w", 604_800)];

/// Writes a length of time in the largest unit, up to days, that it is a whole number of.
pub fn age(time: Duration) -> String {
    let is_whole = |factor: u64| time.subsec_nanos() == 0 && time.as_secs().is_multiple_of(factor);
    let (unit, factor) = AGE_UNITS[..4].iter().rfind(|(_, factor)| is_whole(*factor)).unwrap_or(&AGE_UNITS[0]);
    format!("{}{unit}", time.as_secs_f64() / *factor as f64)
}

/// Parses a length of time. Capitals are refused, since `6M` could mean months.
pub fn parse_age(text: &str) -> Result<Duration, String> {
    with_unit(text, &AGE_UNITS)
        .map(Duration::from_secs)
        .ok_or("write it like 90s, 15m (minutes), 24h, 30d or 2w".to_owned())
}
