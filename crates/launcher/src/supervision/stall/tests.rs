use podrun_protocol::Stack;

use super::*;

const MINUTE: Duration = Duration::from_secs(60);

fn at(instance: usize, line: usize) -> Sample {
    let stack = Stack { frames: vec![format!("/a.py:{line} in f")], digest: 1, is_of_child: false };
    Sample { instance: Instance(instance), stacks: Some(vec![stack]), ..Sample::default() }
}

fn waiting(instance: usize, calls: u64) -> Sample {
    let wait = Some(("barrier at /a.py:1".into(), "0".into()));
    Sample {
        status: Some(InstanceStatus { calls, wait, ..InstanceStatus::default() }),
        ..at(instance, 1)
    }
}

/// Returns each finding's first line in ten minutes. It warns after one, and gives up after five.
fn findings(samples: impl Fn(usize) -> Vec<Sample>) -> Vec<String> {
    let (mut detector, mut found) =
        (StallDetector::new(Some(MINUTE), Some(5 * MINUTE)), Vec::new());
    for tick in 0..120 {
        detector.pass(detector.period());
        match detector.observe(samples(tick)) {
            Some(Finding::Message(lines)) => found.push(lines[0].clone()),
            Some(Finding::Failed(failure)) => return [found, vec![failure.error.cause]].concat(),
            None => {}
        }
    }
    found
}

#[test]
fn a_spinning_hang_gets_one_report_with_the_odd_one_first_and_then_ends() {
    // It has the trickle of I/O that a background thread makes.
    let spinning = |tick| Sample {
        cpu: Duration::from_secs(5 * tick as u64),
        io_bytes: 9999 * tick as u64,
        ..at(2, 9)
    };
    let summary = "instance 2 is busy at /a.py:9 in f; instances 0-1,3 are asleep at /a.py:1 in f";
    assert_eq!(
        findings(|tick| vec![at(0, 1), at(1, 1), spinning(tick), at(3, 1)]),
        [
            format!("podrun: warning: no progress for 1m: {summary}"),
            format!("no progress for 5m: {summary}")
        ]
    );
}

#[test]
fn a_majority_that_is_late_for_a_call_of_pytorchs_is_named() {
    let calling = |instance, name: &str| {
        let mut sample = at(instance, 1);
        let frame = format!("torch/distributed/distributed_c10d.py:7 in {name}");
        sample.stacks.as_mut().unwrap()[0].frames.push(frame);
        sample
    };
    assert_eq!(
        findings(|_| vec![calling(0, "barrier"), at(1, 9), at(2, 9)])[1],
        "no progress for 5m: instances 1-2 are asleep at /a.py:9 in f; \
         instance 0 is waiting for instances 1-2 in PyTorch's barrier at /a.py:1 in f"
    );
    assert_eq!(
        findings(|_| vec![calling(0, "barrier"), calling(1, "all_reduce")])[1],
        "no progress for 5m: instance 0 is waiting in PyTorch's barrier at /a.py:1 in f; \
         instance 1 is waiting in PyTorch's all_reduce at /a.py:1 in f"
    );
}

#[test]
fn changing_stacks_locals_io_or_memory_of_any_instance_are_progress() {
    let changes: [fn(&mut Sample, usize); 6] = [
        |sample, tick| *sample = at(1, tick / 5 % 2),
        |sample, tick| sample.stacks.as_mut().unwrap()[0].digest += tick as u64,
        |sample, tick| sample.main_io_bytes = tick as u64,
        |sample, tick| sample.io_bytes = 10_000_000 * tick as u64,
        |sample, tick| (sample.io_bytes, sample.stacks) = (tick as u64, Some(Vec::new())),
        |sample, tick| sample.page_faults = 1000 * tick as u64,
    ];
    for change in changes {
        let found = findings(|tick| {
            let mut second = at(1, 1);
            change(&mut second, tick);
            vec![at(0, 1), second]
        });
        assert_eq!(found, [""; 0]);
    }
}

#[test]
fn one_who_keeps_others_waiting_in_a_collective_is_named_however_busy() {
    let found = findings(|tick| vec![at(0, tick), waiting(1, (tick / 20) as u64)]);
    assert!(found[0].ends_with("instance 1 is waiting for instance 0 in barrier at /a.py:1"));
    assert_eq!(found[1], "podrun: the job is moving again");
    assert!(found.iter().all(|line| line.starts_with("podrun: ")), "{found:?}");
}

#[test]
fn a_job_that_has_timed_out_is_not_said_to_move_again() {
    let mut detector = StallDetector::new(Some(MINUTE), Some(2 * MINUTE));
    let mut after_a_minute = |line| {
        detector.pass(MINUTE);
        detector.observe(vec![at(0, line)])
    };
    assert!(after_a_minute(1).is_none());
    assert!(matches!(after_a_minute(1), Some(Finding::Message(_))));
    assert!(matches!(after_a_minute(1), Some(Finding::Failed(_))));
    assert!(after_a_minute(2).is_none());
}

#[test]
fn a_healthy_job_is_never_asked_for_its_stacks() {
    let mut detector = StallDetector::new(Some(MINUTE), None);
    for calls in 0..3 {
        detector.observe(vec![waiting(0, calls)]);
        assert!(!detector.wants_stacks());
    }
    detector.observe(vec![waiting(0, 2)]);
    assert!(detector.wants_stacks());
}

#[test]
fn a_compiler_that_works_is_progress_even_while_others_wait_for_it() {
    let compiling = |cpu_secs| {
        let frames = vec!["jax/_src/compiler.py:1 in backend_compile".into()];
        let stacks = Some(vec![Stack { frames, ..Stack::default() }]);
        vec![waiting(0, 1), Sample { cpu: Duration::from_secs(cpu_secs), stacks, ..at(1, 1) }]
    };
    assert_eq!(findings(|tick| compiling(tick as u64)), [""; 0]);
    assert_eq!(findings(|_| compiling(0)).len(), 2);
}
