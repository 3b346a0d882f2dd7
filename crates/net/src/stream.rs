//! The Noise handshake, and the encrypted stream that follows it.
//!
//! The listener sends a banner first, so a client never writes to another program's port.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use snow::{Builder, HandshakeState, StatelessTransportState};

use crate::{ConnectError, Key, Tampered};

const PATTERN: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
const MAGIC: &[u8; 8] = b"podrun1\n";
const TAG_BYTES: usize = 16;
/// An ephemeral key, and the tag of an empty payload.
const HANDSHAKE_BYTES: usize = 32 + TAG_BYTES;
const MAX_PLAIN_BYTES: usize = u16::MAX as usize - TAG_BYTES;

/// A connection whose other side has the key.
pub struct SecureStream {
    /// The incoming half.
    pub reader: Reader,
    /// The outgoing half.
    pub writer: Writer,
    /// On the client's side, the time that TCP took to connect.
    pub(crate) round_trip: Duration,
}

/// The decrypting half. It reads no further than the record that it needs.
pub struct Reader {
    half: Half,
    record: io::Cursor<Vec<u8>>,
    deadline: Option<Instant>,
}

/// The encrypting half. Each write is sent at once.
pub struct Writer(Half);

struct Half {
    stream: Arc<TcpStream>,
    cipher: Arc<StatelessTransportState>,
    nonce: u64,
}

fn banner(key: &Key) -> Vec<u8> {
    [*MAGIC, key.label].concat()
}

fn handshake(key: &Key, is_client: bool) -> Result<HandshakeState, snow::Error> {
    let banner = banner(key);
    let builder = Builder::new(PATTERN.parse()?).prologue(&banner)?.psk(0, &key.secret)?;
    if is_client { builder.build_initiator() } else { builder.build_responder() }
}

fn send_handshake(mut stream: &TcpStream, noise: &mut HandshakeState) -> io::Result<()> {
    let mut bytes = [0; HANDSHAKE_BYTES];
    noise.write_message(&[], &mut bytes).map_err(io::Error::other)?;
    stream.write_all(&bytes)
}

fn read_handshake(
    stream: &TcpStream,
    noise: &mut HandshakeState,
    deadline: Instant,
) -> io::Result<()> {
    let mut bytes = [0; HANDSHAKE_BYTES];
    read_with_deadline(stream, &mut bytes, Some(deadline))?;
    noise.read_message(&bytes, &mut []).map(drop).map_err(io::Error::other)
}

/// Fills `bytes`. The deadline covers all reads, so a sender that trickles cannot extend it.
fn read_with_deadline(
    mut stream: &TcpStream,
    bytes: &mut [u8],
    deadline: Option<Instant>,
) -> io::Result<()> {
    let Some(deadline) = deadline else { return stream.read_exact(bytes) };
    let mut done = 0;
    while done < bytes.len() {
        let left = deadline.saturating_duration_since(Instant::now());
        stream.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
        match stream.read(&mut bytes[done..]).map_err(|error| (error.kind(), error)) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(len) => done += len,
            Err((io::ErrorKind::Interrupted, _)) => {}
            Err((io::ErrorKind::WouldBlock, _)) => return Err(io::ErrorKind::TimedOut.into()),
            Err((_, error)) => return Err(error),
        }
    }
    stream.set_read_timeout(None)
}

impl SecureStream {
    pub(crate) fn client(
        stream: TcpStream,
        key: &Key,
        deadline: Instant,
    ) -> Result<Self, ConnectError> {
        let mut received = [0; 16];
        read_with_deadline(&stream, &mut received, Some(deadline))?;
        if received[..] != banner(key) {
            return Err(ConnectError::WrongListener);
        }
        let mut noise = handshake(key, true).map_err(io::Error::other)?;
        send_handshake(&stream, &mut noise)?;
        read_handshake(&stream, &mut noise, deadline).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::Other => ConnectError::WrongSecret,
            _ => error.into(),
        })?;
        Ok(Self::new(Arc::new(stream), noise)?)
    }

    /// The server's side. The client's handshake message could be a replay, so only its first
    /// record proves that it has the key.
    pub(crate) fn server(stream: Arc<TcpStream>, key: &Key, deadline: Instant) -> io::Result<Self> {
        (&*stream).write_all(&banner(key))?;
        let mut noise = handshake(key, false).map_err(io::Error::other)?;
        read_handshake(&stream, &mut noise, deadline)?;
        send_handshake(&stream, &mut noise)?;
        Self::new(stream, noise)
    }

    fn new(stream: Arc<TcpStream>, noise: HandshakeState) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let cipher = Arc::new(noise.into_stateless_transport_mode().map_err(io::Error::other)?);
        let half = || Half { stream: Arc::clone(&stream), cipher: Arc::clone(&cipher), nonce: 0 };
        let reader = Reader { half: half(), record: io::Cursor::default(), deadline: None };
        Ok(Self { reader, writer: Writer(half()), round_trip: Duration::ZERO })
    }

    /// The underlying socket. What is written to it directly is not encrypted.
    pub fn socket(&self) -> &TcpStream {
        &self.writer.0.stream
    }
}

impl Reader {
    /// Makes reads fail after `deadline`. With `None` they wait for ever.
    pub(crate) fn set_deadline(&mut self, deadline: Option<Instant>) {
        self.deadline = deadline;
    }

    fn next_record(&mut self) -> io::Result<Vec<u8>> {
        let Half { stream, cipher, nonce } = &mut self.half;
        let mut len = [0; 2];
        read_with_deadline(stream, &mut len, self.deadline)?;
        let mut ciphertext = vec![0; usize::from(u16::from_le_bytes(len))];
        read_with_deadline(stream, &mut ciphertext, self.deadline)?;
        let mut plain = vec![0; ciphertext.len()];
        let len = cipher.read_message(*nonce, &ciphertext, &mut plain).map_err(|_| Tampered)?;
        *nonce += 1;
        plain.truncate(len);
        Ok(plain)
    }
}

impl Read for Reader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if !bytes.is_empty() && self.record.position() == self.record.get_ref().len() as u64 {
            self.record = io::Cursor::new(self.next_record()?);
        }
        self.record.read(bytes)
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Half { stream, cipher, nonce } = &mut self.0;
        let plain = &bytes[..bytes.len().min(MAX_PLAIN_BYTES)];
        let mut record = vec![0; 2 + plain.len() + TAG_BYTES];
        let len =
            cipher.write_message(*nonce, plain, &mut record[2..]).map_err(io::Error::other)?;
        *nonce += 1;
        record[..2].copy_from_slice(&(len as u16).to_le_bytes());
        (&**stream).write_all(&record).map(|()| plain.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
