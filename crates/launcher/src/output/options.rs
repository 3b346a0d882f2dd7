//! How the instances' output is shown.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// How the instances' output is shown.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OutputOptions {
    /// What each line starts with.
    pub tags: Tags,
    /// A directory that gets each instance's output too, laid out as by Open MPI.
    pub directory: Option<PathBuf>,
    /// The instances whose output is shown.
    pub shown: Vec<RangeInclusive<usize>>,
}

/// What a line starts with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tags {
    /// Nothing.
    Nothing,
    /// `[3] `
    Numbers,
    /// `[1,3]<stdout>:`
    OfOpenMpi,
}
