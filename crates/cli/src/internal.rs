//! The processes that podrun starts for itself, each as `podrun internal ROLE`. Not for users.

use std::ffi::OsString;

use podrun_agent::watchdog;
use podrun_console::Error;
use podrun_kubernetes as kubernetes;

use crate::{bench, demo, multi_run, poprun, run, usage, verify, vipu};

pub fn serve(words: &[OsString]) -> Result<(), Error> {
    let (role, rest) = words.split_first().ok_or_else(|| Error::usage("name a role"))?;
    let role = &*role.to_string_lossy();
    let in_role = |error| Error::new(format!("{role}: {error}"));
    match role {
        "agent" => podrun_agent::serve().map_err(in_role),
        "watchdog" => watchdog::serve_on_stdio().map_err(in_role),
        "watchdog-callback" => watchdog::serve_by_callback().map_err(in_role),
        "mpi-rank" => podrun_agent::serve_rank_proxy().map_err(in_role),
        "mpi-daemon" => podrun_agent::serve_ssh_proxy(rest).map_err(in_role),
        "inspector" => podrun_launcher::inspect::serve().map_err(in_role),
        "resize-check" => podrun_launcher::resize::serve_check().map_err(in_role),
        "host-pod" => kubernetes::serve_host_pod().map_err(in_role),
        "launcher-pod" => kubernetes::serve_launcher_pod().map_err(in_role),
        "pod-launcher" => kubernetes::serve_launcher().map_err(in_role),
        "attach" => kubernetes::serve_attach().map_err(in_role),
        "kubernetes-guard" => kubernetes::serve_guard().map_err(in_role),
        "kubernetes-follower" => {
            kubernetes::serve_follower(&rest.join("".as_ref()).to_string_lossy())
        }
        "store" => podrun_partitions::serve().map_err(without_cause),
        "poprun" => poprun::main(rest),
        "vipu" => vipu::main(rest),
        "detached" => run::launch(usage::options("podrun run", rest)?),
        "job" => multi_run::job(),
        "trial" => verify::trial(),
        "demo" => demo::train(&usage::options("podrun demo", rest)?).map_err(without_cause),
        "bench" => bench::measure(&usage::options("podrun bench", rest)?).map_err(without_cause),
        _ => Err(Error::usage(format!(
            "{role:?} is no role; use one version of podrun on all hosts"
        ))),
    }
}

/// This process only prints what it saw. The process that started it names the cause.
fn without_cause(error: impl ToString) -> Error {
    Error { details: vec![error.to_string()], ..Error::silent(1) }
}
