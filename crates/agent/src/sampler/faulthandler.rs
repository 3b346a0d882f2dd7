//! Has Python's `faulthandler` write its stacks, where we may not read the process's memory.

use std::collections::HashMap;
use std::io::{Read, Seek};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use podrun_process::signals;
use podrun_protocol::Stack;
use procfs::process::Process;

use crate::python::{PythonHooks, STACKS_SIGNAL};

const TIMEOUT: Duration = Duration::from_millis(300);
const POLL: Duration = Duration::from_millis(5);

pub struct Faulthandler {
    hooks: Arc<PythonHooks>,
    /// What each process has written for us, which must not count as progress.
    pub answered_bytes: HashMap<i32, u64>,
}

impl Faulthandler {
    pub fn new(hooks: Arc<PythonHooks>) -> Self {
        Self { hooks, answered_bytes: HashMap::new() }
    }

    pub fn of(&mut self, process: &Process) -> Option<Vec<Stack>> {
        // Without a handler the signal would kill the process. Go has a handler for every signal,
        // so the next one must have none.
        let status = process.status().ok()?;
        if status.sigcgt >> (STACKS_SIGNAL - 1) & 0b11 != 0b01 || status.state.starts_with('T') {
            return None;
        }
        let answers = &mut &self.hooks.stacks;
        answers.set_len(0).ok()?;
        signals::send_raw(process.pid, STACKS_SIGNAL);
        let (start, mut len) = (Instant::now(), 0);
        while start.elapsed() < TIMEOUT {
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

/// In `text`, the newest thread comes first, and in each thread the innermost frame.
fn parse(text: &str) -> Vec<Stack> {
    let frame = |line: &str| {
        let (file, rest) = line.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
        let (line, function) = rest.split_once(" in ")?;
        Some(Stack::frame(file, line, function))
    };
    let stack = |thread: &str| Stack {
        frames: thread.lines().rev().filter_map(frame).collect(),
        ..Stack::default()
    };
    text.rsplit("\n\n").map(stack).filter(|stack| !stack.frames.is_empty()).collect()
}
