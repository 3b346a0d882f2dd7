//! `podrun demo` and `podrun bench`.

use crate::sandbox::run;

/// The accuracy and the hash.
fn demo(options: &str) -> (f64, String) {
    let job = run(&format!("podrun demo {options}"));
    let [line] = job.sorted_lines()[..] else { panic!("{job:?}") };
    let (accuracy, hash) = line.strip_prefix("accuracy=").unwrap().split_once(" weights=").unwrap();
    assert!(hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()));
    assert!(!job.stderr.contains('\r'), "a bar is for terminals");
    (accuracy.parse().unwrap(), hash.to_owned())
}

#[test]
fn the_demo_learns_the_same_weights_on_every_layout_and_others_from_another_seed() {
    let expected = demo("");
    assert!(expected.0 >= 0.95, "{expected:?}");
    for (instances, replicas) in [(1, 1), (1, 4), (2, 4), (3, 3), (3, 7), (5, 19)] {
        assert_eq!(demo(&format!("-n {instances} -r {replicas}")), expected);
    }
    let other = demo("--seed 1");
    assert!(other.0 >= 0.95 && other.1 != expected.1, "{other:?}");
    assert_ne!(demo("--epochs 29").1, expected.1);
}

#[test]
fn the_demo_runs_as_several_instances_and_says_when_a_layout_costs_more() {
    let (aligned, unaligned) = (run("podrun demo --epochs 1"), run("podrun demo --epochs 1 -n 3"));
    assert!(
        aligned.stderr.contains("instances: 2") && !aligned.stderr.contains("unaligned"),
        "{aligned:?}"
    );
    assert_eq!(unaligned.stderr.matches("2 or 4 replicas would need one copy each").count(), 1);
}

#[test]
fn the_bench_covers_each_size_and_checks_the_sums() {
    let results = run("podrun bench -n 3 --min-size 4KiB --max-size 1MiB --json").json();
    let rows = results["sizes"].as_array().unwrap();
    assert!(
        rows.iter().map(|row| row["bytes"].as_u64().unwrap()).eq((12..=20).map(|power| 1 << power))
    );
    assert!(rows.iter().all(|row| row["gb_per_s"].as_f64().unwrap() > 0.0));
    let table = run("podrun bench --max-size 16").stdout;
    assert!(table.contains(" 8 B ") && table.ends_with("the results are right\n"), "{table}");
    for name in ["shared-all-reduce", "broadcast", "all-gather"] {
        let results =
            run(&format!("podrun bench -n 3 --collective {name} --sizes 2MiB,12 --json")).json();
        assert_eq!(
            (&results["collective"], &results["sizes"][1]["bytes"]),
            (&name.into(), &12.into())
        );
    }
    assert_eq!(run("podrun bench --collective barrier").stdout.lines().count(), 3);
}
