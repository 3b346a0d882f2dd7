//! Compiles the kernel once for each instruction set, and picks one at run time.
#![allow(unsafe_code, reason = "calls functions that need processor features")]

use std::sync::LazyLock;

use super::{Task, reduce};
use crate::element::Stored;

/// An instruction set that this processor has: no other can be constructed.
#[derive(Clone, Copy, Debug)]
pub struct InstructionSet(Kind);

#[derive(Clone, Copy, Debug)]
enum Kind {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

impl InstructionSet {
    /// All that this processor has, from scalar code to the widest vectors.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let vectors = {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2");
            let avx512 = avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512vl");
            [avx2.then_some(Kind::Avx2), avx512.then_some(Kind::Avx512)]
        };
        #[cfg(target_arch = "aarch64")]
        let vectors = [std::arch::is_aarch64_feature_detected!("neon").then_some(Kind::Neon)];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let vectors = [None];
        std::iter::once(Kind::Scalar).chain(vectors.into_iter().flatten()).map(Self).collect()
    }

    pub(crate) fn best() -> Self {
        static BEST: LazyLock<InstructionSet> =
            LazyLock::new(|| InstructionSet::available().pop().expect("scalar code always runs"));
        *BEST
    }

    /// As people write it.
    pub fn name(self) -> &'static str {
        match self.0 {
            Kind::Scalar => "scalar",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => "AVX-512",
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => "NEON",
        }
    }
}

/// The name of the instruction set that the kernel uses on this processor.
pub fn instruction_set() -> &'static str {
    InstructionSet::best().name()
}

pub(crate) fn dispatch<T: Stored>(instruction_set: InstructionSet, task: Task<'_, '_, T>) {
    match instruction_set.0 {
        Kind::Scalar => reduce::<T, 1>(task),
        // SAFETY: `available` made this value only after it found these features.
        #[cfg(target_arch = "x86_64")]
        Kind::Avx2 => unsafe { avx2(task) },
        // SAFETY: as above.
        #[cfg(target_arch = "x86_64")]
        Kind::Avx512 => unsafe { avx512(task) },
        // SAFETY: as above.
        #[cfg(target_arch = "aarch64")]
        Kind::Neon => unsafe { neon(task) },
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn avx2<T: Stored>(task: Task<'_, '_, T>) {
    reduce::<T, 32>(task);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
fn avx512<T: Stored>(task: Task<'_, '_, T>) {
    reduce::<T, 64>(task);
}

#[cfg(target_arch = "aarch64")]
#[target_feature(enable = "neon")]
fn neon<T: Stored>(task: Task<'_, '_, T>) {
    reduce::<T, 32>(task);
}

/// Asks for the whole cache lines of `values`.
#[inline(always)]
pub(super) fn prefetch<T>(values: &[T]) {
    for line in values.chunks_exact(64 / size_of::<T>()) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: it is a hint, which every x86-64 processor takes.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(
                line.as_ptr().cast(),
            );
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = line;
    }
}
