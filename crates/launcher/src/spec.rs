//! What a command asks the launcher to run.

use std::sync::Arc;
use std::time::Duration;

use podrun_console::Error;
use podrun_devices::reservation::Reservation;
use podrun_layout::{Layout, Request};
use podrun_protocol::Program;
use podrun_rendezvous::Network;
use serde::{Deserialize, Serialize};

use crate::hosts::Hosts;
use crate::job::Progress;
use crate::output::options::OutputOptions;
use crate::setup::faulty::FaultyDevice;
use crate::supervision::supervisor::GRACE_TO_SAVE;

type LayoutCheck = dyn Fn(&Layout) -> Result<(), Error>;
type OnProgress = dyn Fn(&Progress);
type ReadPartitions = dyn Fn() -> Result<Vec<Reservation>, Error> + Send + Sync;

/// All that is needed to run one job.
pub struct JobSpec {
    /// What the user calls it.
    pub name: Option<String>,
    /// What each instance runs.
    pub program: Program,
    /// Where it runs. Each attempt is planned on what is free by then.
    pub resources: Resources,
    /// How the instances' output is shown.
    pub output: OutputOptions,
    /// When it is ended, and started again.
    pub limits: Limits,
    /// Lines for stderr, which are shown only if the job starts. `None` hides the plan's too.
    pub warnings: Option<Vec<String>>,
    /// Is shown the first layout, and may refuse it.
    pub check_layout: Box<LayoutCheck>,
    /// Whether it leaves a run record.
    pub is_recorded: bool,
    /// Whether to print its name on stdout, and then let go of the terminal and the streams.
    pub is_detached: bool,
    /// Where the launcher before this one has left the job.
    pub earlier: Option<Progress>,
    /// Is told what a launcher after this one would need.
    pub on_progress: Option<Box<OnProgress>>,
}

/// The hosts and devices that a job asks for.
pub struct Resources {
    /// The numbers of instances, replicas and devices.
    pub request: Request,
    /// The hosts, and how to reach them.
    pub hosts: Hosts,
    /// Whether devices are GPUs on a host that has some.
    pub uses_gpus: bool,
    /// Which devices it may take.
    pub access: DeviceAccess,
}

/// Which devices a job may take, and what it does if they are busy.
#[derive(Default)]
pub struct DeviceAccess {
    /// The partition that it runs on. The job's hosts are those of the partition.
    pub partition: Option<Reservation>,
    /// Whether first to kill the orphans of dead jobs on that partition.
    pub resets: bool,
    /// Reads the partitions as they are now. The job keeps off all but its own.
    pub read_partitions: Option<Arc<ReadPartitions>>,
    /// How long it waits for busy devices.
    pub max_wait: Duration,
    /// The option that sets `max_wait`, for messages.
    pub wait_option: Option<&'static str>,
    /// What earlier attempts have found faulty, which later ones keep off.
    pub faulty: Vec<FaultyDevice>,
}

/// The bounds of a job. `None` is no bound.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Limits {
    /// The time from a signal to SIGKILL, if the user chose.
    pub grace: Option<Duration>,
    /// The time without progress after which there is a report.
    pub stall_warning: Option<Duration>,
    /// The time without progress after which the job fails.
    pub stall_timeout: Option<Duration>,
    /// The time after which it is stopped, over all its attempts.
    pub time: Option<Duration>,
    /// The memory of each instance.
    pub memory_bytes: Option<u64>,
    /// How often it may start again after a failure.
    pub restarts: usize,
    /// How long a host may be silent, if the user chose.
    pub host_timeout: Option<Duration>,
}

impl Limits {
    /// Returns the time for a last step and its save.
    pub fn time_to_save(&self) -> Duration {
        self.grace.unwrap_or(GRACE_TO_SAVE)
    }

    pub(crate) fn host_timeout(&self) -> Duration {
        self.host_timeout.unwrap_or(Network::DEFAULT_TIMEOUT)
    }
}
