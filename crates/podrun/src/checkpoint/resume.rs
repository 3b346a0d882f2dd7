//! Finds the checkpoint from which a job goes on, and makes sure that each folder has it.

use std::fs::File;
use std::path::Path;

use podrun_collective::{Error, Result};
use podrun_rendezvous::{AttemptInfo, Report};

use super::agreement::{fail_together, gather, print_once};
use super::folder::Folder;
use super::format::Fingerprint;
use super::saved::Saved;
use super::search::Search;
use super::sites::Sites;
use crate::Job;

/// Finds the newest checkpoint in `directory`, or else in `start_from`, and tells the user which.
///
/// `known_step` is the last step that an earlier attempt of this job has saved there.
pub fn resume(
    job: &Job,
    (sites, folder): (&mut Sites, Option<&mut Folder>),
    start_from: Option<&Path>,
    known_step: Option<u64>,
) -> Result<Option<Saved>> {
    let directory = &sites.directory.clone();
    // After a restart, a missing folder is a fault, and not the user's wish to start over.
    let search = Search::new(job, directory, known_step.is_none())?;
    let found = search.find(None)?;
    if let Some(step) =
        known_step.filter(|&step| found.saved.as_ref().map(Saved::step) < Some(step))
        && AttemptInfo::of_this_process().map_err(Error::Setup)?.is_resized
    {
        return Err(Error::Checkpoint(format!(
            "the new hosts do not hold all of step {step} in {}; keep the hosts that do, or save \
             on a file system that all share",
            directory.display()
        )));
    }
    if let Some(step) = search.deleted.iter().map(|one| one.step).max() {
        let what =
            format!("step {step} was deleted from {} on the first host", directory.display());
        let note =
            format!("note: {what}, so the copies on other hosts are set aside as *.deleted-N");
        print_once(job, &note);
    }
    sites.deleted = search.deleted.iter().filter_map(|one| search.path_of(one)).cloned().collect();
    sites.damaged = found.damaged;
    fail_together(job, folder.map_or(Ok(()), |folder| sites.adopt(folder)))?;

    let saved = match (found.saved, known_step, start_from) {
        (Some(saved), ..) => saved,
        (None, Some(step), _) => {
            return Err(Error::Checkpoint(format!(
                "this job had saved step {step} in {}, and no host that it has now holds a \
                 checkpoint; bring back a host that does, or run the command again to start over",
                directory.display()
            )));
        }
        (None, None, Some(other)) => {
            let found = Search::new(job, other, true)?.require_directory()?.find(None)?;
            found.saved.ok_or_else(|| {
                Error::Checkpoint(format!(
                    "{} has no checkpoint to start from; give another directory, or leave \
                     `start_from` out to start from step 0",
                    other.display()
                ))
            })?
        }
        (None, None, None) => return Ok(None),
    };
    print_once(job, &format!("resuming after step {}, from {}", saved.step(), saved.name));
    if let Some(step) = known_step.filter(|&step| step > saved.step()) {
        let note = format!("note: step {step} was saved, but no host that is left has it whole");
        print_once(job, &note);
    }
    Ok(Some(saved))
}

/// Copies `saved` into each folder that lacks it, so that a checkpoint which has survived the loss
/// of a host does not stay the only copy until the next save. A collective call.
///
/// A sharded one would pass through one instance. For that it returns whether a save is due.
pub fn copy_where_missing(saved: &Saved, folder: Option<&mut Folder>) -> Result<bool> {
    let folder = folder.filter(|folder| !folder.has(&saved.manifest));
    let is_missing = gather(&saved.job, &folder.is_some())?.contains(&true);
    if saved.is_sharded || !is_missing {
        return Ok(is_missing || saved.lacks_backup);
    }
    let mut draft = folder.as_ref().map(|folder| folder.draft()).transpose();
    for file in &saved.files {
        let place = draft.as_ref().ok().and_then(Option::as_ref).map(|it| it.path.join(&file.name));
        let sink = place.map(File::create).transpose();
        let streamed = saved.stream(file, sink.as_ref().ok().and_then(Option::as_ref))?;
        let synced = streamed.and(sink).and_then(|sink| sink.map_or(Ok(()), |it| it.sync_all()));
        draft = draft.and_then(|draft| synced.map(|()| draft));
    }
    let copied = folder.zip(draft.transpose()).map_or(Ok(()), |(folder, draft)| {
        let committed = draft.and_then(|draft| folder.commit(draft, saved.manifest.clone()));
        committed.map_err(|error| folder.explain(saved.step(), &error))
    });
    fail_together(&saved.job, copied).map(|()| false)
}

/// Tells the user and the record if something that the bits depend on has changed.
pub fn compare(saved: &Saved, present: &Fingerprint) {
    let change = |(name, was): (&String, &String)| {
        let now = present.get(name).filter(|&now| now != was)?;
        Some(format!("{name} was {was}, and is {now}"))
    };
    let changes = saved.manifest.fingerprint.iter().filter_map(change).collect::<Vec<_>>();
    if !changes.is_empty() {
        let reason = format!("the bits may differ from an unbroken run's: {}", changes.join("; "));
        print_once(&saved.job, &format!("warning: {reason}"));
        podrun_collective::report(&saved.job, Report::not_repeatable(&reason));
    }
}
