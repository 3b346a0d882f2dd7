//! The options that say when a job is ended, and started again.

use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use podrun_launcher::Limits;

use crate::usage;

const MAX_DURATION: Duration = Duration::from_secs(366 * 86_400);
const MIN_MEMORY: ByteSize = ByteSize::mib(1);
/// Hosts get a heartbeat once a second, so a timeout must span a few.
const MIN_HOST_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_RESTARTS: usize = 100_000;
const STALL_WARNING: Duration = Duration::from_secs(60);

#[derive(Args)]
#[command(next_help_heading = "Supervision")]
pub struct Supervision {
    /// Start the job again after a failure, up to K times
    #[arg(long, value_name = "K", default_value = "0", value_parser = restarts, allow_negative_numbers = true)]
    restarts: usize,
    /// The fewest hosts with which the job starts, or a restart goes on [default: all to start, and 1 to go on]
    #[arg(long, value_name = "COUNT", value_parser = usage::count, allow_negative_numbers = true)]
    pub min_hosts: Option<usize>,
    #[command(flatten)]
    limits: LimitOptions,
}

impl Supervision {
    pub fn limits(&self) -> Limits {
        Limits { restarts: self.restarts, ..self.limits.limits() }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Supervision")]
pub struct LimitOptions {
    /// Report a job that makes no progress for this long; 0 is never [default: 60]
    #[arg(long, value_name = "SECS", value_parser = duration, allow_negative_numbers = true)]
    stall_warning: Option<Duration>,
    /// End a job that makes no progress for this long
    #[arg(long, value_name = "SECS", value_parser = positive_duration, allow_negative_numbers = true)]
    stall_timeout: Option<Duration>,
    /// Stop the job after this long, such as 90m or 1h30m
    #[arg(long, value_name = "DURATION", value_parser = positive_duration, allow_negative_numbers = true)]
    time_limit: Option<Duration>,
    /// The most memory that each instance may hold, such as 4GiB
    #[arg(long, value_name = "SIZE", value_parser = size, allow_negative_numbers = true)]
    memory_limit: Option<u64>,
    /// Time to end before SIGKILL [default: 10 after a signal, or 60 to save; 1 after a failure]
    #[arg(long, value_name = "SECS", value_parser = duration, allow_negative_numbers = true)]
    grace: Option<Duration>,
    /// Give up a host that is silent for this long [default: 65, which rides out an outage of 30 s]
    #[arg(long, value_name = "SECS", value_parser = host_timeout, allow_negative_numbers = true)]
    host_timeout: Option<Duration>,
}

impl LimitOptions {
    pub fn limits(&self) -> Limits {
        Limits {
            grace: self.grace,
            stall_warning: Some(self.stall_warning.unwrap_or(STALL_WARNING))
                .filter(|time| !time.is_zero()),
            stall_timeout: self.stall_timeout,
            time: self.time_limit,
            memory_bytes: self.memory_limit,
            restarts: 0,
            host_timeout: self.host_timeout,
        }
    }
}

/// The limits of a command that has none of these options.
pub fn default() -> Limits {
    Limits { stall_warning: Some(STALL_WARNING), ..Limits::default() }
}

/// Parses seconds, numbers with units, or `H:MM:SS`.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim().to_lowercase();
    let in_units = match text.split(':').collect::<Vec<_>>()[..] {
        [hours, minutes, seconds] => format!("{hours}h {minutes}m {seconds}s"),
        [_, _] => return Err("that could be hours or minutes; write units, as in 1h30m"),
        _ => text,
    };
    let seconds =
        in_units.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = seconds.or_else(|| humantime::parse_duration(&in_units).ok());
    time.filter(|&time| time <= MAX_DURATION)
        .ok_or("give seconds, or a time such as 90s, 15m or 1h30m, up to a year")
}

pub fn positive_duration(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?)
        .filter(|time| !time.is_zero())
        .ok_or("give more than 0, or leave the option out")
}

fn host_timeout(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|&time| time >= MIN_HOST_TIMEOUT).ok_or("give at least 3 seconds")
}

pub fn bytes(text: &str) -> Option<ByteSize> {
    // A bare K, M, G or T is a binary unit, as in Slurm, Docker and ulimit.
    let is_bare = text.trim().ends_with(|unit: char| "kmgt".contains(unit.to_ascii_lowercase()));
    format!("{}{}", text.trim(), if is_bare { "iB" } else { "" }).parse().ok()
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    let size = bytes(text).filter(|size| (MIN_MEMORY..=ByteSize::pib(1)).contains(size));
    size.map(|size| size.0).ok_or("give a size with its unit, from 1MiB to 1PiB, such as 4GiB")
}

fn restarts(text: &str) -> Result<usize, String> {
    usage::within(0..=MAX_RESTARTS, text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_sizes_are_read_as_people_type_them() {
        for text in ["5400", "5400.0", " 5400s", "90M", "1h30m", "1h 30min", "1.5h", "1:30:00"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(5400)), "{text}");
        }
        for text in ["", "-1", "nan", "inf", "1:30", "soon", "2y"] {
            assert!(duration(text).is_err(), "{text}");
        }
        for text in ["2g", "2G", "2GiB", "2048 mib", "2Gi", "2147483648"] {
            assert_eq!(size(text), Ok(2 << 30), "{text}");
        }
        assert_eq!(size("2GB"), Ok(2_000_000_000));
        assert!(["4", "", "-1G", "much"].iter().all(|text| size(text).is_err()));
    }
}
