//! Shows a part of a log: some instances' lines, or the last ones, with their times or without.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::ops::RangeInclusive;

use crate::log::TIME_PREFIX;

/// Takes a log's bytes, in any pieces.
pub struct LogFilter<W> {
    output: W,
    /// `None` shows podrun's own lines too.
    instances: Option<Vec<RangeInclusive<usize>>>,
    shows_times: bool,
    /// How many lines to keep, and those that are kept, until [`end_tail`](Self::end_tail).
    tail: Option<(usize, VecDeque<Vec<u8>>)>,
    time: Vec<u8>,
    unfinished: Vec<u8>,
}

impl<W: Write> LogFilter<W> {
    /// With a `tail`, it holds all output back.
    pub fn new(
        output: W,
        instances: Option<Vec<RangeInclusive<usize>>>,
        tail: Option<usize>,
        shows_times: bool,
    ) -> Self {
        let tail = tail.map(|count| (count, VecDeque::new()));
        Self { output, instances, shows_times, tail, time: b"-".into(), unfinished: Vec::new() }
    }

    /// Writes the last lines so far. Later ones are written as they come.
    pub fn end_tail(&mut self) -> io::Result<()> {
        let mut lines = self.tail.take().into_iter().flat_map(|(_, lines)| lines);
        lines.try_for_each(|line| self.output.write_all(&line)).and_then(|()| self.flush())
    }

    fn take(&mut self, line: &[u8]) -> io::Result<()> {
        if let Some(time) = line.strip_prefix(TIME_PREFIX.as_bytes()) {
            self.time = time.trim_ascii_end().into();
            return Ok(());
        }
        let tag = line.strip_prefix(b"[").and_then(|rest| rest.split(|&byte| byte == b']').next());
        let instance = tag.and_then(|tag| str::from_utf8(tag).ok()?.parse().ok());
        let has = |all: &Vec<RangeInclusive<usize>>| {
            instance.is_some_and(|it| all.iter().any(|some| some.contains(&it)))
        };
        if !self.instances.as_ref().is_none_or(has) {
            return Ok(());
        }
        let line =
            if self.shows_times { [&self.time[..], b" ", line].concat() } else { line.into() };
        let Some((count, kept)) = &mut self.tail else { return self.output.write_all(&line) };
        kept.push_back(line);
        kept.drain(..kept.len().saturating_sub(*count));
        Ok(())
    }
}

impl<W: Write> Write for LogFilter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut all = std::mem::take(&mut self.unfinished);
        all.extend_from_slice(bytes);
        self.unfinished = all.split_off(memchr::memrchr(b'\n', &all).map_or(0, |at| at + 1));
        all.split_inclusive(|&byte| byte == b'\n').try_for_each(|line| self.take(line))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
