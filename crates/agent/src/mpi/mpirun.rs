//! The command line of `mpirun`.

use std::net::IpAddr;
use std::path::Path;
use std::process::{self, Command};

use podrun_protocol::{Assignment, MpiOptions};

use super::proxies::PROGRAM;

/// A domain that never resolves. Open MPI 4 cuts it off a host's name.
pub(super) const NO_DOMAIN: &str = ".invalid";

pub(super) fn agent_program() -> String {
    format!("/proc/{}/exe", process::id())
}

/// Returns whether the user has left it to Open MPI which cores an instance gets.
pub(super) fn binds(options: &MpiOptions) -> bool {
    is_given(options, &["bind-to", "cpu-set", "cpu-list", "rankfile"])
}

fn is_given(options: &MpiOptions, names: &[&str]) -> bool {
    let words = options.arguments().filter_map(|word| word.to_str()?.strip_prefix('-'));
    words
        .flat_map(|word| word.trim_start_matches('-').split('=').next())
        .any(|name| names.contains(&name))
}

/// Returns our names for the hosts, with their numbers of ranks. Only our proxy for `ssh` uses
/// those names. An IP address needs no resolver, but `--host` cannot take the colons of IPv6.
pub(super) fn mpi_hosts(assignment: &Assignment) -> Vec<(String, usize)> {
    let others = assignment.network.iter().flat_map(|network| network.hosts.iter().skip(1));
    let others = others.map(|host| match host.addresses[0].ip() {
        IpAddr::V4(address) => (address.to_string(), host.instances.len()),
        IpAddr::V6(_) => (format!("podrun-{}{NO_DOMAIN}", host.id), host.instances.len()),
    });
    std::iter::once(("localhost".into(), assignment.host.instances.len())).chain(others).collect()
}

/// With `own_port`, it and its daemons listen on that.
pub(super) fn mpirun_command(
    assignment: &Assignment,
    mpirun: &Path,
    own_port: Option<u16>,
) -> Command {
    let hosts: Vec<_> =
        mpi_hosts(assignment).iter().map(|(name, ranks)| format!("{name}:{ranks}")).collect();
    let mut command = Command::new(mpirun);
    let options = &assignment.mpi;
    command.args(["--host", &hosts.join(",")]).args(&options.global);
    // `mpirun` refuses an option that is given twice.
    if !is_given(options, &["map-by", "rankfile"]) {
        command.args(["--map-by", "slot"]);
    }
    if !binds(options) {
        command.args(["--bind-to", "none"]);
    }
    // `mpirun` runs only our proxies, which whoever runs podrun may run.
    command.args((!options.minds_root).then_some("--allow-run-as-root"));
    let own = |rank: &usize| -> Vec<_> {
        options.own.iter().filter(|(one, _)| one.0 == *rank).flat_map(|(_, words)| words).collect()
    };
    let ranks: Vec<_> = (0..assignment.shape.num_instances).collect();
    for (place, alike) in ranks.chunk_by(|a, b| own(a).is_empty() && own(b).is_empty()).enumerate()
    {
        command.args((place > 0).then_some(":")).args(["-n", &alike.len().to_string()]);
        command.args(&options.local).args(own(&alike[0]));
        command.args(["/bin/sh", "-c", &format!("exec \"${PROGRAM}\" internal mpi-rank")]);
    }
    // Open MPI 4 reads the first of each pair, and 5 the second. Each daemon checks that the first
    // word of the `ssh` command is a program on its own host, hence `/usr/bin/env`.
    let proxy = format!("/usr/bin/env {} internal mpi-daemon", agent_program());
    for (prefix, shell) in [("OMPI_MCA", "rsh"), ("PRTE_MCA", "ssh")] {
        command.env(format!("{prefix}_plm"), shell);
        command.env(format!("{prefix}_plm_{shell}_no_tree_spawn"), "1");
        command.env(format!("{prefix}_plm_{shell}_agent"), &proxy);
    }
    if let Some((ports, own)) = assignment.endpoint.ports.zip(own_port) {
        // The ranks know nothing of our claims, which begin at the range's start.
        let (first, count) = ports.upper_half();
        for version in ["v4", "v6"] {
            command.env(format!("OMPI_MCA_btl_tcp_port_min_{version}"), first.to_string());
            command.env(format!("OMPI_MCA_btl_tcp_port_range_{version}"), count.to_string());
            // `mpirun` listens on every port that it is given.
            for prefix in ["OMPI_MCA_oob_tcp", "PRTE_MCA_oob_tcp", "PRTE_MCA_prte"] {
                command.env(format!("{prefix}_dynamic_ip{version}_ports"), own.to_string());
            }
        }
    }
    // Proxies need no time to end.
    command.env("OMPI_MCA_odls_base_sigkill_timeout", "0");
    command.env("OMPI_MCA_orte_leave_session_attached", "1");
    command
}
