//! Affinity, quotas, NUMA nodes and tight limits.
//!
//! Other machines are simulated in a mount namespace, with their own files under `/sys`.

use serde_json::json;

use crate::sandbox::{Finished, Sandbox, run, two_cores};

const SHOW: &str =
    "sh -c 'echo $OMP_NUM_THREADS $(grep Cpus_allowed_list /proc/self/status | cut -f2)'";

/// A `/proc` in which every process finds the file `cgroup` as its own, and podrun as its program.
const SAME_CGROUP_FOR_ALL: &str = "mkdir -p proc/self; cp cgroup proc/self
    ln -s $(command -v podrun) proc/self/exe; mount --bind proc /proc";

fn on_two_cores(line: &str) -> Finished {
    let [a, b] = two_cores();
    run(&format!("taskset -pc {a},{b} $$ >/dev/null; {line}"))
}

fn in_namespace(setup: &str, command: &str) -> Finished {
    let ([a, b], sandbox) = (two_cores(), Sandbox::new());
    sandbox.write("inside", &format!("set -e\n{setup}\nexec {command}\n"));
    sandbox.run(&format!("taskset -c {a},{b} unshare --map-root-user --mount bash inside"))
}

#[test]
fn each_instance_is_bound_to_its_share_and_gets_as_many_threads() {
    let [a, b] = two_cores();
    let pair = on_two_cores(&format!("podrun run -n auto {SHOW}"));
    assert_eq!(pair.sorted_lines(), [format!("[0] 1 {a}"), format!("[1] 1 {b}")]);
    assert_eq!(pair.stderr, "");
    assert_eq!(on_two_cores("podrun run printenv OMP_NUM_THREADS").sorted_lines(), ["[0] 2"]);
}

#[test]
fn the_users_thread_count_stays() {
    let threads = |line| {
        on_two_cores(&format!("OMP_NUM_THREADS=5 podrun run {line} printenv OMP_NUM_THREADS"))
            .stdout
    };
    assert_eq!(threads(""), "[0] 5\n");
    assert_eq!(threads("--threads-per-replica 3"), "[0] 3\n");
}

#[test]
fn taskset_is_obeyed_and_sharing_gets_one_warning() {
    let core = two_cores()[1];
    let job = run(&format!("taskset -c {core} podrun run -n 2 {SHOW}"));
    assert_eq!(job.sorted_lines(), [format!("[0] 1 {core}"), format!("[1] 1 {core}")]);
    assert_eq!(
        job.stderr,
        "podrun: warning: the job asks for 2 cores and may use 1, so cores are shared\n"
    );
}

#[test]
fn a_quota_of_either_cgroup_version_limits_the_plan() {
    let version_1 = "echo 4:cpu,cpuacct:/job >cgroup; cd /sys/fs/cgroup; mkdir -p cpu/job
        echo 100000 >cpu/job/cpu.cfs_period_us; echo QUOTA >cpu/job/cpu.cfs_quota_us";
    let version_2 = "echo 0::/pod/job >cgroup; cd /sys/fs/cgroup; mkdir -p pod/job
        touch pod/job/cgroup.controllers; echo QUOTA 100000 >pod/cpu.max";
    for (files, unlimited) in [(version_1, "-1"), (version_2, "max")] {
        for (quota, cores) in [(unlimited, 2), ("150000", 1)] {
            let files = files.replace("QUOTA", quota);
            let setup =
                format!("mount -t tmpfs none /sys/fs/cgroup; ({files}); {SAME_CGROUP_FOR_ALL}");
            let plan = in_namespace(&setup, "podrun run -n auto --dry-run --json").json();
            assert_eq!(plan["num_instances"], cores, "{files}");
            assert_eq!(plan["hosts"][0]["instances"][0]["threads"], 1);
        }
    }
}

#[test]
fn instances_follow_numa_nodes() {
    let [a, b] = two_cores();
    let setup = format!(
        "mount -t tmpfs none /sys/devices/system; cd /sys/devices/system; mkdir -p node/node{{0,1}}
         echo 0-1 >node/online; echo {b} >node/node0/cpulist; echo {a} >node/node1/cpulist"
    );
    let job = in_namespace(&setup, &format!("podrun run -n 2 {SHOW}"));
    assert_eq!(job.sorted_lines(), [format!("[0] 1 {b}"), format!("[1] 1 {a}")]);
}

#[test]
fn a_small_dev_shm_does_not_matter() {
    let setup = "mount -t tmpfs -o size=4k none /dev/shm";
    let rows = &in_namespace(setup, "podrun bench --sizes 128MiB --json").json()["sizes"];
    assert_eq!(rows[0]["bytes"], 128 << 20);
}

#[test]
fn doctor_finds_a_dev_shm_as_small_as_dockers() {
    let doctor = |size| {
        in_namespace(&format!("mount -t tmpfs -o size={size} none /dev/shm"), "podrun doctor")
    };
    let small = doctor("64m");
    let is_named = ["/dev/shm: 64.0 MiB", "`--shm-size`"].map(|words| small.stdout.contains(words));
    assert_eq!((small.code, is_named), (1, [true; 2]), "{small:?}");
    assert_eq!([doctor("1g").code, doctor("0").code], [0; 2]);
}

#[test]
fn a_job_that_the_hard_limit_on_open_files_cannot_hold_is_refused() {
    run("ulimit -n 1024; podrun run -n 600 true")
        .assert_refused(2, &["hard limit is 1024", "raise it"]);
}

#[test]
fn a_soft_limit_on_open_files_binds_the_instances_and_not_the_job() {
    let job = run("ulimit -Sn 64; podrun run -n 100 --no-tags sh -c 'ulimit -n'");
    assert_eq!(job.sorted_lines(), ["64"; 100]);
}

#[test]
fn a_dry_run_shows_the_layout_and_starts_nothing() {
    let [a, b] = two_cores();
    let table =
        on_two_cores("podrun run -n 2 -r 3 --dry-run touch started && test ! -e started").stdout;
    let rows: Vec<Vec<_>> =
        table.lines().map(|row| row.split_whitespace().skip(1).take(3).collect()).collect();
    assert_eq!(
        rows,
        [["instance", "replicas", "devices"], ["0", "0-1", "cpu:0-1"], ["1", "2", "cpu:2"]]
    );

    let plan = on_two_cores("podrun run -n 2 --dry-run --json").json();
    let instances = &plan["hosts"][0]["instances"];
    assert_eq!([&plan["version"], &plan["num_replicas"]], [1, 2]);
    assert_eq!([&instances[0]["cores"], &instances[1]["cores"]], [&json!([a]), &json!([b])]);
    assert_eq!(
        [&instances[1]["replicas"], &instances[1]["devices"]],
        [&json!([1]), &json!(["cpu:1"])]
    );
}

#[test]
fn a_dry_run_logs_in_to_no_host() {
    let sandbox = Sandbox::new();
    sandbox.write("fake", "#!/bin/sh\ntouch logged-in\n");
    let dry_run =
        "mkdir -p tools; install fake tools/ssh; PATH=$PWD/tools:$PATH podrun run --dry-run";
    let table = sandbox.run(&format!("{dry_run} -H a:2,b -r 6 true")).stdout;
    let words: Vec<_> = table.split_whitespace().collect();
    assert_eq!(words.join(" "), "host instance replicas a 0 0-1 a 1 2-3 b 2 4-5");
    let plan = sandbox.run(&format!("{dry_run} -H a,b --json")).json();
    assert!(plan["num_instances"] == 2 && plan["hosts"][1]["instances"][0]["devices"].is_null());
    sandbox.run(&format!("{dry_run} -H a,b -n auto")).assert_refused(2, &["podrun doctor"]);
    assert!(!sandbox.path("logged-in").exists());
}
