//! The agents of one attempt: their links, and what became of each. A `host` is a host's id.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use podrun_console::Error;
use podrun_layout::hosts::ListedHost;
use podrun_log::debug;
use podrun_net::is_this_host;
use podrun_process::{signals, subreaper};
use podrun_protocol::{AgentCommand, HEARTBEAT, Link};
use rustix::process::{self, Pid, Signal};

use crate::engine::interface::{AgentTarget, Engine, LostHost};
use crate::engine::local::Local;
use crate::hosts::Hosts;
use crate::inbox::{EventSender, Inbox, LinkEvent, Message};

/// The most files that the launcher holds open for each host.
const FILES_PER_HOST: usize = 4;

pub(crate) struct AgentHandle {
    pub name: String,
    /// Whether the agent is our own child.
    pub is_local: bool,
    /// `None` before it has connected, and once it is closed.
    pub link: Option<Link>,
    pub is_closed: bool,
}

/// One agent for each listed host. Dropping them ends all that they have started.
pub(crate) struct Agents {
    generation: usize,
    pub all: Vec<AgentHandle>,
    local: Local,
    /// Starts the agents that are not local.
    pub engine: Box<dyn Engine>,
    spared: Vec<Pid>,
    pub next_heartbeat: Instant,
}

impl Agents {
    /// Starts them without waiting. `was_lost` says which hosts the last attempt has lost.
    pub fn start(
        hosts: &Hosts,
        inbox: &Inbox,
        is_detached: bool,
        was_lost: &[bool],
    ) -> io::Result<Self> {
        static GENERATIONS: AtomicUsize = AtomicUsize::new(0);
        let generation = GENERATIONS.fetch_add(1, Ordering::Relaxed);
        podrun_net::raise_open_file_limit(FILES_PER_HOST * hosts.list.len());
        let (mut local, engine) = (Local::default(), (hosts.new_engine)());
        local.is_detached = is_detached;
        let (mut all, mut here, mut elsewhere) = (Vec::new(), Vec::new(), Vec::new());
        for (host, ListedHost { name, .. }) in hosts.list.iter().enumerate() {
            let is_local = !engine.uses_scheduler() && is_this_host(name);
            let method = if is_local { local.method() } else { engine.method() };
            debug!("starting an agent on {name}, {method}");
            let events = EventSender { generation, host, inbox: inbox.sender.clone() };
            let target = AgentTarget { name: name.clone(), was_lost: was_lost[host], events };
            if is_local { &mut here } else { &mut elsewhere }.push(target);
            all.push(AgentHandle { name: name.clone(), is_local, link: None, is_closed: false });
        }
        let (spared, next_heartbeat) = (inbox.spared.clone(), Instant::now() + HEARTBEAT);
        let mut agents = Self { generation, all, local, engine, spared, next_heartbeat };
        agents
            .local
            .start(here, None)
            .and_then(|()| agents.engine.start(elsewhere, hosts.settings.ports))
            .map(|()| agents)
    }

    pub fn engine_of(&mut self, host: usize) -> &mut dyn Engine {
        if self.all[host].is_local { &mut self.local } else { &mut *self.engine }
    }

    pub fn name(&self, host: usize) -> &str {
        &self.all[host].name
    }

    /// Returns the hosts whose agents are not closed.
    pub fn live(&self) -> Vec<usize> {
        (0..self.all.len()).filter(|&host| !self.all[host].is_closed).collect()
    }

    /// Returns a live agent's event, or `None` for a stale one. Any other message is given back.
    pub fn filter(&self, message: Message) -> Result<Option<(usize, LinkEvent)>, Message> {
        let Message::Agent { generation, host, event } = message else { return Err(message) };
        if generation == self.generation && !self.all[host].is_closed {
            return Ok(Some((host, *event)));
        }
        if let LinkEvent::Connected(late) = *event {
            late.close();
        }
        Ok(None)
    }

    pub fn set_link(&mut self, host: usize, link: Link) {
        debug!("connected to {}", self.name(host));
        self.all[host].link = Some(link);
        self.engine_of(host).on_connected(host);
    }

    /// If sending fails, the agent is gone, and [`LinkEvent::Closed`] will say so.
    pub fn send(&self, host: usize, command: &AgentCommand) {
        self.wake(host);
        self.all[host].link.iter().for_each(|link| _ = link.send(command));
    }

    pub fn send_to_all(&self, command: &AgentCommand) {
        (0..self.all.len()).for_each(|host| self.send(host, command));
    }

    /// Someone may have suspended a local agent, and nobody else would continue it.
    fn wake(&self, host: usize) {
        let pid = self.local.pid(host).filter(|_| self.all[host].link.is_some());
        pid.map(|pid| process::kill_process(pid, Signal::CONT));
    }

    /// Call it at `next_heartbeat`, so that a local agent can answer its pings.
    pub fn heartbeat(&mut self) {
        self.next_heartbeat = Instant::now() + HEARTBEAT;
        (0..self.all.len()).for_each(|host| self.wake(host));
    }

    /// Suspends the whole job, as for Ctrl-Z. Returns after `fg` or `bg`.
    pub fn suspend(&self) {
        self.send_to_all(&AgentCommand::Signal(libc::SIGSTOP));
        let links = self.all.iter().flat_map(|agent| &agent.link);
        links.for_each(|link| _ = link.write(|writer| writer.flush()));
        signals::suspend();
        self.send_to_all(&AgentCommand::Signal(libc::SIGCONT));
    }

    /// Returns the error for an agent whose link has closed, or has never come.
    pub fn explain_loss(&mut self, host: usize, reason: Option<String>) -> Error {
        let (name, was_connected) = (&self.name(host).to_owned(), self.all[host].link.is_some());
        self.engine_of(host).explain(&LostHost { host, name, was_connected, reason })
    }

    /// Adds the host's name to an agent's `error`, unless the job is on this host alone.
    pub fn with_host_name(&self, host: usize, mut error: Error) -> Error {
        if self.all.len() > 1 || !self.all[host].is_local {
            error.cause = format!("on host {}: {}", self.name(host), error.cause);
        }
        error
    }

    /// Closes the link, upon which the host ends whatever it still runs.
    pub fn close(&mut self, host: usize) {
        debug!("closing the link to {}", self.name(host));
        self.all[host].is_closed = true;
        self.all[host].link.take().inspect(Link::close);
        self.engine_of(host).stop(host);
    }

    /// Closes an agent that has not finished, and kills the orphans that a local one leaves to us.
    /// Returns those that would not die.
    pub fn abort(&mut self, host: usize) -> Vec<i32> {
        self.close(host);
        if !self.all[host].is_local {
            return Vec::new();
        }
        let mut spared = self.spared.clone();
        spared.extend(self.live().into_iter().filter_map(|other| self.engine_of(other).pid(other)));
        subreaper::kill_all(&spared)
    }
}

impl Drop for Agents {
    fn drop(&mut self) {
        self.live().into_iter().for_each(|host| _ = self.abort(host));
    }
}
