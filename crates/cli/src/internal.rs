//! The processes that podrun starts for itself, each as `podrun internal ROLE`. Not for users.

use std::ffi::OsString;

use podrun_launch::Outcome;

use crate::{bench, demo, poprun, run, series, usage, verify, vipu};

pub fn serve(words: &[OsString]) -> Result<Outcome, Outcome> {
    let rest = words.get(1..).unwrap_or_default();
    match words.first().and_then(|role| role.to_str()) {
        Some("poprun") => poprun::main(rest),
        Some("vipu") => vipu::main(rest),
        Some("detached") => run::launch(usage::options("podrun run", rest)?),
        Some("job") => series::job(),
        Some("trial") => verify::trial(),
        Some("store") => outcome_of(podrun_partitions::serve().map_err(Into::into)),
        Some("demo") => outcome_of(demo::train(&usage::options("podrun demo", rest)?)),
        Some("bench") => outcome_of(bench::measure(&usage::options("podrun bench", rest)?)),
        _ => Ok(podrun_launch::serve(words)),
    }
}

/// It only says what it saw. The launcher names the cause.
fn outcome_of(result: anyhow::Result<()>) -> Result<Outcome, Outcome> {
    result.map(|()| Outcome::default()).map_err(|error| Outcome {
        code: 1,
        details: vec![error.to_string()],
        ..Outcome::default()
    })
}
