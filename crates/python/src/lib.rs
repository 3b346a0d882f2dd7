//! `podrun._native`: turns Python's arrays and objects into slices, and podrun's errors into
//! exceptions. `python/podrun/_native.pyi` has its types.

mod array;
mod audit;
mod checkpoints;
mod error;
mod group;
mod job;
mod messages;
mod metric;
mod objects;
mod order;
mod recovery;
mod schedule;
mod shared;
mod sums;
mod trainers;
mod waiting;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::audit::{can_stop, report_audit, report_faulty, report_unexplained};
    #[pymodule_export]
    use crate::checkpoints::{Checkpoints, Saved};
    #[pymodule_export]
    use crate::error::{CheckpointError, Error, MismatchError, PeerLostError};
    #[pymodule_export]
    use crate::group::{
        Group, all_gather_bytes, allows_threads, broadcast_bytes, narrow, own_calls,
        reduce_scatter, subset, with_timeout,
    };
    #[pymodule_export]
    use crate::job::{
        Job, bare_place, count_loading, count_step, enter_phase, free_port, init, local_place,
        members, mlperf_line, replica_memory, report_at, report_memory_advice,
        report_not_repeatable, report_sharded, report_software, report_weights, request_stop,
        steps_done,
    };
    #[pymodule_export]
    use crate::messages::{Messenger, Transfer};
    #[pymodule_export]
    use crate::metric::Metrics;
    #[pymodule_export]
    use crate::order::{DataOrder, readers, seed};
    #[pymodule_export]
    use crate::recovery::{
        are_replacements_ready, ask_to_admit, ask_to_join, ask_to_recover, is_first_program,
        is_replacement, leave, move_to, report_can_regroup, report_first_step, report_last_save,
        report_obstacle,
    };
    #[pymodule_export]
    use crate::schedule::Schedule;
    #[pymodule_export]
    use crate::sums::GradientSums;
    #[pymodule_export]
    use crate::trainers::{
        check_outlasts_pod, first_instances, program_identity, report_cannot_resume, report_exact,
        report_saved_path, saved_path, set_can_stop, set_step, set_stopped_by, stop_request,
    };
    #[pymodule_export]
    use crate::waiting::{
        before_collective, check_may_call, check_outside_micro_batch, num_calls, set_has_backlog,
        set_in_micro_batch, set_is_exiting, set_sharded_among,
    };

    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "Python's name for it")]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn install_hooks(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        use crate::waiting::{interruption, site};
        podrun_collective::set_hooks(podrun_collective::Hooks { interruption, site });
        Ok(())
    }
}
