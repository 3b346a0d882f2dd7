//! What an agent sees of a running instance.

use std::time::Duration;

use podrun_layout::Instance;
use podrun_rendezvous::InstanceStatus;
use serde::{Deserialize, Serialize};

/// One instance, with all the processes that it has started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sample {
    pub instance: Instance,
    /// The launcher fills this in, in a job on several hosts.
    pub host: Option<String>,
    pub pid: i32,
    /// `None` unless the program has joined the job through podrun's library.
    pub status: Option<InstanceStatus>,
    pub cpu: Duration,
    pub memory_bytes: u64,
    /// Bytes read and written, pipes included.
    pub io_bytes: u64,
    /// The part of `io_bytes` that the processes' main threads have moved.
    pub main_io_bytes: u64,
    pub page_faults: u64,
    pub state: ProcessState,
    /// The main thread's stack comes first. `None` if stacks were not asked for.
    pub stacks: Option<Vec<Stack>>,
}

impl Sample {
    /// Returns the same instance's sample among `others`, which are in order.
    pub fn find_in<'a>(&self, others: &'a [Self]) -> Option<&'a Self> {
        others.get(others.binary_search_by_key(&self.instance, |other| other.instance).ok()?)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ProcessState {
    #[default]
    Normal,
    /// In uninterruptible sleep, where no signal reaches it.
    Blocked,
    Stopped,
}

/// One Python thread.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stack {
    pub is_of_child: bool,
    /// Each is `file:line in function`. The innermost is last.
    pub frames: Vec<String>,
    /// A hash of the local variables' values, since a loop may spend all its time on one line.
    pub digest: u64,
}

/// Python's modules in which a thread waits. With a timeout, their variables change as it idles.
const WAITING_MODULES: [&str; 5] = [
    "/selectors.py",
    "/threading.py",
    "/queue.py",
    "/multiprocessing/connection.py",
    "/multiprocessing/queues.py",
];

impl Stack {
    /// Whether a frame or a file is in one of Python's modules for waiting.
    pub fn is_for_waiting(place: &str) -> bool {
        let file = place.rsplit_once(':').map_or(place, |(file, _)| file);
        WAITING_MODULES.iter().any(|module| file.ends_with(module))
    }

    /// Formats a frame. A file of an installed package is named by its path within that.
    pub fn frame(file: &str, line: impl std::fmt::Display, function: &str) -> String {
        let short = file.rsplit_once("-packages/").map_or(file, |(_, inside)| inside);
        format!("{short}:{line} in {function}")
    }
}
