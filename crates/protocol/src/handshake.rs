//! How a link to another host begins, before that host has an agent.
//!
//! An engine starts a watchdog there. That either talks over its stdin and stdout, and begins with
//! the [`greeting`], or connects back to the launcher as a [`Callback`] says. The launcher then
//! sends the [`Login`].

use std::env;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use podrun_console::Error;
use podrun_net::Key;
use serde::{Deserialize, Serialize};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Starts our lines on a remote shell's stdout, where its start-up files may print too.
pub const LINE_PREFIX: &str = "::podrun::";

pub fn greeting() -> String {
    format!("\n{LINE_PREFIX}{VERSION}\n")
}

pub fn check_version(theirs: &str) -> Result<(), String> {
    let (is_same, theirs) = (theirs == VERSION, theirs.escape_debug());
    is_same.then_some(()).ok_or_else(|| {
        format!("it has podrun {theirs}, and this host has {VERSION}; install one version on both")
    })
}

/// Tells a watchdog where the launcher listens. Its first message there is its version and host.
#[derive(Serialize, Deserialize)]
pub struct Callback {
    pub key: Key,
    pub addresses: Vec<SocketAddr>,
    /// The variable in which the engine tells the watchdog its host's name.
    pub host_variable: String,
    /// What the user should do if the launcher cannot be reached.
    pub fix: String,
}

impl Callback {
    /// The variable that holds it, as JSON.
    pub const VARIABLE: &str = "PODRUN_CALLBACK";
}

/// What another host takes over from the launcher.
#[derive(Default, Serialize, Deserialize)]
pub struct Login {
    /// The working directory. Serde would refuse a `PathBuf` that is not UTF-8.
    pub directory: OsString,
    pub needs_directory: bool,
    pub variables: Vec<(OsString, OsString)>,
    /// Variables that are set only where the host has no value of its own.
    pub defaults: Vec<(OsString, OsString)>,
    /// The host ends its instances if it gets no heartbeat for this long.
    pub host_timeout: Duration,
    /// The time for programs that use our checkpoints to save, if the link ends.
    pub time_to_save: Duration,
    /// If the link ends, any other program gets SIGTERM and this time. `None` kills it at once.
    pub grace_alone: Option<Duration>,
}

/// Returns it as the user's shell names it, since its symbolic links may differ on other hosts.
pub fn working_directory() -> Result<PathBuf, Error> {
    let real = env::current_dir().map_err(|error| {
        Error::usage(format!("the working directory is gone ({error}); change to one that exists"))
    })?;
    let is_real =
        |named: &PathBuf| named.is_absolute() && named.canonicalize().is_ok_and(|it| it == real);
    Ok(env::var_os("PWD").map(PathBuf::from).filter(is_real).unwrap_or(real))
}
