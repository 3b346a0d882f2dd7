//! What the launcher tells a program of its job's earlier starts.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::{env, fmt};

use podrun_layout::variables;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// One start of a job. Its text form is `JOB:GENERATION`, and then `:DIRECTORY=STEP` for each.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    /// Random, and the same in all starts of the job.
    pub job: u64,
    /// The number of starts before this one.
    pub generation: usize,
    /// The last step that they saved, by the hash of the checkpoints' directory.
    pub saved_steps: BTreeMap<u64, u64>,
}

impl Start {
    /// The variable that holds it. Its form is private.
    pub const VARIABLE: &str = "PODRUN_START";
    /// So many directories fit into a variable with ease.
    const MAX_DIRECTORIES: usize = 1000;

    /// The first start of a new job.
    pub fn first() -> std::io::Result<Self> {
        Ok(Self { job: podrun_net::random_id()?, generation: 0, saved_steps: BTreeMap::new() })
    }

    /// A process that `podrun run` did not start counts as a new job.
    pub fn of_this_process() -> Result<Self> {
        let text = env::var_os(variables::RENDEZVOUS).and_then(|_| variables::text(Self::VARIABLE));
        match text {
            Some(text) => text.parse(),
            None => Self::first().map_err(|error| Error::Setup(format!("no randomness: {error}"))),
        }
    }

    /// Remembers a save for the starts to come.
    pub fn note_save(&mut self, directory: u64, step: u64) {
        if self.saved_steps.len() < Self::MAX_DIRECTORIES
            || self.saved_steps.contains_key(&directory)
        {
            self.saved_steps.insert(directory, step);
        }
    }
}

impl fmt::Display for Start {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.job, self.generation)?;
        self.saved_steps.iter().try_for_each(|(key, step)| write!(formatter, ":{key}={step}"))
    }
}

impl FromStr for Start {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let saved = |part: &str| {
            let (directory, step) = part.split_once('=')?;
            directory.parse().ok().zip(step.parse().ok())
        };
        let parse = || {
            let mut parts = text.split(':');
            let (job, generation) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
            Some(Self { job, generation, saved_steps: parts.map(saved).collect::<Option<_>>()? })
        };
        parse().ok_or_else(|| {
            Error::Setup(format!("{} is wrong; leave it as `podrun run` sets it", Self::VARIABLE))
        })
    }
}
