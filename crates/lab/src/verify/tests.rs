//! The causes that real programs in `tests/test_verify.py` do not reach.

use super::LayoutSize;
use super::compare::find_difference;
use super::framework::Framework;
use super::trace::{Stage, Trace, TraceStep, Wrapper};

/// Two steps of a sound program, which `spoil` may change, given the instance and the step.
fn run(instances: usize, spoil: impl Fn(usize, usize, &mut TraceStep)) -> Trace {
    let step = |instance, number| {
        let stages = [Stage::Start, Stage::Gradient, Stage::Buffer, Stage::Weight, Stage::State];
        let mut step = TraceStep {
            tensors: stages.map(|stage| (stage, "w".into(), "same".into())).into(),
            wrapper: Wrapper::Replicas,
            threads: Some(1),
            calls: 1 + number as u64,
            ..TraceStep::default()
        };
        spoil(instance, number, &mut step);
        step
    };
    let steps = |instance| (0..2).map(|number| step(instance, number)).collect();
    let size = LayoutSize::new(instances, instances);
    Trace { size, instances: (0..instances).map(steps).collect() }
}

fn sound(instances: usize) -> Trace {
    run(instances, |_, _, _| {})
}

fn change(step: &mut TraceStep, stage: Stage) {
    step.tensors[stage as usize].2 = "other".into();
}

/// The step, the stage and the cause, for `last` after two sound runs.
fn verdict(last: Trace) -> (usize, Option<Stage>, String) {
    let difference = find_difference(&[sound(1), sound(1), last]).unwrap();
    (difference.step, difference.tensor.map(|tensor| tensor.stage), difference.cause)
}

#[test]
fn sound_runs_do_not_differ() {
    assert_eq!(find_difference(&[sound(1), sound(1), sound(3)]), None);
}

#[test]
fn the_earliest_difference_of_any_instance_counts() {
    let (step, stage, cause) = verdict(run(3, |instance, number, step| match (instance, number) {
        (1, 1) => change(step, Stage::State),
        (2, 1) => change(step, Stage::Buffer),
        _ => {}
    }));
    assert_eq!((step, stage), (2, Some(Stage::Buffer)));
    assert!(cause.starts_with("the forward pass changes this buffer"), "{cause}");
}

#[test]
fn a_script_under_exact_is_not_told_to_port_its_loop() {
    let (.., cause) = verdict(run(2, |_, _, step| {
        step.wrapper = Wrapper::Exact;
        change(step, Stage::Gradient);
    }));
    assert!(cause.contains("--exact does not join"), "{cause}");
}

#[test]
fn a_tensor_that_only_one_side_has_is_a_difference() {
    let (step, stage, _) = verdict(run(2, |_, _, step| drop(step.tensors.pop())));
    assert_eq!((step, stage), (1, Some(Stage::State)));
}

#[test]
fn an_instance_that_stops_early_is_a_difference() {
    let mut last = sound(2);
    last.instances[1].pop();
    let (step, stage, cause) = verdict(last);
    assert_eq!((step, stage), (2, None));
    assert!(cause.contains("different numbers of steps"), "{cause}");
}

#[test]
fn equal_gradients_and_other_weights_point_to_the_optimizer() {
    let (_, _, cause) = verdict(run(2, |_, _, step| change(step, Stage::Weight)));
    assert!(cause.starts_with("the optimizer's settings follow the layout"), "{cause}");
}

#[test]
fn where_no_weights_are_seen_after_a_step_the_next_start_points_to_the_optimizer() {
    let of_jax = |instances| {
        run(instances, |_, number, step| {
            step.framework = Framework::Jax;
            step.tensors.truncate(3);
            if (instances, number) == (2, 1) {
                change(step, Stage::Start);
            }
        })
    };
    let cause = find_difference(&[of_jax(1), of_jax(1), of_jax(2)]).unwrap().cause;
    assert!(cause.starts_with("the optimizer's settings follow the layout"), "{cause}");
}

#[test]
fn another_thread_count_is_named() {
    let (_, _, cause) = verdict(run(2, |_, _, step| {
        step.threads = Some(2);
        change(step, Stage::Gradient);
    }));
    assert!(cause.contains("with 1 and with 2 threads"), "{cause}");
}

#[test]
fn a_generator_that_is_never_seeded_is_not_taken_for_one_seeded_by_instance() {
    let seeded = |instances, run_number: usize, is_spoilt| {
        run(instances, |instance, _, step| {
            step.seeds.insert("NumPy".into(), format!("{run_number} {instance}"));
            if is_spoilt {
                change(step, Stage::Gradient);
            }
        })
    };
    let cause = |repeat| {
        let runs = [seeded(1, 0, false), seeded(1, repeat, false), seeded(2, 0, true)];
        find_difference(&runs).unwrap().cause
    };
    assert!(cause(0).starts_with("the program seeds NumPy by instance"));
    assert!(cause(1).starts_with("something follows the layout"));
}
