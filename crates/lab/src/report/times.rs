//! Where a run's time went: for each instance, over time, and as a whole.

use maud::{Markup, html};
use podrun_record::{Record, TIME_PARTS, TimeSplit, run_split};

use super::plots::{self, LineStyle, Series};
use super::{colours, figure, swatch};

/// With more instances, only those that waited least are drawn.
const MAX_BARS: usize = 64;

pub fn legend() -> Markup {
    html! { p { @for (part, colour) in TIME_PARTS.iter().zip(colours::TIME_PARTS) { (swatch(colour)) (part) " " } } }
}

pub fn of_run(name: &str, record: &Record) -> Markup {
    let split = TimeSplit::of(record);
    let Some(advice) = split.advice() else {
        return html! { p { (name) ": not known. It takes a job that uses podrun's library, and a launcher that has seen it end." } (over_time(name, record)) };
    };
    let whole = run_split(record).map(|parts| format!(" The run: {parts}.")).unwrap_or_default();
    let (straggler, TimeSplit(mut all)) = (split.straggler().map(|one| one.instance), split);
    let more = if all.len() > MAX_BARS {
        format!(" These {MAX_BARS} waited least.")
    } else {
        String::new()
    };
    all.sort_by(|a, b| a.waiting().total_cmp(&b.waiting()));
    all.truncate(MAX_BARS);
    all.sort_by_key(|one| one.instance);
    let mark = |instance| if straggler == Some(instance) { "▶ " } else { "" };
    let rows = all
        .iter()
        .map(|one| (format!("{}instance {}", mark(one.instance), one.instance), one.secs));
    html! {
        (figure(&format!("{name}: {advice}.{whole}{more}"), plots::stacked_bars(&Vec::from_iter(rows))))
        (over_time(name, record))
    }
}

fn over_time(name: &str, record: &Record) -> Markup {
    let series = |(part, colour)| {
        let share = |secs: &[f64; 7]| 100.0 * secs[part] / secs.iter().sum::<f64>().max(1e-9);
        let points =
            record.timeline.iter().map(|stretch| (stretch.step as f64, share(&stretch.secs)));
        Series { points: points.collect(), colour, look: LineStyle::Line }
    };
    html! {
        @if record.timeline.len() > 1 {
            @let all = colours::TIME_PARTS.into_iter().enumerate().map(series).collect();
            (figure(&format!("{name}: the same over time, as a mean of the instances."), plots::linear_chart(["step", "% of the time"], all)))
        }
    }
}
