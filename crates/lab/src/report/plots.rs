//! The report's pictures, as inline SVG. The back end escapes all text.

use std::ops::Range;

use maud::{Markup, PreEscaped, html};
use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::colours;
use crate::numbers::rounded;
use crate::sweep::GridLabels;

const FONT: (&str, u32) = ("sans-serif", 15);
const SIZE: (u32, u32) = (520, 340);
const GRID: RGBColor = RGBColor(228, 228, 228);
const MAX_LABEL_CHARS: usize = 24;
/// A longer curve is drawn as the means of neighbours.
const MAX_CURVE_POINTS: usize = 400;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;
type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

fn picture(size: (u32, u32), draw: impl FnOnce(&Area<'_>) -> Drawn) -> Markup {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    let drawn = draw(&area).and_then(|()| area.present());
    drop(area);
    match drawn {
        Ok(()) => PreEscaped(svg),
        Err(error) => html! { p { "This cannot be drawn: " (error) } },
    }
}

fn text(area: &Area<'_>, text: &str, at: (i32, i32), side: HPos, ink: RGBColor) -> Drawn {
    let mut letters: Vec<_> = text.chars().collect();
    // A long label loses its middle, since paths differ at their ends.
    if letters.len() > MAX_LABEL_CHARS {
        letters.splice(MAX_LABEL_CHARS / 4..letters.len() - MAX_LABEL_CHARS * 3 / 4, ['…']);
    }
    let style = FONT.into_font().color(&ink).pos(Pos::new(side, VPos::Center));
    area.draw_text(&String::from_iter(letters), &style, at)
}

fn width_of<'a>(labels: impl IntoIterator<Item = &'a String>) -> i32 {
    let chars = labels.into_iter().map(|label| label.chars().count()).max().unwrap_or(0);
    8 * chars.min(MAX_LABEL_CHARS + 1) as i32 + 12
}

/// One square of a heat map.
pub struct Cell {
    pub text: String,
    pub colours: (RGBColor, RGBColor),
    pub is_best: bool,
}

pub fn heat_map(table: &GridLabels, cells: &[Cell]) -> Markup {
    let (columns, left, top) =
        (table.columns.len(), width_of(table.rows.iter().chain([&table.row_title])), 44);
    let (width, height) =
        (width_of(cells.iter().map(|cell| &cell.text).chain(&table.columns)).max(54), 26);
    let size = (left + width * columns as i32 + 2, top + height * table.rows.len() as i32 + 2);
    picture((size.0 as u32, size.1 as u32), |area| {
        text(area, &table.column_title, (left.midpoint(size.0), 10), HPos::Center, BLACK)?;
        text(area, &table.row_title, (left - 8, top - 12), HPos::Right, BLACK)?;
        for (name, column) in table.columns.iter().zip(0..) {
            text(area, name, (left + column * width + width / 2, top - 12), HPos::Center, BLACK)?;
        }
        for (name, row) in table.rows.iter().zip(0..) {
            text(area, name, (left - 8, top + row * height + height / 2), HPos::Right, BLACK)?;
        }
        for (at, Cell { text: label, colours: (background, ink), is_best }) in
            cells.iter().enumerate()
        {
            let (x, y) =
                (left + (at % columns) as i32 * width, top + (at / columns) as i32 * height);
            let corners = [(x + 1, y + 1), (x + width - 1, y + height - 1)];
            area.draw(&Rectangle::new(corners, background.filled()))?;
            if *is_best {
                let [(left, top), (right, bottom)] = corners;
                let frame = [(left, top), (right, top), (right, bottom), (left, bottom)];
                let closed: Vec<_> = frame.into_iter().cycle().take(6).collect();
                area.draw(&PathElement::new(closed, BLACK.stroke_width(3)))?;
            }
            text(area, label, (x + width / 2, y + height / 2), HPos::Center, *ink)?;
        }
        Ok(())
    })
}

/// Points in one colour.
pub struct Series {
    pub points: Vec<(f64, f64)>,
    pub colour: RGBColor,
    pub look: LineStyle,
}

#[derive(Clone, Copy, PartialEq)]
pub enum LineStyle {
    Line,
    /// A dashed line, with a dot at each point.
    Dashes,
    Dots,
    Ring,
}

/// An axis's range. Plotters' ticks need one that is finite, and not lost in rounding.
fn span(values: impl Iterator<Item = f64> + Clone) -> Range<f64> {
    let [least, most] = [f64::min, f64::max]
        .map(|pick| values.clone().reduce(pick).unwrap_or(0.0).clamp(-1e100, 1e100));
    let room = (0.05 * (most - least)).max(1e-2 * most.abs()).max(1e-9);
    least - room..most + room
}

fn tick(value: &f64) -> String {
    if value.abs() >= 1e7 || (1e-12..1e-3).contains(&value.abs()) {
        return format!("{value:.2e}");
    }
    let text = rounded(if value.abs() < 1e-12 { 0.0 } else { *value });
    let has_fraction = text.contains('.') && !text.contains('e');
    if has_fraction { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}

/// Draws a chart. Its scale is logarithmic where a few large values would flatten the rest.
pub fn xy_chart(names: [&str; 2], all: Vec<Series>) -> Markup {
    let heights = all.iter().flat_map(|series| &series.points).map(|point| point.1);
    let [least, most] =
        [f64::min, f64::max].map(|pick| heights.clone().reduce(pick).unwrap_or(0.0));
    chart(names, all, least > 0.0 && most > 50.0 * least)
}

pub fn linear_chart(names: [&str; 2], all: Vec<Series>) -> Markup {
    chart(names, all, false)
}

fn chart([x_name, y_name]: [&str; 2], mut all: Vec<Series>, is_logarithmic: bool) -> Markup {
    for point in all.iter_mut().flat_map(|series| &mut series.points).filter(|_| is_logarithmic) {
        point.1 = point.1.log10();
    }
    let y_tick = |value: &f64| tick(&if is_logarithmic { 10_f64.powf(*value) } else { *value });
    let y_name = format!("{y_name}{}", if is_logarithmic { " (log scale)" } else { "" });
    let points = all.iter().flat_map(|series| &series.points);
    let (xs, ys) = (span(points.clone().map(|point| point.0)), span(points.map(|point| point.1)));
    picture(SIZE, |area| {
        let mut builder = ChartBuilder::on(area);
        builder.margin(10).x_label_area_size(42).y_label_area_size(if is_logarithmic {
            88
        } else {
            64
        });
        let mut chart = builder.build_cartesian_2d(xs, ys)?;
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(x_name).y_desc(y_name).label_style(FONT).x_labels(7).y_labels(7);
        mesh.x_label_formatter(&tick).y_label_formatter(&y_tick);
        mesh.max_light_lines(0).bold_line_style(GRID).draw()?;
        all.iter().try_for_each(|series| draw_series(&mut chart, series))
    })
}

fn draw_series(chart: &mut Chart<'_, '_>, Series { points, colour, look }: &Series) -> Drawn {
    let mean = |some: &[(f64, f64)]| {
        let share = 1.0 / some.len() as f64;
        some.iter()
            .fold((0.0, 0.0), |sum, point| (sum.0 + share * point.0, sum.1 + share * point.1))
    };
    let curve: Vec<_> =
        points.chunks(points.len().div_ceil(MAX_CURVE_POINTS).max(1)).map(mean).collect();
    let dots = |points: &[(f64, f64)], size: u32, style: ShapeStyle| {
        points.iter().map(|&at| Circle::new(at, size, style)).collect::<Vec<_>>()
    };
    match look {
        LineStyle::Line if curve.len() > 1 => {
            chart.draw_series(LineSeries::new(curve, colour.stroke_width(2)))
        }
        LineStyle::Dashes => {
            chart.draw_series(dots(&curve, 3, colour.filled()))?;
            chart.draw_series(DashedLineSeries::new(curve, 6, 4, colour.stroke_width(1)))
        }
        LineStyle::Line | LineStyle::Dots => {
            chart.draw_series(dots(points, 4, colour.mix(0.8).filled()))
        }
        LineStyle::Ring => chart.draw_series(dots(points, 8, colour.stroke_width(2))),
    }
    .map(drop)
}

/// Draws one stacked bar of the parts of a step for each row.
pub fn stacked_bars(rows: &[(String, podrun_record::PartSecs)]) -> Markup {
    let (left, height) = (width_of(rows.iter().map(|row| &row.0)), 22);
    let longest = rows.iter().map(|(_, parts)| parts.iter().sum()).fold(1e-9, f64::max);
    let scale = f64::from(SIZE.0 as i32 - left - 70) / longest;
    picture((SIZE.0, height as u32 * rows.len() as u32), |area| {
        for ((name, parts), row) in rows.iter().zip(0..) {
            let (top, x_of, mut done) =
                (row * height, |secs: f64| left + (secs * scale) as i32, 0.0);
            text(area, name, (left - 8, top + height / 2), HPos::Right, BLACK)?;
            for (number, part) in parts.iter().enumerate() {
                let corners = [(x_of(done), top + 2), (x_of(done + part), top + height - 2)];
                area.draw(&Rectangle::new(corners, colours::TIME_PARTS[number].filled()))?;
                done += part;
            }
            let after_bar = (x_of(done) + 6, top + height / 2);
            text(area, &format!("{done:.1} s"), after_bar, HPos::Left, BLACK)?;
        }
        Ok(())
    })
}
