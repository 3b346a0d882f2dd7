//! The agent's second thread, which looks at the instances. That can be slow, or hang with them.

mod dumps;
mod processes;
mod stacks;

use std::fmt::Display;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use podrun_layout::Instance;

use self::dumps::Dumps;
use self::stacks::Stacks;
use super::python::Hooks;
use crate::link::Link;
use crate::protocol::{News, Purpose};
use crate::sample::Sample;

const MEMORY_PERIOD: Duration = Duration::from_millis(100);
/// With many processes, the checks of memory slow down so as to take one part in this many.
const IDLE_FACTOR: u32 = 200;

/// A program starts MPI early, if at all.
const LOOKS_FOR_MPI: usize = 120;

enum Task {
    /// Fill in the rest of these.
    Sample(Purpose, bool, Vec<Sample>),
    /// The instance has ended, and its id may pass to another process.
    Forget(Instance),
}

pub(super) struct Watcher(Sender<Task>);

/// A limit that no cgroup enforces, and the instances' processes.
pub(super) type MemoryLimit = (u64, Vec<(Instance, i32)>);

impl Watcher {
    /// Call it after the last fork.
    pub fn start(
        link: Link,
        hooks: Option<Hooks>,
        limit: Option<MemoryLimit>,
        minds_mpi: bool,
    ) -> io::Result<Self> {
        let dumps = hooks.map(Dumps::new);
        let (sender, tasks) = mpsc::channel();
        thread::Builder::new()
            .spawn(move || watch(&tasks, &link, Stacks::new(dumps), limit, minds_mpi))?;
        Ok(Self(sender))
    }

    pub fn sample(&self, purpose: Purpose, with_stacks: bool, begun: Vec<Sample>) {
        let _ = self.0.send(Task::Sample(purpose, with_stacks, begun));
    }

    pub fn forget(&self, instance: Instance) {
        let _ = self.0.send(Task::Forget(instance));
    }
}

fn watch(
    tasks: &Receiver<Task>,
    link: &Link,
    mut stacks: Stacks,
    limit: Option<MemoryLimit>,
    minds_mpi: bool,
) -> io::Result<()> {
    let (limit, mut limited) = limit.unwrap_or_default();
    let (mut next_check, mut looks_for_mpi) =
        (Instant::now(), if minds_mpi { LOOKS_FOR_MPI } else { 0 });
    loop {
        let patience = next_check.saturating_duration_since(Instant::now());
        match tasks.recv_timeout(if limited.is_empty() { Duration::MAX } else { patience }) {
            Ok(Task::Sample(purpose, with_stacks, mut samples)) => {
                stacks.forget_the_dead();
                if let Some(first) = samples.first().filter(|_| looks_for_mpi > 0) {
                    looks_for_mpi -= 1;
                    if processes::family(first.pid)
                        .iter()
                        .any(|one| super::mpi::has_mapped(one.pid))
                    {
                        looks_for_mpi = 0;
                        link.send(&News::LoadsMpi)?;
                    }
                }
                for sample in &mut samples {
                    let family = processes::family(sample.pid);
                    sample.stacks = with_stacks.then(|| stacks.of(&family));
                    processes::measure(&family, sample);
                    let ours = stacks.bytes_written_for_us(&family);
                    sample.main_io_bytes = sample.main_io_bytes.saturating_sub(ours);
                }
                link.send(&News::Samples(purpose, samples))?;
            }
            Ok(Task::Forget(ended)) => limited.retain(|&(instance, _)| instance != ended),
            Err(RecvTimeoutError::Timeout) => {
                let start = Instant::now();
                for &(instance, pid) in &limited {
                    if let Some(bytes) = processes::memory_over(&processes::family(pid), limit) {
                        link.send(&News::OverLimit { instance, bytes, limit })?;
                    }
                }
                let pause =
                    (start.elapsed() * IDLE_FACTOR).clamp(MEMORY_PERIOD, 20 * MEMORY_PERIOD);
                next_check = Instant::now() + pause;
            }
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}

/// A package's own path is enough.
fn frame(file: &str, line: &dyn Display, function: &str) -> String {
    let short = file.rsplit_once("-packages/").map_or(file, |(_, inside)| inside);
    format!("{short}:{line} in {function}")
}
