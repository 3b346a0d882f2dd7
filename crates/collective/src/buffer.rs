//! Memory for data on its way between hosts.

use std::sync::Mutex;

use bytemuck::Pod;

const MIN_POOLED_BYTES: usize = 8 << 10;
const MAX_POOL_BYTES: usize = 64 << 20;

/// The allocator would unmap large buffers, and fault them in again.
static POOL: Mutex<Vec<Vec<u64>>> = Mutex::new(Vec::new());

/// Bytes that are aligned for any element type.
#[derive(Debug, Default)]
pub(crate) struct Buffer {
    words: Vec<u64>,
    len: usize,
}

impl Buffer {
    /// Its bytes may be left over from an earlier buffer.
    pub fn new(len: usize) -> Self {
        let mut num_words = len.div_ceil(size_of::<u64>());
        let mut pooled = None;
        if len >= MIN_POOLED_BYTES {
            // There are four sizes from each power of two to the next.
            num_words = num_words.next_multiple_of(num_words.next_power_of_two() / 8);
            // The newest one is the likeliest to be in a cache.
            pooled = POOL.try_lock().ok().and_then(|mut pool| {
                pool.iter().rposition(|one| one.len() == num_words).map(|at| pool.remove(at))
            });
        }
        Self { words: pooled.unwrap_or_else(|| vec![0; num_words]), len }
    }

    pub fn of(chunks: &[&[u8]]) -> Self {
        let mut buffer = Self::new(chunks.iter().map(|chunk| chunk.len()).sum());
        concatenate(buffer.values_mut(), chunks);
        buffer
    }

    pub fn values<T: Pod>(&self) -> &[T] {
        &bytemuck::cast_slice(&self.words)[..self.len / size_of::<T>()]
    }

    pub fn values_mut<T: Pod>(&mut self) -> &mut [T] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len / size_of::<T>()]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.len >= MIN_POOLED_BYTES
            && let Ok(mut pool) = POOL.try_lock()
        {
            pool.push(std::mem::take(&mut self.words));
            while pool.iter().map(|one| size_of_val(&one[..])).sum::<usize>() > MAX_POOL_BYTES {
                pool.remove(0);
            }
        }
    }
}

/// Copies `chunks` to the start of `target`, end to end.
pub(crate) fn concatenate(mut target: &mut [u8], chunks: &[&[u8]]) {
    for chunk in chunks {
        let (first, rest) = target.split_at_mut(chunk.len());
        first.copy_from_slice(chunk);
        target = rest;
    }
}
