//! The launcher's commands, and an agent's events.
//!
//! A *host id* is a host's index in the user's list. It stays the same if other hosts are left out.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::time::Duration;

use podrun_console::Error;
use podrun_devices::claims::{ClaimRequest, CurrentClaims};
use podrun_layout::{HostPlan, Instance, Inventory, Shape};
use podrun_net::{Interface, Key, PortRange, Subnets};
use podrun_process::ExitReason;
use podrun_rendezvous::{AttemptInfo, GroupNews, InstanceStatus, Network, NewGroup, Report};
use serde::{Deserialize, Serialize};

use crate::facts::Facts;
use crate::profile::{ProfileCommand, ProfileEvent};
use crate::program::{MpiOptions, Program};
use crate::sample::Sample;

/// The most output that one message carries.
pub const CHUNK_BYTES: usize = 64 << 10;
/// The launcher pings each agent this often.
pub const HEARTBEAT: Duration = Duration::from_secs(1);

/// From the launcher to an agent. The end of the stream tells the agent to kill everything.
#[derive(Serialize, Deserialize)]
pub enum AgentCommand {
    /// Answered with [`AgentEvent::HostInfo`].
    Describe(Box<HostQuery>),
    /// Release the claimed devices. Answered with [`AgentEvent::Claimed`], as if a claim had failed.
    Unclaim,
    /// Claim these devices in place of the earlier ones. Then kill the orphans of dead jobs on the
    /// partition with this id. Answered with [`AgentEvent::Claimed`].
    Claim(ClaimRequest, Option<String>),
    /// Connect to these hosts. Answered with [`AgentEvent::Probed`].
    Probe(Vec<HostAddresses>),
    /// Send data to the host with this id. Answered with [`AgentEvent::Bandwidth`].
    Measure(usize, SocketAddr),
    Start(Box<Assignment>),
    /// Run this shell line, which starts Open MPI's daemon.
    StartMpiDaemon(OsString),
    /// Answered with [`AgentEvent::Unreachable`], for each host of which that is true.
    CheckReachability,
    /// All instances on all hosts have ended, so Open MPI may end too.
    StopMpi,
    /// For the watchdog: more of the launcher's stdin, or its end if this is empty.
    Stdin(#[serde(with = "serde_bytes")] Vec<u8>),
    /// For that instance's debugger: one byte that begins its turn, more input, or the end of that.
    DebuggerInput(Instance, #[serde(with = "serde_bytes")] Vec<u8>),
    /// The last chunk from this source is printed, so the next may come. A slow reader thus blocks
    /// the instances' writes, and never the report of an exit.
    Resume(OutputSource),
    /// Send this signal to every instance.
    Signal(i32),
    /// Ask the instances to save and stop. If some cannot, send this signal to all.
    Stop(i32),
    /// Answer with [`AgentEvent::AbleToSave`].
    AskIfAbleToSave,
    /// Ask the instances to save and stop, as for SIGTERM. If some cannot, leave all alone.
    SaveAndExit,
    /// From the watchdog: the launcher is gone. Stop as for SIGTERM, and hold no output back.
    StopAlone,
    /// Send SIGTERM. An instance that would take that for a request to save is killed, but not
    /// before the checkpoint that it is writing is whole.
    Terminate,
    Kill(Instance),
    /// Answer the wishes of this group's members.
    Regroup(Box<NewGroup>),
    /// Tell those that wait for a new group that there is none.
    RefuseWishes,
    Tell(GroupNews),
    /// Start this instance again, which has ended.
    Replace(Instance, AttemptInfo),
    Profile(ProfileCommand),
    /// The heartbeat. Answered at once, with [`AgentEvent::Alive`].
    Ping,
    /// Answered with [`AgentEvent::Samples`], which may take long.
    Sample {
        purpose: SamplePurpose,
        with_stacks: bool,
    },
}

/// From an agent, or its watchdog, to the launcher.
#[derive(Serialize, Deserialize)]
pub enum AgentEvent {
    HostInfo(Box<HostInfo>),
    /// How many orphans were killed, or else which devices other jobs hold.
    Claimed(Result<usize, CurrentClaims>),
    /// The result for each host id.
    Probed(Vec<(usize, ProbeResult)>),
    /// Bytes per second.
    Bandwidth(Result<f64, String>),
    /// `mpirun` wants [`AgentCommand::StartMpiDaemon`] on the host with this index in the layout.
    MpiDaemonWanted(usize, OsString),
    /// Open MPI has failed, perhaps because an instance is about to.
    MpiFailed(Error),
    /// What `mpirun` has printed, ready to be shown. The ranks' errors go there.
    MpiOutput(Vec<String>),
    /// The program loads MPI, though its instances are not MPI ranks.
    LoadsMpi,
    /// The host with this id does not answer, and the error of its last address.
    Unreachable(usize, String),
    /// The watchdog has written the last chunk of stdin, and can take another.
    StdinWritten,
    /// The watchdog's last message, if the agent has ended without [`Self::Finished`].
    AgentDied(ExitReason),
    /// The checks have passed, and the instances are being started.
    Starting,
    Output(OutputSource, #[serde(with = "serde_bytes")] Vec<u8>),
    /// It is sent after all of the instance's output.
    Exited(Box<Exit>),
    /// A signal has suspended an instance, which leads this process group.
    Suspended {
        instance: Instance,
        group: i32,
        signal: i32,
    },
    Debugger(Instance, DebuggerEvent),
    /// The agent itself got this signal.
    Signalled(i32),
    /// The instances have been asked for a last step and a save.
    Saving,
    /// Whether all instances would save and stop if they were asked to.
    AbleToSave(bool),
    /// [`AgentCommand::Terminate`] waits for checkpoints that are being written.
    AwaitingWrites,
    /// Those checkpoints are written, or have failed.
    WritesEnded,
    Alive,
    /// One sample for each running instance, in order.
    Samples(SamplePurpose, Vec<Sample>),
    /// An instance holds more memory than a limit that no cgroup enforces.
    OverLimit {
        instance: Instance,
        bytes: u64,
        limit: u64,
    },
    Report(Report),
    Profile(ProfileEvent),
    /// A line of the debug log.
    Log(String),
    /// The agent's last message. `survivors` are processes that even SIGKILL did not end.
    Finished {
        failure: Option<Error>,
        survivors: Vec<i32>,
    },
}

/// A turn lasts from a debugger's stop until the program runs on.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum DebuggerEvent {
    WantsTurn,
    WantsInput,
    EndsTurn,
}

#[derive(Serialize, Deserialize)]
pub struct HostQuery {
    pub program: Option<Program>,
    pub uses_gpus: bool,
    /// The job's key and this host's id, if the agent is to listen for other hosts.
    pub listener: Option<(Key, usize)>,
    pub uses_mpi: bool,
    pub wants_facts: bool,
    pub subnets: Vec<Subnets>,
    pub ports: Option<PortRange>,
    /// Without other hosts, a subnet that this one lacks does no harm.
    pub has_other_hosts: bool,
}

#[derive(Serialize, Deserialize)]
pub struct HostInfo {
    /// An id that is the same under any of the host's names.
    pub machine: String,
    pub inventory: Inventory,
    /// Why the host may have GPUs that are not in its inventory.
    pub gpu_warning: Option<String>,
    pub warnings: Vec<String>,
    pub held: CurrentClaims,
    /// A free port for the [`FrameworkEndpoint`].
    pub framework_port: u16,
    pub interfaces: Vec<Interface>,
    /// The port at which the agent listens for other hosts.
    pub port: u16,
    pub facts: Facts,
    /// The hard limits on open files and on processes.
    pub limits: [Option<u64>; 2],
    /// The size of `/dev/shm`, which is 0 if there is none, and `None` if it has no limit.
    pub shm_bytes: Option<u64>,
}

/// A host's id, and the addresses at which its agent may be listening.
pub type HostAddresses = (usize, Vec<SocketAddr>);

/// A bit for each of a host's addresses that answers, and the shortest round trip. Otherwise the
/// error of each.
pub type ProbeResult = Result<(u32, Duration), String>;

/// Where the instances of a framework such as PyTorch find each other.
#[derive(Clone, Serialize, Deserialize)]
pub struct FrameworkEndpoint {
    pub job_id: u64,
    /// Where instance 0 listens: `MASTER_ADDR` and `MASTER_PORT`.
    pub master: SocketAddr,
    /// The network interface by which this host reaches the others.
    pub interface: String,
    /// The ports on which anything else may listen.
    pub ports: Option<PortRange>,
}

/// One host's part of the job.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub program: Program,
    pub shape: Shape,
    pub host: HostPlan,
    /// The host's index in the layout.
    pub host_index: usize,
    pub num_hosts: usize,
    pub memory_limit_bytes: Option<u64>,
    pub attempt: AttemptInfo,
    /// The launcher's `PYTHONHASHSEED`, since a login on this host may set another.
    pub hash_seed: String,
    pub restarts_allowed: usize,
    /// The time for programs that use our checkpoints to save, if the launcher is gone.
    pub time_to_save: Duration,
    pub endpoint: FrameworkEndpoint,
    pub network: Option<Network>,
    pub mpi: MpiOptions,
    pub partition_id: Option<String>,
    /// The most that [`HostPlan::gpu_sharers`] is on any host.
    pub gpu_sharers: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum SamplePurpose {
    StallCheck,
    StatusCommand,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct OutputSource {
    pub instance: Instance,
    pub stream: Stream,
}

impl OutputSource {
    /// The launcher's own lines, which have no tag.
    pub const LAUNCHER: Self = Self { instance: Instance(usize::MAX), stream: Stream::Stderr };

    pub fn both(instance: Instance) -> [Self; 2] {
        [Stream::Stdout, Stream::Stderr].map(|stream| Self { instance, stream })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub instance: Instance,
    pub reason: ExitReason,
    /// The other instance whose loss failed a collective of this one, and the library's message.
    pub lost_peer: Option<(Instance, String)>,
    pub status: Option<InstanceStatus>,
    pub cpu: Duration,
    pub peak_memory_bytes: u64,
    pub oom_kill: Option<OomKill>,
}

/// The kernel has killed a process for lack of memory, just before an instance ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OomKill {
    /// The process was this instance's, whose cgroup has this limit.
    AtLimit(u64),
    /// The process may have been any on the host.
    OnHost,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// Returns whether `bytes` decode. If so, they must encode to no more, and decode to the same
    /// again.
    fn check<T: Serialize + serde::de::DeserializeOwned>(bytes: &[u8]) -> bool {
        let encoded =
            |bytes: &[u8]| postcard::to_stdvec(&postcard::from_bytes::<T>(bytes).ok()?).ok();
        let Some(once) = encoded(bytes) else { return false };
        assert!(once.len() <= bytes.len() && encoded(&once) == Some(once));
        true
    }

    #[test]
    fn any_bytes_are_a_message_or_an_error() {
        let config = Config {
            rng_seed: RngSeed::Fixed(1),
            cases: 20_000,
            failure_persistence: None,
            ..Config::default()
        };
        // Mostly small numbers, which lead deep into the messages. The rest are huge lengths.
        let bytes =
            prop::collection::vec(prop_oneof![6 => 0..3u8, 3 => 0..20u8, 1 => any::<u8>()], 0..80);
        let decoded = std::cell::Cell::new(0);
        let each = |bytes: Vec<u8>| {
            let kinds =
                [check::<AgentCommand>, check::<AgentEvent>, check::<crate::handshake::Login>];
            decoded.set(decoded.get() + kinds.iter().filter(|check| check(&bytes)).count());
            Ok(())
        };
        proptest::test_runner::TestRunner::new(config).run(&bytes, each).unwrap();
        assert!(decoded.get() > 1000);
    }
}
