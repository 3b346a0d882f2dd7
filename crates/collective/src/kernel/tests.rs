use bytemuck::cast_slice;
use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{InstructionSet, Task, Term, Values};
use crate::element::{Element, Op};
use crate::tree;

/// Reduces `inputs` in place over the first.
fn run<T: Element>(instruction_set: InstructionSet, op: Op, inputs: &[Vec<T>]) -> Vec<T> {
    let mut output = inputs[0].clone();
    let mut terms: Vec<_> = (inputs.iter().zip(tree::leaf_merges(inputs.len())))
        .map(|(values, merges)| Term { values: Values::Input(&values[..]), merges })
        .collect();
    terms[0].values = Values::Output(0);
    let task = Task { op, terms: &terms, outputs: &mut [&mut output[..]] };
    T::reduce(instruction_set, task);
    output
}

fn recursive<W: Copy>(values: &[W], combine: &impl Fn(W, W) -> W) -> W {
    let (left, right) = values.split_at(values.len() / 2);
    if left.is_empty() {
        return right[0];
    }
    combine(recursive(left, combine), recursive(right, combine))
}

/// Checks each instruction set against `expected`, which maps one element's inputs to its result.
fn check<T: Element>(op: Op, words: &[Vec<u64>], expected: impl Fn(&[T]) -> T) {
    // The top bytes, so that the special words are special in every width.
    let element =
        |word: &u64| bytemuck::pod_read_unaligned(&word.to_le_bytes()[8 - size_of::<T>()..]);
    let inputs: Vec<Vec<T>> = words.iter().map(|row| row.iter().map(element).collect()).collect();
    let column = |index| inputs.iter().map(|row: &Vec<T>| row[index]).collect::<Vec<T>>();
    let expected: Vec<T> = (0..inputs[0].len()).map(|index| expected(&column(index))).collect();
    for instruction_set in InstructionSet::available() {
        let actual = run(instruction_set, op, &inputs);
        let (actual, expected) = (cast_slice::<T, u8>(&actual), cast_slice::<T, u8>(&expected));
        assert_eq!(actual, expected, "{} {op:?} {instruction_set:?}", T::NAME);
    }
}

macro_rules! check_float {
    ($words:expr, $type:ty, $wide:ty, $narrow:expr) => {
        for op in [Op::Sum, Op::Mean, Op::Min, Op::Max] {
            check::<$type>(op, $words, |column| {
                let wide: Vec<$wide> = column.iter().map(|&value| value.into()).collect();
                let sum = recursive(&wide, &|a, b| a + b);
                let result = match op {
                    _ if wide.iter().any(|value| value.is_nan()) => <$wide>::NAN,
                    Op::Sum => sum,
                    Op::Mean => sum / wide.len() as $wide,
                    Op::Min => wide.iter().copied().min_by(<$wide>::total_cmp).unwrap(),
                    Op::Max => wide.iter().copied().max_by(<$wide>::total_cmp).unwrap(),
                };
                if result.is_nan() { <$type>::NAN } else { $narrow(result) }
            });
        }
    };
}

macro_rules! check_integers {
    ($words:expr, $($type:ty),*) => {$(
        check::<$type>(Op::Sum, $words, |column| recursive(column, &<$type>::wrapping_add));
        check::<$type>(Op::Min, $words, |column| *column.iter().min().unwrap());
        check::<$type>(Op::Max, $words, |column| *column.iter().max().unwrap());
    )*};
}

fn inputs() -> impl Strategy<Value = Vec<Vec<u64>>> {
    let zeros_and_infinities = [0, 0x8000, 0x7ff0, 0xfff0, 0x7f80, 0xff80, 0x7c00, 0xfc00];
    let word = prop_oneof![
        any::<u64>(),
        // Close in size, so that the order of additions shows.
        any::<u64>().prop_map(|word| word & 0x80ff_ffff_ffff_ffff | 0x4000 << 48),
        proptest::sample::select(zeros_and_infinities.to_vec()).prop_map(|top: u64| top << 48),
    ];
    (1..12usize, 0..210usize).prop_flat_map(move |(terms, len)| {
        proptest::collection::vec(proptest::collection::vec(word.clone(), len), terms)
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn every_instruction_set_gives_the_bits_of_plain_recursion(words in inputs()) {
        check_float!(&words, f32, f32, f32::from);
        check_float!(&words, f64, f64, f64::from);
        check_float!(&words, f16, f32, f16::from_f32);
        check_float!(&words, bf16, f32, bf16::from_f32);
        check_integers!(&words, i8, i16, i32, i64, u8, u16, u32, u64);
    }
}

#[test]
fn the_order_is_the_trees_and_not_left_to_right() {
    let inputs = [1.0f32, 1e8, -1e8].map(|value| vec![value; 100]);
    assert_eq!(inputs.iter().map(|row| row[0]).sum::<f32>(), 0.0);
    for instruction_set in InstructionSet::available() {
        assert_eq!(run(instruction_set, Op::Sum, &inputs), [1.0; 100]);
    }
}

#[test]
fn nans_with_different_payloads_give_one_nan() {
    let inputs = [0xffc1_2345, 0x7f80_0001].map(|bits| vec![f32::from_bits(bits); 100]);
    for instruction_set in InstructionSet::available() {
        let sums = run(instruction_set, Op::Sum, &inputs);
        assert_eq!(cast_slice::<f32, u32>(&sums), [0x7fc0_0000; 100]);
    }
}
