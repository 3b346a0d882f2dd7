//! What the launcher needs of an engine.

use std::io;
use std::time::Duration;

use podrun_console::Error;
use podrun_layout::hosts::ListedHost;
use podrun_net::PortRange;
use podrun_protocol::handshake::Login;
use rustix::process::Pid;

use crate::inbox::EventSender;

/// Starts agents, stops them, and explains why one was lost. Each attempt has a new engine, which is
/// dropped after all its agents are stopped. A `host` is a host's id.
///
/// On another host, an engine starts `podrun internal watchdog`, whose link is its stdin and stdout,
/// or `podrun internal watchdog-callback`, which connects to a `CallbackListener`.
pub(crate) trait Engine {
    /// Returns its name for `--engine`.
    fn name(&self) -> &'static str;

    /// Returns how it reaches a host, for `podrun doctor`.
    fn method(&self) -> &'static str;

    /// Returns what its scheduler has granted, if this process runs inside that.
    fn allocation(&self) -> Result<Option<Allocation>, String> {
        Ok(None)
    }

    /// Returns whether it suits a job that names no engine.
    fn is_default(&self, hosts: &KnownHosts<'_>) -> bool;

    /// Returns the job's hosts, or why this engine cannot run it.
    fn choose_hosts(&self, hosts: &KnownHosts<'_>) -> Result<Vec<ListedHost>, String>;

    /// Returns whether a scheduler starts its agents, with no login. If not, a dry run leaves other
    /// hosts alone, and the local engine starts the agent on the launcher's own host.
    fn uses_scheduler(&self) -> bool {
        false
    }

    /// Returns how long a new host may take to come, if its scheduler replaces those that are lost
    /// or evicted. [`explain`](Self::explain) then marks an eviction as `Stopped`.
    fn replacement_timeout(&self) -> Option<Duration> {
        None
    }

    /// Adds the launcher's variables that would not reach the hosts otherwise.
    fn add_variables(&self, _login: &mut Login) {}

    /// Starts the agents without waiting. Each link, or its failure, goes to the target's `events`.
    /// An engine that listens does so on one of `ports`.
    fn start(&mut self, targets: Vec<AgentTarget>, ports: Option<PortRange>) -> io::Result<()>;

    /// The launcher calls this when the link to `host` is up.
    fn on_connected(&mut self, _host: usize) {}

    /// The launcher calls this when it awaits no more links.
    fn on_all_connected(&mut self) {}

    /// Returns whether `host` will never connect, where no event would say so.
    fn has_failed_to_start(&mut self, _host: usize) -> bool {
        false
    }

    /// Returns what keeps `host` from connecting, if it knows.
    fn obstacle(&self, _host: usize) -> Option<Error> {
        None
    }

    /// Returns our child process for `host`, if it has one of its own.
    fn pid(&self, _host: usize) -> Option<Pid> {
        None
    }

    /// Ends what it runs for `host`. The link is closed already, so the host cleans up by itself.
    fn stop(&mut self, _host: usize) {}

    /// Returns the cause of the loss and its fix, with the output of the engine's own tools.
    fn explain(&mut self, lost: &LostHost<'_>) -> Error;
}

/// The hosts and the time that a scheduler has granted.
#[derive(Clone)]
pub(crate) struct Allocation {
    /// The scheduler's name in messages.
    pub scheduler: &'static str,
    pub job_id: String,
    /// The nodes, each with a slot for each of its tasks.
    pub nodes: Vec<ListedHost>,
    /// Where the scheduler has started podrun several times, only the first runs the job.
    pub is_first_task: bool,
    /// Whether this process is the only task of a step, which has given it its cores and GPUs.
    pub is_lone_task: bool,
    /// Asks the scheduler how long the job with this id may still run. `None` means no limit.
    pub time_left: fn(&str) -> Option<Duration>,
}

/// Where a job's hosts may come from.
pub(crate) struct KnownHosts<'a> {
    /// The hosts that the user has named.
    pub listed: Option<&'a [ListedHost]>,
    pub allocation: Option<&'a Allocation>,
    /// Whether the listed hosts are pods that podrun makes.
    pub are_pods: bool,
}

impl KnownHosts<'_> {
    pub fn allocation_of(&self, scheduler: &str) -> Option<&Allocation> {
        self.allocation.filter(|allocation| allocation.scheduler == scheduler)
    }
}

/// A host on which to start an agent.
pub(crate) struct AgentTarget {
    pub name: String,
    /// Whether the last attempt lost it. Its failure must then not keep the others from starting.
    pub was_lost: bool,
    pub events: EventSender,
}

pub(crate) struct LostHost<'a> {
    pub host: usize,
    pub name: &'a str,
    pub was_connected: bool,
    /// The cause, if the launcher knows it.
    pub reason: Option<String>,
}

impl LostHost<'_> {
    /// Returns the usual error. `why_not_started` counts if there was no link and no known reason.
    pub fn error(&self, why_not_started: String, last_line: Option<&String>) -> Error {
        let (name, why) = (self.name, self.reason.as_ref().unwrap_or(&why_not_started));
        let last_line = last_line.map(|line| format!(": {}", line.trim_end_matches('.')));
        Error::new(match self.was_connected {
            true => format!("the link to host {name} was lost{}", last_line.unwrap_or_default()),
            false => format!("cannot start on host {name}: {why}"),
        })
    }
}
