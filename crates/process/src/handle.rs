//! Signals and watches a process that is not our child, and never a later one that has its id.

use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{fs, io, thread};

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};

use crate::poll::readable;

/// How often we look for an exit where there is no pidfd.
const EXIT_POLL: Duration = Duration::from_millis(50);

/// One process.
pub struct Handle {
    pid: Pid,
    /// Linux before 5.3 has none, and some sandboxes refuse it.
    pidfd: Option<OwnedFd>,
    /// Without a pidfd, this tells the process from a later one.
    start_time: Option<u64>,
    exit_socket: Option<UnixStream>,
}

impl Handle {
    /// Fails if there is no such process.
    pub fn open(pid: Pid) -> io::Result<Self> {
        let (pidfd, start_time) = (pidfd_open(pid, PidfdFlags::empty()), start_time(pid));
        match (pidfd, start_time) {
            (Err(error), None) => Err(error.into()),
            (pidfd, _) => Ok(Self { pid, pidfd: pidfd.ok(), start_time, exit_socket: None }),
        }
    }

    /// Sends `signal`, unless the process has exited.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        match self.pidfd.as_ref().map(|pidfd| pidfd_send_signal(pidfd, signal)) {
            Some(Ok(())) => Ok(()),
            _ if self.has_exited() => Err(Errno::SRCH.into()),
            _ => Ok(kill_process(self.pid, signal)?),
        }
    }

    /// Returns whether it has exited, reaped or not.
    pub fn has_exited(&self) -> bool {
        match &self.pidfd {
            Some(pidfd) => matches!(readable([pidfd.as_fd()], Some(Duration::ZERO)), Ok([true])),
            None => start_time(self.pid) != self.start_time,
        }
    }

    /// Returns a descriptor that becomes readable when it exits. It is open while the handle lives.
    pub fn watch(&mut self) -> io::Result<BorrowedFd<'_>> {
        if let Some(pidfd) = &self.pidfd {
            return Ok(pidfd.as_fd());
        }
        let (reader, writer) = UnixStream::pair()?;
        let watched = Self { pidfd: None, exit_socket: None, ..*self };
        thread::Builder::new().spawn(move || {
            while !watched.has_exited() {
                thread::sleep(EXIT_POLL);
            }
            // Closing would not do, since a forked child may have a copy.
            writer.shutdown(Shutdown::Write)
        })?;
        Ok(UnixStream::as_fd(self.exit_socket.insert(reader)))
    }
}

/// Returns `None` once the process has exited.
fn start_time(pid: Pid) -> Option<u64> {
    let bytes = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    // The name before the fields may have any character.
    let mut fields = text.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| !["Z", "X"].contains(state))?;
    fields.nth(18)?.parse().ok()
}
