//! Tells checkpoints that the user has deleted on the first host from those that were lost with it.
//!
//! Each copy names the host and the directory of its original. If that host is still the first,
//! and has not booted since, it has lost nothing: what is missing there was deleted.

use std::fs;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::claim::Claim;
use super::listing::{Candidate, at, if_present};

const LABEL: &str = ".podrun-directory";

/// A small file in the first instance's directory.
#[derive(Clone, Serialize, Deserialize)]
pub struct Label {
    pub id: String,
    /// The last step that was saved there.
    pub saved_step: Option<u64>,
}

impl Label {
    /// It is not synced, so a loss of power may garble it. That counts as none.
    pub fn read(directory: &Path) -> io::Result<Option<Self>> {
        let path = directory.join(LABEL);
        let text = if_present(fs::read(&path)).map_err(at(&path))?;
        Ok(text.and_then(|text| serde_json::from_slice(&text).ok()))
    }

    pub fn read_or_create(directory: &Path, claim: &Claim) -> io::Result<Self> {
        if let Some(label) = Self::read(directory)? {
            return Ok(label);
        }
        let label = Self { id: format!("{:016x}", podrun_net::random_id()?), saved_step: None };
        label.write(directory, claim).map(|()| label)
    }

    pub fn write(&self, directory: &Path, claim: &Claim) -> io::Result<()> {
        let place = claim.new_place();
        fs::write(&place, serde_json::to_vec(self)?)?;
        fs::rename(place, directory.join(LABEL))
    }
}

/// What one instance finds in the directory.
#[derive(Serialize, Deserialize)]
pub struct View {
    pub host: String,
    pub exists: bool,
    pub label: Option<Label>,
    pub candidates: Vec<Candidate>,
}

/// This host since its last boot.
pub fn host_id() -> String {
    blake3::hash(podrun_net::network_id().as_bytes()).to_hex()[..16].into()
}

/// Those on other hosts whose originals were deleted. `views` has the first instance's first.
pub fn deleted(views: &[View]) -> Vec<Candidate> {
    let Some((first, others)) = views.split_first() else { return Vec::new() };
    let newest_here = first.candidates.iter().map(|one| one.step).max();
    let is_here = |one: &Candidate| {
        views.iter().any(|view| view.host == first.host && view.candidates.contains(one))
    };
    let elsewhere = others.iter().flat_map(|view| &view.candidates);
    let later = elsewhere.filter(|one| Some(one.step) > newest_here && !is_here(one));
    let is_deleted = |one: &Candidate| {
        let origin = one.role.as_ref().and_then(|role| role.copy_of.as_ref());
        // A kill may have come between the end of the copy's save and that of the original's.
        let was_never_saved = |id: &str| {
            first.label.iter().any(|label| label.id == id && label.saved_step < Some(one.step))
        };
        origin.is_some_and(|it| it.host == first.host && !was_never_saved(&it.directory_id))
    };
    // Older ones, from when the hosts had other parts, must not come back in its place.
    let last_deleted = later.clone().filter(|one| is_deleted(one)).map(|one| one.step).max();
    later.filter(|one| Some(one.step) <= last_deleted).cloned().collect()
}
