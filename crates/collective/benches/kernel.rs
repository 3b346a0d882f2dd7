//! Times the kernel on one core, beside a copy of the same bytes: GB/s of terms read.

use std::hint::black_box;
use std::time::Instant;

use podrun_collective::for_benchmarks::{InstructionSet, Task, Term, Values, leaf_merges};
use podrun_collective::{Element, Op, bf16, f16};

/// All terms together: they fit the first cache, the second, the third, and none.
const SIZES: [usize; 4] = [16 << 10, 256 << 10, 8 << 20, 128 << 20];

fn best_rate(bytes: usize, mut pass: impl FnMut()) -> String {
    let passes = ((64 << 20) / bytes).max(1);
    let seconds = [(); 5].map(|()| {
        let start = Instant::now();
        (0..passes).for_each(|_| pass());
        start.elapsed().as_secs_f64() / passes as f64
    });
    format!("{:.1}", bytes as f64 / seconds.into_iter().fold(f64::INFINITY, f64::min) / 1e9)
}

fn sums<T: Element>(instruction_set: InstructionSet, one: T, num_terms: usize) {
    let rate = |bytes| {
        let inputs = vec![vec![one; bytes / size_of::<T>() / num_terms]; num_terms];
        let term = |(values, merges)| Term { values: Values::Input(values), merges };
        let terms: Vec<_> =
            inputs.iter().map(Vec::as_slice).zip(leaf_merges(num_terms)).map(term).collect();
        let mut output = inputs[0].clone();
        best_rate(bytes, || {
            let outputs = &mut [black_box(&mut output[..])];
            T::reduce(instruction_set, Task { op: Op::Sum, terms: &terms, outputs });
        })
    };
    let name = instruction_set.name();
    println!("| {num_terms} terms of {}, {name} | {} |", T::NAME, SIZES.map(rate).join(" | "));
}

fn main() {
    println!("| GB/s | 16 KiB | 256 KiB | 8 MiB | 128 MiB |\n|---|--:|--:|--:|--:|");
    let copy = |bytes| {
        let (source, mut target) = (vec![1u8; bytes], vec![0; bytes]);
        best_rate(bytes, || black_box(&mut target).copy_from_slice(&source))
    };
    println!("| a copy | {} |", SIZES.map(copy).join(" | "));
    let available = InstructionSet::available();
    available.iter().for_each(|&instruction_set| sums(instruction_set, 1f32, 2));
    let best = available[available.len() - 1];
    sums(best, 1f32, 8);
    sums(best, 1f32, 64);
    sums(best, bf16::ONE, 2);
    sums(best, f16::ONE, 2);
}
