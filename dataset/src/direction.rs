//! Which way a coordinate points, as far as its name and its attributes tell.

use ndlake_core::Attributes;

use crate::cf;

/// The direction in which the values of a coordinate grow.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Direction {
    North,
    East,
    Up,
    Down,
}

/// Guesses the direction of a coordinate from its attributes and its short name.
pub fn direction(name: &str, attributes: &Attributes) -> Option<Direction> {
    let lowercase = |key| cf::text(attributes, key).unwrap_or_default().trim().to_lowercase();
    let units = lowercase("units");
    let standard_name = lowercase("standard_name");
    let axis = lowercase("axis");
    let name = name.to_lowercase();
    let points = |letter: &str, cardinal: &str, word: &str, short: &str| {
        axis == letter
            || units.starts_with("degree") && (units.ends_with(cardinal) || units.ends_with(&cardinal[..1]))
            || standard_name.ends_with(word)
            || standard_name == format!("projection_{letter}_coordinate")
            || [letter, word, short, &format!("r{short}")].contains(&&*name)
    };
    match &*lowercase("positive") {
        "up" => Some(Direction::Up),
        "down" => Some(Direction::Down),
        _ if points("y", "north", "latitude", "lat") => Some(Direction::North),
        _ if points("x", "east", "longitude", "lon") => Some(Direction::East),
        _ => ["pa", "hpa", "mbar", "millibar", "millibars"].contains(&&*units).then_some(Direction::Down),
    }
}

/// Whether a coordinate holds longitudes or latitudes, and not the distances of a map projection.
pub fn is_in_degrees(name: &str, attributes: &Attributes) -> bool {
    match cf::text(attributes, "units") {
        Some(units) => units.trim().to_lowercase().starts_with("deg"),
        None => {
            let standard_name = cf::text(attributes, "standard_name").unwrap_or_default();
            let name = name.to_lowercase();
            ["lat", "lon", "latitude", "longitude"].contains(&&*name) || standard_name.ends_with("itude")
        }
    }
}
