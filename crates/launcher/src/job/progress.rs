//! What another launcher needs to go on with a job, if this one's pod is lost.

use podrun_console::Error;
use podrun_layout::Request;
use podrun_layout::hosts::ListedHost;
use podrun_rendezvous::AttemptInfo;
use serde::{Deserialize, Serialize};

use super::state::JobState;

/// A job's state between two attempts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Progress {
    attempt: AttemptInfo,
    restarts_made: usize,
    request: Request,
    /// The hosts that it has now.
    pub hosts: Vec<ListedHost>,
    /// Whether it would resume from a checkpoint, or has a restart left.
    pub may_go_on: bool,
}

/// Call it whenever any of that has changed.
pub(super) fn publish(job: &mut JobState) {
    if job.spec.on_progress.is_none() {
        return;
    }
    // A command that detaches upon this has then shown them.
    job.print_warnings();
    let restarts_made = job.restarts.made + usize::from(!job.can_resume());
    let progress = Progress {
        attempt: job.attempt.clone(),
        restarts_made,
        request: job.spec.resources.request,
        hosts: job.spec.resources.hosts.list.clone(),
        may_go_on: restarts_made <= job.restarts.allowed,
    };
    job.spec.on_progress.iter().for_each(|tell| tell(&progress));
}

/// Makes the first attempt the next one after `earlier`.
pub(super) fn take_over(job: &mut JobState, earlier: Progress) -> Result<(), Error> {
    let Progress { attempt, restarts_made, request, hosts, .. } = earlier;
    let generation = attempt.generation + 1;
    job.attempt = AttemptInfo { generation, is_resized: false, ..attempt };
    (job.restarts.made, job.lost) = (restarts_made, vec![false; hosts.len()]);
    let resources = &mut job.spec.resources;
    (resources.request, resources.hosts) = (request, resources.hosts.clone().with_list(hosts)?);
    Ok(())
}
