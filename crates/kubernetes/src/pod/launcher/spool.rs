//! The newest bytes of a stream, by their offsets. A follower that was away goes on where it was.

use std::collections::VecDeque;

#[derive(Default)]
pub(super) struct Spool {
    start: u64,
    bytes: VecDeque<u8>,
}

impl Spool {
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
    }

    pub fn drop_before(&mut self, offset: u64) {
        let count = offset.clamp(self.start, self.end()) - self.start;
        self.bytes.drain(..count as usize);
        self.start += count;
    }

    pub fn keep_last(&mut self, count: usize) {
        self.drop_before(self.end().saturating_sub(count as u64));
    }

    /// Returns up to `most` bytes from `offset` on, or from the oldest, and the offset of their end.
    pub fn read(&self, offset: u64, most: usize) -> (Vec<u8>, u64) {
        let first = (offset.clamp(self.start, self.end()) - self.start) as usize;
        let end = self.bytes.len().min(first + most);
        (self.bytes.range(first..end).copied().collect(), self.start + end as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_goes_on_at_its_offset_or_at_the_oldest_byte() {
        let mut spool = Spool::default();
        spool.push(b"abcdef");
        spool.drop_before(2);
        assert_eq!(spool.read(3, 2), (b"de".to_vec(), 5));
        spool.keep_last(1);
        assert_eq!(spool.read(3, 9), (b"f".to_vec(), 6));
        assert_eq!(spool.read(99, 9), (Vec::new(), 6));
    }
}
