//! Tells a scheduler's eviction of a host from a user's wish to stop. Both come as SIGTERM.

use podrun_console::FailureKind;

use super::state::Attempt;
use crate::host_names;
use crate::supervision::failure::{Failure, FailurePoint, reword_as_eviction, stopped_by};
use crate::supervision::supervisor::Event;

pub(super) struct Eviction {
    host: usize,
    /// The step that the instances have saved upon it.
    step: Option<u64>,
}

impl Attempt<'_> {
    /// An agent has got SIGTERM, or its engine has found that its host was taken away.
    pub(super) fn note_eviction(&mut self, host: usize) {
        if self.agents.engine.replacement_timeout().is_some() {
            self.eviction.get_or_insert(Eviction { host, step: None });
        }
    }

    /// Outside a scheduler, SIGTERM to some hosts alone is their shutdown, as of a spot machine.
    pub(super) fn name_terminated_hosts(&self, Failure { error, .. }: &mut Failure) {
        let names: Vec<_> = self.terminated.iter().map(|&host| self.agents.name(host)).collect();
        let is_scheduled = self.job.spec.resources.hosts.allocation.is_some();
        if (1..self.host_ids.len()).contains(&names.len())
            && !(is_scheduled || self.supervisor.is_cancelled)
        {
            let cause = format!("{} got SIGTERM, as in a shutdown", host_names::named(&names));
            error.cause = error.cause.replacen(&stopped_by(libc::SIGTERM).cause, &cause, 1);
        }
    }

    /// Call it with each event before the supervisor has it.
    pub(super) fn watch_eviction(&mut self, event: &Event) {
        if let (Event::Exited(exit), Some(Eviction { step, .. })) = (event, &mut self.eviction) {
            *step = step.or(exit.saved_stop().map(|(_, step)| step));
        }
    }

    pub(super) fn blame_eviction(&mut self, Failure { error, at }: &mut Failure) {
        let is_cause = error.kind == FailureKind::Stopped && !self.supervisor.is_cancelled;
        let Some(Eviction { host, step }) = self.eviction.take().filter(|_| is_cause) else {
            return;
        };
        let cause = format!("the pod of host {} was evicted or deleted", self.agents.name(host));
        reword_as_eviction(error, &cause);
        self.job.was_evicted = true;
        *at = at.take().or(step.map(|step| FailurePoint { step, symptom: None }));
    }
}
