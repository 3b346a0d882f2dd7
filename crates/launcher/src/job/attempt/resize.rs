//! Leads a resize up to its save: asks whether the instances can save, has the new layout checked,
//! asks again, and then has them save and exit. Until then, the job notices nothing.

use std::collections::BTreeSet;
use std::time::Instant;

use podrun_console::Error;
use podrun_log::debug;
use podrun_protocol::AgentCommand;

use super::state::Attempt;
use crate::job::audit::Audit;
use crate::job::resizes::{self, Change};
use crate::resize::check::Check;
use crate::resize::socket::{Answer, Client, ResizeRequest, refusal};
use crate::resize::target::Target;
use crate::setup::footprint::Footprint;
use crate::supervision::supervisor::{Event, State};

const CANNOT_SAVE: &str = "its steps would be lost, since it has no checkpoints of podrun's open \
                           yet; try again once it trains, with podrun.Checkpoints or --exact";
const CANNOT_RESUME: &str = "its steps would be lost, since podrun cannot resume an Accelerate \
                             script; use `podrun stop`, and let a new start call `load_state`";

#[derive(Default)]
pub(super) struct Resizing {
    proposal: Option<(Proposal, Stage)>,
    checks: Vec<Check>,
}

struct Proposal {
    /// `None` if the launcher itself tries the hosts that the job does without.
    client: Option<Client>,
    target: Target,
}

enum Stage {
    /// These hosts have yet to say that they can save. After the check, this has its plan.
    Polling(BTreeSet<usize>, Option<Footprint>),
    /// The check with this id runs.
    Checking(usize),
}

impl Attempt<'_> {
    pub(super) fn on_resize_request(&mut self, wanted: ResizeRequest, client: Client) {
        let is_asked =
            matches!(self.resizing.proposal, Some((Proposal { client: Some(_), .. }, _)));
        let target = match is_asked || self.job.resizes.is_under_way() {
            true => Err(Error::new("another resize is under way; try again after it")),
            false => self.job.resizes.target(&self.job.spec.resources, wanted),
        };
        match target {
            Ok(target) => {
                // The user's wish comes before our own look for lost hosts.
                self.resizing.checks.iter().for_each(Check::cancel);
                self.poll(Proposal { client: Some(client), target }, None);
            }
            Err(why) => self.reply(Some(client), Err(refusal(why))),
        }
    }

    /// Call it now and then.
    pub(super) fn look_for_lost_hosts(&mut self) {
        self.resizing.checks.retain(|check| !check.has_ended());
        let resizes = &self.job.resizes;
        if self.resizing.proposal.is_none()
            && !resizes.is_under_way()
            && resizes.present.missing.contains(&true)
            && resizes.returns.is_due(Instant::now())
        {
            let target = Target::of(&self.job.spec.resources, &resizes.present.missing);
            self.poll(Proposal { client: None, target }, None);
        }
    }

    /// Returns an error if the job cannot be resized now, whatever the layout.
    fn check_is_calm(&self) -> Result<(), Error> {
        let is_whole = self.running.iter().sum::<usize>() == self.num_instances;
        Err(Error::new(if !self.recovery.is_idle() {
            "it is recovering from a failure; try again once all its instances train"
        } else if self.supervisor.state != State::Running || !is_whole {
            "its instances are ending; try again if it restarts"
        } else if self.job.cannot_resume {
            CANNOT_RESUME
        } else {
            return Ok(());
        }))
    }

    fn poll(&mut self, proposal: Proposal, planned: Option<Footprint>) {
        self.resizing.proposal = None;
        if let Err(why) = self.check_is_calm() {
            return self.refuse(proposal, why);
        }
        self.agents.send_to_all(&AgentCommand::AskIfAbleToSave);
        let awaited = self.agents.live().into_iter().collect();
        self.resizing.proposal = Some((proposal, Stage::Polling(awaited, planned)));
    }

    pub(super) fn on_able_to_save(&mut self, host: usize, is_able: bool) {
        let is_last = |(_, stage): &mut (_, Stage)| match stage {
            Stage::Polling(awaited, _) => awaited.remove(&host) && (awaited.is_empty() || !is_able),
            Stage::Checking(_) => false,
        };
        let Some((proposal, Stage::Polling(_, planned))) = self.resizing.proposal.take_if(is_last)
        else {
            return;
        };
        match (self.check_is_calm(), planned) {
            (Err(why), _) => self.refuse(proposal, why),
            _ if !is_able => self.refuse(proposal, Error::new(CANNOT_SAVE)),
            (_, None) => self.start_check(proposal),
            (_, Some(planned)) => {
                debug!("asking for a save, to resize the job to {}", planned.extent);
                self.agents.send_to_all(&AgentCommand::SaveAndExit);
                self.job.resizes.begin(Change::new(proposal.client, proposal.target, planned));
            }
        }
    }

    fn start_check(&mut self, proposal: Proposal) {
        let (job, is_ours) = (&*self.job, proposal.client.is_none());
        let layouts = (&job.resizes.present, &proposal.target);
        match Check::start(&job.spec, layouts, is_ours, job.inbox.sender.clone()) {
            Ok(check) => {
                self.resizing.proposal = Some((proposal, Stage::Checking(check.id)));
                self.resizing.checks.push(check);
            }
            Err(error) => self.refuse(proposal, Error::new(format!("cannot check it: {error}"))),
        }
    }

    pub(super) fn on_checked(&mut self, id: usize, outcome: Result<Footprint, Error>) {
        let is_awaited =
            |(_, stage): &mut (_, Stage)| matches!(stage, Stage::Checking(it) if *it == id);
        let Some((proposal, _)) = self.resizing.proposal.take_if(is_awaited) else { return };
        let planned = match outcome.and_then(|planned| self.check_options(planned)) {
            Ok(planned) => planned,
            Err(why) => return self.refuse(proposal, why),
        };
        let (resources, present) = (&mut self.job.spec.resources, &mut self.job.resizes.present);
        if proposal.client.is_none() && planned.missing == present.missing {
            return self.refuse(proposal, Error::new("no host is back"));
        } else if planned.extent != present.extent
            || proposal.target.hosts.list != resources.hosts.list
        {
            return self.poll(proposal, Some(planned));
        }
        // A later restart follows the request, and a host that would be idle is not tried again.
        (resources.request, present.missing) = (proposal.target.request, planned.missing);
        self.reply(proposal.client, Ok(format!("the job already has {}", planned.extent)));
    }

    /// Refuses a layout on which one of the job's options would have no effect.
    fn check_options(&self, planned: Footprint) -> Result<Footprint, Error> {
        Audit::check_layout(&self.job.spec, planned.extent.layout.instances)?;
        let first = self.job.spec.output.shown.iter().map(|some| *some.start()).min();
        match first.filter(|&first| first >= planned.extent.layout.instances) {
            Some(first) => Err(Error::usage(format!(
                "it shows the output from instance {first} on; ask for more than {first} instances"
            ))),
            None => Ok(planned),
        }
    }

    fn refuse(&mut self, proposal: Proposal, why: Error) {
        debug!("the job keeps its layout");
        self.reply(proposal.client, Err(refusal(why)));
    }

    fn reply(&mut self, client: Option<Client>, answer: Answer) {
        self.job.resizes.returns.note_miss(Instant::now());
        resizes::reply(&self.job.record, client, answer);
    }

    /// Call it with each event before the supervisor has it.
    pub(super) fn watch_for_save(&mut self, event: &Event) {
        if let (Event::Exited(exit), State::Running | State::AwaitingCause) =
            (event, self.supervisor.state)
            && let Some((libc::SIGTERM, step)) = exit.saved_stop()
        {
            self.job.resizes.note_save(step);
        }
    }
}
