//! The colours of pages. All can be told apart without red and green.

use plotters::style::RGBColor;

/// The palette of Okabe and Ito.
const SERIES: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(60, 60, 60),
];

/// The colours for the parts of a step, which differ from those of the runs.
pub const TIME_PARTS: [RGBColor; 7] = [
    RGBColor(221, 204, 119),
    RGBColor(51, 34, 136),
    RGBColor(136, 204, 238),
    RGBColor(195, 195, 195),
    RGBColor(68, 170, 153),
    RGBColor(136, 34, 85),
    RGBColor(110, 110, 110),
];

pub fn of_series(number: usize) -> RGBColor {
    SERIES[number % SERIES.len()]
}

pub fn css(RGBColor(red, green, blue): RGBColor) -> String {
    format!("#{red:02x}{green:02x}{blue:02x}")
}
