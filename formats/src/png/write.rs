//! A two-dimensional slice as a heat map of its decoded values: one pixel per cell, and a colour bar on the right.

use ndlake_core::{DenseSource, Error, Kind, Region, Result, Slice, fail};
use ndlake_dataset::internal::{Orientation, Part};

use super::colour_bar::{Canvas, ColourBar, Scale};
use crate::sink::output::Output;

const MAX_PIXELS: u64 = 1 << 24;

/// The values that the cells stand for, with NaN for the missing ones. A complex one gives its magnitude.
fn values(slice: &Slice, part: &Part) -> Result<Vec<f64>> {
    let reals = part.coding().reals(&slice.read(&Region::whole(slice.shape()))?.into_bytes()?);
    Ok(match slice.dtype().kind() {
        Kind::Complex => reals.chunks_exact(2).map(|parts| parts[0].hypot(parts[1])).collect(),
        _ => reals,
    })
}

/// Draws the map of `values`, which are in C order, and its colour bar.
fn draw(values: &[f64], [rows, columns]: [usize; 2], orientation: Orientation, scale: Scale) -> Canvas {
    let (height, width) = if orientation.is_transposed { (columns, rows) } else { (rows, columns) };
    let bar = ColourBar::new(scale, height);
    let mut canvas = Canvas::new(width + bar.width(), height);
    for y in 0..height {
        for x in 0..width {
            let down = if orientation.flips_rows { height - 1 - y } else { y };
            let across = if orientation.flips_columns { width - 1 - x } else { x };
            let cell = if orientation.is_transposed { across * columns + down } else { down * columns + across };
            canvas.set(x, y, scale.colour(values[cell]));
        }
    }
    bar.draw(&mut canvas, width);
    canvas
}

pub(crate) fn heat_map(slice: &Slice, out: &mut Output<'_>) -> Result<()> {
    let (&[rows, columns], 1..=MAX_PIXELS) = (slice.shape(), slice.selection().volume()) else {
        fail!(
            Invalid,
            "a heat map shows two axes and 1 to {MAX_PIXELS} cells, and the selection has shape {:?}; index or stride it, as in 0,::4,::4",
            slice.shape()
        )
    };
    let part = Part::of(slice)?;
    let values = values(slice, &part)?;
    let scale = Scale::of(&values);
    let canvas = draw(&values, [rows as usize, columns as usize], part.orientation()?, scale);

    let mut image = Vec::new();
    let mut encoder = png::Encoder::new(&mut image, canvas.width as u32, canvas.height as u32);
    encoder.set_color(png::ColorType::Rgba);
    let units = slice.tensor().spec().attributes.get("units").and_then(|units| units.as_str()).unwrap_or_default();
    let description = format!("{} from {} to {} {units}", slice.tensor().name(), scale.low, scale.high);
    encoder.add_itxt_chunk("Description".to_owned(), description.trim_end().to_owned()).map_err(Error::invalid)?;
    let mut writer = encoder.write_header().map_err(Error::invalid)?;
    writer.write_image_data(canvas.pixels.as_flattened()).map_err(Error::invalid)?;
    writer.finish().map_err(Error::invalid)?;
    out.put(image)
}
