//! One TCP connection, which never blocks.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::TcpStream;

use podrun_log::debug;
use podrun_net::{Cipher, Secret, Tampered};
use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown};

use super::framing::{FrameReader, FrameWriter};
use crate::transport::Disconnect;

pub(super) struct Connection {
    /// This is `None` until the peer has connected.
    pub stream: Option<TcpStream>,
    reader: FrameReader,
    pub writer: FrameWriter,
    /// Why nothing more can be read.
    pub end: Option<Disconnect>,
    is_broken: bool,
}

impl Connection {
    pub fn new(is_encrypted: bool) -> Self {
        let (reader, writer) = (FrameReader::default(), FrameWriter::new(is_encrypted));
        Self { stream: None, reader, writer, end: None, is_broken: false }
    }

    pub fn attach(&mut self, stream: TcpStream, secret: Option<Secret>, is_client: bool) {
        self.reader.cipher = secret.map(|secret| Cipher::new(&secret, !is_client));
        self.writer.cipher = secret.map(|secret| Cipher::new(&secret, is_client));
        self.stream = Some(stream);
    }

    pub fn send(&mut self, chunks: &[&[u8]], is_last: bool) {
        if !self.is_broken {
            self.writer.push(self.stream.as_ref().map(Socket), chunks, is_last);
            self.write();
        }
    }

    pub fn write(&mut self) {
        if let Some(stream) = &self.stream
            && let Err(error) = self.writer.write(Socket(stream))
            && !is_passing(&error)
        {
            debug!("cannot send: {error}");
            self.stop_sending();
        }
    }

    /// No frame may follow a gap, so the peer sees the stream end. Forked workers have copies of
    /// the socket, and to close ours would not end it.
    pub fn stop_sending(&mut self) {
        self.is_broken = true;
        self.writer.clear();
        let _ = self.stream.as_ref().map(|stream| net::shutdown(stream, Shutdown::Write));
    }

    /// Calls `read` for the next frame. Returns `None` if that has not come in full.
    pub fn receive<T>(
        &mut self,
        read: impl FnOnce(&mut FrameReader, Socket<'_>) -> io::Result<T>,
    ) -> Result<Option<T>, Disconnect> {
        let (None, Some(stream)) = (&self.end, &self.stream) else {
            return self.end.clone().map_or(Ok(None), Err);
        };
        let outcome = self.reader.header(Socket(stream)).and_then(|header| match header.is_last {
            true => self.reader.read(Socket(stream)).map(Err),
            false => read(&mut self.reader, Socket(stream)).map(Ok),
        });
        let end = match outcome {
            Ok(Ok(frame)) => return Ok(Some(frame)),
            Ok(Err(reason)) => Disconnect::of_reason(reason.values()),
            Err(error) if is_passing(&error) => return Ok(None),
            Err(error) => disconnect(error),
        };
        debug!("the connection from {:?} has ended: {end:?}", stream.peer_addr().ok());
        Err(self.end.insert(end).clone())
    }
}

/// A socket that neither blocks nor raises SIGPIPE.
pub(super) struct Socket<'a>(&'a TcpStream);

const SENDING: SendFlags = SendFlags::NOSIGNAL.union(SendFlags::DONTWAIT);

impl Write for Socket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(self.0, bytes, SENDING)?)
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(net::sendmsg(self.0, slices, &mut SendAncillaryBuffer::default(), SENDING)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Socket<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        Ok(net::recv(self.0, target, RecvFlags::DONTWAIT)?.0)
    }

    fn read_vectored(&mut self, slices: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let mut control = RecvAncillaryBuffer::default();
        Ok(net::recvmsg(self.0, slices, &mut control, RecvFlags::DONTWAIT)?.bytes)
    }
}

/// A lack of memory in the kernel passes too, and leaves the connection whole.
fn is_passing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
        || matches!(Errno::from_io_error(error), Some(Errno::NOBUFS | Errno::NOMEM))
}

pub(super) fn is_closed_by_peer(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionRefused | ConnectionReset | BrokenPipe)
}

pub(super) fn disconnect(error: io::Error) -> Disconnect {
    match error.downcast::<Tampered>() {
        Ok(Tampered) => Disconnect::Tampered,
        Err(error) if is_closed_by_peer(&error) => Disconnect::Left,
        Err(error) if error.kind() == ErrorKind::InvalidData => Disconnect::Garbled,
        Err(error) => Disconnect::Unreachable(error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lack_of_memory_passes_and_a_refusal_does_not() {
        let passes = [Errno::NOBUFS, Errno::NOMEM, Errno::PERM].map(|one| is_passing(&one.into()));
        assert_eq!(passes, [true, true, false]);
    }
}
