//! Numbers as programs print them, and their spread.

use serde::{Deserialize, Serialize};

fn words(line: &str) -> impl DoubleEndedIterator<Item = &str> {
    let is_gap = |letter: char| letter.is_whitespace() || ",;:=()[]{}\"'|".contains(letter);
    line.split(is_gap).filter(|word| !word.is_empty())
}

/// `None` for one that is not finite. A unit or a full stop may follow it, as in `12.5ms`.
pub(crate) fn number(word: &str) -> Option<f64> {
    let is_unit = |letter: char| letter.is_alphabetic() || "/%.".contains(letter);
    word.trim().trim_end_matches(is_unit).parse().ok().filter(|value: &f64| value.is_finite())
}

/// The last number in `line`.
pub(crate) fn last_number(line: &str) -> Option<f64> {
    let is_not_finite = |word: &&str| word.parse::<f64>().is_ok_and(|value| !value.is_finite());
    words(line).rev().take_while(|word| !is_not_finite(word)).find_map(number)
}

/// Each `name=value` and `name: value` in `line`.
pub(crate) fn pairs(line: &str) -> impl Iterator<Item = (&str, &str)> {
    line.match_indices(['=', ':']).filter_map(|(at, _)| {
        Some((words(&line[..at]).next_back()?, words(&line[at + 1..]).next()?))
    })
}

/// The value in `line` whose name has `throughput` in it. The inner `None` is no number.
pub(crate) fn throughput(line: &str) -> Option<Option<f64>> {
    let is_it = |(name, _): &(&str, &str)| name.to_lowercase().contains("throughput");
    pairs(line).filter(is_it).last().map(|(_, value)| number(value))
}

/// The median of all but the first `warm_up`; or the last, if that leaves none.
pub(crate) fn steady(values: &[f64], warm_up: usize) -> Option<f64> {
    Spread::of(&values[warm_up.min(values.len().saturating_sub(1))..]).map(|one| one.median)
}

/// About four digits, and no exponent in the usual range.
pub fn rounded(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        size @ 1e-4..1e12 => {
            format!("{value:.*}", (3 - size.log10().floor() as i32).max(0) as usize)
        }
        _ => format!("{value:.3e}"),
    }
}

/// Several measurements of one thing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Spread {
    pub count: usize,
    pub mean: f64,
    /// The standard deviation of a sample. `None` for a single value.
    pub deviation: Option<f64>,
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    /// `None` if there are no values.
    pub fn of(values: &[f64]) -> Option<Self> {
        let (mut sorted, count) = (values.to_vec(), values.len());
        sorted.sort_by(f64::total_cmp);
        let (&min, &max) = (sorted.first()?, sorted.last()?);
        let mean = values.iter().sum::<f64>() / count as f64;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        let deviation = (count > 1).then(|| (squares / (count - 1) as f64).sqrt());
        let median = sorted[(count - 1) / 2].midpoint(sorted[count / 2]);
        Some(Self { count, mean, deviation, median, min, max })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_found_as_programs_print_them() {
        for line in
            ["12.5", "3 steps at 12.5 images/s", "took 12.5ms.", "{\"a\": 1.25e1}", "x=12.5%"]
        {
            assert_eq!(last_number(line), Some(12.5), "{line}");
        }
        for line in ["", "resnet50 is done", "step 3: nan", "2 gave inf"] {
            assert_eq!(last_number(line), None, "{line}");
        }
        assert_eq!(throughput("bs:20,amp:0.8,mean_throughput:123.4,x:1"), Some(Some(123.4)));
        assert_eq!(throughput("Throughput = nan"), Some(None));
        assert_eq!(throughput("the throughput is high"), None);
    }

    #[test]
    fn the_warm_up_is_left_out_unless_it_is_all() {
        assert_eq!(steady(&[1.0, 10.0, 12.0], 1), Some(11.0));
        assert_eq!(steady(&[1.0, 10.0], 5), Some(10.0));
        assert_eq!(steady(&[], 1), None);
        assert_eq!(
            [0.91664, 123.44, 98765.4, 2e-7].map(rounded),
            ["0.9166", "123.4", "98765", "2.000e-7"]
        );
    }
}
