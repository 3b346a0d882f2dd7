//! Checkpoints, whose state Python hands in as JSON and as named strings of bytes.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use podrun::internal::{Tensor, after_prepared_step, load, saved_steps, tensors_of};
use podrun::{CheckpointOptions, Error, Every, State};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::array::Array;
use crate::error::exception;
use crate::job::Job;
use crate::waiting;

const VALUE: &str = "python";

/// Each tensor's name, type, shape and bytes.
type Tensors<Bytes> = Vec<(String, String, Vec<usize>, Bytes)>;
type Snapshot<Bytes> = (String, Tensors<Bytes>);

/// Locked only without the GIL.
#[pyclass(frozen, module = "podrun._native")]
pub struct Checkpoints(Mutex<Option<podrun::Checkpoints>>);

enum Failure {
    Ours(Error),
    Python(PyErr),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Ours(error)
    }
}

#[pymethods]
impl Checkpoints {
    /// `every` is a time, or steps as a fraction. Also returns the newest state.
    #[staticmethod]
    fn open<'py>(
        job: &Job,
        directory: PathBuf,
        start_from: Option<PathBuf>,
        every: &Bound<'py, PyAny>,
        keep: usize,
        is_on_all_instances: bool,
        settings: HashMap<String, String>,
    ) -> PyResult<(Self, Option<Snapshot<Bound<'py, PyByteArray>>>)> {
        let (py, time) = (every.py(), every.extract::<Duration>().map(Every::Time));
        let in_steps = |(steps, saves)| Every::Fraction { steps, saves };
        let every = time.or_else(|_| every.extract().map(in_steps))?;
        let options = CheckpointOptions::default().catch_signals(false).every(every).keep(keep);
        let options = start_from.into_iter().fold(options, CheckpointOptions::start_from);
        let options = options.on_all_instances(is_on_all_instances);
        let options = settings.iter().fold(options, |all, (name, value)| all.setting(name, value));
        let open = || podrun::Checkpoints::open(&job.0, directory, options);
        let (checkpoints, state) = waiting::collective(py, None, open)?;
        let snapshot = state.map(|state| to_python(py, state)).transpose().map_err(exception)?;
        Ok((Self(Mutex::new(Some(checkpoints))), snapshot))
    }

    #[staticmethod]
    fn steps(py: Python<'_>, job: &Job, directory: PathBuf) -> PyResult<Vec<u64>> {
        waiting::collective(py, None, || saved_steps(&job.0, &directory))
    }

    #[staticmethod]
    fn load<'py>(
        py: Python<'py>,
        job: &Job,
        directory: PathBuf,
        step: Option<u64>,
    ) -> PyResult<Option<(u64, Snapshot<Bound<'py, PyByteArray>>)>> {
        let found = waiting::collective(py, None, || load(&job.0, &directory, step))?;
        found.map(|(step, state)| Ok((step, to_python(py, state)?))).transpose().map_err(exception)
    }

    fn step(&self, py: Python<'_>) -> PyResult<u64> {
        self.with(py, |checkpoints| Ok(checkpoints.step()))
    }

    fn after_step(&self, py: Python<'_>, prepare: Py<PyAny>, snapshot: Py<PyAny>) -> PyResult<()> {
        let prepare = || Python::attach(|py| prepare.call0(py).map(drop)).map_err(Failure::Python);
        self.with(py, |open| after_prepared_step(open, prepare, || from_python(&snapshot)))
    }

    fn save(&self, py: Python<'_>, snapshot: Py<PyAny>) -> PyResult<()> {
        self.with(py, |checkpoints| checkpoints.save(|| from_python(&snapshot)))
    }

    /// Waits for the last write, and gives up the directory. No collective call.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let take = || self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        py.detach(|| take().map_or(Ok(()), |mut open| open.wait())).map_err(exception)
    }
}

impl Checkpoints {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut podrun::Checkpoints) -> Result<T, Failure> + Send,
    ) -> PyResult<T> {
        let closed = || Error::InvalidArgument("these checkpoints have been closed".into());
        waiting::collective(py, None, || {
            let mut open = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            match call(open.as_mut().ok_or_else(closed)?) {
                Ok(value) => Ok(Ok(value)),
                Err(Failure::Python(error)) => Ok(Err(error)),
                Err(Failure::Ours(error)) => Err(error),
            }
        })?
    }
}

fn from_python(snapshot: &Py<PyAny>) -> Result<State, Failure> {
    let mut state = State::new();
    let json = Python::attach(|py| {
        let (json, tensors): Snapshot<Bound<'_, PyAny>> = snapshot.bind(py).call0()?.extract()?;
        for (name, dtype, shape, bytes) in tensors {
            let bytes = Array::readable(&bytes)?.values::<u8>().into_owned();
            tensors_of(&mut state).insert(name, Tensor { dtype, shape, bytes });
        }
        PyResult::Ok(json)
    });
    let value: serde_json::Value = serde_json::from_str(&json.map_err(Failure::Python)?)
        .map_err(|error| Error::InvalidArgument(format!("cannot save the state: {error}")))?;
    state.set_value(VALUE, value)?;
    Ok(state)
}

fn to_python(py: Python<'_>, mut state: State) -> podrun::Result<Snapshot<Bound<'_, PyByteArray>>> {
    let json = state.value::<serde_json::Value>(VALUE)?.to_string();
    let tensors = std::mem::take(tensors_of(&mut state)).into_iter();
    let each =
        tensors.map(|(name, one)| (name, one.dtype, one.shape, PyByteArray::new(py, &one.bytes)));
    Ok((json, each.collect()))
}
