//! Writes the instances' output, on a thread of its own, so that a slow reader delays no decision.

mod files;
mod screen;
mod tail;

use std::io::{self, IsTerminal};
use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use podrun_layout::Instance;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdout};

use self::files::Files;
pub(crate) use self::screen::Piece;
use self::screen::{Screen, Style};
pub(crate) use self::tail::Tail;
use crate::journal::SharedLog;
use crate::protocol::{Source, Status, Stream};
use crate::{Outcome, refusal};

/// How the instances' output is shown.
#[derive(Clone, Debug)]
pub struct OutputOptions {
    /// What each line starts with.
    pub tags: Tags,
    /// A directory that gets each instance's output too, laid out as by Open MPI.
    pub directory: Option<PathBuf>,
    /// The instances whose output is shown.
    pub shown: Vec<RangeInclusive<usize>>,
}

/// What a line starts with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tags {
    /// Nothing.
    Nothing,
    /// `[3] `
    Numbers,
    /// `[1,3]<stdout>:`
    OfOpenMpi,
}

impl OutputOptions {
    /// Makes the files in `directory`, empty.
    pub(crate) fn prepare(&self, num_instances: usize) -> Result<(), Outcome> {
        let files = self.directory.as_ref().map(|one| Files::new(one, num_instances));
        files.map_or(Ok(()), |files| files.create()).map_err(refusal)
    }

    fn shows(&self, source: Source) -> bool {
        source == Source::LAUNCHER
            || self.shown.iter().any(|some| some.contains(&source.instance.0))
    }
}

/// What the printer tells the launcher.
pub(crate) enum Progress {
    /// A chunk of this source has been dealt with.
    Taken(Source),
    /// A destination cannot be written any more. What is meant for it is dropped from now on.
    Lost(Outcome),
    Finished,
}

/// The queue needs no bound of its own: the agent waits for [`Progress::Taken`].
pub(crate) struct Printer(Option<Sender<(Source, Piece)>>);

impl Printer {
    pub fn start(
        options: OutputOptions,
        num_instances: usize,
        log: SharedLog,
        report: impl Fn(Progress) + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, pieces) = mpsc::channel();
        let tag_digits = (num_instances - 1).to_string().len();
        let files = options.directory.as_ref().map(|one| Files::new(one, num_instances));
        let prompter = Instance(options.shown.iter().map(|some| *some.start()).min().unwrap_or(0));
        let destination = |descriptor: BorrowedFd<'static>, has_stderr| Destination {
            descriptor: Some(descriptor),
            screen: Screen::new(Style {
                tags: options.tags,
                tag_digits,
                prompter,
                is_terminal: descriptor.is_terminal(),
                has_stderr,
            }),
        };
        let is_merged = is_same_file(stdout(), stderr());
        let mut destinations = vec![destination(stdout(), is_merged)];
        if !is_merged {
            destinations.push(destination(stderr(), true));
        }
        thread::Builder::new()
            .spawn(move || print(&pieces, destinations, files, &options, &log, &report))?;
        Ok(Self(Some(sender)))
    }

    pub fn print(&self, source: Source, chunk: Vec<u8>) {
        self.send(source, Piece::Chunk(chunk));
    }

    /// Prints the launcher's own lines, between the instances'.
    pub fn say(&self, lines: &[String]) {
        self.print(
            Source::LAUNCHER,
            crate::speech::styled(&(lines.join("\n") + "\n")).into_bytes(),
        );
    }

    pub fn end_line(&self, source: Source) {
        self.send(source, Piece::End);
    }

    /// Ends all lines. [`Progress::Finished`] follows.
    pub fn finish(&mut self) {
        self.0 = None;
    }

    fn send(&self, source: Source, piece: Piece) {
        if let Some(sender) = &self.0 {
            let _ = sender.send((source, piece));
        }
    }
}

struct Destination {
    /// `None` once a write has failed.
    descriptor: Option<BorrowedFd<'static>>,
    screen: Screen,
}

impl Destination {
    fn advance(&mut self, clock: Duration, report: &impl Fn(Progress)) {
        let (bytes, taken) = self.screen.advance(clock);
        if let Some(Err(error)) = self.descriptor.map(|descriptor| write_all(descriptor, &bytes)) {
            self.descriptor = None;
            report(Progress::Lost(match error {
                // As for any program before `| head`: no words, and the code of SIGPIPE.
                Errno::PIPE => Outcome {
                    code: Status::Signal(libc::SIGPIPE).exit_code(),
                    ..Outcome::default()
                },
                other => Outcome::failure(1, format!("cannot write the job's output: {other}")),
            }));
        }
        taken.into_iter().map(Progress::Taken).for_each(report);
    }
}

fn print(
    pieces: &Receiver<(Source, Piece)>,
    mut destinations: Vec<Destination>,
    mut files: Option<Files>,
    options: &OutputOptions,
    log: &SharedLog,
    report: &impl Fn(Progress),
) {
    // Time in which our reader holds us up does not count, since no instance is to blame for it.
    let mut clock = Duration::ZERO;
    loop {
        let wake_at = destinations.iter().filter_map(|one| one.screen.wake_at()).min();
        let start = Instant::now();
        let received =
            pieces.recv_timeout(wake_at.map_or(Duration::MAX, |at| at.saturating_sub(clock)));
        clock += start.elapsed();
        if let Ok((source, piece)) = &received {
            log.push(*source, piece);
            if let Some(Err(error)) = files.as_ref().map(|files| files.push(*source, piece)) {
                files = None;
                report(Progress::Lost(Outcome::failure(1, error)));
            }
        }
        match received {
            Ok((source, _)) if !options.shows(source) => report(Progress::Taken(source)),
            Ok((source, piece)) => {
                let index =
                    if source.stream == Stream::Stdout { 0 } else { destinations.len() - 1 };
                destinations[index].screen.push(source, piece);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
        destinations.iter_mut().for_each(|one| one.advance(clock, report));
    }
    for destination in &mut destinations {
        destination.screen.end_all();
        destination.advance(clock, report);
    }
    report(Progress::Finished);
}

fn is_same_file(one: BorrowedFd<'_>, other: BorrowedFd<'_>) -> bool {
    let identity = |file| rustix::fs::fstat(file).map(|stat| (stat.st_dev, stat.st_ino));
    identity(one) == identity(other)
}

fn write_all(descriptor: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(descriptor, bytes) {
            Ok(written) => bytes = &bytes[written..],
            // Whoever shares the descriptor with us may have made it non-blocking.
            Err(Errno::AGAIN | Errno::INTR) => {
                let _ = poll(&mut [PollFd::new(&descriptor, PollFlags::OUT)], None);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
