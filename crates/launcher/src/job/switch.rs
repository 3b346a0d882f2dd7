//! Leads a resize from its save on: starts the new layout, goes back to the old one if that makes
//! no step, and records what it has cost.

use std::mem::{replace, take};
use std::time::{Duration, Instant};

use podrun_console::{Error, FailureKind};
use podrun_record::Resize;

use super::resizes::{Change, Resizes, Stage, reply};
use super::start::{Needs, prepare_attempt};
use super::state::JobState;
use crate::host_names;
use crate::resize::socket::refusal;
use crate::resize::target::Target;
use crate::setup::Prepared;
use crate::supervision::failure::Failure;

/// The new layout waits this long for devices, which the old one may still be releasing.
const RELEASE_TIME: Duration = Duration::from_secs(3);

/// The job has made a step, or has finished. That completes a resize that has got past its save.
pub(super) fn note_progress(job: &mut JobState) {
    let has_started = |change: &mut Change| !matches!(change.stage, Stage::Saving);
    let Some(Change { client, since, step, stage, .. }) = job.resizes.change.take_if(has_started)
    else {
        return;
    };
    job.attempt.is_resized = false;
    let (cost, now) = (since.elapsed(), job.resizes.present.extent.clone());
    if client.is_none() {
        job.resizes.returns.note_return(Instant::now(), cost);
    }
    let (secs, step, to) =
        (cost.as_millis() as f64 / 1000.0, step.unwrap_or_default(), now.clone());
    let answer = match stage {
        Stage::Undoing(why) => Err(Error {
            details: why.details,
            ..Error::new(format!(
                "the job is back on {now}, since the new layout failed: {}",
                why.cause
            ))
        }),
        _ => Ok(format!("the job goes on with {now} after step {step}; that took {secs:.1} s")),
    };
    job.record.change_last_resize(move |resize| {
        resize.secs = Some(secs);
        if resize.failure.is_none() {
            resize.to = to;
        }
    });
    reply(&job.record, client, answer);
}

/// Ends a resize that `error` has cut short, if there is one.
pub(super) fn abandon(job: &mut JobState, error: &Error) {
    let Some(Change { client, stage, .. }) = job.resizes.change.take() else { return };
    job.attempt.is_resized = false;
    let cause = if error.cause.is_empty() { "the job has ended" } else { &error.cause };
    if !matches!(stage, Stage::Saving) {
        let cause = cause.to_owned();
        job.record.change_last_resize(|resize| _ = resize.failure.get_or_insert(cause));
    }
    reply(&job.record, client, Err(refusal(Error::new(cause))));
}

/// Call it after each attempt. Returns the next one, if a resize calls for that.
pub(super) fn next_attempt(
    job: &mut JobState,
    failure: Option<&Failure>,
) -> Result<Option<Prepared>, Error> {
    let Some(change) = &job.resizes.change else { return Ok(None) };
    let next = match (&change.stage, change.step, failure.map(|failure| &failure.error)) {
        // Another cause, such as a finding of `--audit`, comes before the resize.
        (Stage::Saving, Some(step), Some(Error { kind: FailureKind::Stopped, .. })) => {
            switch(job, step).or_else(|error| undo(job, error))
        }
        (Stage::Starting, _, Some(error)) if !is_final(error) => undo(job, error.clone()),
        (.., error) => {
            if error.is_none() {
                note_progress(job);
            }
            abandon(job, error.unwrap_or(&Error::new("it has finished")));
            return Ok(None);
        }
    };
    let prepared = next.inspect_err(|error| abandon(job, error))?;
    job.recoveries.forget_failure();
    job.attempt.generation += 1;
    job.record.restart(&prepared.layout);
    Ok(Some(prepared))
}

/// Whether the job was ended from outside, so that no other layout would help.
fn is_final(error: &Error) -> bool {
    matches!(error.kind, FailureKind::Stopped | FailureKind::TimeLimit)
}

fn switch(job: &mut JobState, step: u64) -> Result<Prepared, Error> {
    let (Resizes { present, change, .. }, resources) = (&mut job.resizes, &mut job.spec.resources);
    let change = change.as_mut().expect("a resize is under way");
    let target = replace(&mut change.other, Target::of(resources, &present.missing));
    change.stage = Stage::Starting;
    let is_back = |&host: &usize| present.missing[host] && !target.may_lack[host];
    let cause = match change.client {
        Some(_) => "podrun resize".into(),
        None => {
            let back = (0..present.missing.len()).filter(is_back);
            let names: Vec<_> = back.map(|host| &*target.hosts.list[host].name).collect();
            format!("the return of {}", host_names::named(&names))
        }
    };
    let (from, to) = (present.extent.clone(), change.to.clone());
    let line = format!("podrun: step {step} is saved; going on with {to} ({cause})\n");
    job.record.add_resize(Resize { cause, step, from, to, secs: None, failure: None });

    target.clone().install(resources);
    let access = &mut resources.access;
    let patience = (replace(&mut access.max_wait, RELEASE_TIME), take(&mut access.wait_option));
    job.print(&line);
    (job.lost, job.attempt.is_resized) = (target.may_lack.clone(), true);
    let prepared = prepare_attempt(job, Needs { min_hosts: target.min_hosts(), shunned: &[] });
    let access = &mut job.spec.resources.access;
    (access.max_wait, access.wait_option) = patience;
    prepared.and_then(|prepared| target.accept(&job.resizes.present).map(|()| prepared))
}

fn undo(job: &mut JobState, error: Error) -> Result<Prepared, Error> {
    let Some(change) = job.resizes.change.as_mut().filter(|_| !is_final(&error)) else {
        return Err(error);
    };
    let (old, cause) = (change.other.clone(), error.cause.clone());
    change.stage = Stage::Undoing(error.clone());
    let mut details = error.details;
    details.push(format!("podrun: warning: {cause}; going back to the layout before the resize"));
    job.print(&Error { details, ..Error::silent(1) }.report());
    job.record.change_last_resize(|resize| resize.failure = Some(cause));
    // The hosts that it did without may be what the new layout has failed by.
    let shunned = old.may_lack.clone();
    old.install(&mut job.spec.resources);
    (job.lost, job.attempt.is_resized) = (shunned.clone(), false);
    prepare_attempt(job, Needs { shunned: &shunned, ..Needs::of_restart(job) })
}
