//! Starts programs without waiting for each to begin, which `std::process::Command` would.
//!
//! Those waits leave all cores but one idle. A program that cannot begin says so in one pipe,
//! which is read when all are started.
#![allow(unsafe_code, reason = "runs a few system calls between fork and exec")]

use std::ffi::{CStr, c_char};
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::AsFd;
use std::ptr;
use std::time::Duration;

use rustix::process::Pid;

use crate::readiness::readable;

pub(super) struct Forks {
    complaints: PipeReader,
    /// Each child has a copy until it begins. `None` once all are started.
    for_children: Option<PipeWriter>,
}

impl Forks {
    pub fn new() -> io::Result<Self> {
        io::pipe().map(|(complaints, writer)| Self { complaints, for_children: Some(writer) })
    }

    /// # Safety
    /// `prepare`, which the child runs, takes no lock and allocates nothing.
    pub unsafe fn start<'a>(
        &self,
        path: &CStr,
        arguments: impl Iterator<Item = &'a CStr>,
        variables: impl Iterator<Item = &'a CStr>,
        prepare: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<Pid> {
        let complaints = self.for_children.as_ref().expect("none is started after the wait");
        let (arguments, variables) = (pointers(arguments), pointers(variables));
        // SAFETY: the child makes only system calls, and never returns. Both lists end in null, and
        // their strings outlive the call.
        unsafe {
            match libc::fork() {
                0 => {}
                pid => return Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error),
            }
            // Rust ignores it, and that would be inherited.
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            let error = prepare().err().unwrap_or_else(|| {
                libc::execvpe(path.as_ptr(), arguments.as_ptr(), variables.as_ptr());
                io::Error::last_os_error()
            });
            let _ = rustix::io::write(
                complaints,
                &error.raw_os_error().unwrap_or(libc::EINVAL).to_ne_bytes(),
            );
            libc::_exit(127)
        }
    }

    /// Waits for up to `patience`. The error is that of a program that could not begin.
    pub fn have_all_begun(&mut self, patience: Duration) -> io::Result<bool> {
        self.for_children = None;
        if readable([self.complaints.as_fd()], Some(patience))? == [false] {
            return Ok(false);
        }
        let mut code = [0; size_of::<i32>()];
        match self.complaints.read(&mut code)? {
            0 => Ok(true),
            _ => Err(io::Error::from_raw_os_error(i32::from_ne_bytes(code))),
        }
    }
}

fn pointers<'a>(strings: impl Iterator<Item = &'a CStr>) -> Vec<*const c_char> {
    strings.map(CStr::as_ptr).chain([ptr::null()]).collect()
}
