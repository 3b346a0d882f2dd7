//! The variables that tell an instance who it is, in the words of podrun, torchrun, JAX and PopDist.

use std::env;
use std::ffi::OsString;

use podrun_layout::{Placement, variables};
use podrun_protocol::Assignment;
use podrun_rendezvous::{Address, AttemptInfo};

use crate::python::PythonHooks;
use crate::setup::partition_reset;

/// Returns what to set on top of the agent's own environment. Later entries beat earlier ones.
pub(crate) fn variables(
    assignment: &Assignment,
    placement: &Placement,
    address: Address,
    hooks: Option<&PythonHooks>,
) -> Vec<(OsString, OsString)> {
    let Assignment { program, shape, host, endpoint, .. } = assignment;
    let devices = host.device_names(placement);
    let mut defaults = vec![
        ("OMP_NUM_THREADS", placement.threads.to_string()),
        // Python would hold output back, since it writes to a pipe.
        ("PYTHONUNBUFFERED", "1".into()),
        // Gloo would go by the host's name, which may not resolve, or only to loopback.
        ("GLOO_SOCKET_IFNAME", endpoint.interface.clone()),
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1".into()),
    ];
    let mut fixed = vec![
        (variables::RENDEZVOUS, address.to_string()),
        (AttemptInfo::VARIABLE, assignment.attempt.text()),
        ("PYTHONHASHSEED", assignment.hash_seed.clone()),
        ("PODRUN_DEVICES", devices.join(",")),
        ("MASTER_ADDR", endpoint.master.ip().to_string()),
        ("MASTER_PORT", endpoint.master.port().to_string()),
        ("ROLE_NAME", "default".into()),
        ("TORCHELASTIC_RUN_ID", format!("{:016x}", endpoint.job_id)),
        ("TORCHELASTIC_USE_AGENT_STORE", "False".into()),
        // JAX has no variables for its other settings, so our import hook supplies those.
        ("JAX_COORDINATOR_ADDRESS", endpoint.master.to_string()),
    ];
    fixed.extend(numbers(assignment, placement).map(|(name, value)| (name, value.to_string())));
    fixed.extend(assignment.partition_id.clone().map(|id| (partition_reset::VARIABLE, id)));
    fixed.extend(assignment.gpu_sharers.map(|most| ("PODRUN_SHARES_GPUS", most.to_string())));
    fixed.extend(endpoint.ports.map(|ports| (variables::PORTS, ports.to_string())));
    let limit = assignment.memory_limit_bytes;
    fixed.extend(limit.map(|bytes| (variables::MEMORY_LIMIT, bytes.to_string())));
    let local_instance = placement.instance.0 - host.instance_numbers().start;
    if assignment.mpi.is_imitated {
        let numbers = [
            ("OMPI_COMM_WORLD_RANK", placement.instance.0),
            ("OMPI_COMM_WORLD_SIZE", shape.num_instances),
            ("OMPI_COMM_WORLD_LOCAL_RANK", local_instance),
            ("OMPI_COMM_WORLD_LOCAL_SIZE", host.instances.len()),
        ];
        fixed.extend(numbers.map(|(name, value)| (name, value.to_string())));
    }
    if assignment.num_hosts > 1 {
        // Without the `=`, NCCL takes the name for a prefix, and `eth1` matches `eth10`.
        defaults.push(("NCCL_SOCKET_IFNAME", format!("={}", endpoint.interface)));
    }
    // Frameworks that go by Slurm's variables would otherwise see the step of the agents.
    if env::var_os("SLURM_STEP_ID").is_some() {
        let numbers = [
            ("SLURM_PROCID", placement.instance.0),
            ("SLURM_LOCALID", local_instance),
            ("SLURM_NTASKS", shape.num_instances),
            ("SLURM_NPROCS", shape.num_instances),
        ];
        fixed.extend(numbers.map(|(name, value)| (name, value.to_string())));
    }
    if let Some(threads) = shape.threads_per_replica {
        fixed.push(("OMP_NUM_THREADS", threads.to_string()));
    }
    if !host.gpus.is_empty() {
        fixed.push(("CUDA_VISIBLE_DEVICES", host.visible_gpus(placement).join(",")));
        let own = devices.iter().filter_map(|name| name.strip_prefix("cuda:"));
        let own: Vec<_> = own.take(host.gpus.len()).collect();
        fixed.push(("JAX_LOCAL_DEVICE_IDS", own.join(",")));
        // This makes CUDA number the GPUs as NVML did.
        defaults.push(("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into()));
    } else if assignment.partition_id.is_some() {
        // The partition has only cores, so any GPUs of the host are not the job's.
        fixed.push(("CUDA_VISIBLE_DEVICES", String::new()));
    }

    if host.gpu_sharers().is_some_and(|most| most > 1) {
        // The first instance of JAX or TensorFlow would take most of a GPU's memory at its start.
        defaults.push(("XLA_PYTHON_CLIENT_PREALLOCATE", "false".into()));
        defaults.push(("TF_FORCE_GPU_ALLOW_GROWTH", "true".into()));
    }

    if program.is_alone {
        defaults.retain(|(name, _)| ["PYTHONUNBUFFERED", "CUDA_DEVICE_ORDER"].contains(name));
        let kept = ["CUDA_VISIBLE_DEVICES", "PYTHONHASHSEED", variables::MEMORY_LIMIT];
        fixed.retain(|(name, _)| kept.contains(name));
    }
    defaults.retain(|(name, _)| env::var_os(name).is_none_or(|value| value.is_empty()));
    let ours = defaults.into_iter().chain(fixed).map(|(name, value)| (name.into(), value.into()));
    let own = program.own_variables.iter().filter(|(instance, ..)| *instance == placement.instance);
    let mut program = program.clone();
    program.variables.extend(own.map(|(_, name, value)| (name.clone(), value.clone())));
    // The cache extends the user's value of this variable, so it must come after the user's own.
    let flags = program.variable("TF_XLA_FLAGS");
    let of_cache =
        program.cache.iter().flat_map(|cache| cache.variables(shape.threads(), flags.clone()));
    let (last, first): (Vec<_>, Vec<_>) = of_cache
        .map(|(name, value)| (OsString::from(name), value))
        .partition(|(name, _)| name == "TF_XLA_FLAGS");
    let for_python = hooks.map(|hooks| hooks.variables(program.variable("PYTHONPATH").as_deref()));
    let given = program.variables.into_iter();
    ours.chain(first).chain(given).chain(last).chain(for_python.into_iter().flatten()).collect()
}

fn numbers(
    assignment: &Assignment,
    placement: &Placement,
) -> impl Iterator<Item = (&'static str, usize)> {
    let Assignment { shape, host, host_index, num_hosts, .. } = assignment;
    let instance = placement.instance.0;
    let local_instance = instance - host.instances[0].instance.0;
    let replicas = shape.replicas_of(placement.instance);
    let is_uniform = shape.num_replicas.is_multiple_of(shape.num_instances);
    [
        (variables::INSTANCE, instance),
        (variables::NUM_INSTANCES, shape.num_instances),
        (variables::NUM_REPLICAS, shape.num_replicas),
        (variables::DEVICES_PER_REPLICA, shape.devices_per_replica),
        (variables::THREADS_PER_REPLICA, shape.threads()),
        ("RANK", instance),
        ("WORLD_SIZE", shape.num_instances),
        ("LOCAL_RANK", local_instance),
        ("LOCAL_WORLD_SIZE", host.instances.len()),
        ("GROUP_RANK", *host_index),
        ("GROUP_WORLD_SIZE", *num_hosts),
        ("ROLE_RANK", instance),
        ("ROLE_WORLD_SIZE", shape.num_instances),
        ("TORCHELASTIC_RESTART_COUNT", assignment.attempt.generation),
        ("TORCHELASTIC_MAX_RESTARTS", assignment.restarts_allowed),
        ("POPDIST_NUM_TOTAL_REPLICAS", shape.num_replicas),
        ("POPDIST_NUM_LOCAL_REPLICAS", replicas.len()),
        ("POPDIST_NUM_IPUS_PER_REPLICA", shape.devices_per_replica),
        ("POPDIST_REPLICA_INDEX_OFFSET", replicas.start),
        ("POPDIST_LOCAL_INSTANCE_INDEX", local_instance),
        ("POPDIST_UNIFORM_REPLICAS_PER_INSTANCE", usize::from(is_uniform)),
    ]
    .into_iter()
}
