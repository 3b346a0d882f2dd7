//! The state of a running attempt. A `host` is a host's id.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};
use std::{env, io};

use podrun_console::Error;
use podrun_layout::HostPlan;
use podrun_log::debug;
use podrun_protocol::{AgentCommand, Assignment, OutputSource};

use super::debugging::Debugging;
use super::eviction::Eviction;
use super::profiling::Profiling;
use super::recovery::Recovery;
use super::resize::Resizing;
use super::silence::Silences;
use crate::agents::Agents;
use crate::inbox::Message;
use crate::job::state::JobState;
use crate::output::printer::{Printer, PrinterEvent};
use crate::output::tail::Tail;
use crate::output::terminal::Terminal;
use crate::setup::Prepared;
use crate::spec::JobSpec;
use crate::supervision::monitor::Monitor;
use crate::supervision::stall::Finding;
use crate::supervision::supervisor::{Event, Supervisor};

pub(super) struct Attempt<'a> {
    pub job: &'a mut JobState,
    pub agents: Agents,
    /// The id of each host of the layout.
    pub host_ids: Vec<usize>,
    /// By host id, the number of instances that have not exited.
    pub running: Vec<usize>,
    pub silences: Silences,
    pub num_instances: usize,
    pub has_named_suspect: bool,
    pub printer: Printer,
    pub tails: HashMap<OutputSource, Tail>,
    pub supervisor: Supervisor,
    pub recovery: Recovery,
    pub resizing: Resizing,
    pub debugging: Debugging,
    pub profiling: Option<Profiling>,
    pub monitor: Monitor,
    pub terminal: Terminal,
    /// When the supervisor's last decision runs out.
    pub deadline: Option<Instant>,
    pub was_signalled: bool,
    pub eviction: Option<Eviction>,
    /// The hosts whose agents have got SIGTERM.
    pub terminated: BTreeSet<usize>,
    /// Whether an agent could not start its instances, which a restart would not mend.
    pub is_refused: bool,
    /// A failure that the library could not return to the program. It ends no instance.
    pub reported_failure: Option<Error>,
    pub mpi_output: Vec<String>,
}

fn send_assignments(job: &JobState, Prepared { agents, layout, hosts, network, .. }: &Prepared) {
    // With a random seed, each instance and each attempt would order a set of strings its own way.
    let hash_seed = env::var("PYTHONHASHSEED").ok().filter(|seed| !seed.is_empty());
    let JobSpec { program, resources, limits, .. } = &job.spec;
    for (host_index, (plan, (host, endpoint))) in layout.hosts.iter().zip(hosts).enumerate() {
        let assignment = Assignment {
            program: program.clone(),
            shape: layout.shape,
            host: plan.clone(),
            host_index,
            num_hosts: hosts.len(),
            memory_limit_bytes: limits.memory_bytes,
            attempt: job.attempt.clone(),
            hash_seed: hash_seed.clone().unwrap_or_else(|| "0".into()),
            restarts_allowed: job.restarts.allowed,
            time_to_save: limits.time_to_save(),
            endpoint: endpoint.clone(),
            network: network.clone(),
            mpi: resources.hosts.settings.mpi.clone(),
            partition_id: resources.access.partition.as_ref().map(|one| one.id.clone()),
            gpu_sharers: layout.hosts.iter().filter_map(HostPlan::gpu_sharers).max(),
        };
        agents.send(*host, &AgentCommand::Start(Box::new(assignment)));
    }
}

impl<'a> Attempt<'a> {
    /// Tells the agents to start their instances.
    pub fn start(job: &'a mut JobState, prepared: Prepared) -> io::Result<Self> {
        let (attempt, shape) = (job.attempt.generation + 1, prepared.layout.shape);
        let (instances, replicas) = (shape.num_instances, shape.num_replicas);
        debug!(
            "starting attempt {attempt}: -n {instances} -r {replicas} --devices-per-replica {} \
             --threads-per-replica {}",
            shape.devices_per_replica,
            shape.threads()
        );
        send_assignments(job, &prepared);
        let Prepared { agents, layout, hosts, network, .. } = prepared;
        let host_ids: Vec<_> = hosts.into_iter().map(|(host, _)| host).collect();
        let (mut running, mut links) = (vec![0; agents.all.len()], Vec::new());
        let mut hosts_of_instances = Vec::new();
        for (plan, &host) in layout.hosts.iter().zip(&host_ids) {
            hosts_of_instances.resize(plan.instance_numbers().end, host);
            running[host] = plan.instances.len();
            links.push((plan.instance_numbers().end, agents.all[host].link.clone()));
        }
        let inbox = job.inbox.sender.clone();
        let on_event = move |event| match event {
            PrinterEvent::Printed(source) => {
                let host = links.get(links.partition_point(|&(end, _)| end <= source.instance.0));
                let link = host.and_then(|(_, link)| link.as_ref());
                link.map(|link| link.send(&AgentCommand::Resume(source)));
            }
            other => drop(inbox.send(Message::Printer(other))),
        };
        let (output, limits) = (job.spec.output.clone(), job.spec.limits);
        let (num_instances, times) =
            (layout.shape.num_instances, vec![Duration::ZERO; running.len()]);
        let mut attempt = Self {
            printer: Printer::start(output, num_instances, job.record.log.clone(), on_event)?,
            silences: Silences { times, timeout: limits.host_timeout() },
            agents,
            host_ids,
            running,
            num_instances,
            has_named_suspect: false,
            tails: HashMap::new(),
            supervisor: Supervisor::new(limits.grace),
            recovery: Recovery::new(layout.shape, network, hosts_of_instances),
            resizing: Resizing::default(),
            debugging: Debugging::default(),
            profiling: None,
            monitor: Monitor::new(&limits),
            terminal: Terminal::default(),
            deadline: None,
            was_signalled: false,
            eviction: None,
            terminated: BTreeSet::new(),
            is_refused: false,
            reported_failure: None,
            mpi_output: Vec::new(),
            job,
        };
        attempt.forward_stdin();
        Ok(attempt)
    }

    /// Lets one more chunk of stdin go to instance 0. On this host, that reads our stdin itself.
    pub fn forward_stdin(&mut self) {
        let first = &self.agents.all[self.host_ids[0]];
        if let Some(link) = first.link.clone().filter(|_| !first.is_local) {
            self.job.stdin.allow(link);
        }
    }

    pub fn on_stall_finding(&self, finding: Finding) -> Option<Event> {
        match (finding, self.silences.longest(&self.agents)) {
            (Finding::Message(lines), None) => self.printer.print_own(&lines),
            // A host's silence has its own warning, and its samples are from before it.
            (Finding::Message(_), Some(_)) => {}
            (Finding::Failed(mut failure), silence) => {
                silence.inspect(|why| failure.error.cause.insert_str(0, &format!("{why}; ")));
                return Some(Event::Fault(failure));
            }
        }
        None
    }

    /// Gives up the agent on `host`.
    pub fn abort(&mut self, host: usize) {
        let survivors = self.agents.abort(host);
        // Whatever the other hosts' samples now show, the loss explains it.
        self.on_agent_end(host, &survivors);
    }

    /// Gives up `host` itself, so that a restart waits only briefly for it.
    pub fn lose(&mut self, host: usize) {
        self.job.lost[host] = true;
        self.abort(host);
    }

    pub fn on_agent_end(&mut self, host: usize, survivors: &[i32]) -> Option<Finding> {
        if !survivors.is_empty() {
            let what =
                format!("processes {survivors:?} of the job on host {}", self.agents.name(host));
            self.printer.print_own(&[format!("podrun: warning: {what} could not be killed")]);
        }
        self.count_exits(host, usize::MAX);
        self.profile_without(host);
        self.monitor.forget(host)
    }

    pub fn count_exits(&mut self, host: usize, exits: usize) {
        let before = self.running[host];
        self.running[host] = before.saturating_sub(exits);
        let was_last = before > 0 && self.running.iter().all(|&count| count == 0);
        if was_last && self.job.spec.resources.hosts.uses_mpi {
            self.agents.send_to_all(&AgentCommand::StopMpi);
        }
    }
}
