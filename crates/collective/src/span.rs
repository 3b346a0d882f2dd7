//! How a group is spread over hosts, and how its data is cut up for them.

use std::ops::Range;
use std::sync::OnceLock;
use std::time::Duration;

use podrun_layout::Instance;
use podrun_rendezvous::{Network, TransportConfig};

use crate::element::{Arithmetic, Element, Op};
use crate::inter_host::rounds::{self, Round};
use crate::sum_plan::MemberPlan;
use crate::transport::{MAX_FRAME_BYTES, mpi};

/// An owner holds all hosts' parts of a piece, which should stay in its cache.
const PARTS_BYTES: usize = 4 << 20;
const MIN_PIECE_BYTES: usize = 8 << 10;
/// Between near hosts, the system calls count most. Between distant ones, a piece's time does.
const DISTANT_PIECE_BYTES: usize = 256 << 10;
const MIN_PIECES: usize = 8;
const EARLY_PIECE_BYTES: usize = 128 << 10;
/// A further stripe pays only if it has this much for each host.
const MIN_STRIPE_BYTES: usize = 64 << 10;
const MAX_STRIPES: usize = 16;

/// A group with members on several hosts.
pub(crate) struct HostSpan {
    /// The members on all hosts, in ascending order.
    pub members: Vec<Instance>,
    /// Each host's positions in `members`.
    pub hosts: Vec<Range<usize>>,
    /// The index of this instance's host in `hosts`.
    pub own: usize,
    pub round_trip: Duration,
    /// How many teams of hosts merge in one of `rounds`.
    pub radix: usize,
    pub rounds: Vec<Round>,
    /// The most frames that a host receives in those.
    pub frames_per_butterfly: usize,
    /// Over how many lanes of a kind two members deal their pieces.
    pub lanes: usize,
    pub max_frame_bytes: usize,
    max_piece_bytes: usize,
    max_stripes: usize,
    /// For operations in which the order does not matter, and for those in which it does.
    plans: [OnceLock<MemberPlan>; 2],
}

impl HostSpan {
    /// `None` if all `members`, of which `instance` is one, share memory.
    pub fn new(members: &[Instance], instance: Instance, network: &Network) -> Option<Self> {
        let mut hosts: Vec<Range<usize>> = Vec::new();
        for here in members.chunk_by(|&one, next| network.local_instances(one).contains(&next.0)) {
            let start = hosts.last().map_or(0, |before| before.end);
            hosts.push(start..start + here.len());
        }
        let count = Some(hosts.len()).filter(|&count| count > 1)?;
        let own = hosts.partition_point(|host| members[host.end - 1] < instance);
        let max_stripes = hosts.iter().map(Range::len).fold(MAX_STRIPES, usize::min);
        let is_distant = network.is_near() == Some(false);
        let (max_frame_bytes, max_piece_bytes, lanes) = match network.transport {
            TransportConfig::Tcp { .. } => {
                let piece = if is_distant { DISTANT_PIECE_BYTES } else { MAX_FRAME_BYTES };
                // A lost packet would slow all the data of a host that has one connection. Where
                // there are more, or none is lost, a further one costs more than it saves.
                let has_one = (count - 1) * max_stripes == 1;
                let lanes = if has_one && network.is_near() != Some(true) { 2 } else { 1 };
                (MAX_FRAME_BYTES, piece, lanes)
            }
            TransportConfig::Mpi(_) => (mpi::MAX_FRAME_BYTES, mpi::PIECE_BYTES, 1),
        };
        // Between distant hosts, a round costs more than the frames to seven of them.
        let radix = if is_distant { 8 } else { 2 };
        Some(Self {
            members: members.to_vec(),
            hosts,
            own,
            round_trip: network.round_trip,
            radix,
            rounds: rounds::rounds(0..count, own, radix),
            frames_per_butterfly: rounds::most_received(0..count, radix, &|_| 1),
            lanes,
            max_frame_bytes,
            max_piece_bytes: (PARTS_BYTES / count).clamp(MIN_PIECE_BYTES, max_piece_bytes),
            max_stripes,
            plans: Default::default(),
        })
    }

    pub fn on_host(&self, host: usize) -> &[Instance] {
        &self.members[self.hosts[host].clone()]
    }

    pub fn host_of(&self, position: usize) -> usize {
        self.hosts.partition_point(|host| host.end <= position)
    }

    /// The members on the host of `member`.
    pub fn neighbours(&self, member: Instance) -> &[Instance] {
        self.on_host(self.host_of(self.members.partition_point(|&one| one < member)))
    }

    /// The other hosts, from the next one on, so that not all send to one host first.
    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (self.own + 1..self.hosts.len()).chain(0..self.own)
    }

    /// How many members on each host share the work of a call on so many `bytes`.
    pub fn stripes(&self, bytes: usize) -> usize {
        (bytes / self.hosts.len() / MIN_STRIPE_BYTES).clamp(1, self.max_stripes)
    }

    /// How one term of each member is combined by `op`.
    pub fn member_plan<T: Element>(&self, op: Op) -> &MemberPlan {
        let is_ordered = T::Wide::IS_FLOAT && matches!(op, Op::Sum | Op::Mean);
        let new = || MemberPlan::new(&self.hosts, self.own, (&self.rounds, self.radix), is_ordered);
        self.plans[usize::from(is_ordered)].get_or_init(new)
    }

    /// The pieces of `blocks`, of which each host owns one.
    pub fn pieces_of<T>(&self, blocks: Vec<Range<usize>>) -> Pieces {
        let width = self.piece_len::<T>(blocks.iter().map(Range::len).max().unwrap_or(0));
        Pieces::new(blocks, width, width)
    }

    /// A stripe's pieces of `len` elements, which are dealt out to all stripes and hosts in turn.
    /// So the data is needed from its start to its end.
    pub fn dealt_pieces<T>(&self, len: usize, (stripe, stripes): (usize, usize)) -> Pieces {
        let hosts = self.hosts.len();
        let width = self.piece_len::<T>(len.div_ceil(hosts * stripes));
        let blocks = (0..hosts).map(|host| (stripe * hosts + host) * width..len).collect();
        Pieces::new(blocks, width, stripes * hosts * width)
    }

    /// Cuts `len` elements into equal pieces, in whole cache lines.
    fn piece_len<T>(&self, len: usize) -> usize {
        // With more than two hosts, an owner passes pieces on, and should begin to do so early.
        let early = (len * size_of::<T>() / MIN_PIECES).max(EARLY_PIECE_BYTES);
        let bytes = self.max_piece_bytes.min(if self.hosts.len() > 2 { early } else { usize::MAX });
        let count = len.div_ceil(bytes / size_of::<T>() / 64 * 64).max(1);
        len.div_ceil(count).max(1).next_multiple_of(64)
    }
}

/// Data that is cut into pieces, which the hosts own in turn.
pub(crate) struct Pieces {
    /// For each host, the start of its first piece, and the end of its last.
    blocks: Vec<Range<usize>>,
    pub width: usize,
    /// From the start of one of a host's pieces to that of the next.
    pub stride: usize,
    /// This includes the empty ones.
    pub count: usize,
}

impl Pieces {
    fn new(blocks: Vec<Range<usize>>, width: usize, stride: usize) -> Self {
        let turns = blocks.iter().map(|block| block.len().div_ceil(stride)).max().unwrap_or(0);
        Self { count: turns * blocks.len(), blocks, width, stride }
    }

    /// A piece's range and its owner, unless it is empty.
    pub fn get(&self, piece: usize) -> Option<(Range<usize>, usize)> {
        let (turn, owner) = (piece / self.blocks.len(), piece % self.blocks.len());
        let (start, end) = (self.blocks[owner].start + turn * self.stride, self.blocks[owner].end);
        (start < end).then(|| (start..end.min(start + self.width), owner))
    }
}
