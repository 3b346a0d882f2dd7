//! The socket at which the launcher takes its own user's `podrun profile`.

use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;
use std::{io, thread};

use podrun_console::Error;
use podrun_net::message;
use podrun_process::user_socket;
use podrun_protocol::InstanceTrace;
use serde::{Deserialize, Serialize};

/// A client has this long to send its request, and to take each answer.
const TIMEOUT: Duration = Duration::from_secs(30);

/// The answer is a series of these. `Ok(None)` or an error ends it.
pub type ProfilePart = Result<Option<InstanceTrace>, Error>;

/// What `podrun profile` asks for.
#[derive(Serialize, Deserialize)]
pub struct ProfileRequest {
    /// How many steps to record.
    pub steps: u64,
    /// How long to wait for them.
    pub timeout: Duration,
}

impl ProfileRequest {
    /// Asks the launcher that listens at `socket`. The stream has the [`ProfilePart`]s.
    pub fn send(&self, socket: &str) -> io::Result<UnixStream> {
        let stream = user_socket::connect(socket)?;
        message::send(&stream, self).map(|()| stream)
    }
}

/// A command that waits for its answer. If it is dropped, it learns that its time was wrong.
pub(crate) struct Client(Sender<ProfilePart>);

impl Client {
    /// The parts go out on a thread of their own, since a client may not read.
    fn new(stream: UnixStream) -> io::Result<Self> {
        let (sender, parts) = mpsc::channel::<ProfilePart>();
        let send_all = move || parts.iter().try_for_each(|part| message::send(&stream, &part));
        thread::Builder::new().spawn(send_all).map(|_| Self(sender))
    }

    pub fn send(&self, part: ProfilePart) {
        let _ = self.0.send(part);
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.send(Err(untimely()));
    }
}

/// The answer of a job that has no running instances.
pub fn untimely() -> Error {
    Error::new("the job is starting, restarting or ending; try again once it trains")
}

/// Returns the socket's name.
pub(crate) fn listen(
    on_request: impl Fn(ProfileRequest, Client) + Send + 'static,
) -> io::Result<String> {
    user_socket::serve("profile", move |stream| {
        stream.set_read_timeout(Some(TIMEOUT)).and(stream.set_write_timeout(Some(TIMEOUT)))?;
        on_request(message::receive(&stream)?, Client::new(stream)?);
        Ok(())
    })
}
