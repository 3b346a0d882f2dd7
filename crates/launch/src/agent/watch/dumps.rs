//! Where another process's memory is closed to us, Python's `faulthandler` writes its own stacks.

use std::collections::HashMap;
use std::io::{Read, Seek};
use std::thread;
use std::time::{Duration, Instant};

use procfs::process::Process;

use crate::agent::python::{Hooks, STACKS_SIGNAL};
use crate::sample::Stack;
use crate::signals;

const PATIENCE: Duration = Duration::from_millis(300);
const POLL: Duration = Duration::from_millis(5);

pub struct Dumps {
    hooks: Hooks,
    /// What each process has written for us, which is no sign of its progress.
    pub answered_bytes: HashMap<i32, u64>,
}

impl Dumps {
    pub fn new(hooks: Hooks) -> Self {
        Self { hooks, answered_bytes: HashMap::new() }
    }

    pub fn of(&mut self, process: &Process) -> Option<Vec<Stack>> {
        // Without a handler the signal would kill it. Go has one for every signal.
        let status = process.status().ok()?;
        if status.sigcgt >> (STACKS_SIGNAL - 1) & 0b11 != 0b01 || status.state.starts_with('T') {
            return None;
        }
        let answers = &mut self.hooks.stacks;
        answers.set_len(0).ok()?;
        signals::send_raw(process.pid, STACKS_SIGNAL);
        let (start, mut len) = (Instant::now(), 0);
        while start.elapsed() < PATIENCE {
            thread::sleep(POLL);
            if std::mem::replace(&mut len, answers.metadata().ok()?.len()) == len && len > 0 {
                break;
            }
        }
        let mut text = Vec::new();
        answers.rewind().and_then(|()| answers.read_to_end(&mut text)).ok()?;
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
