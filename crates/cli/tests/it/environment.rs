//! What an instance is told.

use std::collections::HashSet;

use crate::sandbox::{Sandbox, run};

#[test]
fn an_instance_knows_its_place_in_the_words_of_podrun_torchrun_and_popdist() {
    let job = run("podrun run -n 3 -r 7 --devices-per-replica 2 --output-from 1 --no-tags env");
    let variables = job.sorted_lines();
    let expected = "PODRUN_INSTANCE=1 PODRUN_NUM_INSTANCES=3 PODRUN_NUM_REPLICAS=7 \
        PODRUN_DEVICES=cpu:6,cpu:7,cpu:8,cpu:9 PODRUN_THREADS_PER_REPLICA=1 \
        RANK=1 WORLD_SIZE=3 LOCAL_RANK=1 LOCAL_WORLD_SIZE=3 GROUP_RANK=0 GROUP_WORLD_SIZE=1 \
        ROLE_RANK=1 ROLE_WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 TORCHELASTIC_RESTART_COUNT=0 \
        POPDIST_NUM_TOTAL_REPLICAS=7 POPDIST_NUM_LOCAL_REPLICAS=2 POPDIST_NUM_IPUS_PER_REPLICA=2 \
        POPDIST_REPLICA_INDEX_OFFSET=3 POPDIST_LOCAL_INSTANCE_INDEX=1 \
        POPDIST_UNIFORM_REPLICAS_PER_INSTANCE=0";
    for variable in expected.split_whitespace() {
        assert!(variables.contains(&variable), "{variable} is not in {variables:?}");
    }
}

#[test]
fn arguments_and_values_arrive_byte_for_byte() {
    let awkward = r#"'a b' '' '$$ "q"' $'two\nlines' $'\xff' -n --help --"#;
    let job = run(&format!(
        "podrun run sh -c 'printf %s/ \"$@\" >got' sh {awkward} && printf %s/ {awkward} | cmp - got &&
         podrun run -x $'V=a=\\xff\\n b' sh -c 'printf %s \"$V\" >got' && printf 'a=\\xff\\n b' | cmp - got"
    ));
    assert_eq!(job.code, 0, "{job:?}");
}

#[test]
fn stale_variables_are_replaced_unless_the_user_insists() {
    let show = "sh -c 'echo $RANK $MASTER_ADDR $MASTER_PORT'";
    let job = run(&format!(
        "RANK=9 MASTER_ADDR=there podrun run -x MASTER_ADDR -x MASTER_PORT=5 -x UNSET {show}"
    ));
    assert_eq!(job.sorted_lines(), ["[0] 0 there 5"]);
    assert!(job.stderr.contains("warning: -x \"UNSET\" has no effect"), "{job:?}");
}

#[test]
fn jobs_that_run_at_once_have_a_port_each() {
    let sandbox = Sandbox::new();
    let job = sandbox.run(
        "for job in $(seq 12); do
            podrun run -n 2 --no-tags sh -c 'echo $MASTER_PORT; touch up.$PPID.$RANK
                until [ $(ls up.* | wc -l) = 24 ]; do sleep 0.05; done' &
         done; wait",
    );
    let ports = job.sorted_lines();
    assert_eq!((ports.len(), ports.iter().collect::<HashSet<_>>().len()), (24, 12));
}

#[test]
fn only_instance_0_has_stdin_and_what_it_leaves_stays_unread() {
    let job =
        run("printf 'a\\nb\\n' | { podrun run -n 2 sh -c 'read line; echo got $line'; cat; }");
    assert_eq!(job.sorted_lines(), ["[0] got a", "[1] got", "b"]);
}

#[test]
fn instances_inherit_no_descriptor_and_no_blocked_signal_of_ours() {
    let show = "sh -c 'ls /proc/self/fd; exec grep SigBlk /proc/self/status'";
    assert_eq!(
        run(&format!("podrun run -n 3 --no-tags --output-from 2 {show}")).stdout,
        run(show).stdout
    );
}

#[test]
fn python_hashes_strings_alike_in_all_instances_and_starts_unless_the_user_chooses() {
    let hashes = |before: &str, options: &str| {
        let job = run(&format!(
            "{before} podrun run -n 2 --no-tags --restarts 1 {options} sh -c '
                python3 -c \"print(hash(str(1)))\"; touch up.$TORCHELASTIC_RESTART_COUNT.$RANK
                [ $TORCHELASTIC_RESTART_COUNT = 1 ] && exit
                until [ -e up.0.0 -a -e up.0.1 ]; do sleep 0.01; done; exit 1'"
        ));
        assert_eq!(job.sorted_lines().len(), 4);
        job.stdout.lines().map(String::from).collect::<HashSet<_>>()
    };
    let (usual, chosen) = (hashes("", ""), hashes("PYTHONHASHSEED=5", ""));
    assert!(usual.len() == 1 && chosen.len() == 1 && usual != chosen);
    assert_eq!(hashes("", "-x PYTHONHASHSEED=random").len(), 4);
}
