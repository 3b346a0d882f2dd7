//! The launcher's part of `--audit`: it makes a finding the job's one cause, and names the device.

use podrun_console::{Error, FailureKind};
use podrun_layout::{Gpu, HostPlan, Instance, variables};
use podrun_rendezvous::AuditReport;

use crate::setup::Prepared;
use crate::setup::faulty::FaultyDevice;
use crate::spec::JobSpec;
use crate::supervision::failure::Failure;

#[derive(Default)]
pub(super) struct Audit {
    has_begun: bool,
    /// The present attempt's hosts, with their GPUs.
    hosts: Vec<(HostPlan, Vec<Gpu>)>,
    /// Something in which those hosts differ, and which may change the bits.
    difference: Option<String>,
    finding: Option<Finding>,
}

struct Finding {
    cause: String,
    /// Without one, a restart would find the same.
    device: Option<FaultyDevice>,
}

fn is_asked(spec: &JobSpec) -> bool {
    spec.program.variables.iter().any(|(name, _)| name == variables::AUDIT)
}

impl Audit {
    /// Refuses a first layout, or a resize, that has nobody to compare with.
    pub fn check_layout(spec: &JobSpec, num_instances: usize) -> Result<(), Error> {
        if is_asked(spec) && num_instances == 1 {
            return Err(Error::usage(
                "--audit compares one instance with another, and the job has only one; give -n 2 \
                 or more, or drop the option",
            ));
        }
        Ok(())
    }

    /// Call it after a job that has succeeded.
    pub fn check_taken(&self, spec: &JobSpec) -> Result<(), Error> {
        if is_asked(spec) && !self.has_begun {
            return Err(Error::new(
                "--audit had no effect, since the program made no training step with \
                 Replicas.backward, podrun.jax or podrun.keras; drop the option, or for the \
                 Trainer of Transformers or Lightning add --exact",
            ));
        }
        Ok(())
    }

    pub fn begin_attempt(&mut self, prepared: &Prepared) {
        self.hosts = prepared.layout.hosts.iter().cloned().zip(prepared.gpus.clone()).collect();
        self.difference = prepared.not_repeatable.first().cloned();
    }

    pub fn note(&mut self, report: AuditReport) {
        let (cause, device, is_lasting) = match report {
            AuditReport::Begun => return self.has_begun = true,
            AuditReport::Unexplained(cause) => (cause, None, true),
            AuditReport::Faulty { instance, gpus, is_lasting, what } => {
                let device = self.device(instance, &gpus);
                let place = device.as_ref().map(|one| format!(", on {one},")).unwrap_or_default();
                (format!("instance {instance}{place} {what}"), device, is_lasting)
            }
        };
        // Hosts that differ give other bits every time, and none of them is faulty for that.
        self.finding.get_or_insert(match self.difference.as_ref().filter(|_| is_lasting) {
            Some(why) => {
                let cause = format!("{cause}. --audit needs hosts that are alike, and {why}");
                Finding { cause, device: None }
            }
            None => Finding { cause, device },
        });
    }

    fn device(&self, instance: Instance, places: &[usize]) -> Option<FaultyDevice> {
        self.hosts.iter().find_map(|(host, all)| {
            let placement = host.instances.iter().find(|one| one.instance == instance)?;
            let seen = host.visible_gpus(placement);
            let names: Vec<_> = places.iter().filter_map(|&place| seen.get(place)).collect();
            let gpus = all.iter().filter(|gpu| names.contains(&&&*gpu.cuda_name));
            let gpus: Vec<_> = gpus.cloned().collect();
            let cores = if gpus.is_empty() { placement.cores.clone() } else { Vec::new() };
            Some(FaultyDevice { host: host.name.clone(), gpus, cores })
        })
    }

    /// Takes an attempt's failure, and whether a restart may follow. A finding replaces that
    /// failure, which is only how the instances have ended, and later attempts avoid its device.
    pub fn conclude(
        &mut self,
        spec: &mut JobSpec,
        (failure, may_restart): (Option<Failure>, bool),
    ) -> (Option<Failure>, bool) {
        let Some(Finding { cause, device }) = self.finding.take() else {
            return (failure, may_restart);
        };
        let mut error = Error::new(cause);
        match failure.map(|failure| failure.error) {
            // Printing might block on a reader that is stuck.
            Some(ending) if ending.cause.is_empty() => return (Some(ending.into()), false),
            Some(ending) if ending.kind != FailureKind::Stopped => error.details = ending.details,
            // Unless the user has ended the job, the instances have stopped after their save.
            Some(_) if may_restart => error.cause += "; the step was repeated, and is saved",
            _ => {}
        }
        let may_restart = may_restart && device.is_some();
        spec.resources.access.faulty.extend(device);
        (Some(error.into()), may_restart)
    }
}
