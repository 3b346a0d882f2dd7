//! Reads Python's stacks out of another process's memory with py-spy, without stopping it.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::panic::{self, AssertUnwindSafe};

use podrun_protocol::Stack;
use procfs::ProcError;
use procfs::process::{MMapPath, Process};
use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy, StackTrace};

use super::faulthandler::Faulthandler;

/// Of an instance's processes, such as loader workers, only so many are looked at.
const MAX_PROCESSES: usize = 8;
/// A stack that changes while it is read gives an error.
const TRIES: usize = 3;

pub struct StackReader {
    /// These are kept, since setting one up takes tens of milliseconds.
    spies: HashMap<i32, PythonSpy>,
    faulthandler: Option<Faulthandler>,
}

impl StackReader {
    pub fn new(faulthandler: Option<Faulthandler>) -> Self {
        Self { spies: HashMap::new(), faulthandler }
    }

    pub fn forget_the_dead(&mut self) {
        self.spies.retain(|&pid, _| Process::new(pid).is_ok());
        if let Some(faulthandler) = &mut self.faulthandler {
            faulthandler.answered_bytes.retain(|&pid, _| Process::new(pid).is_ok());
        }
    }

    pub fn bytes_written_for_us(&self, tree: &[Process]) -> u64 {
        tree.iter().filter_map(|one| self.faulthandler.as_ref()?.answered_bytes.get(&one.pid)).sum()
    }

    pub fn of(&mut self, tree: &[Process]) -> Vec<Stack> {
        let each = tree.iter().map(|process| self.of_process(process));
        let pythons = each.filter(|stacks| !stacks.is_empty()).take(MAX_PROCESSES);
        let marked = pythons.enumerate().flat_map(|(place, stacks)| {
            stacks.into_iter().map(move |stack| Stack { is_of_child: place > 0, ..stack })
        });
        marked.collect()
    }

    fn of_process(&mut self, process: &Process) -> Vec<Stack> {
        // py-spy reads structures that change under it, and the agent must outlive its panic.
        let spied = panic::catch_unwind(AssertUnwindSafe(|| self.spy_on(process))).ok().flatten();
        // `faulthandler` walks the other threads' frames while they run, which can crash the
        // process. So a read that has merely failed gives no stacks this time.
        let is_closed = || matches!(process.mem(), Err(ProcError::PermissionDenied(_)));
        spied
            .or_else(|| self.faulthandler.as_mut().filter(|_| is_closed())?.of(process))
            .unwrap_or_default()
    }

    fn spy_on(&mut self, process: &Process) -> Option<Vec<Stack>> {
        let mut spy = self.spies.remove(&process.pid).or_else(|| {
            let config = Config {
                blocking: LockingStrategy::NonBlocking,
                dump_locals: 1,
                ..Config::default()
            };
            is_python(process).then(|| PythonSpy::new(process.pid, &config).ok())?
        })?;
        let traces = (0..TRIES).find_map(|_| spy.get_stack_traces().ok())?;
        self.spies.insert(process.pid, spy);
        // The newest thread comes first.
        Some(traces.iter().rev().filter(|trace| !trace.frames.is_empty()).map(stack).collect())
    }
}

fn is_python(process: &Process) -> bool {
    let has_the_name = |map: procfs::process::MemoryMap| match map.pathname {
        MMapPath::Path(path) => path.file_name().is_some_and(|name| {
            name.to_string_lossy().trim_start_matches("lib").starts_with("python")
        }),
        _ => false,
    };
    process.maps().is_ok_and(|maps| maps.into_iter().any(has_the_name))
}

fn stack(trace: &StackTrace) -> Stack {
    let frames = trace.frames.iter().rev();
    let working = frames.clone().filter(|frame| !Stack::is_for_waiting(&frame.filename));
    let locals = working.flat_map(|frame| frame.locals.iter().flatten());
    let values: Vec<_> = locals.map(|local| &local.repr).collect();
    Stack {
        is_of_child: false,
        frames: frames.map(|one| Stack::frame(&one.filename, one.line, &one.name)).collect(),
        digest: BuildHasherDefault::<DefaultHasher>::default().hash_one(values),
    }
}
