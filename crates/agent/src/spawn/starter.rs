//! Starts one of the assignment's instances, at first or in the place of one that has died.

use std::io;
use std::sync::Arc;

use podrun_console::Error;
use podrun_layout::Placement;
use podrun_log::debug;
use podrun_protocol::{AgentEvent, Assignment, HEARTBEAT, OutputSource};

use super::{Spawner, environment, not_started};
use crate::debugger::Debuggers;
use crate::mpi::detection::MpiDetector;
use crate::python::PythonHooks;
use crate::supervise::Agent;

pub(crate) struct Starter {
    pub assignment: Assignment,
    pub spawner: Spawner,
    /// `None` in a job of one instance, whose debugger reads stdin.
    pub debuggers: Option<Debuggers>,
    pub hooks: Option<Arc<PythonHooks>>,
}

impl Agent<'_> {
    /// The inner error is why the program cannot be started.
    pub fn start_instance(&mut self, planned: &Placement) -> io::Result<Result<(), Error>> {
        let Self { instances, pipes, cgroups, mpi, mpi_detector, starter, .. } = self;
        let Starter { assignment, spawner, debuggers, hooks } = starter;
        let (instance, mpi) = (planned.instance, mpi.as_ref());
        let address = instances.rendezvous.address();
        let (placement, directory) =
            &mpi.map_or_else(|| (planned.clone(), None), |mpi| mpi.place(planned, &assignment.mpi));
        let mut variables = mpi.map(|mpi| mpi.variables(instance, assignment)).unwrap_or_default();
        variables.extend(mpi_detector.as_ref().map(MpiDetector::variable));
        variables
            .extend(debuggers.iter().map(|it| (Debuggers::VARIABLE.into(), (&it.socket).into())));
        variables.extend(environment::variables(assignment, placement, address, hooks.as_deref()));
        let cgroup = cgroups.as_ref().map(|all| all.procs_file(instance)).transpose()?;
        let (pid, outputs) = match spawner.start(placement, variables, directory, cgroup) {
            Ok(started) => started,
            Err(error) => return Ok(Err(not_started(&assignment.program, &error))),
        };
        debug!("started instance {instance} as process {pid}, on cores {:?}", placement.cores);
        instances.running.insert(pid, instance);
        instances.rendezvous.supervise(instance, pid);
        self.sampler.iter().for_each(|sampler| sampler.watch(instance, pid.as_raw_pid()));
        let mut sources = OutputSource::both(instance).into_iter().zip(outputs);
        sources.try_for_each(|(source, pipe)| pipes.add(source, pipe)).map(Ok)
    }

    /// Returns once all that were started run their program.
    pub fn await_execs(&mut self) -> io::Result<Result<(), Error>> {
        let Starter { assignment, spawner, .. } = &mut self.starter;
        loop {
            match spawner.have_all_execed(HEARTBEAT) {
                Ok(true) => return spawner.renew().map(Ok),
                Ok(false) => self.link.send(&AgentEvent::Alive)?,
                Err(error) => return Ok(Err(not_started(&assignment.program, &error))),
            }
        }
    }
}
