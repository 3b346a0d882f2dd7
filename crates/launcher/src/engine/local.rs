//! Starts an agent on this host, as the launcher's own child.

use std::collections::HashMap;
use std::io::{self, BufReader};
use std::process::{Child, Stdio};
use std::thread;
use std::time::Duration;

use podrun_console::Error;
use podrun_layout::hosts::{ListedHost, Slots};
use podrun_net::PortRange;
use podrun_net::is_this_host;
use podrun_process::{ExitReason, child};
use podrun_protocol::Link;
use rustix::process::Pid;

use super::interface::{AgentTarget, Engine, KnownHosts, LostHost};

/// The time from the end of a link to the exit of the process behind it.
pub(super) const EXIT_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Local {
    /// A detached job must not hold the terminal's stderr open.
    pub is_detached: bool,
    agents: HashMap<usize, Child>,
}

impl Engine for Local {
    fn name(&self) -> &'static str {
        "local"
    }

    fn method(&self) -> &'static str {
        "this host"
    }

    fn is_default(&self, _: &KnownHosts<'_>) -> bool {
        true
    }

    fn choose_hosts(&self, hosts: &KnownHosts<'_>) -> Result<Vec<ListedHost>, String> {
        let here = [ListedHost { name: podrun_net::host_name(), slots: Slots::default() }];
        let list = hosts.listed.unwrap_or(&here);
        list.iter().find(|host| !is_this_host(&host.name)).map_or(Ok(list.into()), |other| {
            Err(format!("--engine local cannot start anything on {}; leave it out", other.name))
        })
    }

    fn start(&mut self, targets: Vec<AgentTarget>, _: Option<PortRange>) -> io::Result<()> {
        for AgentTarget { events, .. } in targets {
            let mut command = child::internal_command("agent");
            command.stderr(if self.is_detached { Stdio::null() } else { Stdio::inherit() });
            let (agent, stream) = child::spawn_on_socket(command)?;
            self.agents.insert(events.host, agent);
            let link = Link::new(&stream)?;
            thread::Builder::new().spawn(move || events.relay(link, BufReader::new(stream)))?;
        }
        Ok(())
    }

    fn pid(&self, host: usize) -> Option<Pid> {
        self.agents.get(&host).map(Pid::from_child)
    }

    fn stop(&mut self, host: usize) {
        self.agents.get_mut(&host).map(child::kill);
    }

    fn explain(&mut self, lost: &LostHost<'_>) -> Error {
        let reason = self.agents.get_mut(&lost.host).and_then(|one| child::wait(one, EXIT_TIMEOUT));
        agent_died(lost.name, reason.unwrap_or(ExitReason::Code(1)))
    }
}

pub(crate) fn agent_died(host: &str, reason: ExitReason) -> Error {
    Error::with_code(reason.exit_code().max(1), format!("the agent on host {host} {reason}"))
}
