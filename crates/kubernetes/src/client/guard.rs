//! A child of the client that deletes the job's objects if the client is killed.

use std::io::{self, Read, Write};
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex};

use podrun_net::message;
use podrun_process::child;

use super::objects::Objects;
use crate::lock;

/// To drop its last clone is like our death.
#[derive(Clone)]
pub(crate) struct Guard(Arc<Mutex<Child>>);

impl Guard {
    pub fn start(objects: &Objects) -> io::Result<Self> {
        let mut command = child::internal_command("kubernetes-guard");
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let guard = child::spawn(command, None)?;
        message::send(guard.stdin.as_ref().expect("it is piped"), objects)?;
        Ok(Self(Arc::new(Mutex::new(guard))))
    }

    /// Lets it end, and leaves the objects.
    pub fn dismiss(&self) {
        let mut guard = lock(&self.0);
        guard.stdin.take().map(|mut stdin| stdin.write_all(&[0]));
        let _ = guard.wait();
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
