//! What another host takes over from this process: the working directory, and the variables.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use crate::engine::slurm;
use crate::hosts::Hosts;
use crate::protocol::Login;
use crate::{Outcome, Program};

/// These describe this host or this login, and would be wrong there.
const LOCAL_NAMES: [&str; 15] = [
    "_",
    "DISPLAY",
    "HOME",
    "HOST",
    "HOSTNAME",
    "KRB5CCNAME",
    "LOGNAME",
    "MAIL",
    "OLDPWD",
    "PWD",
    "SHELL",
    "STY",
    "TMPDIR",
    "USER",
    "XAUTHORITY",
];
const LOCAL_PREFIXES: [&str; 6] =
    ["DBUS_", "SSH_", "TMUX", "WAYLAND_", "XDG_RUNTIME_", "XDG_SESSION_"];

pub(super) fn login(
    hosts: &Hosts,
    program: Option<&Program>,
    host_timeout: Duration,
) -> Result<Login, Outcome> {
    let directory = working_directory()?;
    let needs_directory = program.is_none_or(Program::needs_directory);
    if hosts.is_by_srun {
        // Slurm has carried the others, and has set those of the node.
        return Ok(Login {
            directory,
            needs_directory,
            variables: Vec::new(),
            defaults: slurm::withheld_variables(),
            host_timeout,
        });
    }
    let is_local = |name: &str| {
        LOCAL_NAMES.contains(&name) || LOCAL_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    };
    let variables = env::vars_os().filter(|(name, _)| !is_local(&name.to_string_lossy())).collect();
    Ok(Login { directory, needs_directory, variables, defaults: Vec::new(), host_timeout })
}

/// As the user's shell names it. Its links may lead elsewhere on other hosts.
pub(crate) fn working_directory() -> Result<PathBuf, Outcome> {
    let real = env::current_dir().map_err(|error| {
        Outcome::failure(
            2,
            format!("the working directory is gone ({error}); change to one that exists"),
        )
    })?;
    let named = env::var_os("PWD").map(PathBuf::from);
    Ok(named
        .filter(|named| named.is_absolute() && named.canonicalize().is_ok_and(|it| it == real))
        .unwrap_or(real))
}
