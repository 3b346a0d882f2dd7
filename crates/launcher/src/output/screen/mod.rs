//! Merges the streams of many instances into one, as whole tagged lines. Pure: time is an argument.
//!
//! A line is held back until it is complete, with three exceptions, which leave it *open*: a
//! progress bar, a prompt, and a line too long to hold. Any other output may replace a bar. While
//! other text is open, the other sources wait; if it then stops growing, it is cut off.
//!
//! Nested bars move the cursor up. A source may do that only over rows that it has just written.
//!
//! Without tags and off a terminal, the output may be binary. It is then *verbatim*: the only byte
//! that is ever added is a newline between two sources.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::mem;
use std::time::Duration;

use podrun_layout::Instance;
use podrun_protocol::{CHUNK_BYTES, OutputSource};

use super::options::Tags;

/// This is more than a chunk, so that the chunk that ends a long line never opens the next.
const LONG_LINE_BYTES: usize = 2 * CHUNK_BYTES;
/// Past this, a line that keeps growing no longer keeps the others waiting.
const ENDLESS_LINE_BYTES: usize = 1 << 30;
/// How long the start of a line waits for its end before it is taken for a prompt or a bar.
const PROMPT_DELAY: Duration = Duration::from_millis(50);
/// How long open text keeps the others waiting, unless it grows by another chunk.
const HOLD_TIME: Duration = Duration::from_secs(1);

const CURSOR_UP: &[u8] = b"\x1b[A";

pub(crate) enum Piece {
    Chunk(Vec<u8>),
    /// The source has ended, and so has its last line.
    End,
    /// The source's instance is the prompter from now on.
    Prompter,
}

pub(super) struct Style {
    pub tags: Tags,
    /// The width of the number in one of our own tags.
    pub tag_digits: usize,
    /// The instance whose unfinished lines are shown.
    pub prompter: Instance,
    pub is_terminal: bool,
    /// Whether the launcher's last lines may follow here.
    pub has_stderr: bool,
}

impl Style {
    fn is_verbatim(&self) -> bool {
        self.tags == Tags::Nothing && !self.is_terminal
    }
}

#[derive(Default)]
struct Line {
    /// The text that is yet to be shown. For a bar it is the whole frame, which may be drawn again.
    text: Vec<u8>,
    is_dirty: bool,
    is_bar: bool,
    /// The last byte was `\r`. The next one tells a line's end from a new frame.
    after_return: bool,
    /// When to show it, if it is still unfinished then.
    due: Option<Duration>,
}

#[derive(Clone, Copy)]
struct Open {
    source: OutputSource,
    is_bar: bool,
    bytes: usize,
    held_until: Duration,
}

pub(super) struct Screen {
    style: Style,
    /// The unfinished lines.
    lines: BTreeMap<OutputSource, Line>,
    open: Option<Open>,
    /// The source that wrote last, and how many of the rows above the cursor are its own.
    own_rows: Option<(OutputSource, usize)>,
    /// Whether more than one source has written.
    is_shared: bool,
    waiting: VecDeque<(OutputSource, Piece)>,
    now: Duration,
    out: Vec<u8>,
}

impl Screen {
    pub fn new(style: Style) -> Self {
        let (lines, waiting, now, out) = Default::default();
        Self { style, lines, open: None, own_rows: None, is_shared: false, waiting, now, out }
    }

    pub fn push(&mut self, source: OutputSource, piece: Piece) {
        self.waiting.push_back((source, piece));
    }

    pub fn end_all(&mut self) {
        let mut sources: Vec<_> = self.waiting.iter().map(|&(source, _)| source).collect();
        sources.extend(self.lines.keys());
        sources.into_iter().for_each(|source| self.push(source, Piece::End));
    }

    /// Returns when [`advance`](Self::advance) will have something to do without new input.
    pub fn wake_at(&self) -> Option<Duration> {
        let dues =
            self.lines.iter().filter_map(|(&of, line)| Some(line.due?.max(self.free_at(of))));
        dues.chain(self.waiting.iter().map(|&(source, _)| self.free_at(source))).min()
    }

    /// Returns the bytes to write, and the source of each chunk that is done with.
    pub fn advance(&mut self, now: Duration) -> (Vec<u8>, Vec<OutputSource>) {
        self.now = now;
        let mut taken = Vec::new();
        while let Some(index) = self.waiting.iter().position(|&(one, _)| self.free_at(one) <= now) {
            let (source, piece) = self.waiting.remove(index).expect("it was just found");
            let mut line = self.lines.remove(&source).unwrap_or_default();
            match piece {
                Piece::Chunk(chunk) => {
                    match self.style.is_verbatim() {
                        true => self.take_verbatim(source, &mut line, &chunk),
                        false => self.take_chunk(source, &mut line, &chunk),
                    }
                    taken.push(source);
                }
                Piece::End if self.is_unfinished(source, &line) => {
                    self.end_source(source, &mut line)
                }
                Piece::End => continue,
                Piece::Prompter => self.style.prompter = source.instance,
            }
            if line.after_return || self.is_unfinished(source, &line) {
                self.lines.insert(source, line);
            }
        }
        let is_due = |line: &Line| line.due.is_some_and(|due| due <= now);
        while let Some((&source, _)) =
            self.lines.iter().find(|&(&source, line)| is_due(line) && self.free_at(source) <= now)
        {
            let mut line = self.lines.remove(&source).unwrap_or_default();
            line.is_bar |= line.after_return;
            self.show(source, &mut line);
            self.lines.insert(source, line);
        }
        (mem::take(&mut self.out), taken)
    }

    /// Returns the time from which `source` may write.
    fn free_at(&self, source: OutputSource) -> Duration {
        let holder = self.open.filter(|open| open.source != source && !open.is_bar);
        holder.map_or(Duration::ZERO, |open| open.held_until)
    }

    fn is_open(&self, source: OutputSource) -> bool {
        self.open.is_some_and(|open| open.source == source)
    }

    fn is_unfinished(&self, source: OutputSource, line: &Line) -> bool {
        !line.text.is_empty() || self.is_open(source)
    }

    fn take_chunk(&mut self, source: OutputSource, line: &mut Line, chunk: &[u8]) {
        let mut start = 0;
        for end in memchr::memchr3_iter(b'\n', b'\r', CURSOR_UP[0], chunk) {
            let controls: [&[u8]; 3] = [b"\n", b"\r", CURSOR_UP];
            let Some(control) = controls.into_iter().find(|one| chunk[end..].starts_with(one))
            else {
                continue;
            };
            self.take_text(source, line, &chunk[start..end]);
            match control {
                b"\n" => self.end_line(source, line),
                b"\r" => line.after_return = true,
                _ => self.move_up(source, line),
            }
            start = end + control.len();
        }
        self.take_text(source, line, &chunk[start..]);

        line.is_bar &= line.text.len() < LONG_LINE_BYTES;
        self.show_or_hold(source, line);
    }

    fn take_verbatim(&mut self, source: OutputSource, line: &mut Line, chunk: &[u8]) {
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', chunk) {
            self.take_text(source, line, &chunk[start..end]);
            self.end_line(source, line);
            start = end + 1;
        }
        self.take_text(source, line, &chunk[start..]);
        // A `\r` that text follows may be a bar's, which is shown at once and holds nobody up.
        if line.text.split_last().is_some_and(|(_, before)| before.contains(&b'\r')) {
            self.show_and_give_way(source, line);
        } else {
            self.show_or_hold(source, line);
        }
    }

    fn show_and_give_way(&mut self, source: OutputSource, line: &mut Line) {
        self.show(source, line);
        self.open.iter_mut().for_each(|open| open.held_until = self.now);
    }

    fn show_or_hold(&mut self, source: OutputSource, line: &mut Line) {
        if !line.is_dirty {
            return;
        }
        if line.is_bar || line.text.len() >= LONG_LINE_BYTES || self.is_open(source) {
            self.show(source, line);
        } else if line.after_return || source.instance == self.style.prompter {
            line.due.get_or_insert(self.now + PROMPT_DELAY);
        }
    }

    fn take_text(&mut self, source: OutputSource, line: &mut Line, text: &[u8]) {
        if text.is_empty() {
            return;
        }
        if mem::take(&mut line.after_return) {
            line.is_bar = true;
            if line.is_dirty {
                self.show(source, line);
            }
            line.text.clear();
            if let Some(open) = self.open.as_mut().filter(|open| open.source == source) {
                open.is_bar = true;
            }
        }
        line.text.extend_from_slice(text);
        line.is_dirty = true;
    }

    fn end_source(&mut self, source: OutputSource, line: &mut Line) {
        if self.style.is_verbatim() && !self.style.has_stderr {
            self.show_and_give_way(source, line);
            if !self.is_shared {
                return;
            }
        }
        self.end_line(source, line);
    }

    fn end_line(&mut self, source: OutputSource, line: &mut Line) {
        line.is_bar = false;
        if line.is_dirty || !self.is_open(source) {
            self.show(source, line);
        }
        self.out.extend_from_slice(if line.after_return { b"\r\n" } else { b"\n" });
        self.open = None;
        self.own_rows = self.own_rows.map(|(source, rows)| (source, rows + 1));
        line.text.clear();
        line.after_return = false;
    }

    /// Leaves the row above open, as a bar that has no frame to draw again.
    fn move_up(&mut self, source: OutputSource, line: &mut Line) {
        line.is_bar = true;
        if line.is_dirty {
            self.show(source, line);
        }
        line.text.clear();
        if let Some((_, rows @ 1..)) = self.own_rows.as_mut().filter(|(owner, _)| *owner == source)
        {
            *rows -= 1;
            self.out.extend_from_slice(CURSOR_UP);
            self.open = Some(Open { source, is_bar: true, bytes: 0, held_until: self.now });
        }
    }

    /// Writes what there is of `line`, and leaves it open.
    fn show(&mut self, source: OutputSource, line: &mut Line) {
        let held_until = self.now + HOLD_TIME;
        let mut open = match self.open {
            Some(open) if open.source == source && !open.is_bar => open,
            _ => {
                self.start_line(source, line.is_bar);
                Open { source, is_bar: line.is_bar, bytes: 0, held_until }
            }
        };
        let bytes = open.bytes + line.text.len();
        if bytes / CHUNK_BYTES > open.bytes / CHUNK_BYTES && bytes < ENDLESS_LINE_BYTES {
            open.held_until = held_until;
        }
        self.open = Some(Open { is_bar: line.is_bar, bytes, ..open });
        self.out.extend_from_slice(&line.text);
        if !line.is_bar {
            line.text.clear();
        }
        (line.is_dirty, line.due) = (false, None);
    }

    /// Gets the open line out of the way, and writes the tag.
    fn start_line(&mut self, source: OutputSource, is_bar: bool) {
        let separator: &[u8] = match self.open {
            None => b"",
            Some(open) if open.source == source => b"\r",
            Some(open) if open.is_bar && self.style.is_terminal => {
                // The bar is drawn again below the text that takes its place.
                if let Some(bar) =
                    self.lines.get_mut(&open.source).filter(|bar| !is_bar && !bar.text.is_empty())
                {
                    bar.due = Some(self.now);
                }
                b"\r\x1b[J"
            }
            Some(open) if open.is_bar && is_bar => b"\r",
            Some(_) => b"\n",
        };
        self.out.extend_from_slice(separator);
        self.is_shared |= self.own_rows.is_some_and(|(owner, _)| owner != source);
        self.own_rows = self.own_rows.filter(|&(owner, _)| owner == source).or(Some((source, 0)));
        let (instance, digits) = (source.instance.0, self.style.tag_digits);
        match self.style.tags {
            Tags::Numbers if source != OutputSource::LAUNCHER => {
                write!(self.out, "[{instance:digits$}] ")
            }
            Tags::OfOpenMpi if source != OutputSource::LAUNCHER => {
                write!(self.out, "[1,{instance}]<{}>:", source.stream.name())
            }
            _ => Ok(()),
        }
        .expect("a Vec takes anything");
    }
}
