//! What the launcher tells a program about its job's earlier attempts.

use std::collections::BTreeMap;
use std::env;

use podrun_layout::variables;
use serde::{Deserialize, Serialize};

/// One attempt of a job: its first start, or a restart.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AttemptInfo {
    /// A random id, which is the same in all attempts of the job.
    pub job: u64,
    /// The resizes and restarts so far, whether of the whole job or of single instances.
    pub generation: usize,
    /// Whether the process takes the place of one that has died, while the others train on.
    pub is_replacement: bool,
    /// Whether it tries a new layout. It must then lose no step, since the old layout would not.
    pub is_resized: bool,
    /// Whether the instances are MPI ranks, which cannot go on without one of them.
    pub has_mpi_ranks: bool,
    /// The instances of the first attempt, or 0 if no launcher of ours has said.
    pub first_instances: usize,
    /// The last step that earlier attempts saved, by the hash of the checkpoint directory.
    pub saved_steps: BTreeMap<u64, u64>,
    /// The newest checkpoint that another framework has saved, by the number of its training.
    pub saved_paths: BTreeMap<u64, String>,
}

impl AttemptInfo {
    /// The environment variable that holds it as JSON, whose fields are not public.
    pub const VARIABLE: &str = "PODRUN_START";
    /// These limits keep the text well below the size limit of a variable.
    const MAX_DIRECTORIES: usize = 1000;
    const MAX_PATH_BYTES: usize = 32 << 10;

    /// The first attempt of a new job.
    pub fn first() -> std::io::Result<Self> {
        Ok(Self { job: podrun_net::random_id()?, ..Self::default() })
    }

    /// Reads the environment. A process that `podrun run` did not start counts as a new job.
    pub fn of_this_process() -> Result<Self, String> {
        let wrong = |_| format!("{} is wrong; leave it as `podrun run` sets it", Self::VARIABLE);
        match env::var_os(variables::RENDEZVOUS).and_then(|_| variables::text(Self::VARIABLE)) {
            Some(text) => serde_json::from_str(&text).map_err(wrong),
            None => Self::first().map_err(|error| format!("no randomness: {error}")),
        }
    }

    /// The value of [`VARIABLE`](Self::VARIABLE).
    pub fn text(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Remembers a checkpoint for later attempts.
    pub fn note_save(&mut self, directory: u64, step: u64) {
        if self.saved_steps.len() < Self::MAX_DIRECTORIES
            || self.saved_steps.contains_key(&directory)
        {
            self.saved_steps.insert(directory, step);
        }
    }

    /// Remembers another framework's checkpoint. Past the limit, the earliest trainings lose theirs.
    pub fn note_path(&mut self, training: u64, path: String) {
        self.saved_paths.insert(training, path);
        while self.saved_paths.values().map(String::len).sum::<usize>() > Self::MAX_PATH_BYTES {
            self.saved_paths.pop_first();
        }
    }
}
