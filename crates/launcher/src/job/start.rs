//! Prepares an attempt, on the hosts that it needs and those that it can get.

use std::time::Instant;

use podrun_console::{Error, FailureKind};
use podrun_layout::Layout;

use super::state::JobState;
use crate::dry_run;
use crate::hosts::HostSettings;
use crate::resize::target::Target;
use crate::setup::session::Setup;
use crate::setup::{Prepared, prepare};
use crate::spec::JobSpec;

#[derive(Clone, Copy)]
pub(super) struct Needs<'a> {
    /// The fewest hosts that will do, unless all are needed.
    pub min_hosts: Option<usize>,
    /// For each host, whether to do without it even if it answers.
    pub shunned: &'a [bool],
}

impl Needs<'_> {
    pub fn of_restart(job: &JobState) -> Self {
        let HostSettings { min_hosts, pods, .. } = &job.spec.resources.hosts.settings;
        // A lost pod is replaced, and the others have no room for its instances.
        Self { min_hosts: min_hosts.or(pods.is_none().then_some(1)), shunned: &[] }
    }
}

/// Also returns the layout that the command means on all its hosts. The global batch of `--exact`
/// follows that, and so not which hosts happen to be up.
pub(super) fn prepare_first(job: &mut JobState) -> Result<(Prepared, Layout), Error> {
    let hosts = &job.spec.resources.hosts;
    let needs = Needs { min_hosts: hosts.settings.min_hosts, shunned: &[] };
    let may_split = needs.min_hosts.is_some_and(|least| least < hosts.list.len())
        && hosts.allocation.is_some()
        && (hosts.new_engine)().uses_scheduler();
    let prepared = match prepare_attempt(job, needs) {
        // One dead node fails a scheduler's whole step, so each now gets a step of its own.
        Err(error) if may_split && error.kind == FailureKind::Other => {
            job.lost.fill(true);
            prepare_attempt(job, needs)?
        }
        other => other?,
    };
    let (resources, missing) = (&job.spec.resources, &prepared.footprint.missing);
    let assumed = missing.contains(&true).then(|| dry_run::assumed_layout(resources)).flatten();
    let meant = assumed.transpose()?.unwrap_or_else(|| prepared.layout.clone());
    job.resizes.first = Some((Target::of(resources, missing), meant.shape));
    Ok((prepared, meant))
}

pub(super) fn prepare_attempt(job: &mut JobState, needs: Needs<'_>) -> Result<Prepared, Error> {
    let JobSpec { program, resources, is_detached, limits, .. } = &job.spec;
    let setup = Setup {
        hosts: &resources.hosts,
        program: Some(program),
        uses_gpus: resources.uses_gpus,
        inbox: &job.inbox,
        is_detached: *is_detached,
        was_lost: Some(&job.lost),
        min_hosts: needs.min_hosts,
        shunned: needs.shunned,
        own_claims: &[],
        deadline: job.deadline,
        host_timeout: limits.host_timeout(),
        grace: limits.grace,
    };
    let mut prepared = prepare(&setup, resources, true)?;
    job.lost = prepared.agents.all.iter().map(|agent| agent.is_closed).collect();
    job.audit.begin_attempt(&prepared);
    job.resizes.present = prepared.footprint.clone();
    job.resizes.returns.note_start(Instant::now());
    prepared.warnings.retain(|warning| job.warned.insert(warning.clone()));
    if let Some(warnings) = &mut job.spec.warnings {
        warnings.splice(..0, prepared.warnings.drain(..));
    }
    Ok(prepared)
}
