//! The collectives inside one host, written as rounds on a shared-memory channel.
//!
//! Data of any length goes through the channel *piece* by piece. A *position* is a member's index
//! in the group. Every call has at least one round, and rejects bad arguments only after that, so a
//! mistake on one instance fails all of them. A group that spans hosts uses [`inter_host`].

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use podrun_layout::{Instance, even_share, limits, ranges};
use podrun_rendezvous::{Address, Counters, Report};
use smallvec::SmallVec;

use crate::call::{self, Call, CallKind};
use crate::element::{Arithmetic, Element, Op};
use crate::error::{Error, Result};
use crate::inter_host;
use crate::kernel::{Task, Term, Values, WriteMode};
use crate::shm::{
    Channel, Endpoint, Exchange, INLINE_BYTES, MAILBOX_BYTES, SharedBuffer, SharedRange,
};
use crate::tree;

/// The limit on what a member reads from its peers in a one-round all-reduce. The second value is
/// for crowded cores, where a round takes longer.
const ONE_ROUND_BYTES: [usize; 2] = [16 << 10, 64 << 10];
/// Only one side copies during the first piece of a broadcast, and during the last.
const BROADCAST_PIECES: usize = 32;
const MIN_BROADCAST_PIECE_BYTES: usize = 32 << 10;
const MAX_BUFFER_BYTES: usize = 1 << 40;

/// Joins the job at `address` as `instance` of `instances`, and returns the group of them all.
pub fn join(address: &Address, instance: Instance, instances: usize) -> Result<Group> {
    everyone(Some(address), instance, instances)
}

/// The group of a job of one, which needs no launcher.
pub fn alone() -> Result<Group> {
    everyone(None, Instance(0), 1)
}

fn everyone(address: Option<&Address>, instance: Instance, instances: usize) -> Result<Group> {
    let cannot_join = |why: &dyn fmt::Display| Error::Setup(format!("cannot join the job: {why}"));
    if instance.0 >= instances || instances > limits::REPLICAS {
        return Err(cannot_join(&format!("there is no instance {instance} of {instances}")));
    }
    let endpoint =
        Endpoint::new(address, instance, instances).map_err(|error| cannot_join(&error))?;
    Group::of_all(endpoint, instances)
}

/// Like [`Group::subgroup`], but only `instances` need to call it, and it does not wait.
pub fn subset(parent: &Group, instances: &[Instance]) -> Result<Option<Group>> {
    let (members, digest) = as_set(instances);
    if let Some(why) = parent.check_members(&members) {
        return Err(Error::InvalidArgument(why));
    }
    let endpoint = &parent.channel.endpoint;
    Group::open(Arc::clone(endpoint), endpoint.next_group_id(digest), members)
}

/// The instances that share this one's rendezvous server.
pub fn local_instances(group: &Group) -> Range<usize> {
    group.channel.endpoint.local_instances()
}

/// Whether a background thread may make this instance's calls. Only MPI may forbid that.
pub fn allows_threads(group: &Group) -> bool {
    group.channel.endpoint.allows_threads()
}

/// Whether one of this instance's calls has failed, so that it can make no more.
pub fn has_failed(group: &Group) -> bool {
    group.channel.endpoint.check_not_failed().is_err()
}

/// Whether `peer` is on this host, and has ended.
pub fn has_left(group: &Group, peer: Instance) -> bool {
    group.channel.members.contains(&peer) && group.channel.endpoint.is_gone(peer)
}

/// This instance's counters, which its agent reads.
pub fn counters(group: &Group) -> &Counters {
    group.channel.endpoint.counters()
}

/// The frames and the bytes that this instance's collectives have sent to other hosts.
pub fn traffic(group: &Group) -> [u64; 2] {
    group.channel.endpoint.traffic()
}

/// This program's place, from 1, among those that a launch script runs in turn.
pub fn program_number(group: &Group) -> u64 {
    group.channel.endpoint.run()
}

/// Adds `report` to the job's record.
pub fn report(group: &Group, report: Report) {
    group.channel.endpoint.report(report);
}

/// Sorts and deduplicates `instances`, and also returns their digest.
fn as_set(instances: &[Instance]) -> (Vec<Instance>, u64) {
    let mut members = instances.to_vec();
    members.sort_unstable();
    members.dedup();
    let digest = call::digest(members.iter().map(|member| member.0 as u64));
    (members, digest)
}

/// Instances that make collective calls together.
///
/// All members make the same calls, with the same types and lengths, in the same order. If they do
/// not, or one of them ends, every member gets an error. An instance makes one call at a time.
pub struct Group {
    pub(crate) channel: Arc<Channel>,
    /// The tree over the members.
    merges: Vec<usize>,
}

impl fmt::Debug for Group {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Group").field("members", &self.members()).finish_non_exhaustive()
    }
}

impl Group {
    pub(crate) fn of_all(endpoint: Endpoint, instances: usize) -> Result<Self> {
        let group = Self::open(Arc::new(endpoint), 0, (0..instances).map(Instance).collect())?;
        Ok(group.expect("the instance is one of all"))
    }

    fn open(endpoint: Arc<Endpoint>, id: u64, members: Vec<Instance>) -> Result<Option<Self>> {
        Ok(Channel::open(endpoint, id, members)?.map(|channel| Self {
            merges: tree::leaf_merges(channel.members.len()).collect(),
            channel: Arc::new(channel),
        }))
    }

    /// The members, in ascending order.
    pub fn members(&self) -> &[Instance] {
        self.channel.everyone()
    }

    /// Returns once every member has called it.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        inter_host::barrier(&mut self.channel.begin(Call::new::<u8>(CallKind::Barrier, 0), 0)?)
    }

    /// Replaces `data` with all members' `data`, combined. Every member gets the same bits.
    #[track_caller]
    pub fn all_reduce<T: Element>(&self, data: &mut [T], op: Op) -> Result<()> {
        let mut exchange = self.begin_reduction(CallKind::AllReduce(op), op, data)?;
        let bytes = size_of_val(data);
        let one_round_bytes = ONE_ROUND_BYTES[usize::from(self.channel.endpoint.is_crowded())];
        // Small data takes one round: an all-gather, after which each member sums for itself. Large
        // data takes a reduce-scatter and an all-gather, which in a shared buffer are one pass.
        if let Some(span) = &self.channel.span {
            inter_host::all_reduce(&mut exchange, span, data, op)?;
        } else if bytes <= INLINE_BYTES {
            put(exchange.outbox(), data);
            exchange.sync()?;
            self.combine(op, data, |peer| exchange.inbox(peer));
        } else if bytes * (self.members().len() - 1) <= one_round_bytes {
            self.send(&mut exchange, |_| data)?;
            self.combine(op, data, |peer| exchange.cell(peer));
        } else if let Some(mut shared) = SharedRange::try_share(&mut exchange, data)? {
            Task { op, terms: &self.in_place_terms(), outputs: &mut shared.slices() }.run();
            shared.finish()?;
        } else {
            self.all_reduce_in_slices(exchange, data, op)?;
        }
        Ok(())
    }

    /// A reduce-scatter and then an all-gather, for each piece. A piece has one *slice* for each
    /// member, which reduces it and sends the result back in the cells in which the inputs came.
    fn all_reduce_in_slices<T: Element>(
        &self,
        mut exchange: Exchange<'_>,
        data: &mut [T],
        op: Op,
    ) -> Result<()> {
        let (members, own) = (self.members().len(), self.channel.position);
        let terms = self.in_place_terms();
        for piece in data.chunks_mut(members * self.channel.cell_len::<T>()) {
            let len = piece.len();
            let slice = |position| chunk(0..len, position, len.div_ceil(members));
            self.send(&mut exchange, |peer| &piece[slice(peer)])?;
            Task { op, terms: &terms, outputs: &mut exchange.cells_with(&mut piece[slice(own)]) }
                .run();
            exchange.swap()?;
            for peer in self.peers() {
                take(&mut piece[slice(peer)], exchange.cell(peer));
            }
        }
        Ok(())
    }

    /// Like [`all_reduce`](Self::all_reduce), but each member gets one block of the result, in
    /// place, and the rest of `data` stays as it is. Returns where that block lies.
    ///
    /// Blocks follow the order of the members. If they cannot be equal, the first ones are longer.
    #[track_caller]
    pub fn reduce_scatter<T: Element>(&self, data: &mut [T], op: Op) -> Result<Range<usize>> {
        let mut exchange = self.begin_reduction(CallKind::ReduceScatter(op), op, data)?;
        if let Some(span) = &self.channel.span {
            return inter_host::reduce_scatter(&mut exchange, span, data, op);
        }
        let (members, own, len) = (self.members().len(), self.channel.position, data.len());
        let block = |position| even_share(len, members, position);
        // An all-to-all sends each member its block, a cell at a time, and the member sums it.
        let width = self.channel.cell_len::<T>();
        for piece in 0..block(0).len().div_ceil(width).max(1) {
            let slice = |position| chunk(block(position), piece, width);
            self.send(&mut exchange, |peer| &data[slice(peer)])?;
            self.combine(op, &mut data[slice(own)], |peer| exchange.cell(peer));
        }
        Ok(block(own))
    }

    /// Replaces `data` with that of `root`, which is a member.
    #[track_caller]
    pub fn broadcast<T: Element>(&self, data: &mut [T], root: Instance) -> Result<()> {
        let call = Call::new::<T>(CallKind::Broadcast { root }, data.len());
        let mut exchange = self.channel.begin(call, size_of_val(data))?;
        let Ok(source) = self.members().binary_search(&root) else {
            return reject(exchange, format!("root {root} is no member; {}", self.choices()));
        };
        if let Some(span) = &self.channel.span {
            let bytes = bytemuck::cast_slice_mut(data);
            return inter_host::broadcast(&mut exchange, span, bytes, source);
        }
        // The root posts each piece once, and all others read it from the root's mailbox.
        let (is_root, mode) =
            (source == self.channel.position, WriteMode::for_bytes(size_of_val(data)));
        let bytes = (size_of_val(data) / BROADCAST_PIECES).next_power_of_two();
        let bytes = bytes.clamp(MIN_BROADCAST_PIECE_BYTES, MAILBOX_BYTES);
        for piece in pieces(data.len(), bytes / size_of::<T>()) {
            if is_root {
                put(exchange.outbox(), &data[piece.clone()]);
            }
            exchange.sync()?;
            if !is_root {
                mode.copy(&mut data[piece.clone()], &exchange.inbox(source)[..piece.len()]);
            }
        }
        Ok(())
    }

    /// Fills `output` with every member's `input`, in the order of the members.
    #[track_caller]
    pub fn all_gather<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        let call = Call::new::<T>(CallKind::AllGather { output_len: output.len() }, input.len());
        let mut exchange = self.channel.begin(call, size_of_val(input))?;
        let needed = input.len() * self.members().len();
        if output.len() != needed {
            return reject(exchange, format!("the output must hold {needed} elements"));
        }
        if let Some(span) = &self.channel.span {
            let (input, output) = (bytemuck::cast_slice(input), bytemuck::cast_slice_mut(output));
            return inter_host::all_gather(&mut exchange, span, input, output);
        }
        // Each member sends each piece directly to every peer.
        for piece in pieces(input.len(), self.channel.cell_len::<T>()) {
            let place = |position: usize| position * input.len() + piece.start;
            let own = &input[piece.clone()];
            self.send(&mut exchange, |_| own)?;
            put(&mut output[place(self.channel.position)..], own);
            for peer in self.peers() {
                put(&mut output[place(peer)..], &exchange.cell(peer)[..own.len()]);
            }
        }
        Ok(())
    }

    /// Allocates `len` zeros for each member, in memory that those on one host share.
    ///
    /// An [`all_reduce`](Self::all_reduce) of this group in which all members give the same range
    /// of it copies nothing. In all else it is an ordinary buffer, and this member's own.
    #[track_caller]
    pub fn shared_buffer<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>> {
        let mut exchange = self.channel.begin(Call::new::<T>(CallKind::SharedBuffer, len), 0)?;
        if len > MAX_BUFFER_BYTES / size_of::<T>() {
            return reject(exchange, "the limit is 1 TiB".into());
        }
        inter_host::barrier(&mut exchange)?;
        SharedBuffer::open(&self.channel, exchange.unique_id(), len)
    }

    /// Makes a group of some of the members. All members call this, with the same instances in any
    /// order. Those who are not among them get `None`.
    #[track_caller]
    pub fn subgroup(&self, instances: &[Instance]) -> Result<Option<Group>> {
        let (members, digest) = as_set(instances);
        let call = Call::new::<u8>(CallKind::Subgroup { digest }, members.len());
        let mut exchange = self.channel.begin(call, 0)?;
        if let Some(why) = self.check_members(&members) {
            return reject(exchange, why);
        }
        inter_host::barrier(&mut exchange)?;
        Self::open(Arc::clone(&self.channel.endpoint), exchange.unique_id(), members)
    }

    #[track_caller]
    fn begin_reduction<T: Element>(
        &self,
        kind: CallKind,
        op: Op,
        data: &[T],
    ) -> Result<Exchange<'_>> {
        let exchange = self.channel.begin(Call::new::<T>(kind, data.len()), size_of_val(data))?;
        if op == Op::Mean && !T::Wide::IS_FLOAT {
            return reject(exchange, "integers have no exact mean; sum them, then divide".into());
        }
        Ok(exchange)
    }

    /// One round, in which each peer gets what `for_peer` returns for it.
    fn send<'a, T: Element>(
        &self,
        exchange: &mut Exchange<'_>,
        for_peer: impl Fn(usize) -> &'a [T],
    ) -> Result<()> {
        self.peers().for_each(|peer| put(exchange.cell_mut(peer), for_peer(peer)));
        exchange.swap()
    }

    /// Combines this member's `data` with its peers', in place.
    fn combine<'a, T: Element>(&self, op: Op, data: &mut [T], of_peer: impl Fn(usize) -> &'a [T]) {
        let own = self.channel.position;
        let values = |at| if at == own { Values::Output(0) } else { Values::Input(of_peer(at)) };
        let term = |(position, &merges)| Term { values: values(position), merges };
        let terms: SmallVec<[_; 8]> = self.merges.iter().enumerate().map(term).collect();
        Task { op, terms: &terms, outputs: &mut [data] }.run();
    }

    /// The terms of a task that has an output for each member, and overwrites all with the result.
    fn in_place_terms<T>(&self) -> SmallVec<[Term<'static, T>; 8]> {
        let term = |(position, &merges)| Term { values: Values::Output(position), merges };
        self.merges.iter().enumerate().map(term).collect()
    }

    /// The peers' positions, starting with the next, so that not all members access one peer first.
    fn peers(&self) -> impl Iterator<Item = usize> {
        (self.channel.position + 1..self.members().len()).chain(0..self.channel.position)
    }

    pub(crate) fn check_members(&self, instances: &[Instance]) -> Option<String> {
        let outsider = instances.iter().find(|one| self.members().binary_search(one).is_err())?;
        Some(format!("instance {outsider} is no member; {}", self.choices()))
    }

    fn choices(&self) -> String {
        format!("choose from {}", ranges::format(self.members().iter().map(|member| member.0)))
    }
}

/// Fails a call on all members alike. If some member made another call, the mismatch is the error.
pub(crate) fn reject<T>(mut exchange: Exchange<'_>, why: String) -> Result<T> {
    inter_host::barrier(&mut exchange)?;
    Err(Error::InvalidArgument(format!("{}: {why}", exchange.call)))
}

/// Chunk number `index` of `whole`, in chunks of `width`. Those past its end are short or empty.
pub(crate) fn chunk(whole: Range<usize>, index: usize, width: usize) -> Range<usize> {
    let edge = |index: usize| (whole.start + index * width).min(whole.end);
    edge(index)..edge(index + 1)
}

/// Cuts `0..len` into pieces of `width`. Empty data has one piece.
pub(crate) fn pieces(len: usize, width: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len.div_ceil(width).max(1)).map(move |index| chunk(0..len, index, width))
}

fn put<T: Copy>(target: &mut [T], values: &[T]) {
    target[..values.len()].copy_from_slice(values);
}

fn take<T: Copy>(values: &mut [T], source: &[T]) {
    values.copy_from_slice(&source[..values.len()]);
}
