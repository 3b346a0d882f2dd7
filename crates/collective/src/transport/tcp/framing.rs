//! Frames on a stream that never blocks: a header of one word, and then the bytes.
//!
//! With encryption, each of the two is a record with its tag. A changed length is thus found before
//! anyone waits for that many bytes.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::ops::Range;

use podrun_net::{Cipher, Tag};
use smallvec::SmallVec;

use crate::buffer::{Buffer, concatenate};

pub(crate) const MAX_FRAME_BYTES: usize = 1 << 20;
const HEADER_BYTES: usize = size_of::<u64>();
const TAG_BYTES: usize = size_of::<Tag>();
/// A frame up to this size takes one read, with its header.
const READ_AHEAD_BYTES: usize = 4 << 10;

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub len: usize,
    /// The last frame of a stream holds the sender's reason to leave.
    pub is_last: bool,
}

impl Header {
    fn encode(self) -> [u8; HEADER_BYTES] {
        ((self.len as u64) << 1 | u64::from(self.is_last)).to_le_bytes()
    }

    fn decode(bytes: [u8; HEADER_BYTES]) -> io::Result<Self> {
        let word = u64::from_le_bytes(bytes);
        let header = Self { len: (word >> 1) as usize, is_last: word & 1 == 1 };
        if header.len <= MAX_FRAME_BYTES { Ok(header) } else { Err(ErrorKind::InvalidData.into()) }
    }
}

pub(super) struct FrameWriter {
    is_encrypted: bool,
    /// A connection that the peer makes brings its secret along, so frames may be queued before.
    pub cipher: Option<Cipher>,
    unsent: VecDeque<Buffer>,
    /// How much of the first unsent frame has been sent, once that is encrypted.
    bytes_sent: Option<usize>,
}

impl FrameWriter {
    pub fn new(is_encrypted: bool) -> Self {
        Self { is_encrypted, cipher: None, unsent: VecDeque::new(), bytes_sent: None }
    }

    pub fn is_empty(&self) -> bool {
        self.unsent.is_empty()
    }

    pub fn clear(&mut self) {
        self.unsent.clear();
    }

    /// Queues a frame. Without encryption, what `stream` takes at once is not copied.
    pub fn push(&mut self, stream: Option<impl Write>, chunks: &[&[u8]], is_last: bool) {
        let len = chunks.iter().map(|chunk| chunk.len()).sum();
        assert!(len <= MAX_FRAME_BYTES);
        let header = Header { len, is_last }.encode();
        if self.is_encrypted {
            let mut frame = Buffer::new(HEADER_BYTES + len + 2 * TAG_BYTES);
            concatenate(frame.values_mut(), &[&header]);
            concatenate(&mut frame.values_mut()[HEADER_BYTES + TAG_BYTES..], chunks);
            return self.unsent.push_back(frame);
        }
        let all = [&header[..]].into_iter().chain(chunks.iter().copied());
        let mut slices: SmallVec<[_; 4]> = all.map(IoSlice::new).collect();
        let mut rest = &mut slices[..];
        if let Some(mut stream) = stream.filter(|_| self.is_empty()) {
            // An error shows again in `write`.
            let sent = stream.write_vectored(rest).unwrap_or(0);
            IoSlice::advance_slices(&mut rest, sent);
        }
        if !rest.is_empty() {
            let rest: SmallVec<[_; 4]> = rest.iter().map(|slice| &**slice).collect();
            self.unsent.push_back(Buffer::of(&rest));
        }
    }

    /// Writes queued frames until all are sent, or an error comes.
    pub fn write(&mut self, mut stream: impl Write) -> io::Result<()> {
        while let Some(frame) = self.unsent.front_mut() {
            let frame = frame.values_mut();
            let bytes_sent = self.bytes_sent.get_or_insert_with(|| {
                if self.is_encrypted {
                    let cipher = self.cipher.as_mut().expect("a stream comes with its secret");
                    let (header, body) = frame.split_at_mut(HEADER_BYTES + TAG_BYTES);
                    [header, body].into_iter().for_each(|record| seal(cipher, record));
                }
                0
            });
            *bytes_sent += stream.write(&frame[*bytes_sent..])?;
            if *bytes_sent < frame.len() {
                return Err(ErrorKind::WouldBlock.into());
            }
            self.unsent.pop_front();
            self.bytes_sent = None;
        }
        Ok(())
    }
}

fn seal(cipher: &mut Cipher, record: &mut [u8]) {
    let (bytes, tag) = record.split_last_chunk_mut().expect("it has room for a tag");
    *tag = cipher.seal(bytes);
}

/// After `WouldBlock`, each call goes on where it has stopped.
#[derive(Default)]
pub(super) struct FrameReader {
    pub cipher: Option<Cipher>,
    ahead: Vec<u8>,
    /// The part of `ahead` that has been read, and not yet used.
    unused: Range<usize>,
    header: Option<Header>,
    /// How much of the present frame's target is filled.
    filled: usize,
    partial: Option<Buffer>,
}

impl FrameReader {
    /// The header of the frame whose bytes come next.
    pub fn header(&mut self, mut stream: impl Read) -> io::Result<Header> {
        if let Some(header) = self.header {
            return Ok(header);
        }
        let tag_bytes = if self.cipher.is_some() { TAG_BYTES } else { 0 };
        self.read_ahead(&mut stream, HEADER_BYTES + tag_bytes)?;
        let mut bytes = self.take();
        self.open(&mut bytes)?;
        Ok(*self.header.insert(Header::decode(bytes)?))
    }

    /// Reads the next frame straight into `target`, which has its length.
    pub fn read_into(&mut self, mut stream: impl Read, target: &mut [u8]) -> io::Result<()> {
        if self.header(&mut stream)?.len != target.len() {
            return Err(ErrorKind::InvalidData.into());
        }
        let known = self.unused.len().min(target.len() - self.filled);
        target[self.filled..][..known].copy_from_slice(&self.ahead[self.unused.start..][..known]);
        self.filled += known;
        self.unused.start += known;
        while let missing @ 1.. = target.len() - self.filled {
            let mut slices = [&mut target[self.filled..], &mut self.ahead].map(IoSliceMut::new);
            let len = not_at_end(stream.read_vectored(&mut slices)?)?;
            self.filled += len.min(missing);
            self.unused = 0..len.saturating_sub(missing);
        }
        if self.cipher.is_some() {
            self.read_ahead(&mut stream, TAG_BYTES)?;
        }
        (self.header, self.filled) = (None, 0);
        self.open(target)
    }

    pub fn read(&mut self, mut stream: impl Read) -> io::Result<Buffer> {
        let len = self.header(&mut stream)?.len;
        let mut frame = self.partial.take().unwrap_or_else(|| Buffer::new(len));
        match self.read_into(stream, frame.values_mut()) {
            Ok(()) => Ok(frame),
            Err(error) => {
                self.partial = Some(frame);
                Err(error)
            }
        }
    }

    fn read_ahead(&mut self, stream: &mut impl Read, needed: usize) -> io::Result<()> {
        while self.unused.len() < needed {
            self.ahead.resize(READ_AHEAD_BYTES, 0);
            self.ahead.copy_within(self.unused.clone(), 0);
            self.unused = 0..self.unused.len();
            self.unused.end += not_at_end(stream.read(&mut self.ahead[self.unused.end..])?)?;
        }
        Ok(())
    }

    fn take<const LEN: usize>(&mut self) -> [u8; LEN] {
        let bytes = *self.ahead[self.unused.clone()].first_chunk().expect("it has been read");
        self.unused.start += LEN;
        bytes
    }

    /// Decrypts `record`, whose tag has been read ahead.
    fn open(&mut self, record: &mut [u8]) -> io::Result<()> {
        let Some(tag) = self.cipher.is_some().then(|| self.take()) else { return Ok(()) };
        Ok(self.cipher.as_mut().map_or(Ok(()), |cipher| cipher.open(record, tag))?)
    }
}

fn not_at_end(len: usize) -> io::Result<usize> {
    if len == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(len) }
}

#[cfg(test)]
mod tests {
    use podrun_net::Tampered;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// Moves up to `at_once` bytes in every other call, and blocks in the others.
    struct Trickle {
        bytes: VecDeque<u8>,
        at_once: usize,
        is_blocked: bool,
    }

    impl Trickle {
        fn allowed(&mut self, wanted: usize) -> io::Result<usize> {
            self.is_blocked = !self.is_blocked;
            let blocked = Err(ErrorKind::WouldBlock.into());
            if self.is_blocked { blocked } else { Ok(wanted.min(self.at_once)) }
        }
    }

    impl Read for Trickle {
        fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
            let len = self.allowed(target.len())?;
            self.bytes.read(&mut target[..len])
        }
    }

    impl Write for Trickle {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            let len = self.allowed(bytes.len())?;
            self.bytes.write(&bytes[..len])
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    fn cipher(is_encrypted: bool) -> Option<Cipher> {
        is_encrypted.then(|| Cipher::new(&[1; 32], true))
    }

    fn encode(frames: &[Vec<u8>], is_encrypted: bool, at_once: usize) -> Vec<u8> {
        let mut stream = Trickle { bytes: VecDeque::new(), at_once, is_blocked: true };
        let mut writer = FrameWriter::new(is_encrypted);
        writer.cipher = cipher(is_encrypted);
        for frame in frames {
            let (head, rest) = frame.split_at(frame.len() / 3);
            writer.push(Some(&mut stream), &[head, rest], false);
        }
        while writer.write(&mut stream).is_err() {}
        stream.bytes.into()
    }

    /// Returns the frames, and the error that follows them.
    fn decode(bytes: Vec<u8>, is_encrypted: bool, at_once: usize) -> (Vec<Vec<u8>>, io::Error) {
        let mut stream = Trickle { bytes: bytes.into(), at_once, is_blocked: true };
        let mut reader = FrameReader { cipher: cipher(is_encrypted), ..FrameReader::default() };
        let mut frames = Vec::new();
        loop {
            match reader.read(&mut stream) {
                Ok(frame) => frames.push(frame.values().to_vec()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return (frames, error),
            }
        }
    }

    fn frames() -> impl Strategy<Value = Vec<Vec<u8>>> {
        let frame = prop_oneof![0..40usize, 4000..4200usize]
            .prop_map(|len| (0..len).map(|at| (at * len) as u8).collect());
        proptest::collection::vec(frame, 2..6)
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn frames_survive_any_cutting(sent in frames(), is_encrypted: bool, bits in 0..9u32) {
            let at_once = 3usize.pow(bits);
            let (received, end) = decode(encode(&sent, is_encrypted, at_once), is_encrypted, at_once);
            prop_assert_eq!(received, sent);
            prop_assert_eq!(end.kind(), ErrorKind::UnexpectedEof);
        }

        #[test]
        fn no_changed_replayed_or_moved_byte_is_accepted(sent in frames(), at: Index, kind in 0..3) {
            let mut bytes = encode(&sent, true, usize::MAX);
            let first = HEADER_BYTES + 2 * TAG_BYTES + sent[0].len();
            match kind {
                0 => *at.get_mut(&mut bytes) ^= 1,
                1 => bytes = [&bytes[..first], &bytes].concat(),
                _ => bytes.rotate_left(first),
            }
            let (received, end) = decode(bytes, true, usize::MAX);
            prop_assert!(sent.starts_with(&received) && received != sent);
            prop_assert!(end.downcast::<Tampered>().is_ok());
        }

        #[test]
        fn any_header_is_within_the_limit_or_an_error(bits in 0..64u32, word: u64) {
            let word = word >> bits;
            let (_, end) = decode(word.to_le_bytes().into(), false, 8);
            prop_assert_eq!(end.kind() == ErrorKind::InvalidData, word / 2 > MAX_FRAME_BYTES as u64);
        }
    }
}
