//! Checkpoints, whose state Python passes as JSON and as named byte strings.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use podrun::internal::{Form, Snapshot, load, saved_steps};
use podrun::{CheckpointOptions, Error, Every, State};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::exception;
use crate::job::Job;
use crate::waiting;

const VALUE: &str = "python";

/// `podrun._values.encoding.Stored`.
#[derive(FromPyObject)]
struct Stored<'py> {
    name: String,
    dtype: String,
    shape: Vec<usize>,
    num_bytes: usize,
    slice_start: Option<u64>,
    tied_to: Option<String>,
    /// Returns the bytes. So only one tensor at a time is copied from a GPU.
    read: Bound<'py, PyAny>,
}

/// `podrun._saving.checkpoints._Options`.
#[derive(FromPyObject)]
struct Options<'py> {
    start_from: Option<PathBuf>,
    /// A time, or steps as a fraction.
    every: Bound<'py, PyAny>,
    keep: usize,
    is_on_all_instances: bool,
    settings: HashMap<String, String>,
}

impl Options<'_> {
    fn parsed(self) -> PyResult<CheckpointOptions> {
        let Self { start_from, every, keep, is_on_all_instances, settings } = self;
        let in_steps = |(steps, saves)| Every::Fraction { steps, saves };
        let time = every.extract::<Duration>().map(Every::Time);
        let every = time.or_else(|_| every.extract().map(in_steps))?;
        let options = CheckpointOptions::default().catch_signals(false).every(every).keep(keep);
        let options = start_from.into_iter().fold(options, CheckpointOptions::start_from);
        let options = options.on_all_instances(is_on_all_instances);
        Ok(settings.iter().fold(options, |all, (name, value)| all.setting(name, value)))
    }
}

/// A whole checkpoint, whose tensors stay on the disk until they are read.
#[pyclass(frozen, module = "podrun._native")]
pub struct Saved(podrun::internal::Saved);

#[pymethods]
impl Saved {
    #[getter]
    fn text(&self) -> PyResult<String> {
        self.0.value::<serde_json::Value>(VALUE).map(|value| value.to_string()).map_err(exception)
    }

    /// Fills `out` with a tensor's bytes from `offset` on. A collective call.
    fn read(&self, name: &str, offset: usize, out: &Bound<'_, PyAny>) -> PyResult<()> {
        fill(out, |out| self.0.read(name, offset, out))
    }

    /// Like `read`, but each instance gives an offset and a length of its own.
    fn read_own(&self, name: &str, offset: usize, out: &Bound<'_, PyAny>) -> PyResult<()> {
        fill(out, |out| self.0.read_own(name, offset, out))
    }
}

fn fill(
    out: &Bound<'_, PyAny>,
    read: impl FnOnce(&mut [u8]) -> podrun::Result<()> + Send,
) -> PyResult<()> {
    let mut array = Array::writable(out)?;
    if array.numpy_type() != "uint8" {
        return Err(PyTypeError::new_err("a tensor is read into an array of uint8"));
    }
    waiting::collective(out.py(), None, || array.update(read))
}

/// A job's checkpoints. The mutex is locked only without the GIL, which its holder may need.
#[pyclass(frozen, module = "podrun._native")]
pub struct Checkpoints(Mutex<Option<podrun::Checkpoints>>);

enum CallError {
    Ours(Error),
    Python(PyErr),
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        Self::Ours(error)
    }
}

#[pymethods]
impl Checkpoints {
    /// Also returns the newest checkpoint.
    #[staticmethod]
    fn open(
        py: Python<'_>,
        job: &Job,
        directory: PathBuf,
        options: Options<'_>,
    ) -> PyResult<(Self, Option<Saved>)> {
        let options = options.parsed()?;
        let open = || podrun::Checkpoints::open_saved(&job.now(), &directory, &options);
        let (checkpoints, saved) = waiting::collective(py, None, open)?;
        Ok((Self(Mutex::new(Some(checkpoints))), saved.map(Saved)))
    }

    /// For a replacement, which has the state after `step` from a peer.
    #[staticmethod]
    fn of_replacement(
        job: &Job,
        directory: PathBuf,
        options: Options<'_>,
        step: u64,
    ) -> PyResult<Self> {
        let open =
            podrun::Checkpoints::of_replacement(&job.now(), &directory, &options.parsed()?, step);
        Ok(Self(Mutex::new(Some(open.map_err(exception)?))))
    }

    fn move_to(&self, py: Python<'_>, job: &Job) {
        py.detach(|| self.lock().iter_mut().for_each(|open| open.move_to(&job.now())));
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |checkpoints| Ok(checkpoints.flush()?))
    }

    #[staticmethod]
    fn steps(py: Python<'_>, job: &Job, directory: PathBuf) -> PyResult<Vec<u64>> {
        waiting::collective(py, None, || saved_steps(&job.now(), &directory))
    }

    #[staticmethod]
    fn load(
        py: Python<'_>,
        job: &Job,
        directory: PathBuf,
        step: Option<u64>,
    ) -> PyResult<Option<(u64, Saved)>> {
        let found = waiting::collective(py, None, || load(&job.now(), &directory, step))?;
        Ok(found.map(|saved| (saved.step(), Saved(saved))))
    }

    fn step(&self, py: Python<'_>) -> PyResult<u64> {
        self.with(py, |checkpoints| Ok(checkpoints.step()))
    }

    fn count_step(&self, py: Python<'_>, mut votes: Vec<i64>) -> PyResult<(bool, Vec<i64>)> {
        self.with(py, |checkpoints| Ok((checkpoints.count_step(&mut votes)?, votes)))
    }

    fn is_due_next(&self, py: Python<'_>) -> bool {
        py.detach(|| self.lock().as_ref().is_some_and(podrun::Checkpoints::is_due_next))
    }

    fn is_stopping(&self, py: Python<'_>) -> bool {
        py.detach(|| self.lock().as_ref().is_some_and(podrun::Checkpoints::is_stopping))
    }

    fn write(
        &self,
        py: Python<'_>,
        snapshot: Py<PyAny>,
        is_sharded: bool,
        is_temporary: bool,
    ) -> PyResult<()> {
        self.with(py, |checkpoints| {
            checkpoints.set_sharded(is_sharded);
            checkpoints.write(is_temporary, || from_python(&snapshot))
        })
    }

    fn save(&self, py: Python<'_>, snapshot: Py<PyAny>, is_sharded: bool) -> PyResult<()> {
        self.with(py, |checkpoints| {
            checkpoints.set_sharded(is_sharded);
            checkpoints.save(|| from_python(&snapshot))
        })
    }

    fn copy_to_peer(&self, py: Python<'_>, snapshot: Py<PyAny>) -> PyResult<()> {
        self.with(py, |checkpoints| Ok(checkpoints.copy_to_peer(from_python(&snapshot)?)?))
    }

    fn save_peer_copies(&self, py: Python<'_>, error: &str) -> PyResult<bool> {
        // This makes no call in the failed group, as `with` would.
        waiting::wait(py, || Ok(self.lock().as_mut().is_some_and(|it| it.save_peer_copies(error))))
    }

    /// Waits for the last write, and gives up the directory. No collective call.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let take = || self.lock().take();
        py.detach(|| take().map_or(Ok(()), |mut open| open.wait())).map_err(exception)
    }
}

impl Checkpoints {
    fn lock(&self) -> MutexGuard<'_, Option<podrun::Checkpoints>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut podrun::Checkpoints) -> Result<T, CallError> + Send,
    ) -> PyResult<T> {
        let closed = || Error::InvalidArgument("these checkpoints have been closed".into());
        waiting::collective(py, None, || {
            let mut open = self.lock();
            match call(open.as_mut().ok_or_else(closed)?) {
                Ok(value) => Ok(Ok(value)),
                Err(CallError::Python(error)) => Ok(Err(error)),
                Err(CallError::Ours(error)) => Err(error),
            }
        })?
    }
}

fn from_python(snapshot: &Py<PyAny>) -> Result<State, CallError> {
    let copied = Python::attach(|py| {
        let (json, tensors): (String, Vec<Stored<'_>>) = snapshot.bind(py).call0()?.extract()?;
        let bytes =
            tensors.iter().filter(|one| one.tied_to.is_none()).map(|one| one.num_bytes).sum();
        let mut copy = Snapshot::new(bytes).map_err(exception)?;
        for Stored { name, dtype, shape, slice_start, tied_to, read, .. } in tensors {
            if let Some(original) = tied_to {
                copy.tie(name, original);
                continue;
            }
            let array = Array::readable(&read.call0()?)?;
            copy.add(Form { name, dtype, shape, slice_start }, &array.values())
                .map_err(exception)?;
        }
        PyResult::Ok((json, copy.into_state()))
    });
    let (json, mut state) = copied.map_err(CallError::Python)?;
    let value: serde_json::Value = serde_json::from_str(&json)
        .map_err(|error| Error::InvalidArgument(format!("cannot save the state: {error}")))?;
    state.set_value(VALUE, value)?;
    Ok(state)
}
