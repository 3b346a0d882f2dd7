//! The socket at which the launcher takes its own user's `podrun resize`.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use podrun_console::Error;
use podrun_layout::InstanceCount;
use podrun_layout::hosts::ListedHost;
use podrun_net::message;
use podrun_process::user_socket;
use serde::{Deserialize, Serialize};

use crate::profile::untimely;

/// A client has this long to send its request, and to take the answer.
const TIMEOUT: Duration = Duration::from_secs(5);

/// A line that says what has been done, or else why nothing has.
pub(crate) type Answer = Result<String, Error>;

/// What `podrun resize` asks for. `None` keeps what the job has.
#[derive(Serialize, Deserialize)]
pub struct ResizeRequest {
    /// The value of `-n`.
    pub instances: Option<InstanceCount>,
    /// The value of `-H`.
    pub hosts: Option<Vec<ListedHost>>,
}

impl ResizeRequest {
    /// Asks the launcher that listens at `socket`, and waits for the outcome.
    pub fn send(&self, socket: &str) -> io::Result<Answer> {
        let stream = user_socket::connect(socket)?;
        message::send(&stream, self).and_then(|()| message::receive(&stream))
    }
}

/// A command that waits for its answer. If it is dropped, it learns that its time was wrong.
pub(crate) struct Client(Option<UnixStream>);

impl Client {
    pub fn answer(&mut self, answer: &Answer) {
        self.0.take().map(|stream| message::send(stream, answer));
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.answer(&Err(refusal(untimely())));
    }
}

pub(crate) fn refusal(why: Error) -> Error {
    Error { cause: format!("the job was not resized: {}", why.cause), ..why }
}

/// Returns the socket's name. A client sends one message, of at most [`message::MAX_BYTES`].
pub(crate) fn listen(
    on_request: impl Fn(ResizeRequest, Client) + Send + 'static,
) -> io::Result<String> {
    user_socket::serve("resize", move |stream| {
        stream.set_read_timeout(Some(TIMEOUT)).and(stream.set_write_timeout(Some(TIMEOUT)))?;
        on_request(message::receive(&stream)?, Client(Some(stream)));
        Ok(())
    })
}
