//! The environment variables that the launcher writes and the library reads.

/// This instance's number.
pub const INSTANCE: &str = "PODRUN_INSTANCE";
/// Instances in the job.
pub const NUM_INSTANCES: &str = "PODRUN_NUM_INSTANCES";
/// Replicas in the job.
pub const NUM_REPLICAS: &str = "PODRUN_NUM_REPLICAS";
/// Devices of each replica.
pub const DEVICES_PER_REPLICA: &str = "PODRUN_DEVICES_PER_REPLICA";
/// Compute threads of each replica.
pub const THREADS_PER_REPLICA: &str = "PODRUN_THREADS_PER_REPLICA";
/// The most bytes of memory that the instance may take, if the user has set a limit.
pub const MEMORY_LIMIT: &str = "PODRUN_MEMORY_LIMIT";
/// The address of the host's rendezvous server, with the job's key. Its form is not public.
pub const RENDEZVOUS: &str = "PODRUN_RENDEZVOUS";
/// The secret with which instances authenticate each other under an external launcher.
pub const SECRET: &str = "PODRUN_SECRET";
/// The range of TCP ports on which the job may listen, such as `20000-20100`.
pub const PORTS: &str = "PODRUN_PORTS";
/// If it is 1 on all instances under an external launcher, their traffic is not encrypted.
pub const NO_ENCRYPTION: &str = "PODRUN_NO_ENCRYPTION";
/// If set, all checkpoints go below this folder, and not where the program says.
pub const CHECKPOINT_DIR: &str = "PODRUN_CHECKPOINT_DIR";
/// In a pod: JSON with each mounted folder, and whether what is in it outlasts the pod.
pub const VOLUMES: &str = "PODRUN_VOLUMES";
/// If set, the frameworks' trainers are made exact.
pub const EXACT: &str = "PODRUN_EXACT";
/// The samples in a step of such a trainer.
pub const GLOBAL_BATCH_SIZE: &str = "PODRUN_GLOBAL_BATCH_SIZE";
/// The batch size that its script is going to choose.
pub const MICRO_BATCH_SIZE: &str = "PODRUN_MICRO_BATCH_SIZE";
/// Without a global batch: the processes that the script is taken to be written for.
pub const SCRIPT_PROCESSES: &str = "PODRUN_SCRIPT_PROCESSES";
/// How much of a model is split among the instances: `optimizer`, `gradients` or `weights`.
pub const SHARD: &str = "PODRUN_SHARD";
/// The share of the micro-batches that a second instance computes again.
pub const AUDIT: &str = "PODRUN_AUDIT";

/// The value of any variable, trimmed. A blank one counts as not set.
pub fn text(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}
