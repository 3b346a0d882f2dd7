//! Holds a failure back from the supervisor, while the survivors save or go on in place.
//!
//! `docs/architecture.md` describes the protocol.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use podrun_console::{Error, FailureKind};
use podrun_layout::{Instance, Shape, ranges};
use podrun_log::debug;
use podrun_protocol::AgentCommand;
use podrun_rendezvous::{AttemptInfo, GroupNews, Network, NewGroup, Purpose, Wish};

use super::state::Attempt;
use crate::supervision::failure::Failure;
use crate::supervision::recovery::{Membership, network_of, num_replicas};
use crate::supervision::root_cause::{self, ExitReport};
use crate::supervision::supervisor::{Event, State};

/// A shorter wait for the survivors is not mentioned.
const NOTABLE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Training,
    /// Something has failed, and the members' wishes are awaited.
    Collecting {
        is_mentioned: bool,
    },
    Saving,
    /// The supervisor ends the attempt.
    Over,
}

pub(super) struct Recovery {
    pub can_regroup: bool,
    pub deadline: Option<Instant>,
    phase: Phase,
    membership: Membership,
    shape: Shape,
    network: Option<Network>,
    /// The host id of each instance.
    hosts: Vec<usize>,
    num_groups: u64,
    /// The members that were last told to save.
    savers: Vec<Instance>,
    /// What the supervisor will be told, unless the job goes on in place.
    held: Vec<Event>,
    /// The instances that we have killed, and whose exits are therefore no failures.
    dropped: BTreeSet<Instance>,
    /// The failure after which the survivors went on in place, until all are back.
    survived: Option<Failure>,
    /// The first exit with code 0. A pipe into `tee` makes one of a death.
    left: Option<ExitReport>,
    /// Why the job does not go on in place.
    pub obstacle: Option<String>,
    /// The step that the survivors have saved, or why there is none.
    last_save: Option<Result<u64, String>>,
    is_signalled: bool,
}

impl Recovery {
    pub fn new(shape: Shape, network: Option<Network>, hosts: Vec<usize>) -> Self {
        Self {
            can_regroup: false,
            deadline: None,
            phase: Phase::Training,
            membership: Membership::new(shape.num_instances),
            shape,
            network,
            hosts,
            num_groups: 0,
            savers: Vec::new(),
            held: Vec::new(),
            dropped: BTreeSet::new(),
            survived: None,
            left: None,
            obstacle: None,
            last_save: None,
            is_signalled: false,
        }
    }

    /// Whether nothing has failed, or all instances are back.
    pub fn is_idle(&self) -> bool {
        self.phase == Phase::Training && self.survived.is_none()
    }

    /// The held failure, if instances' exits are all of it.
    fn cause(&self) -> Option<Failure> {
        let exit = |event: &Event| match event {
            Event::Exited(exit) => Some(ExitReport::clone(exit)),
            _ => None,
        };
        let exits: Vec<_> = self.held.iter().map(exit).collect::<Option<_>>()?;
        Some(root_cause::find(&exits)?.failure)
    }
}

impl Attempt<'_> {
    /// Passes `event` on to the supervisor, now or after the survivors have had their turn.
    pub(super) fn on_event(&mut self, event: Event) {
        let recovery = &mut self.recovery;
        let is_training = recovery.phase == Phase::Training;
        let may_hold = recovery.can_regroup || recovery.survived.is_some() || !is_training;
        match event {
            Event::Exited(exit) if recovery.dropped.remove(&exit.exit.instance) => {}
            // Those who were told to save exit with 1, and are no cause.
            Event::Exited(exit)
                if self.supervisor.state == State::AwaitingCause
                    && recovery.savers.contains(&exit.exit.instance) => {}
            event if recovery.phase == Phase::Over => return self.decide(event),
            Event::Exited(exit) if may_hold && exit.saved_stop().is_none() => {
                let (was_member, is_failure) =
                    (recovery.membership.remove(exit.exit.instance), exit.is_failure());
                if !is_failure {
                    recovery.left.get_or_insert_with(|| ExitReport::clone(&exit));
                }
                if is_training && !is_failure && recovery.survived.is_none() {
                    return self.decide(Event::Exited(exit));
                }
                recovery.held.push(Event::Exited(exit));
                if was_member {
                    self.collect();
                } else if is_training {
                    return self.on_death_of_replacement();
                }
            }
            Event::HostLost(_) if may_hold => {
                let is_lost = |one: &Instance| self.agents.all[recovery.hosts[one.0]].is_closed;
                let all = (0..recovery.hosts.len()).map(Instance);
                for instance in all.filter(is_lost).collect::<Vec<_>>() {
                    recovery.membership.remove(instance);
                    recovery.dropped.remove(&instance);
                }
                recovery.obstacle.get_or_insert("a host is lost".into());
                recovery.held.push(event);
                self.agents.send_to_all(&AgentCommand::Tell(GroupNews::Interrupt));
                self.collect();
            }
            Event::Fault(ref failure)
                if may_hold && failure.error.kind == FailureKind::OutOfMemory =>
            {
                recovery.obstacle.get_or_insert("the others would need that memory too".into());
                recovery.held.push(event);
                self.collect();
            }
            Event::Fault(ref failure) if may_hold && failure.error.kind == FailureKind::Stalled => {
                // A recovery has deadlines of its own.
                if !is_training {
                    return;
                }
                recovery.obstacle.get_or_insert("the others might hang in the same way".into());
                recovery.held.push(event);
                self.agents.send_to_all(&AgentCommand::Tell(GroupNews::Interrupt));
                self.collect();
                // Those who wait in our calls answer at once, and the others have had their time.
                self.recovery.phase = Phase::Collecting { is_mentioned: true };
            }
            Event::AgentSignal(_) if !is_training => recovery.is_signalled = true,
            Event::Signal(_) | Event::TimeLimit
                if !is_training && !self.supervisor.is_cancelled =>
            {
                (recovery.is_signalled, self.supervisor.is_cancelled) = (true, true);
            }
            Event::Exited(exit) if !exit.is_failure() => {
                recovery.membership.remove(exit.exit.instance);
                return self.decide(Event::Exited(exit));
            }
            event => {
                self.give_up();
                return self.decide(event);
            }
        }
        self.advance();
    }

    pub(super) fn on_wish(&mut self, instance: Instance, wish: Wish) {
        debug!("instance {instance} waits for a new group");
        let is_failure = matches!(wish, Wish::Recover { .. });
        let uses_mpi = self.job.spec.resources.hosts.uses_mpi;
        if self.recovery.phase == Phase::Over || self.supervisor.state != State::Running || uses_mpi
        {
            return self.agents.send(self.recovery.hosts[instance.0], &AgentCommand::RefuseWishes);
        }
        let is_member = self.recovery.membership.members().contains(&instance);
        self.recovery.membership.add_wish(instance, wish);
        if is_failure && is_member {
            self.collect();
        } else if !is_member && self.recovery.membership.are_replacements_ready() {
            self.invite();
        }
        self.advance();
    }

    /// The survivors have saved, or cannot.
    pub(super) fn on_last_save(&mut self, outcome: Result<u64, String>) {
        if self.recovery.phase == Phase::Over {
            return;
        }
        self.recovery.last_save = Some(outcome);
        if let (true, Some(failure)) = (self.recovery.held.is_empty(), self.take_survived()) {
            self.recovery.held.push(Event::Fault(failure));
        }
        self.give_up();
    }

    pub(super) fn on_recovery_deadline(&mut self) {
        let silent: Vec<_> = self.recovery.membership.silent().iter().map(|one| one.0).collect();
        let silent = ranges::named("instance", &silent);
        let has_wishes = self.recovery.membership.complaints().0.is_some();
        let left = self.time_to_save().saturating_sub(NOTABLE);
        match self.recovery.phase {
            Phase::Collecting { is_mentioned: false } if !left.is_zero() => {
                self.printer.print_own(&[format!("podrun: waiting for {silent}, after a failure")]);
                self.recovery.phase = Phase::Collecting { is_mentioned: true };
                self.recovery.deadline = Some(Instant::now() + left);
            }
            Phase::Collecting { .. } if has_wishes && !self.recovery.held.is_empty() => {
                self.recovery.obstacle.get_or_insert(format!("{silent} did not stop in time"));
                self.drop_instances(self.recovery.membership.silent());
                self.recovery.deadline = Some(Instant::now() + self.time_to_save());
                self.advance();
            }
            _ => self.give_up(),
        }
    }

    pub(super) fn add_outcome_of_recovery(&self, error: &mut Error) {
        let (Recovery { last_save, obstacle, .. }, restarts) = (&self.recovery, &self.job.restarts);
        error.details.extend(last_save.iter().map(|outcome| match outcome {
            Ok(step) => format!("podrun: the other instances have saved step {step}"),
            Err(why) => format!("podrun: the other instances have not saved: {why}"),
        }));
        let may_restart = restarts.made < restarts.allowed && !self.supervisor.is_cancelled;
        let obstacle = obstacle.iter().filter(|_| may_restart && self.num_instances > 1);
        error.details.extend(obstacle.map(|why| format!("podrun: no restart in place: {why}")));
    }

    fn time_to_save(&self) -> Duration {
        self.job.spec.limits.time_to_save()
    }

    fn collect(&mut self) {
        if !matches!(self.recovery.phase, Phase::Collecting { .. }) {
            self.recovery.phase = Phase::Collecting { is_mentioned: false };
            self.recovery.deadline = Some(Instant::now() + NOTABLE.min(self.time_to_save()));
            self.job.recoveries.note_failure();
        }
    }

    /// Forms the next group, once all who could be in it are waiting.
    fn advance(&mut self) {
        let Recovery { phase, membership, dropped, .. } = &self.recovery;
        if *phase == Phase::Over || !membership.silent().is_empty() || !dropped.is_empty() {
            return;
        } else if membership.members().is_empty() {
            if self.recovery.survived.is_some() {
                let why = "the last survivor has ended before a replacement had the state";
                self.recovery.obstacle.get_or_insert(why.into());
            }
            return self.give_up();
        }
        let behind = membership.behind();
        match phase {
            Phase::Training if membership.are_replacements_ready() => {
                self.recovery.membership.admit_replacements();
                self.recovery.survived = None;
                self.form(Purpose::Whole);
                self.job.recoveries.note_whole(&self.job.record);
            }
            Phase::Collecting { .. } if !behind.is_empty() => self.drop_instances(behind),
            Phase::Collecting { .. } => self.choose(),
            _ => {}
        }
    }

    fn choose(&mut self) {
        let recovery = &mut self.recovery;
        let (error, obstacle) = recovery.membership.complaints();
        let (error, members) = (error.cloned().unwrap_or_default(), recovery.membership.members());
        recovery.obstacle = recovery.obstacle.take().or(obstacle.cloned());
        if members == recovery.savers {
            // They have lost each other, and would again.
            return self.give_up();
        } else if recovery
            .held
            .iter()
            .all(|it| matches!(it, Event::Exited(exit) if !exit.is_failure()))
        {
            let failure = if members.len() == recovery.hosts.len() {
                // No one has died, so hosts have lost each other. One of them can still save.
                let is_elsewhere =
                    |one: &_| recovery.hosts[Instance::clone(one).0] != recovery.hosts[0];
                members
                    .into_iter()
                    .filter(is_elsewhere)
                    .for_each(|one| _ = recovery.membership.remove(one));
                recovery.obstacle.get_or_insert("the hosts have lost each other".into());
                Error::new(error).into()
            } else if let Some(exit) = recovery.left.take() {
                recovery.obstacle.get_or_insert("the others might leave in the same way".into());
                let mut failure = exit.failure(&format!(" too early: {error}"));
                failure.error.code = 1;
                failure
            } else {
                return self.give_up();
            };
            recovery.held.push(Event::Fault(failure));
        }
        if self.restart_in_place() {
            let has_first = self.recovery.membership.members().contains(&Instance(0));
            self.form(if has_first { Purpose::Train } else { Purpose::Await });
            (self.recovery.phase, self.recovery.deadline) = (Phase::Training, None);
            self.recovery.membership.are_replacements_ready().then(|| self.invite());
        } else {
            self.drop_instances(self.recovery.membership.replacements());
            // The survivors take the checkpoints' directory from a host that may only be frozen.
            self.job.attempt.generation += 1;
            self.form(Purpose::Save);
            self.job.attempt.generation -= 1;
            self.recovery.savers = self.recovery.membership.members();
            self.recovery.phase = Phase::Saving;
            self.recovery.deadline = Some(Instant::now() + self.time_to_save());
        }
    }

    /// Starts replacements for the missing instances, if the job may go on in place.
    fn restart_in_place(&mut self) -> bool {
        let recovery = &mut self.recovery;
        let cause = recovery.cause().filter(|_| recovery.obstacle.is_none());
        let Some(failure) = cause.filter(|_| !recovery.is_signalled) else { return false };
        if !failure.is_from_outside() {
            recovery.obstacle = Some("the others might fail in the same way".into());
            return false;
        } else if self.job.restarts.after(failure.at.clone()).is_err() {
            return false;
        }
        let (made, allowed) = (self.job.restarts.made, self.job.restarts.allowed);
        let cause = &failure.error.cause;
        let line = format!("podrun: warning: {cause}; restart {made} of {allowed}, in place");
        self.printer.print_own(&[line]);
        if !recovery.membership.members().contains(&Instance(0)) {
            let line = "podrun: warning: what instance 0 does alone, such as saving a best model, \
                        may be missing for the open step";
            self.printer.print_own(&[line.into()]);
        }
        self.job.attempt.generation += 1;
        self.job.recoveries.begin(&self.job.record, &failure, true);
        for instance in recovery.membership.replace_missing() {
            let attempt = AttemptInfo { is_replacement: true, ..self.job.attempt.clone() };
            self.agents.send(recovery.hosts[instance.0], &AgentCommand::Replace(instance, attempt));
            self.running[recovery.hosts[instance.0]] += 1;
        }
        (recovery.survived, recovery.held) = (Some(failure), Vec::new());
        true
    }

    /// The members know nothing of that, and are training or waiting.
    fn on_death_of_replacement(&mut self) {
        self.job.recoveries.note_failure();
        if self.restart_in_place() {
            return;
        }
        let failure = self.recovery.cause();
        if failure.as_ref().is_none_or(|failure| !failure.is_from_outside()) {
            self.recovery.obstacle = Some("a replacement has failed on its own".into());
        }
        let (survived, _) = (self.take_survived(), std::mem::take(&mut self.recovery.held));
        self.give_up();
        failure.or(survived).into_iter().for_each(|it| self.decide(Event::SaveAndFail(it)));
    }

    /// The whole restart that follows takes the place of the one in place.
    fn take_survived(&mut self) -> Option<Failure> {
        let survived = self.recovery.survived.take();
        survived.inspect(|_| {
            self.job.restarts.take_back();
            self.job.record.take_restart_back();
        })
    }

    fn invite(&self) {
        self.agents.send_to_all(&AgentCommand::Tell(GroupNews::Ready));
    }

    fn form(&mut self, purpose: Purpose) {
        let recovery = &mut self.recovery;
        let members = recovery.membership.form();
        debug!("forming a group of {members:?}, to {purpose:?}");
        recovery.num_groups += 1;
        self.agents.send_to_all(&AgentCommand::Regroup(Box::new(NewGroup {
            number: recovery.num_groups,
            purpose,
            num_replicas: num_replicas(recovery.shape, &members),
            generation: self.job.attempt.generation,
            network: recovery.network.as_ref().and_then(|whole| network_of(whole, &members)),
            members,
        })));
    }

    fn drop_instances(&mut self, instances: Vec<Instance>) {
        for instance in instances {
            debug!("dropping instance {instance}");
            self.recovery.membership.remove(instance);
            self.recovery.dropped.insert(instance);
            self.agents.send(self.recovery.hosts[instance.0], &AgentCommand::Kill(instance));
        }
    }

    /// Hands all that was held to the supervisor.
    fn give_up(&mut self) {
        (self.recovery.phase, self.recovery.deadline) = (Phase::Over, None);
        self.drop_instances(self.recovery.membership.replacements());
        std::mem::take(&mut self.recovery.held).into_iter().for_each(|event| self.decide(event));
        if self.supervisor.state != State::Stopping {
            self.agents.send_to_all(&AgentCommand::RefuseWishes);
        }
    }
}
