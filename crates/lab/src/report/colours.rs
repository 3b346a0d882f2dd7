//! The colours of pages and of the terminal's grid. All can be told apart without red and green.

use plotters::style::colors::colormaps::ViridisRGB;
use plotters::style::{BLACK, RGBColor, WHITE};

use crate::sweep::Status;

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

/// For compute, data and waiting. No run has these.
pub const OF_TIME: [RGBColor; 3] =
    [RGBColor(68, 60, 120), RGBColor(240, 215, 60), RGBColor(195, 195, 195)];

pub fn of_series(number: usize) -> RGBColor {
    SERIES[number % SERIES.len()]
}

/// The paper, and the ink. `rank` is from 0 to 1.
pub fn of_cell(status: Status, rank: Option<f64>) -> (RGBColor, RGBColor) {
    match (rank, status) {
        (Some(rank), _) => (ViridisRGB::get_color(rank), if rank < 0.6 { WHITE } else { BLACK }),
        (None, Status::NotRun) => (RGBColor(240, 240, 240), RGBColor(110, 110, 110)),
        (None, Status::OutOfMemory) => (RGBColor(250, 215, 205), RGBColor(150, 30, 10)),
        (None, _) => (RGBColor(150, 30, 10), WHITE),
    }
}

pub fn css(RGBColor(red, green, blue): RGBColor) -> String {
    format!("#{red:02x}{green:02x}{blue:02x}")
}
