//! The colours of a heat map, and the bar that says which value each stands for.

/// Red, green, blue and opacity.
type Pixel = [u8; 4];

const CLEAR: Pixel = [0; 4];
const PAPER: Pixel = [255; 4];
const INK: Pixel = [0, 0, 0, 255];

/// The colours that are blended, from the least value to the greatest, rising evenly in lightness.
const COLOURS: [[f64; 3]; 5] =
    [[48.0, 12.0, 84.0], [56.0, 84.0, 140.0], [32.0, 144.0, 140.0], [100.0, 200.0, 96.0], [252.0, 232.0, 40.0]];

pub(super) struct Canvas {
    pub width: usize,
    pub height: usize,
    pub pixels: Vec<Pixel>,
}

impl Canvas {
    pub fn new(width: usize, height: usize) -> Canvas {
        Canvas { width, height, pixels: vec![CLEAR; width * height] }
    }

    pub fn set(&mut self, x: usize, y: usize, pixel: Pixel) {
        self.pixels[y * self.width + x] = pixel;
    }

    fn fill(&mut self, xs: std::ops::Range<usize>, ys: std::ops::Range<usize>, pixel: Pixel) {
        for y in ys {
            self.pixels[y * self.width..][xs.clone()].fill(pixel);
        }
    }
}

/// The values that have the first and the last colour.
#[derive(Clone, Copy)]
pub(super) struct Scale {
    pub low: f64,
    pub high: f64,
}

/// The colour at a place between 0 and 1.
fn colour_at(place: f64) -> Pixel {
    let place = place.clamp(0.0, 1.0) * (COLOURS.len() - 1) as f64;
    let below = (place as usize).min(COLOURS.len() - 2);
    let mix = |channel: usize| {
        let from = COLOURS[below][channel];
        let to = COLOURS[below + 1][channel];
        (from + (to - from) * (place - below as f64)) as u8
    };
    [mix(0), mix(1), mix(2), 255]
}

impl Scale {
    /// The scale from the least finite value to the greatest. Both ends are NaN if no value is finite.
    pub fn of(values: &[f64]) -> Scale {
        let finite = values.iter().copied().filter(|value| value.is_finite());
        Scale { low: finite.clone().fold(f64::NAN, f64::min), high: finite.fold(f64::NAN, f64::max) }
    }

    pub fn colour(self, value: f64) -> Pixel {
        // The values are halved, so that no difference overflows.
        let span = (self.high / 2.0 - self.low / 2.0).max(f64::MIN_POSITIVE);
        match value {
            _ if value.is_nan() => CLEAR,
            _ if value.is_infinite() => colour_at(value),
            _ => colour_at((value / 2.0 - self.low / 2.0) / span),
        }
    }

    /// A value with enough digits to tell hundredths of the scale apart.
    fn label(self, value: f64) -> String {
        let largest = self.low.abs().max(self.high.abs());
        let span = Some(self.high - self.low).filter(|span| *span > 0.0).unwrap_or(largest);
        let decimals = |span: f64| (2.0 - span.log10().floor()).clamp(0.0, 9.0) as usize;
        match largest {
            0.0 => "0".to_owned(),
            1e-3..1e7 => format!("{value:.*}", decimals(span)),
            _ => format!("{value:.*e}", decimals(span / largest).clamp(2, 6)),
        }
    }
}

const GLYPH_WIDTH: usize = 3;
const GLYPH_HEIGHT: usize = 5;

/// The rows of a character from the top. Each octal digit is a row of three dots.
fn glyph(character: char) -> u16 {
    const DIGITS: [u16; 10] =
        [0o75557, 0o26227, 0o71747, 0o71717, 0o55711, 0o74717, 0o74757, 0o71122, 0o75757, 0o75717];
    match character {
        '-' => 0o00700,
        '.' => 0o00002,
        'e' => 0o25743,
        _ => character.to_digit(10).map_or(0, |digit| DIGITS[digit as usize]),
    }
}

/// A bar as high as the map, with the greatest value at its top. It has as many labels as fit.
pub(super) struct ColourBar {
    height: usize,
    /// The side, in pixels, of one dot of a character.
    dot: usize,
    /// The labels from the top down, evenly spaced.
    labels: Vec<String>,
}

impl ColourBar {
    /// The widths of the gaps and of the bar, in dots.
    const GAP: usize = 2;
    const BAR: usize = 6;

    pub fn new(scale: Scale, height: usize) -> ColourBar {
        let dot = (height / 128).clamp(if height < 48 { 1 } else { 2 }, 16);
        let count = match height / (dot * (GLYPH_HEIGHT + 1)) {
            _ if scale.low.is_nan() => 0,
            ..2 => 0,
            2..5 => 2,
            5..10 => 3,
            _ => 5,
        };
        let value = |index: usize| {
            let down = index as f64 / (count - 1) as f64;
            scale.high * (1.0 - down) + scale.low * down
        };
        ColourBar { height, dot, labels: (0..count).map(|index| scale.label(value(index))).collect() }
    }

    pub fn width(&self) -> usize {
        let longest = self.labels.iter().map(String::len).max().unwrap_or(0);
        self.dot * (2 * Self::GAP + Self::BAR + longest * (GLYPH_WIDTH + 1))
    }

    /// Draws `text` with its upper left corner at the given pixel.
    fn write(&self, canvas: &mut Canvas, text: &str, left: usize, top: usize) {
        for (position, character) in text.chars().enumerate() {
            let dots = (0..GLYPH_WIDTH * GLYPH_HEIGHT).filter(|dot| glyph(character) & (0o40000 >> dot) != 0);
            for dot in dots {
                let x = left + self.dot * (position * (GLYPH_WIDTH + 1) + dot % GLYPH_WIDTH);
                let y = top + self.dot * (dot / GLYPH_WIDTH);
                canvas.fill(x..x + self.dot, y..y + self.dot, INK);
            }
        }
    }

    /// Draws the bar and its labels, from the column `left` on.
    pub fn draw(&self, canvas: &mut Canvas, left: usize) {
        canvas.fill(left..left + self.width(), 0..self.height, PAPER);
        let bar = left + self.dot * Self::GAP..left + self.dot * (Self::GAP + Self::BAR);
        for y in 0..self.height {
            canvas.fill(bar.clone(), y..y + 1, colour_at(1.0 - y as f64 / (self.height - 1).max(1) as f64));
        }
        for (index, label) in self.labels.iter().enumerate() {
            let top = (self.height - self.dot * GLYPH_HEIGHT) * index / (self.labels.len() - 1);
            self.write(canvas, label, bar.end + self.dot * Self::GAP, top);
        }
    }
}
