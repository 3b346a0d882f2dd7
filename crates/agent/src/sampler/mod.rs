//! The agent's second thread, which samples the instances. That can be slow, or hang with them.

mod faulthandler;
mod processes;
mod stacks;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use podrun_layout::Instance;
use podrun_protocol::{AgentEvent, Link, Sample, SamplePurpose};

use self::faulthandler::Faulthandler;
use self::stacks::StackReader;
use crate::mpi::detection::has_initialised_mpi;
use crate::python::PythonHooks;

const MEMORY_PERIOD: Duration = Duration::from_millis(100);
/// With many processes, the checks of memory slow down to one part in this many of the time.
const IDLE_FACTOR: u32 = 200;

/// Only so many samples look for MPI, since a program initialises it early, if at all.
const LOOKS_FOR_MPI: usize = 120;

enum Task {
    /// Complete these samples, with stacks or without.
    Sample(SamplePurpose, bool, Vec<Sample>),
    /// The instance has started as this process.
    Watch(Instance, i32),
    /// The instance has ended, and its id may pass to another process.
    Forget(Instance),
}

pub(crate) struct Sampler(Sender<Task>);

impl Sampler {
    /// `limit` is one on memory that no cgroup enforces.
    pub fn start(
        link: Link,
        hooks: Option<Arc<PythonHooks>>,
        limit: Option<u64>,
        detects_mpi: bool,
    ) -> io::Result<Self> {
        let faulthandler = hooks.map(Faulthandler::new);
        let (sender, tasks) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            run(&tasks, &link, StackReader::new(faulthandler), limit, detects_mpi)
        })?;
        Ok(Self(sender))
    }

    pub fn sample(&self, purpose: SamplePurpose, with_stacks: bool, begun: Vec<Sample>) {
        let _ = self.0.send(Task::Sample(purpose, with_stacks, begun));
    }

    pub fn watch(&self, instance: Instance, pid: i32) {
        let _ = self.0.send(Task::Watch(instance, pid));
    }

    pub fn forget(&self, instance: Instance) {
        let _ = self.0.send(Task::Forget(instance));
    }
}

fn run(
    tasks: &Receiver<Task>,
    link: &Link,
    mut stacks: StackReader,
    limit: Option<u64>,
    detects_mpi: bool,
) -> io::Result<()> {
    let mut limited = Vec::new();
    let (mut next_check, mut looks_for_mpi) =
        (Instant::now(), if detects_mpi { LOOKS_FOR_MPI } else { 0 });
    loop {
        let timeout = next_check.saturating_duration_since(Instant::now());
        match tasks.recv_timeout(if limited.is_empty() { Duration::MAX } else { timeout }) {
            Ok(Task::Sample(purpose, with_stacks, mut samples)) => {
                stacks.forget_the_dead();
                if let Some(first) = samples.first().filter(|_| looks_for_mpi > 0) {
                    looks_for_mpi -= 1;
                    if processes::tree(first.pid).iter().any(|one| has_initialised_mpi(one.pid)) {
                        looks_for_mpi = 0;
                        link.send(&AgentEvent::LoadsMpi)?;
                    }
                }
                for sample in &mut samples {
                    let tree = processes::tree(sample.pid);
                    sample.stacks = with_stacks.then(|| stacks.of(&tree));
                    processes::measure(&tree, sample);
                    let ours = stacks.bytes_written_for_us(&tree);
                    sample.main_io_bytes = sample.main_io_bytes.saturating_sub(ours);
                }
                link.send(&AgentEvent::Samples(purpose, samples))?;
            }
            Ok(Task::Watch(instance, pid)) => limited.extend(limit.map(|it| (instance, pid, it))),
            Ok(Task::Forget(ended)) => limited.retain(|&(instance, ..)| instance != ended),
            Err(RecvTimeoutError::Timeout) => {
                let start = Instant::now();
                for &(instance, pid, limit) in &limited {
                    if let Some(bytes) = processes::memory_over(&processes::tree(pid), limit) {
                        link.send(&AgentEvent::OverLimit { instance, bytes, limit })?;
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
