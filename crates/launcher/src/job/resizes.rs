//! What a job keeps of its resizes from one attempt to the next.

use std::time::Instant;

use podrun_console::Error;
use podrun_layout::Shape;
use podrun_record::Extent;

use super::record::RecordWriter;
use crate::resize::returns::Returns;
use crate::resize::socket::{Answer, Client, ResizeRequest};
use crate::resize::target::Target;
use crate::setup::footprint::Footprint;
use crate::spec::Resources;

#[derive(Default)]
pub(super) struct Resizes {
    pub present: Footprint,
    pub returns: Returns,
    /// What the job's command has asked for, and the shape that this means.
    pub first: Option<(Target, Shape)>,
    pub change: Option<Change>,
}

/// A resize for which the instances have been asked to save.
pub(super) struct Change {
    pub client: Option<Client>,
    /// The layout that the job does not have: the new one until the save, and then the old one.
    pub other: Target,
    pub to: Extent,
    pub since: Instant,
    /// The step that the instances have saved for it.
    pub step: Option<u64>,
    pub stage: Stage,
}

pub(super) enum Stage {
    Saving,
    /// The new layout has yet to make a step.
    Starting,
    /// It has failed for this reason, and the old one has yet to make a step.
    Undoing(Error),
}

impl Change {
    pub fn new(client: Option<Client>, target: Target, planned: Footprint) -> Self {
        let mut other = target;
        other.may_lack = planned.missing;
        let (to, since) = (planned.extent, Instant::now());
        Self { client, other, to, since, step: None, stage: Stage::Saving }
    }
}

impl Resizes {
    pub fn is_under_way(&self) -> bool {
        self.change.is_some()
    }

    pub fn target(&self, resources: &Resources, wanted: ResizeRequest) -> Result<Target, Error> {
        let first = self.first.as_ref().expect("the first attempt has been prepared");
        Target::of(resources, &self.present.missing).with(wanted, first)
    }

    pub fn begin(&mut self, change: Change) {
        self.change = Some(change);
    }

    pub fn note_save(&mut self, step: u64) {
        if let Some(change @ Change { stage: Stage::Saving, .. }) = &mut self.change {
            change.step = Some(step);
        }
    }
}

/// Answers once the record shows what the answer says.
pub(super) fn reply(record: &RecordWriter, client: Option<Client>, answer: Answer) {
    if let Some(mut client) = client {
        record.after_save(move || client.answer(&answer));
    }
}
