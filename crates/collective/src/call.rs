//! Describes a collective in three words, which instances compare before they trust any data.

use std::fmt;

use podrun_layout::{Instance, ranges};

use crate::element::{Element, Op};

#[derive(Clone, Copy)]
pub(crate) enum CallKind {
    Barrier,
    AllReduce(Op),
    ReduceScatter(Op),
    Broadcast { root: Instance },
    AllGather { output_len: usize },
    Subgroup { digest: u64 },
    GradientSums { digest: u64 },
    Step { sums_id: u64 },
    SharedBuffer,
    Send { tag: i64 },
    Receive { tag: i64 },
}

/// Three words: the kind with the element type's name, the length, and the kind's own argument.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Call(pub [u64; 3]);

impl Call {
    pub fn new<T: Element>(kind: CallKind, len: usize) -> Self {
        let (code, argument) = match kind {
            CallKind::Barrier => (0, 0),
            CallKind::AllReduce(op) => (1, op as u64),
            CallKind::ReduceScatter(op) => (2, op as u64),
            CallKind::Broadcast { root } => (3, root.0 as u64),
            CallKind::AllGather { output_len } => (4, output_len as u64),
            CallKind::Subgroup { digest } => (5, digest),
            CallKind::GradientSums { digest } => (6, digest),
            CallKind::Step { sums_id } => (7, sums_id),
            CallKind::SharedBuffer => (8, 0),
            CallKind::Send { tag } => (9, tag as u64),
            CallKind::Receive { tag } => (10, tag as u64),
        };
        let mut head = [code, 0, 0, 0, 0, 0, 0, 0];
        head[1..=T::NAME.len()].copy_from_slice(T::NAME.as_bytes());
        Self([u64::from_le_bytes(head), len as u64, argument])
    }

    /// Whether this is a send or a receive, and no collective.
    pub fn is_transfer(self) -> bool {
        matches!(self.0[0] as u8, 9 | 10)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [head, len, argument] = self.0;
        let [code, name @ ..] = head.to_le_bytes();
        let name = String::from_utf8_lossy(&name);
        let element = name.trim_end_matches('\0');
        let op = ["sum", "mean", "min", "max"].get(argument as usize).unwrap_or(&"?");
        let short = argument as u32;
        match code {
            0 => write!(out, "barrier"),
            1 => write!(out, "all_reduce({len} x {element}, {op})"),
            2 => write!(out, "reduce_scatter({len} x {element}, {op})"),
            3 => write!(out, "broadcast({len} x {element}, root {argument})"),
            4 => write!(out, "all_gather({len} x {element}, into {argument})"),
            5 => write!(out, "subgroup({len} members, digest {short:08x})"),
            6 => write!(
                out,
                "gradient_sums({len} x {element}; the parameters' lengths, the number of \
                 micro-batches and the accumulation have digest {short:08x})"
            ),
            7 => write!(out, "gradient step({len} micro-batches, sums {short:08x})"),
            8 => write!(out, "shared_buffer({len} x {element})"),
            9 => write!(out, "send({len} x {element}, tag {})", argument as i64),
            _ => write!(out, "recv({len} x {element}, tag {})", argument as i64),
        }
    }
}

/// A call's name and arguments, from its words in a trace.
pub fn describe_call(words: [u64; 3]) -> String {
    Call(words).to_string()
}

/// Lists each call once, with all who made it: `instances 0-2 in barrier, instance 3 in ...`.
pub(crate) fn describe<C: fmt::Display + PartialEq>(
    calls: impl IntoIterator<Item = (Instance, C)>,
) -> String {
    let mut groups: Vec<(C, Vec<usize>)> = Vec::new();
    for (instance, call) in calls {
        match groups.iter_mut().find(|(known, _)| *known == call) {
            Some((_, callers)) => callers.push(instance.0),
            None => groups.push((call, vec![instance.0])),
        }
    }
    let group = |(call, callers): &(C, Vec<usize>)| {
        format!("{} in {call}", ranges::named("instance", callers))
    };
    groups.iter().map(group).collect::<Vec<_>>().join(", ")
}

/// FNV-1a, which unlike the standard hasher is the same in every build.
pub(crate) fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    let bytes = words.into_iter().flat_map(u64::to_le_bytes);
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}
