use podrun_layout::Instance;
use podrun_process::ExitReason;
use podrun_protocol::Exit;

use super::*;

const TERMINATE: Decision = Decision::Terminate(GRACE_AFTER_FAILURE);
const RESET: &str = "RuntimeError: Connection reset by peer";

fn ended(instance: usize, reason: ExitReason, stderr: &str, lost_peer: Option<usize>) -> Event {
    let lost_peer = lost_peer.map(|peer| (Instance(peer), format!("{peer} left")));
    Event::Exited(Box::new(ExitReport {
        exit: Exit {
            instance: Instance(instance),
            reason,
            lost_peer,
            status: None,
            cpu: Duration::ZERO,
            peak_memory_bytes: 0,
            oom_kill: None,
        },
        host: "a".into(),
        last_stdout: vec![],
        last_stderr: stderr.lines().map(Into::into).collect(),
    }))
}

fn exit(instance: usize, code: u8, stderr: &str) -> Event {
    ended(instance, ExitReason::Code(code), stderr, None)
}

/// Returns the decisions, and then the exit code with the cause.
fn play<const N: usize>(events: [Event; N]) -> ([Decision; N], String) {
    let mut supervisor = Supervisor::new(None);
    let decisions = events.map(|event| supervisor.handle(event));
    let Error { code, cause, .. } = supervisor.failure.unwrap().error;
    (decisions, format!("{code}: {cause}"))
}

#[test]
fn the_first_failure_stops_the_job_and_later_ones_are_our_doing() {
    let (decisions, ending) = play([exit(0, 0, ""), exit(2, 7, ""), exit(1, 9, "")]);
    assert_eq!(decisions, [Decision::Continue, TERMINATE, Decision::Continue]);
    assert_eq!(ending, "7: instance 2 on host a exited with code 7");
}

#[test]
fn secondary_failures_wait_for_their_cause() {
    let (decisions, ending) = play([exit(0, 1, RESET), exit(1, 1, RESET), exit(2, 3, "oops")]);
    assert_eq!(decisions, [Decision::Wait(CAUSE_TIMEOUT), Decision::Continue, TERMINATE]);
    assert_eq!(ending, "3: instance 2 on host a exited with code 3");
}

#[test]
fn a_lost_host_explains_secondary_failures_even_late_but_not_a_real_failure() {
    let lost = || Event::HostLost(Error::new("b is lost"));
    assert_eq!(
        play([exit(0, 1, RESET), lost()]),
        ([Decision::Wait(CAUSE_TIMEOUT), TERMINATE], "1: b is lost".into())
    );
    assert_eq!(play([exit(0, 1, RESET), Event::Deadline, lost()]).1, "1: b is lost");
    assert_eq!(play([exit(0, 3, "oops"), lost()]).1, "3: instance 0 on host a exited with code 3");
}

#[test]
fn a_failure_of_mpi_is_the_cause_unless_an_instance_turns_out_to_be() {
    let trouble = || Event::MpiFailed(Error::new("mpirun failed"));
    assert_eq!(play([trouble(), Event::Deadline]).1, "1: mpirun failed");
    assert_eq!(play([trouble(), exit(1, 7, "")]).1, "7: instance 1 on host a exited with code 7");
}

#[test]
fn a_secondary_failure_that_nothing_explains_is_the_cause() {
    let (decisions, ending) = play([exit(0, 1, RESET), Event::Deadline]);
    assert_eq!(decisions, [Decision::Wait(CAUSE_TIMEOUT), TERMINATE]);
    assert_eq!(ending, "1: instance 0 on host a exited with code 1, on a lost connection");
}

#[test]
fn a_retry_in_the_log_does_not_make_a_failure_secondary_and_a_warning_does_not_hide_one() {
    assert_eq!(play([exit(0, 9, &format!("{RESET}\nValueError: bad"))]).0, [TERMINATE]);
    assert_eq!(
        play([exit(0, 1, &format!("{RESET}\nWarning: no clean-up"))]).0,
        [Decision::Wait(CAUSE_TIMEOUT)]
    );
}

#[test]
fn one_that_had_raised_but_was_too_slow_to_exit_is_named_too() {
    let stopped =
        |instance, stderr| ended(instance, ExitReason::Signal(libc::SIGTERM), stderr, None);
    let (_, ending) = play([
        exit(0, 1, RESET),
        Event::Deadline,
        stopped(1, RESET),
        stopped(2, "epoch 3"),
        stopped(3, "ValueError: bad"),
    ]);
    assert!(
        ending.ends_with("connection; instance 3 was slow to exit, and may have failed first"),
        "{ending}"
    );
}

#[test]
fn the_wait_for_a_slow_exit_has_an_end() {
    let mut supervisor = Supervisor::new(None);
    assert!(supervisor.unexplained_exits().is_none());
    supervisor.handle(exit(0, 1, RESET));
    for _ in 0..MAX_EXTENSIONS {
        assert!(supervisor.unexplained_exits().is_some());
        assert_eq!(supervisor.handle(Event::SlowExit), Decision::Wait(CAUSE_TIMEOUT));
    }
    assert!(supervisor.unexplained_exits().is_none());
}

#[test]
fn the_grace_is_long_until_the_last_host_has_written_its_checkpoint() {
    let (begin, end) = (|| Event::AwaitingWrites, || Event::WritesEnded);
    let (long, short) = (|| Decision::Wait(GRACE_TO_SAVE), Decision::Wait(GRACE_AFTER_FAILURE));
    assert_eq!(
        play([exit(0, 7, ""), begin(), begin(), end(), end()]).0,
        [TERMINATE, long(), long(), Decision::Continue, short]
    );
}

#[test]
fn a_crash_is_not_secondary_whatever_it_last_said() {
    let (decisions, ending) = play([ended(0, ExitReason::Signal(libc::SIGSEGV), RESET, None)]);
    assert_eq!(decisions, [TERMINATE]);
    assert_eq!(ending, "139: instance 0 on host a was killed by SIGSEGV (segmentation fault)");
}

#[test]
fn one_who_leaves_early_with_0_is_named_in_either_order() {
    let waiter = || ended(0, ExitReason::Code(5), "", Some(1));
    for events in [[exit(1, 0, ""), waiter()], [waiter(), exit(1, 0, "")]] {
        let ([_, last], ending) = play(events);
        assert_eq!(last, TERMINATE);
        assert_eq!(ending, "5: instance 1 on host a exited with code 0 too early: 1 left");
    }
}

#[test]
fn only_a_second_interrupt_of_the_launcher_cuts_the_grace_short() {
    let interrupt = || Event::Signal(libc::SIGINT);
    let (decisions, ending) =
        play([interrupt(), Event::AgentSignal(libc::SIGINT), interrupt(), Event::Deadline]);
    let [first, relayed, second, last] = decisions;
    assert_eq!(first, Decision::Stop(libc::SIGINT, GRACE_AFTER_SIGNAL));
    assert_eq!(relayed, Decision::Continue);
    assert!(matches!(second, Decision::Kill(_)));
    assert_eq!(last, Decision::Abort);
    assert_eq!(ending, "130: the job was stopped by SIGINT (interrupt)");
}
