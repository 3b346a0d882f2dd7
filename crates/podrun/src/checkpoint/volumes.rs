//! Refuses a directory for checkpoints that would vanish with its pod.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use podrun_collective::{Error, Result};
use podrun_layout::variables;

/// It passes any directory outside a pod of `--engine kubernetes`.
pub fn check_outlasts_pod(directory: &Path) -> Result<()> {
    let Some(text) = variables::text(variables::VOLUMES) else { return Ok(()) };
    let wrong = |_| {
        Error::Setup(format!("{} is wrong; leave it as `podrun run` sets it", variables::VOLUMES))
    };
    let volumes: BTreeMap<PathBuf, bool> = serde_json::from_str(&text).map_err(wrong)?;
    let real = real_path(directory);
    let holders = volumes.iter().map(|(mount, lasts)| (real_path(mount), *lasts));
    if holders.filter(|(mount, _)| real.starts_with(mount)).max().is_some_and(|(_, lasts)| lasts) {
        return Ok(());
    }
    let fix = match volumes.iter().find(|(_, lasts)| **lasts) {
        Some((mount, _)) => format!("save them under {mount:?}"),
        None => "mount a persistent volume through --pod-template, and save them there".into(),
    };
    Err(Error::InvalidArgument(format!("checkpoints in {real:?} would vanish with the pod; {fix}")))
}

/// Follows the symbolic links in the part of `path` that exists.
fn real_path(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_default();
    let resolved =
        |part: &Path| Some(part.canonicalize().ok()?.join(path.strip_prefix(part).ok()?));
    path.ancestors().find_map(resolved).map_or(path.clone(), |real| real.components().collect())
}
