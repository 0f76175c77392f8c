//! A two-dimensional slice as a heat map, one pixel per cell.

use ndlake_core::{DenseSource, Kind, Region, Result, Slice, fail};

use super::output::Output;
use crate::input::invalid;

const MAX_PIXELS: u64 = 1 << 24;
/// From the least value to the greatest, rising evenly in lightness.
const COLOURS: [[f64; 3]; 5] =
    [[48.0, 12.0, 84.0], [56.0, 84.0, 140.0], [32.0, 144.0, 140.0], [100.0, 200.0, 96.0], [252.0, 232.0, 40.0]];

pub(super) fn heat_map(slice: &Slice, out: &mut Output<'_>) -> Result<()> {
    let (dtype, whole) = (slice.dtype(), Region::whole(slice.shape()));
    let (&[height, width], 1..=MAX_PIXELS) = (slice.shape(), whole.volume()) else {
        fail!(
            Invalid,
            "a heat map shows two axes and 1 to {MAX_PIXELS} cells, and the selection has shape {:?}; index or stride it, as in 0,::4,::4",
            slice.shape()
        )
    };
    let mut values = dtype.to_f64s(&slice.read(&whole)?.into_bytes()?);
    if dtype.kind() == Kind::Complex {
        values = values.chunks_exact(2).map(|parts| parts[0].hypot(parts[1])).collect();
    }
    let (low, high) = values
        .iter()
        .filter(|value| value.is_finite())
        .fold((f64::MAX, f64::MIN), |(low, high), &value| (low.min(value), high.max(value)));
    let pixel = |value: f64| {
        let place = ((value / 2.0 - low / 2.0) / (high / 2.0 - low / 2.0).max(f64::MIN_POSITIVE)).clamp(0.0, 1.0)
            * (COLOURS.len() - 1) as f64;
        let below = (place as usize).min(COLOURS.len() - 2);
        let [red, green, blue] = [0, 1, 2].map(|channel| {
            (COLOURS[below][channel] + (COLOURS[below + 1][channel] - COLOURS[below][channel]) * (place - below as f64))
                as u8
        });
        [red, green, blue, if value.is_nan() { 0 } else { 255 }]
    };
    let mut image = Vec::new();
    let mut encoder = png::Encoder::new(&mut image, width as u32, height as u32);
    encoder.set_color(png::ColorType::Rgba);
    let mut writer = encoder.write_header().map_err(invalid)?;
    writer
        .write_image_data(&values.into_iter().flat_map(pixel).collect::<Vec<_>>())
        .and_then(|()| writer.finish())
        .map_err(invalid)?;
    out.put(image)
}
