//! Writes the instances' output, on a thread of its own, so that a slow reader delays no decision.

use std::io::{self, IsTerminal};
use std::os::fd::BorrowedFd;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use podrun_console::{self as console, Error};
use podrun_layout::Instance;
use podrun_process::ExitReason;
use podrun_protocol::{OutputSource, Stream};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdout};

use super::files::Files;
use super::log::SharedLog;
use super::options::OutputOptions;
use super::screen::{Piece, Screen, Style};

impl OutputOptions {
    /// Creates the files in `directory`, empty.
    pub(crate) fn prepare(&self, num_instances: usize) -> Result<(), Error> {
        let files = self.directory.as_ref().map(|one| Files::new(one, num_instances));
        files.map_or(Ok(()), |files| files.create()).map_err(Error::usage)
    }

    fn shows(&self, source: OutputSource) -> bool {
        source == OutputSource::LAUNCHER
            || self.shown.iter().any(|some| some.contains(&source.instance.0))
    }
}

/// What the printer tells the launcher.
pub(crate) enum PrinterEvent {
    /// A chunk of this source is printed, or dropped.
    Printed(OutputSource),
    /// A destination cannot be written any more. What is meant for it is dropped from now on.
    WriteFailed(Error),
    Finished,
}

/// The queue needs no bound of its own: the agent waits for [`PrinterEvent::Printed`].
pub(crate) struct Printer(Option<Sender<(OutputSource, Piece)>>);

impl Printer {
    pub fn start(
        options: OutputOptions,
        num_instances: usize,
        log: SharedLog,
        report: impl Fn(PrinterEvent) + Send + 'static,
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
            .spawn(move || print(&pieces, destinations, files, options, &log, &report))?;
        Ok(Self(Some(sender)))
    }

    pub fn print(&self, source: OutputSource, chunk: Vec<u8>) {
        self.send(source, Piece::Chunk(chunk));
    }

    /// Prints the launcher's own lines, between the instances'.
    pub fn print_own(&self, lines: &[String]) {
        let text = console::formatted(&(lines.join("\n") + "\n"));
        self.print(OutputSource::LAUNCHER, text.into_bytes());
    }

    /// Shows that instance's unfinished lines from now on, even if its output was hidden.
    pub fn let_prompt(&self, instance: Instance) {
        self.send(OutputSource { instance, stream: Stream::Stdout }, Piece::Prompter);
    }

    pub fn end_line(&self, source: OutputSource) {
        self.send(source, Piece::End);
    }

    /// Ends all lines. [`PrinterEvent::Finished`] follows.
    pub fn finish(&mut self) {
        self.0 = None;
    }

    fn send(&self, source: OutputSource, piece: Piece) {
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
    fn advance(&mut self, clock: Duration, report: &impl Fn(PrinterEvent)) {
        let (bytes, taken) = self.screen.advance(clock);
        if let Some(Err(error)) = self.descriptor.map(|descriptor| write_all(descriptor, &bytes)) {
            self.descriptor = None;
            report(PrinterEvent::WriteFailed(match error {
                // Like any program before `| head`, we say nothing, and exit as if by SIGPIPE.
                Errno::PIPE => Error::silent(ExitReason::Signal(libc::SIGPIPE).exit_code()),
                other => Error::new(format!("cannot write the job's output: {other}")),
            }));
        }
        taken.into_iter().map(PrinterEvent::Printed).for_each(report);
    }
}

fn print(
    pieces: &Receiver<(OutputSource, Piece)>,
    mut destinations: Vec<Destination>,
    mut files: Option<Files>,
    mut options: OutputOptions,
    log: &SharedLog,
    report: &impl Fn(PrinterEvent),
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
            if matches!(piece, Piece::Prompter) && !options.shows(*source) {
                options.shown.push(source.instance.0..=source.instance.0);
            }
            if let Some(Err(error)) = files.as_ref().map(|files| files.push(*source, piece)) {
                files = None;
                report(PrinterEvent::WriteFailed(Error::new(error)));
            }
        }
        match received {
            Ok((source, _)) if !options.shows(source) => report(PrinterEvent::Printed(source)),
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
    report(PrinterEvent::Finished);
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
