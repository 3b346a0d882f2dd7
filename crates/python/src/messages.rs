//! Sends and receives, as the `torch.distributed` back end calls them.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;

use crate::array::{Contiguous, with_type};
use crate::group::{Group, instance};
use crate::job::Job;
use crate::waiting;

/// Sends and receives all messages of this instance, which has one.
#[pyclass(frozen, module = "podrun._native")]
pub struct Messenger(Arc<podrun_collective::Messenger>);

/// A send or a receive, which keeps its array until it is over.
#[pyclass(frozen, module = "podrun._native")]
pub struct Transfer {
    transfer: podrun_collective::Transfer,
    /// That of its group, after which a wait fails the job.
    timeout: Option<Duration>,
}

#[pymethods]
impl Messenger {
    #[new]
    fn new(py: Python<'_>, job: &Job) -> PyResult<Self> {
        waiting::out_of_turn(py, None, || podrun::internal::messenger(&job.now())).map(Self)
    }

    fn send(
        &self,
        group: &Group,
        array: &Bound<'_, PyAny>,
        to: i64,
        tag: i64,
    ) -> PyResult<Transfer> {
        let (data, address) = (Contiguous::new(array)?, (instance(to)?, tag));
        let transfer = group.call_out_of_turn(
            array.py(),
            |group| with_type!(data.scalar(), T => self.0.send::<T>(group, address, data)),
        )?;
        Ok(Transfer { transfer, timeout: group.timeout })
    }

    /// Without `sender`, any other member may send.
    fn receive(
        &self,
        group: &Group,
        array: &Bound<'_, PyAny>,
        sender: Option<i64>,
        tag: i64,
    ) -> PyResult<Transfer> {
        let (data, address) = (Contiguous::new(array)?, (sender.map(instance).transpose()?, tag));
        let transfer = group.call_out_of_turn(
            array.py(),
            |group| with_type!(data.scalar(), T => self.0.receive::<T>(group, address, data)),
        )?;
        Ok(Transfer { transfer, timeout: group.timeout })
    }

    /// Gives the open sends up to `grace` to leave, and then stops the thread that moves messages.
    fn close(&self, py: Python<'_>, grace: Duration) {
        py.detach(|| self.0.close(grace));
    }
}

#[pymethods]
impl Transfer {
    fn is_over(&self, py: Python<'_>) -> PyResult<bool> {
        waiting::check_not_forked()?;
        Ok(py.detach(|| self.transfer.is_over()))
    }

    /// Returns the peer, or None if the transfer still goes on after `limit`.
    fn wait(&self, py: Python<'_>, limit: Option<Duration>) -> PyResult<Option<usize>> {
        let peer = waiting::out_of_turn(py, self.timeout, || self.transfer.wait(limit))?;
        Ok(peer.map(|peer| peer.0))
    }
}
