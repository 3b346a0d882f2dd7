//! Where another process's memory is closed to us, Python's `faulthandler` writes its own stacks.
//!
//! It must be set up before a stall, and in any program. So each instance gets a `sitecustomize` on
//! its `PYTHONPATH`. That lies in the agent's memory, as a zip archive, so nothing is left behind.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use std::{process, thread};

use procfs::process::Process;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::sample::Stack;
use crate::signals;

/// A real-time signal that no common runtime uses.
const SIGNAL: i32 = 59;
const MODULES: [(&str, &[u8]); 2] = [
    ("sitecustomize.py", include_bytes!("sitecustomize.py")),
    ("podrun_whole_files.py", include_bytes!("podrun_whole_files.py")),
];
const PATIENCE: Duration = Duration::from_millis(300);
const POLL: Duration = Duration::from_millis(5);

pub struct Dumps {
    archive: File,
    answers: File,
    /// What each process has written for us, which is no sign of its progress.
    pub answered_bytes: HashMap<i32, u64>,
}

impl Dumps {
    pub fn new() -> io::Result<Self> {
        let file = |name| memfd_create(name, MemfdFlags::CLOEXEC).map(File::from);
        let mut archive = file("podrun-python")?;
        archive.write_all(&zip(&MODULES))?;
        Ok(Self { archive, answers: file("podrun-stacks")?, answered_bytes: HashMap::new() })
    }

    /// What to set for an instance, whose `PYTHONPATH` would be `python_path`.
    pub fn variables(&self, python_path: Option<&OsStr>) -> [(OsString, OsString); 2] {
        let path = |file: &File| format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd());
        let mut longer = OsString::from(path(&self.archive));
        if let Some(rest) = python_path.filter(|rest| !rest.is_empty()) {
            longer.extend([OsStr::new(":"), rest]);
        }
        let request = format!("{SIGNAL}:{}", path(&self.answers));
        [("PYTHONPATH".into(), longer), ("PODRUN_STACKS".into(), request.into())]
    }

    pub fn of(&mut self, process: &Process) -> Option<Vec<Stack>> {
        // Without a handler the signal would kill it. Go has one for every signal.
        let status = process.status().ok()?;
        if status.sigcgt >> (SIGNAL - 1) & 0b11 != 0b01 || status.state.starts_with('T') {
            return None;
        }
        self.answers.set_len(0).ok()?;
        signals::send_raw(process.pid, SIGNAL);
        let (start, mut len) = (Instant::now(), 0);
        while start.elapsed() < PATIENCE {
            thread::sleep(POLL);
            if std::mem::replace(&mut len, self.answers.metadata().ok()?.len()) == len && len > 0 {
                break;
            }
        }
        let mut text = Vec::new();
        self.answers.rewind().and_then(|()| self.answers.read_to_end(&mut text)).ok()?;
        *self.answered_bytes.entry(process.pid).or_default() += text.len() as u64;
        Some(parse(&String::from_utf8_lossy(&text)))
    }
}

/// The newest thread comes first, and in each the innermost frame.
fn parse(text: &str) -> Vec<Stack> {
    let frame = |line: &str| {
        let (file, rest) = line.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
        let (line, function) = rest.split_once(" in ")?;
        Some(super::frame(file, &line, function))
    };
    let stack = |thread: &str| Stack {
        frames: thread.lines().rev().filter_map(frame).collect(),
        ..Stack::default()
    };
    text.rsplit("\n\n").map(stack).filter(|stack| !stack.frames.is_empty()).collect()
}

/// An archive of `files`, not compressed.
fn zip(files: &[(&str, &[u8])]) -> Vec<u8> {
    const FIRST_DAY: u32 = 0x21 << 16;
    let words =
        |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let (mut body, mut index) = (Vec::new(), Vec::new());
    for (name, content) in files {
        let (len, name_len) = (content.len() as u32, name.len() as u32);
        // From the version that is needed up to the length of the extra field, in both headers.
        let facts =
            [&[10, 0][..], &words(&[0, FIRST_DAY, crc32fast::hash(content), len, len, name_len])];
        let (facts, name, start) = (facts.concat(), name.as_bytes(), words(&[body.len() as u32]));
        body.extend([b"PK\x03\x04", &facts[..], name, content].concat());
        index.extend([b"PK\x01\x02\x0a\x00", &facts[..], &[0; 10], &start, name].concat());
    }
    let counts = files.len() as u32 * 0x0001_0001;
    let end = words(&[0, counts, index.len() as u32, body.len() as u32]);
    [&body[..], &index, b"PK\x05\x06", &end, &[0; 2]].concat()
}
