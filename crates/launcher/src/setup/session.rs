//! Starts the agents, and asks them questions before the job has begun.

use std::time::{Duration, Instant};

use podrun_console::Error;
use podrun_devices::claims::ClaimRequest;
use podrun_net::Key;
use podrun_protocol::handshake::{Login, working_directory};
use podrun_protocol::{AgentCommand, AgentEvent, HostInfo, HostQuery, Program};
use podrun_rendezvous::Network;

use super::gather::{AnswerCollector, Answers};
use super::routes::Routes;
use crate::agents::Agents;
use crate::hosts::Hosts;
use crate::inbox::{Inbox, cannot_start};
use crate::supervision::supervisor::GRACE_TO_SAVE;

pub(crate) struct Setup<'a> {
    pub hosts: &'a Hosts,
    pub program: Option<&'a Program>,
    pub uses_gpus: bool,
    pub inbox: &'a Inbox,
    pub is_detached: bool,
    /// Whether each host was lost before.
    pub was_lost: Option<&'a [bool]>,
    /// The fewest hosts that will do, unless all are needed.
    pub min_hosts: Option<usize>,
    /// For each host, whether to do without it even if it answers.
    pub shunned: &'a [bool],
    /// What the job holds now, by machine. That counts as free.
    pub own_claims: &'a [(String, ClaimRequest)],
    /// When the job's time limit is reached.
    pub deadline: Option<Instant>,
    pub host_timeout: Duration,
    /// The user's `--grace`.
    pub grace: Option<Duration>,
}

impl<'a> Setup<'a> {
    /// Returns the setup of a first attempt, with no program.
    pub fn new(hosts: &'a Hosts, inbox: &'a Inbox) -> Self {
        let (program, is_detached, was_lost, deadline, grace) = Default::default();
        let host_timeout = Network::DEFAULT_TIMEOUT;
        Self {
            hosts,
            program,
            uses_gpus: true,
            inbox,
            is_detached,
            was_lost,
            min_hosts: None,
            shunned: &[],
            own_claims: &[],
            deadline,
            host_timeout,
            grace,
        }
    }

    /// Returns a wait for answers, in which up to `tolerated` hosts may fail.
    pub fn gather(&self, tolerated: usize) -> AnswerCollector<'a> {
        let Self { inbox, deadline, .. } = *self;
        AnswerCollector { inbox, tolerated, was_lost: &[], min_hosts: None, deadline }
    }

    /// Starts the agents, and asks what their hosts have. Fails once over `tolerated` hosts have.
    pub fn connect(
        &self,
        key: Key,
        tolerated: usize,
    ) -> Result<(Agents, Answers<HostInfo>), Error> {
        let Self { hosts, program, .. } = *self;
        let none_lost = vec![false; hosts.list.len()];
        let was_lost = self.was_lost.unwrap_or(&none_lost);
        let mut agents =
            Agents::start(hosts, self.inbox, self.is_detached, was_lost).map_err(cannot_start)?;
        let has_remote = agents.all.iter().any(|agent| !agent.is_local);
        let login = has_remote.then(|| self.login(&agents)).transpose()?;
        let on_connected = |agents: &Agents, host: usize| {
            let agent = &agents.all[host];
            if let (Some(link), Some(login), false) = (&agent.link, &login, agent.is_local) {
                let _ = link.send(login);
            }
            let query = HostQuery {
                program: program.cloned(),
                uses_gpus: self.uses_gpus,
                listener: hosts.transport(hosts.list.len(), key).map(|_| (key, host)),
                uses_mpi: hosts.uses_mpi,
                wants_facts: has_remote || program.is_none(),
                subnets: hosts.settings.subnets.clone(),
                ports: hosts.settings.ports,
                has_other_hosts: hosts.list.len() > 1,
            };
            agents.send(host, &AgentCommand::Describe(Box::new(query)));
        };
        let info =
            |_, event| if let AgentEvent::HostInfo(info) = event { Some(*info) } else { None };
        let min_hosts =
            hosts.settings.min_hosts.filter(|_| self.min_hosts == hosts.settings.min_hosts);
        let gather = AnswerCollector { was_lost, min_hosts, ..self.gather(tolerated) };
        let infos = gather.collect(&mut agents, None, on_connected, info)?;
        agents.engine.on_all_connected();
        Ok((agents, infos))
    }

    fn login(&self, agents: &Agents) -> Result<Login, Error> {
        // A scheduler that ends a batch job kills the launcher with its script, before any save.
        let is_at_risk = agents.engine.uses_scheduler();
        let time_to_save = self.grace.unwrap_or(GRACE_TO_SAVE);
        let mut login = Login {
            time_to_save,
            grace_alone: is_at_risk.then_some(time_to_save),
            directory: working_directory()?.into(),
            needs_directory: self.program.is_none_or(Program::needs_directory),
            host_timeout: self.host_timeout,
            ..Login::default()
        };
        agents.engine.add_variables(&mut login);
        Ok(login)
    }

    /// Has each of the hosts in `infos` try the addresses of the others. Also returns those lost.
    pub fn probe(
        &self,
        agents: &mut Agents,
        infos: &[(usize, HostInfo)],
        tolerated: usize,
    ) -> Result<(Routes, Vec<(usize, Error)>), Error> {
        let addresses = |(host, info): &(usize, HostInfo)| {
            (*host, info.interfaces.iter().map(|one| (one.address, info.port).into()).collect())
        };
        let command = AgentCommand::Probe(infos.iter().map(addresses).collect());
        let mut routes = Routes::new(infos.iter().map(|(host, _)| *host));
        infos.iter().for_each(|&(host, _)| agents.send(host, &command));
        let note = |host, event| {
            let AgentEvent::Probed(results) = event else { return None };
            routes.add(host, results);
            Some(())
        };
        let failed = self.gather(tolerated).collect(agents, None, |_, _| (), note)?.failed;
        Ok((routes, failed))
    }

    /// Sends the nth host in `infos` the nth `command`, which claims devices or releases them. If all
    /// claims succeed, returns how many orphans they have killed. Otherwise updates what is `held`.
    pub fn claim(
        &self,
        agents: &mut Agents,
        infos: &mut [(usize, HostInfo)],
        command: impl Fn(usize) -> AgentCommand,
    ) -> Result<Option<usize>, Error> {
        infos.iter().zip(0..).for_each(|((host, _), nth)| agents.send(*host, &command(nth)));
        let pick =
            |_, event| if let AgentEvent::Claimed(answer) = event { Some(answer) } else { None };
        let answers = self.gather(0).collect(agents, None, |_, _| (), pick)?.given;
        let mut killed = Some(0);
        for ((_, info), (_, answer)) in infos.iter_mut().zip(answers) {
            match answer {
                Ok(count) => killed = killed.map(|so_far| so_far + count),
                Err(held) => (info.held, killed) = (held, None),
            }
        }
        Ok(killed)
    }
}
