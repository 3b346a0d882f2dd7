//! Moves bytes among the members of a group, in rounds, through a segment of fixed size.
//!
//! In a round, each member posts the round's number, and waits until all have. Data goes two ways:
//!
//! - To all, through the member's two *mailboxes*, which it uses in turn. Peers may read one until
//!   they post again, and it is refilled only after all have done so.
//! - To one peer, through a *cell*. Each pair of members has two, holds one each, and swaps them.
//!   So a member writes where it has just read, into lines that are already in its own cache. On
//!   an AMD EPYC that is three to seven times as fast as writing where the peer has just read.
#![allow(unsafe_code, reason = "lends out mailboxes and cells under the protocol above")]

use std::panic::Location;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use bytemuck::Pod;
use podrun_layout::Instance;
use podrun_rendezvous::Activity;
use podrun_rendezvous::mapping::{Atomic, Mapping};
use smallvec::SmallVec;

use super::endpoint::{CallGuard, Endpoint};
use crate::call::{self, Call};
use crate::error::Result;
use crate::span::HostSpan;

/// The bytes of all of a member's cells, few enough to stay in its L2 cache.
const CELLS_BYTES: usize = 512 << 10;
/// Larger cells save no time on rounds, and leave less of that cache to the data.
const MAX_CELL_BYTES: usize = 64 << 10;
pub(crate) const MAILBOX_BYTES: usize = 128 << 10;
const CACHE_LINE: usize = 64;
const PAGE: usize = 4 << 10;
/// The stride is no power of two, so that the members' headers fall in different cache sets.
const MAILBOX_STRIDE: usize = MAILBOX_BYTES + PAGE + 6 * CACHE_LINE;

/// A message this small shares its header's cache line, so only one line moves between cores.
pub(crate) const INLINE_BYTES: usize = CACHE_LINE - size_of::<Header>();

#[repr(C)]
struct Header {
    round: AtomicU64,
    call: [AtomicU64; 3],
}

// SAFETY: all its fields are atomic integers.
unsafe impl Atomic for Header {}

/// The memory behind all members' [`SharedBuffer`](super::SharedBuffer)s of one call.
pub(super) struct BufferSegment {
    pub id: u64,
    pub mapping: Mapping,
    /// The bytes from one member's buffer to the next.
    pub stride: usize,
}

pub(crate) struct Channel {
    pub endpoint: Arc<Endpoint>,
    /// The members that share memory with this instance, including it, in ascending order.
    pub members: Vec<Instance>,
    /// `None` if the group has no members on other hosts.
    pub span: Option<Arc<HostSpan>>,
    /// This instance's index in `members`.
    pub position: usize,
    pub id: u64,
    /// The group's shared buffers. The first one sets this, on all members alike.
    pub(super) buffers: OnceLock<Mutex<Vec<Weak<BufferSegment>>>>,
    mapping: Mapping,
    cell_bytes: usize,
    /// The last round that this instance has completed. Only the `CallGuard`'s holder changes it.
    round: AtomicU64,
    /// How many of those rounds swapped the cells.
    swaps: AtomicU64,
    /// How many ids have been given out. The number of rounds differs from host to host.
    ids: AtomicU64,
}

impl Channel {
    /// `None` if this instance is no member.
    pub fn open(endpoint: Arc<Endpoint>, id: u64, members: Vec<Instance>) -> Result<Option<Self>> {
        let instance = endpoint.instance;
        if members.binary_search(&instance).is_err() {
            return Ok(None);
        }
        let network = endpoint.network.as_ref();
        let span =
            network.and_then(|network| HostSpan::new(&members, instance, network)).map(Arc::new);
        let members = span.as_ref().map_or(members, |span| span.on_host(span.own).to_vec());
        let position = members.partition_point(|&member| member < instance);
        let count = members.len();
        let cell_bytes = (CELLS_BYTES / count / CACHE_LINE * CACHE_LINE).min(MAX_CELL_BYTES);
        let bytes = count * 2 * MAILBOX_STRIDE + count * count * (cell_bytes + CACHE_LINE);
        let mapping = endpoint.map(id, bytes, &members)?;
        let (buffers, round, swaps, ids) = Default::default();
        Ok(Some(Self {
            endpoint,
            members,
            span,
            position,
            id,
            buffers,
            mapping,
            cell_bytes,
            round,
            swaps,
            ids,
        }))
    }

    /// The group's members on all hosts.
    pub fn everyone(&self) -> &[Instance] {
        self.span.as_ref().map_or(&self.members, |span| &span.members)
    }

    /// Elements in a cell.
    pub fn cell_len<T>(&self) -> usize {
        self.cell_bytes / size_of::<T>()
    }

    /// Starts `call`, in which a member has `bytes` to send.
    #[inline]
    #[track_caller]
    pub fn begin(&self, call: Call, bytes: usize) -> Result<Exchange<'_>> {
        crate::check_outside_micro_batch()?;
        let (caller, start) = (Location::caller(), podrun_log::is_enabled().then(Instant::now));
        let _guard = self.endpoint.begin_call()?;
        let traced = self.endpoint.counters().trace.start();
        Ok(Exchange { channel: self, call, caller, bytes, start, traced, _guard })
    }

    #[inline]
    fn mailbox(&self, position: usize, round: u64) -> usize {
        (2 * position + round as usize % 2) * MAILBOX_STRIDE
    }

    /// The offset of the cell that this member now holds, of the two that it shares with `peer`.
    #[inline]
    fn cell(&self, peer: usize) -> usize {
        let (own, count) = (self.position, self.members.len());
        assert!(peer != own && peer < count);
        let is_swapped = self.swaps.load(Relaxed) % 2 == 1;
        let index = if is_swapped { peer * count + own } else { own * count + peer };
        count * 2 * MAILBOX_STRIDE + index * (self.cell_bytes + CACHE_LINE)
    }

    #[inline]
    fn header(&self, position: usize, round: u64) -> &Header {
        &self.mapping.atomics(self.mailbox(position, round), 1)[0]
    }
}

/// One collective call in progress.
pub(crate) struct Exchange<'a> {
    pub channel: &'a Channel,
    pub call: Call,
    pub caller: &'static Location<'static>,
    /// The bytes that a member has to send in the whole call.
    bytes: usize,
    /// When the call began, if the debug log is on.
    start: Option<Instant>,
    /// When it began, if the job is being profiled.
    traced: Option<u64>,
    _guard: CallGuard<'a>,
}

impl Drop for Exchange<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(start) = self.start {
            log_call(self.call, self.channel, start);
        }
        if self.traced.is_some() {
            let trace = &self.channel.endpoint.counters().trace;
            trace.add_since(self.traced, Activity::Call(self.call.0));
        }
    }
}

#[cold]
fn log_call(call: Call, channel: &Channel, start: Instant) {
    let members = channel.everyone().len();
    podrun_log::debug!("{call} among {members} instances took {:.1?}", start.elapsed());
}

impl Exchange<'_> {
    /// Where the data of a mailbox starts.
    ///
    /// Large arrays start near the start of a page, and on an AMD EPYC `memcpy` takes up to four
    /// times as long if its target is less than a line ahead of its source, within their pages. So
    /// large messages start in the middle of one.
    #[inline]
    fn data_of(&self, mailbox: usize) -> usize {
        match self.bytes {
            0..=INLINE_BYTES => mailbox + size_of::<Header>(),
            bytes if bytes <= PAGE / 2 => mailbox + CACHE_LINE,
            _ => (mailbox + CACHE_LINE + PAGE / 2).next_multiple_of(PAGE) - PAGE / 2,
        }
    }

    /// This member's mailbox for the next round.
    #[inline]
    pub fn outbox<T: Pod>(&mut self) -> &mut [T] {
        let channel = self.channel;
        let mailbox = channel.mailbox(channel.position, channel.round.load(Relaxed) + 1);
        // SAFETY: all have posted the last round, so none reads it until `sync` posts the next.
        // That needs `self`, which the slice borrows. The `CallGuard` keeps our other threads out.
        unsafe { channel.mapping.slice_mut(self.data_of(mailbox), MAILBOX_BYTES / size_of::<T>()) }
    }

    /// The mailbox that `peer` posted in the last round.
    #[inline]
    pub fn inbox<T: Pod>(&self, peer: usize) -> &[T] {
        let channel = self.channel;
        let mailbox = channel.mailbox(peer, channel.round.load(Relaxed));
        // SAFETY: it is refilled only after we post the next round, which needs `&mut self`.
        unsafe { channel.mapping.slice(self.data_of(mailbox), MAILBOX_BYTES / size_of::<T>()) }
    }

    /// What `peer` sent in the last swap.
    #[inline]
    pub fn cell<T: Pod>(&self, peer: usize) -> &[T] {
        // SAFETY: the cell is ours alone until `swap`, which needs `&mut self`.
        unsafe { self.channel.mapping.slice(self.channel.cell(peer), self.channel.cell_len::<T>()) }
    }

    /// The same cell, for what `peer` is to get in the next swap.
    #[inline]
    pub fn cell_mut<T: Pod>(&mut self, peer: usize) -> &mut [T] {
        // SAFETY: as above, and `&mut self` rules out any other slice of ours.
        unsafe {
            self.channel.mapping.slice_mut(self.channel.cell(peer), self.channel.cell_len::<T>())
        }
    }

    /// All cells at once, by position, with `own` in this member's place.
    pub fn cells_with<'s, T: Pod>(&'s mut self, own: &'s mut [T]) -> SmallVec<[&'s mut [T]; 8]> {
        let (channel, len, mut own) = (self.channel, own.len(), Some(own));
        assert!(len <= channel.cell_len::<T>());
        let of_member = |member| match own.take_if(|_| member == channel.position) {
            Some(own) => own,
            // SAFETY: as above, and each peer has another cell.
            None => unsafe { channel.mapping.slice_mut(channel.cell(member), len) },
        };
        (0..channel.members.len()).map(of_member).collect()
    }

    /// Completes a round in which every pair of members swaps its cells.
    #[inline]
    pub fn swap(&mut self) -> Result<()> {
        self.sync()?;
        self.channel.swaps.store(self.channel.swaps.load(Relaxed) + 1, Relaxed);
        Ok(())
    }

    /// Posts a round that carries no data, without waiting. A later `sync` completes it.
    pub fn announce(&mut self) {
        self.post();
        self.channel.endpoint.wake();
    }

    /// Posts the next round, and returns its number. Posting it twice does no harm.
    #[inline]
    fn post(&self) -> u64 {
        let round = self.channel.round.load(Relaxed) + 1;
        let own = self.channel.header(self.channel.position, round);
        own.call.iter().zip(self.call.0).for_each(|(word, value)| word.store(value, Relaxed));
        own.round.store(round, Release);
        round
    }

    /// Completes a round, and checks that all members are in the same call.
    #[inline]
    pub fn sync(&mut self) -> Result<()> {
        let Self { channel, call, caller, .. } = *self;
        let round = self.post();

        // Our own header is skipped: a reader may have taken its cache line away.
        let is_own = |position| position == channel.position;
        let header = |position| channel.header(position, round);
        let has_posted =
            |position| is_own(position) || header(position).round.load(Acquire) == round;
        channel.endpoint.wait((call, caller), &channel.members, has_posted)?;
        channel.round.store(round, Relaxed);

        let call_of =
            |position| Call(header(position).call.each_ref().map(|word| word.load(Relaxed)));
        let positions = 0..channel.members.len();
        if positions.clone().all(|position| is_own(position) || call_of(position) == call) {
            return Ok(());
        }
        let calls: Vec<_> = channel.members.iter().copied().zip(positions.map(call_of)).collect();
        Err(channel.endpoint.fail_to_match(&calls, caller))
    }

    /// A number that no other call yields. It is the same on all members, if all ask for it.
    pub fn unique_id(&self) -> u64 {
        call::digest([self.channel.id, self.channel.ids.fetch_add(1, Relaxed)])
    }
}
