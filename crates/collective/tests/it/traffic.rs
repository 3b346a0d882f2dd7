//! How many frames and bytes the collectives send between hosts.

use podrun_collective::{Group, Op, Result, traffic};
use podrun_layout::Instance;

use crate::job_on;

/// The frames and the bytes that `call` sends from this instance.
fn cost(group: &Group, call: impl FnOnce() -> Result<()>) -> [u64; 2] {
    let before = traffic(group);
    call().unwrap();
    [0, 1].map(|at| traffic(group)[at] - before[at])
}

#[test]
fn a_small_call_on_64_hosts_takes_6_frames_from_each() {
    job_on(&[1; 64], |own, group| {
        let (mut sum, mut all) = ([1.0f32; 2], [0u64; 64]);
        let costs = [
            cost(&group, || group.barrier()),
            cost(&group, || group.all_reduce(&mut sum, Op::Sum)),
            cost(&group, || group.all_gather(&[own as u64], &mut all)),
            cost(&group, || group.broadcast(&mut [0u8; 8], Instance(5))),
        ];
        assert_eq!(costs.map(|[frames, _]| frames), [6; 4]);
        // A frame names its call in 40 bytes.
        assert_eq!(costs[1][1], 6 * (40 + 8));
        assert_eq!(costs[2][1], 6 * 40 + 63 * 8);
        assert_eq!(sum, [64.0; 2]);
        assert!(all.into_iter().eq(0..64));
    });
}

#[test]
fn large_calls_send_the_least_bytes_and_all_instances_share_them() {
    const BYTES: u64 = 12 << 20;
    for counts in [&[1; 4][..], &[2; 4]] {
        let (instances, len) = (counts.iter().sum::<usize>(), BYTES as usize / 4);
        let sent = job_on(counts, |_, group| {
            let mut data = vec![1.0f32; len];
            let input = data[..len / instances].to_vec();
            [
                cost(&group, || group.all_reduce(&mut data, Op::Sum)),
                cost(&group, || group.reduce_scatter(&mut data, Op::Sum).map(drop)),
                cost(&group, || group.all_gather(&input, &mut data)),
                cost(&group, || group.broadcast(&mut data, Instance(0))),
            ]
        });
        for (own, costs) in sent.into_iter().enumerate() {
            let of_broadcast = if own < counts[0] { BYTES } else { BYTES * 2 / 3 };
            let of_host = [BYTES * 3 / 2, BYTES * 3 / 4, BYTES * 3 / 4, of_broadcast];
            for ([_, bytes], least) in costs.into_iter().zip(of_host) {
                assert!(bytes.abs_diff(least / counts[0] as u64) < 256, "{bytes} of {least}");
            }
        }
    }
}
