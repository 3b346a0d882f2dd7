//! Encrypts bulk data in place, by AES-256-GCM. It is several times as fast as the Noise stream.

use std::io;

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

/// What proves that a record is whole, and in its place in the stream.
pub type Tag = [u8; 16];
/// One connection's secret, from which both directions derive their keys.
pub type Secret = [u8; 32];

/// TLS 1.3 lets a key of AES-GCM encrypt about six times this much.
const BYTES_PER_KEY: u64 = 1 << 36;
/// A record counts for at least this much, which bounds the number of records under one key.
const MIN_RECORD_BYTES: u64 = 1 << 12;

/// One direction of a connection. Records are numbered, so none can be replayed or moved.
pub struct Cipher {
    secret: Secret,
    key: LessSafeKey,
    num_records: u64,
    bytes_left: u64,
}

/// The error of a stream that is not what its sender wrote.
#[derive(Debug)]
pub struct Tampered;

impl std::fmt::Display for Tampered {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("data was changed, replayed or reordered on the network")
    }
}

impl std::error::Error for Tampered {}

impl From<Tampered> for io::Error {
    fn from(error: Tampered) -> Self {
        Self::other(error)
    }
}

impl Cipher {
    /// The cipher for what the client sends, or for what the server does.
    pub fn new(secret: &Secret, is_from_client: bool) -> Self {
        let context = if is_from_client { "podrun client data 1" } else { "podrun server data 1" };
        Self::of(&blake3::derive_key(context, secret))
    }

    fn of(secret: &Secret) -> Self {
        let key = UnboundKey::new(&AES_256_GCM, &blake3::derive_key("podrun data key 1", secret));
        let key = LessSafeKey::new(key.expect("the key has 256 bits"));
        let secret = blake3::derive_key("podrun next secret 1", secret);
        Self { secret, key, num_records: 0, bytes_left: BYTES_PER_KEY }
    }

    /// Encrypts the next record.
    pub fn seal(&mut self, record: &mut [u8]) -> Tag {
        let nonce = self.next_nonce(record.len());
        let tag = self.key.seal_in_place_separate_tag(nonce, Aad::empty(), record);
        *tag.expect("a record is below 64 GiB").as_ref().first_chunk().expect("it is a tag")
    }

    /// Decrypts the next record. After an error, `record` holds nothing of what was sent.
    pub fn open(&mut self, record: &mut [u8], tag: Tag) -> Result<(), Tampered> {
        let nonce = self.next_nonce(record.len());
        let opened =
            self.key.open_in_place_separate_tag(nonce, Aad::empty(), tag.into(), record, 0..);
        opened.map(drop).map_err(|_| Tampered)
    }

    fn next_nonce(&mut self, len: usize) -> Nonce {
        if self.bytes_left == 0 {
            *self = Self::of(&self.secret);
        }
        self.bytes_left = self.bytes_left.saturating_sub((len as u64).max(MIN_RECORD_BYTES));
        self.num_records += 1;
        let mut nonce = [0; NONCE_LEN];
        nonce[..size_of::<u64>()].copy_from_slice(&self.num_records.to_le_bytes());
        Nonce::assume_unique_for_key(nonce)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_sides_change_their_key_at_the_same_record() {
        let [mut sender, mut receiver, mut stale] = [(); 3].map(|()| Cipher::new(&[7; 32], true));
        (sender.bytes_left, receiver.bytes_left) = (1, 1);
        for is_under_first_key in [true, false, false] {
            let mut record = *b"weights";
            let tag = sender.seal(&mut record);
            assert_eq!(stale.open(&mut record.clone(), tag).is_ok(), is_under_first_key);
            receiver.open(&mut record, tag).unwrap();
            assert_eq!(&record, b"weights");
        }
    }

    #[test]
    fn a_record_cannot_be_sent_back() {
        let mut record = *b"weights";
        let tag = Cipher::new(&[7; 32], true).seal(&mut record);
        assert!(Cipher::new(&[7; 32], false).open(&mut record, tag).is_err());
    }
}
