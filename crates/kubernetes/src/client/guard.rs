//! A child of the client that deletes the job's objects if the client is killed.

use std::io::{self, Read, Write};
use std::process::{Child, Stdio};

use podrun_net::message;
use podrun_process::child;

use super::objects::Objects;

/// Dropping it is like our death.
pub(crate) struct Guard(Child);

impl Guard {
    pub fn start(objects: &Objects) -> io::Result<Self> {
        let mut command = child::internal_command("kubernetes-guard");
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let guard = child::spawn(command, None)?;
        message::send(guard.stdin.as_ref().expect("it is piped"), objects).map(|()| Self(guard))
    }

    /// Lets it end, and leaves the objects.
    pub fn dismiss(mut self) {
        self.0.stdin.take().map(|mut stdin| stdin.write_all(&[0]));
        let _ = self.0.wait();
    }
}

/// Runs this process as the guard.
pub fn serve_guard() -> io::Result<()> {
    let objects: Objects = message::receive(io::stdin())?;
    if io::stdin().read(&mut [0])? == 0 {
        objects.delete().map_err(|error| io::Error::other(error.cause))?;
    }
    Ok(())
}
