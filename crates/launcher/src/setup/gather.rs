//! Waits for one answer from each agent, before the job has begun.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use podrun_console::{self as console, Error};
use podrun_process::signals::SUSPENDING;
use podrun_protocol::{AgentEvent, HEARTBEAT};

use crate::agents::Agents;
use crate::engine::local::agent_died;
use crate::host_names;
use crate::inbox::{Inbox, LinkEvent, Message};
use crate::supervision::failure::{out_of_time, stopped_by};
use crate::supervision::status::JobView;

/// The heartbeats without progress after which a host is given up. Unlike seconds, they do not pass
/// while the launcher is suspended.
const TIMEOUT_BEATS: u32 = 60;
/// The timeout once only hosts are awaited that the last attempt has lost.
const LOST_TIMEOUT_BEATS: u32 = 3;
const WARNING_BEATS: u32 = 10;
/// The cause of a long wait may change.
const REPEAT_BEATS: u32 = 20;
const POLL: Duration = Duration::from_millis(50);

/// Both lists are in the order of the hosts' ids.
pub(crate) struct Answers<T> {
    pub given: Vec<(usize, T)>,
    /// These hosts' agents are closed.
    pub failed: Vec<(usize, Error)>,
}

pub(crate) struct AnswerCollector<'a> {
    pub inbox: &'a Inbox,
    /// How many hosts may fail before the whole wait does.
    pub tolerated: usize,
    pub was_lost: &'a [bool],
    /// The user's `--min-hosts`, if that is the limit.
    pub min_hosts: Option<usize>,
    pub deadline: Option<Instant>,
}

impl AnswerCollector<'_> {
    /// Awaits `only` that host, or all. `pick` returns the answer, if an event is one.
    pub fn collect<T>(
        &self,
        agents: &mut Agents,
        only: Option<usize>,
        on_connected: impl Fn(&Agents, usize),
        mut pick: impl FnMut(usize, AgentEvent) -> Option<T>,
    ) -> Result<Answers<T>, Error> {
        let mut awaited =
            BTreeSet::from_iter(only.map_or_else(|| agents.live(), |host| vec![host]));
        let mut answers = Answers { given: Vec::new(), failed: Vec::new() };
        let (mut idle_beats, mut told) = (0, String::new());
        while let Some(&first) = awaited.first() {
            if agents.next_heartbeat <= Instant::now() {
                agents.heartbeat();
                idle_beats += 1;
                if idle_beats % REPEAT_BEATS == WARNING_BEATS {
                    tell_of_wait(agents, &awaited, &mut told);
                }
            }
            let (host, error) = match self.next(agents)? {
                Some((_, LinkEvent::Received(AgentEvent::Alive))) => continue,
                Some((host, event)) => {
                    idle_beats = 0;
                    match without_loss(agents, host, event) {
                        Err(error) => (host, error),
                        Ok(LinkEvent::Connected(link)) => {
                            agents.set_link(host, link);
                            on_connected(agents, host);
                            continue;
                        }
                        Ok(LinkEvent::Received(event)) => {
                            let answer = pick(host, event).filter(|_| awaited.remove(&host));
                            answers.given.extend(answer.map(|answer| (host, answer)));
                            continue;
                        }
                        Ok(_) => continue,
                    }
                }
                None => match awaited.iter().find(|&&host| has_failed_to_start(agents, host)) {
                    Some(&host) => (host, agents.explain_loss(host, None)),
                    None if idle_beats <= self.timeout(agents, &awaited, answers.failed.len()) => {
                        continue;
                    }
                    None => (first, agents.explain_loss(first, Some("it does not answer".into()))),
                },
            };
            agents.abort(host);
            awaited.remove(&host);
            answers.given.retain(|&(other, _)| other != host);
            if answers.failed.len() == self.tolerated {
                return Err(self.one_too_many(error));
            }
            answers.failed.push((host, error));
        }
        answers.given.sort_by_key(|&(host, _)| host);
        answers.failed.sort_by_key(|&(host, _)| host);
        Ok(answers)
    }

    /// Lets `time` pass, and keeps the agents alive.
    pub fn pause(&self, agents: &mut Agents, time: Duration) -> Result<(), Error> {
        let end = Instant::now() + time;
        while Instant::now() < end {
            if agents.next_heartbeat <= Instant::now() {
                agents.heartbeat();
            }
            if let Some((host, event)) = self.next(agents)? {
                without_loss(agents, host, event)?;
            }
        }
        Ok(())
    }

    fn one_too_many(&self, mut error: Error) -> Error {
        if let Some(least @ 2..) = self.min_hosts {
            let line = format!("podrun: fewer than {least} hosts are left (--min-hosts)");
            error.details.push(line);
        }
        error
    }

    fn timeout(&self, agents: &Agents, awaited: &BTreeSet<usize>, failures: usize) -> u32 {
        let were_lost = awaited.iter().all(|&host| self.was_lost.get(host) == Some(&true));
        let can_do_without = failures + awaited.len() <= self.tolerated;
        let may_be_coming = awaited.iter().all(|&host| agents.all[host].link.is_none());
        match agents.engine.replacement_timeout().filter(|_| may_be_coming && !can_do_without) {
            Some(time) => time.div_duration_f64(HEARTBEAT) as u32,
            None if were_lost && can_do_without => LOST_TIMEOUT_BEATS,
            None => TIMEOUT_BEATS,
        }
    }

    /// Returns an agent's next event, if one comes soon. A signal or the time limit is an error.
    fn next(&self, agents: &Agents) -> Result<Option<(usize, LinkEvent)>, Error> {
        if self.deadline.is_some_and(|end| end <= Instant::now()) {
            return Err(out_of_time());
        }
        let Ok(message) = self.inbox.messages.recv_timeout(POLL) else { return Ok(None) };
        match agents.filter(message) {
            Err(Message::Signal(signal)) if SUSPENDING.contains(&signal) => agents.suspend(),
            Err(Message::Signal(signal))
            | Ok(Some((_, LinkEvent::Received(AgentEvent::Signalled(signal))))) => {
                return Err(stopped_by(signal));
            }
            Ok(event) => return Ok(event),
            Err(Message::StatusRequest(client)) => JobView::default().send(vec![client]),
            Err(_) => {}
        }
        Ok(None)
    }
}

/// Returns `event`, or an error if it means that `host` is lost or has refused the job.
fn without_loss(agents: &mut Agents, host: usize, event: LinkEvent) -> Result<LinkEvent, Error> {
    Err(match event {
        LinkEvent::Closed(reason) => agents.explain_loss(host, reason),
        LinkEvent::Received(AgentEvent::AgentDied(reason)) => agent_died(agents.name(host), reason),
        LinkEvent::Received(AgentEvent::Finished { failure, .. }) => agents
            .with_host_name(host, failure.unwrap_or_else(|| Error::new("its agent has ended"))),
        other => return Ok(other),
    })
}

/// Says so, unless the line is the one that was `told` last.
fn tell_of_wait(agents: &Agents, awaited: &BTreeSet<usize>, told: &mut String) {
    let names: Vec<_> = awaited.iter().map(|&host| agents.name(host)).collect();
    let unconnected = awaited.iter().find(|&&host| agents.all[host].link.is_none());
    let why = unconnected.and_then(|&host| agents.engine.obstacle(host));
    let why = why.map(|error| format!(": {}", error.cause.split("; ").next().unwrap_or_default()));
    let line = format!(
        "podrun: still waiting for {}{}\n",
        host_names::named(&names),
        why.unwrap_or_default()
    );
    if line != std::mem::replace(told, line.clone()) {
        console::print(&line);
    }
}

fn has_failed_to_start(agents: &mut Agents, host: usize) -> bool {
    agents.all[host].link.is_none() && agents.engine_of(host).has_failed_to_start(host)
}
