//! Runs helper processes in the background, such as `ssh`, `mpirun` or podrun itself.
#![allow(unsafe_code, reason = "runs a few system calls between fork and exec")]

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{self, Pid, Signal};

use crate::exit::ExitReason;
use crate::{signals, subreaper};

const TAIL_BYTES: u64 = 4096;
const TAIL_LINES: usize = 24;

/// A child's output, kept in memory so that it can be shown if the child fails.
pub struct CapturedOutput(File);

impl CapturedOutput {
    /// Makes an empty one.
    pub fn new() -> io::Result<Self> {
        let file = crate::memory_file::create("podrun-child-output")?;
        fcntl_setfl(&file, OFlags::APPEND)?;
        Ok(Self(file))
    }

    /// Returns a file to give to the child as its stdout or stderr.
    pub fn writer(&self) -> io::Result<File> {
        self.0.try_clone()
    }

    /// Forgets the output so far.
    pub fn clear(&self) {
        let _ = self.0.set_len(0);
    }

    fn tail(&self, most_bytes: u64) -> String {
        let len = self.0.metadata().map_or(0, |file| file.len());
        let mut bytes = vec![0; len.min(most_bytes) as usize];
        let _ = self.0.read_exact_at(&mut bytes, len.saturating_sub(most_bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Returns the last lines that have words in them, as plain text.
    pub fn lines(&self) -> Vec<String> {
        let text = self.tail(TAIL_BYTES);
        let lines = text.lines().filter(|line| line.contains(char::is_alphanumeric));
        let mut lines: Vec<_> =
            lines.map(|line| line.trim().replace(char::is_control, " ")).collect();
        lines.split_off(lines.len().saturating_sub(TAIL_LINES))
    }

    /// Returns those lines under a heading, for the details of an error.
    pub fn quoted(&self, tool: &str) -> Vec<String> {
        let lines = self.lines();
        let heading = (!lines.is_empty()).then(|| format!("podrun: the last output of {tool}:"));
        heading.into_iter().chain(lines.iter().map(|line| format!("  | {line}"))).collect()
    }
}

/// Returns the command `podrun internal ROLE`.
pub fn internal_command(role: &str) -> Command {
    // Unlike a path, this link still leads to the same build after an upgrade.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("podrun").args(["internal", role]);
    command
}

/// Starts `command` with one end of a socket pair as its stdout, and returns the other end.
pub fn spawn_on_socket(mut command: Command) -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    // `command` is dropped at once, since its copy of the child's end would hide the child's death.
    Ok((command.stdout(OwnedFd::from(theirs)).spawn()?, ours))
}

/// Starts `command` in a session of its own, where it gets no Ctrl-C and can ask no questions.
/// With a `death_signal`, it gets that when the calling thread ends.
pub fn spawn(mut command: Command, death_signal: Option<Signal>) -> io::Result<Child> {
    let prepare = move || {
        process::setsid()?;
        signals::unblock_all();
        Ok(process::set_parent_process_death_signal(death_signal)?)
    };
    // SAFETY: `prepare` only makes system calls: it takes no lock and allocates nothing.
    unsafe { command.pre_exec(prepare) }.spawn()
}

/// Returns how `child` has ended, unless it runs on for longer than `timeout`.
pub fn wait(child: &mut Child, timeout: Duration) -> Option<ExitReason> {
    let start = Instant::now();
    loop {
        match child.try_wait().ok()? {
            Some(status) => return Some(status.into()),
            None if start.elapsed() >= timeout => return None,
            None => thread::sleep(Duration::from_millis(1)),
        }
    }
}

/// Kills `child`, with its process group if it leads one. Returns how it ended.
pub fn kill(child: &mut Child) -> ExitReason {
    if matches!(child.try_wait(), Ok(None)) {
        subreaper::signal(Pid::from_child(child), Signal::KILL);
    }
    child.wait().map_or(ExitReason::Code(1), ExitReason::from)
}

/// Returns the last lines of a quick command's stdout, if it succeeds within `timeout`.
pub fn output(command: Command, timeout: Duration) -> Option<String> {
    Some(capture(command, timeout)?.lines().join("\n"))
}

/// Like [`output`], but returns all of it, as it was written.
pub fn whole_output(command: Command, timeout: Duration) -> Option<String> {
    Some(capture(command, timeout)?.tail(u64::MAX))
}

fn capture(mut command: Command, timeout: Duration) -> Option<CapturedOutput> {
    let answer = CapturedOutput::new().ok()?;
    command.stdin(Stdio::null()).stdout(answer.writer().ok()?).stderr(Stdio::null());
    let mut child = spawn(command, Some(Signal::KILL)).ok()?;
    wait(&mut child, timeout);
    (kill(&mut child) == ExitReason::Code(0)).then_some(answer)
}
