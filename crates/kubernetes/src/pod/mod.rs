//! What runs in the pods. None of it uses the API server, so a pod needs no rights.

pub(crate) mod attach;
pub(crate) mod host;
pub(crate) mod launcher;

/// The exit code of a pod that its Job must replace. One that exits with 0 completes its Job.
const TO_BE_REPLACED: i32 = 143;
