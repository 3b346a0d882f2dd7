//! A stream to the launcher's pod, through `kubectl exec`.

use std::io;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::time::Duration;

use podrun_console::Error;
use podrun_net::message;
use podrun_process::child::{self, CapturedOutput};
use podrun_protocol::handshake::VERSION;
use serde::de::DeserializeOwned;

use super::kubectl::{self, Kubectl};
use super::manifests::CONTAINER;
use crate::messages::{Hello, SILENCE_TIMEOUT};

/// kubectl closes the stream before it says why.
const EXIT_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) struct Session {
    pub stream: UnixStream,
    kubectl: Child,
    errors: CapturedOutput,
}

impl Session {
    /// An error of usage means that to try again would not help.
    pub fn open(kubectl: &Kubectl, pod: &str, hello: &Hello) -> Result<Self, Error> {
        let errors = CapturedOutput::new().map_err(kubectl::cannot_run)?;
        let arguments = [
            "exec",
            "--stdin",
            pod,
            "--container",
            CONTAINER,
            "--",
            "podrun",
            "internal",
            "attach",
        ];
        let (kubectl, stream) = kubectl.spawn(&arguments, &errors).map_err(kubectl::cannot_run)?;
        let mut session = Self { stream, kubectl, errors };
        let theirs: String = session.set_timeout(Some(SILENCE_TIMEOUT)).receive()?;
        if theirs != VERSION {
            return Err(Error::usage(format!(
                "the image has podrun {}, and this machine has {VERSION}; install one version on both",
                theirs.escape_debug()
            )));
        }
        message::send(&session.stream, hello).map_err(|error| session.explain(&error))?;
        Ok(session)
    }

    pub fn set_timeout(&mut self, timeout: Option<Duration>) -> &mut Self {
        let _ = self.stream.set_read_timeout(timeout).and(self.stream.set_write_timeout(timeout));
        self
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        message::receive(&self.stream).map_err(|error| self.explain(&error))
    }

    pub fn explain(&mut self, error: &io::Error) -> Error {
        if error.kind() == io::ErrorKind::WouldBlock {
            return Error::new("the launcher's pod does not answer `kubectl exec`");
        }
        child::wait(&mut self.kubectl, EXIT_TIMEOUT);
        kubectl::failure("reach the launcher's pod", &self.errors)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        child::kill(&mut self.kubectl);
    }
}
