//! The processes that podrun starts for itself, each as `podrun internal ROLE`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::{Outcome, agent, keeper, refusal};

/// The command `podrun internal ROLE`.
pub fn ourselves(role: &str) -> Command {
    // Unlike a path, this is still the same build after an upgrade.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("podrun").args(["internal", role]);
    command
}

/// Runs this process in one of this crate's roles. `words` are those after `internal`.
pub fn serve(words: &[OsString]) -> Outcome {
    let Some((role, arguments)) = words.split_first() else {
        return refusal("name a role");
    };
    let served = match &*role.to_string_lossy() {
        "agent" => agent::serve(),
        "inspector" => crate::inspection::serve(),
        "ssh-keeper" => keeper::serve_ssh(),
        "slurm-keeper" => keeper::serve_slurm(),
        "mpi-rank" => agent::mpi::stand_in_for_rank(),
        "mpi-daemon" => agent::mpi::ask_for_daemon(arguments),
        _ => {
            return Outcome::failure(
                2,
                format!("{role:?} is no role; use one version of podrun on all hosts"),
            );
        }
    };
    served.map_or_else(
        |error| Outcome::failure(1, format!("{}: {error}", role.display())),
        |()| Outcome::default(),
    )
}
