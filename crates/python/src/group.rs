//! The collectives, as Python calls them.

use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use podrun::internal::strings;
use podrun::{Instance, Op};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::{Array, ElementKind, with_type};
use crate::error::PeerLostError;
use crate::{objects, shared, waiting};

type Members = Arc<dyn Deref<Target = podrun::Group> + Send + Sync>;

/// The program's own collective calls, and the barriers among them.
static OWN_CALLS: AtomicU64 = AtomicU64::new(0);
static OWN_BARRIERS: AtomicU64 = AtomicU64::new(0);
/// Whether this is a replacement that has not joined the others yet.
static IS_ABSENT: AtomicBool = AtomicBool::new(false);

pub fn set_is_absent(is_absent: bool) {
    IS_ABSENT.store(is_absent, Relaxed);
}

/// Returns the `data` of instance `root`.
#[pyfunction]
pub fn broadcast_bytes(py: Python<'_>, group: &Group, data: &[u8], root: i64) -> PyResult<Vec<u8>> {
    let root = instance(root)?;
    let own = if root == group.instance() { data } else { &[] };
    group.call(py, |members| strings::broadcast(members, own, root))
}

#[pyfunction]
pub fn all_gather_bytes(py: Python<'_>, group: &Group, data: &[u8]) -> PyResult<Vec<Vec<u8>>> {
    group.call(py, |members| strings::all_gather(members, data, group.instance()))
}

/// How many barriers the program has made itself, and how many other calls.
#[pyfunction]
pub fn own_calls() -> (u64, u64) {
    let barriers = OWN_BARRIERS.load(Relaxed);
    (barriers, OWN_CALLS.load(Relaxed).saturating_sub(barriers))
}

/// Instances that make collective calls together: the same calls, in the same order.
#[pyclass(frozen, subclass, module = "podrun")]
pub struct Group {
    /// With this instance's number among them.
    members: Mutex<(Members, Instance)>,
    is_of_program: bool,
    pub timeout: Option<Duration>,
}

impl Group {
    pub fn new(members: Members, instance: Instance, is_of_program: bool) -> Self {
        Self { members: Mutex::new((members, instance)), is_of_program, timeout: None }
    }

    pub fn replace(&self, members: Members, instance: Instance) -> Self {
        let (members, instance) = std::mem::replace(&mut *self.lock(), (members, instance));
        Self::new(members, instance, self.is_of_program)
    }

    fn for_call(&self) -> PyResult<Members> {
        if self.is_of_program {
            // Calls come one at a time, and an atomic addition would slow the smallest down.
            OWN_CALLS.store(OWN_CALLS.load(Relaxed) + 1, Relaxed);
            if IS_ABSENT.load(Relaxed) {
                return Err(PeerLostError::new_err(
                    "this process replaces one that has died, and the others are past this call",
                ));
            }
        }
        Ok(self.present())
    }

    fn present(&self) -> Members {
        Arc::clone(&self.lock().0)
    }

    fn instance(&self) -> Instance {
        self.lock().1
    }

    pub fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&podrun::Group) -> podrun::Result<T> + Send,
    ) -> PyResult<T> {
        let members = self.for_call()?;
        waiting::before_collective(py, members.members().len())?;
        waiting::in_turn(py, self.timeout, || call(&members))
    }

    /// Like `call`, for what is no collective, and so does not wait for those in the background.
    pub fn call_out_of_turn<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&podrun::Group) -> podrun::Result<T> + Send,
    ) -> PyResult<T> {
        let members = self.for_call()?;
        waiting::out_of_turn(py, self.timeout, || call(&members))
    }

    fn lock(&self) -> MutexGuard<'_, (Members, Instance)> {
        self.members.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn child(&self, group: podrun::Group) -> Self {
        Self::new(Arc::new(Box::new(group)), self.instance(), self.is_of_program)
    }
}

#[pymethods]
impl Group {
    /// The members' instance numbers, in ascending order.
    #[getter]
    fn members(&self) -> Vec<usize> {
        self.present().members().iter().map(|member| member.0).collect()
    }

    /// Returns once every member has called it.
    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        if self.is_of_program {
            // The others have passed it long ago.
            if IS_ABSENT.load(Relaxed) {
                return Ok(());
            }
            OWN_BARRIERS.store(OWN_BARRIERS.load(Relaxed) + 1, Relaxed);
        }
        self.call(py, podrun::Group::barrier)
    }

    /// Combines all members' arrays in place, by "sum", "mean", "min" or "max". Returns `array`.
    #[pyo3(signature = (array, op = "sum"))]
    fn all_reduce<'py>(&self, array: Bound<'py, PyAny>, op: &str) -> PyResult<Bound<'py, PyAny>> {
        let mut data = Array::writable(&array)?;
        let op = operation(op, data.kind)?;
        self.call(array.py(), |group| {
            with_type!(data.scalar, T => data.update(|values| group.all_reduce::<T>(values, op)))
        })?;
        Ok(array)
    }

    /// Fills `array` with that of instance `root`, and returns it.
    #[pyo3(signature = (array, root = 0))]
    fn broadcast<'py>(&self, array: Bound<'py, PyAny>, root: i64) -> PyResult<Bound<'py, PyAny>> {
        let (mut data, root) = (Array::writable(&array)?, instance(root)?);
        self.call(array.py(), |group| {
            with_type!(data.scalar, T => data.update(|values| group.broadcast::<T>(values, root)))
        })?;
        Ok(array)
    }

    /// Returns a new array, whose first axis runs over the members' arrays.
    fn all_gather<'py>(&self, array: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, input) = (array.py(), Array::readable(array)?);
        let shape: Vec<_> =
            [self.present().members().len()].into_iter().chain(input.shape()).collect();
        let shape = PyTuple::new(py, shape)?;
        let gathered = match array.getattr_opt(intern!(py, "new_empty"))? {
            Some(new_tensor) => new_tensor.call1((shape,))?,
            None => py.import("numpy")?.call_method1("empty", (shape, input.numpy_type()))?,
        };
        let mut output = Array::writable(&gathered)?;
        self.call(py, |group| {
            with_type!(input.scalar, T => {
                output.update(|all| group.all_gather::<T>(&input.values(), all))
            })
        })?;
        Ok(gathered)
    }

    /// Returns the `value` of instance `root`, which travels pickled.
    #[pyo3(signature = (value, root = 0))]
    fn broadcast_object<'py>(
        &self,
        value: Bound<'py, PyAny>,
        root: i64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, root) = (value.py(), instance(root)?);
        let pickled = (root == self.instance()).then(|| objects::pickle(&value)).transpose()?;
        let own = pickled.as_ref().map_or(&[][..], |bytes| bytes.as_bytes());
        let bytes = self.call(py, |group| strings::broadcast(group, own, root))?;
        if root == self.instance() { Ok(value) } else { objects::unpickle(py, &bytes) }
    }

    /// Returns a list of the members' values, which travel pickled.
    fn all_gather_object<'py>(
        &self,
        value: &Bound<'py, PyAny>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (py, pickled) = (value.py(), objects::pickle(value)?);
        let own = pickled.as_bytes();
        all_gather_bytes(py, self, own)?.iter().map(|bytes| objects::unpickle(py, bytes)).collect()
    }

    /// Returns NumPy zeros in shared memory, where `all_reduce` needs no copy. All members call it.
    #[pyo3(signature = (shape, dtype = None))]
    fn shared_zeros<'py>(
        &self,
        shape: &Bound<'py, PyAny>,
        dtype: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        shared::zeros(|len| self.call(shape.py(), |group| group.shared_buffer(len)), shape, dtype)
    }

    /// Makes a group of `instances`. All members call this; those who are left out get None.
    fn subgroup(&self, instances: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let chosen = numbers(instances)?;
        let group = self.call(instances.py(), |group| group.subgroup(&chosen))?;
        Ok(group.map(|group| self.child(group)))
    }

    fn __repr__(&self) -> String {
        format!("<podrun.Group of {}>", podrun_layout::ranges::named("instance", &self.members()))
    }
}

/// Like `subgroup`, but only `instances` call it. Its calls fail after `timeout`.
#[pyfunction]
#[pyo3(signature = (parent, instances, timeout = None))]
pub fn subset(
    parent: &Group,
    instances: &Bound<'_, PyAny>,
    timeout: Option<Duration>,
) -> PyResult<Option<Group>> {
    let chosen = numbers(instances)?;
    // A group of all can be made again after a death, so it does not count as the program's call.
    let is_of_program = parent.is_of_program && chosen != parent.present().members();
    let caller = Group::new(parent.present(), parent.instance(), is_of_program);
    let group = caller.call(instances.py(), |group| podrun_collective::subset(group, &chosen))?;
    Ok(group.map(|group| Group { timeout, ..parent.child(group) }))
}

/// The same group, but its calls fail after `timeout`.
#[pyfunction]
pub fn with_timeout(group: &Group, timeout: Duration) -> Group {
    let same = Group::new(group.present(), group.instance(), group.is_of_program);
    Group { timeout: Some(timeout), ..same }
}

/// Like `all_reduce`, but only this member's block of `array` gets the result.
#[pyfunction]
pub fn reduce_scatter(group: &Group, array: &Bound<'_, PyAny>, op: &str) -> PyResult<()> {
    let mut data = Array::writable(array)?;
    let op = operation(op, data.kind)?;
    group.call(array.py(), |group| {
        with_type!(data.scalar, T => data.update(|values| group.reduce_scatter::<T>(values, op).map(drop)))
    })
}

/// Whether a background thread may make this instance's calls. Only MPI may forbid that.
#[pyfunction]
pub fn allows_threads(py: Python<'_>, group: &Group) -> bool {
    let members = group.present();
    py.detach(|| podrun_collective::allows_threads(&members))
}

/// Redirects the calls of `group` to the members of `to`. Returns a group of its previous members.
#[pyfunction]
pub fn narrow(group: &Group, to: &Group) -> Group {
    group.replace(to.present(), group.instance())
}

pub fn instance(number: i64) -> PyResult<Instance> {
    let negative =
        |_| PyValueError::new_err(format!("there is no instance {number}; count from 0"));
    usize::try_from(number).map(Instance).map_err(negative)
}

fn numbers(instances: &Bound<'_, PyAny>) -> PyResult<Vec<Instance>> {
    instances.try_iter()?.map(|number| instance(number?.extract()?)).collect()
}

fn operation(name: &str, kind: ElementKind) -> PyResult<Op> {
    let op = match name {
        "sum" => Op::Sum,
        "mean" => Op::Mean,
        "min" => Op::Min,
        "max" => Op::Max,
        _ => {
            let why = format!(r#"there is no op {name:?}; give "sum", "mean", "min" or "max""#);
            return Err(PyValueError::new_err(why));
        }
    };
    match (kind, op) {
        (ElementKind::Bool, Op::Sum | Op::Mean) => Err(PyTypeError::new_err(format!(
            r#"bools have no {name}; convert them to numbers, or give op="max" (any) or "min" (all)"#
        ))),
        (ElementKind::Complex, Op::Min | Op::Max) => Err(PyTypeError::new_err(format!(
            "complex numbers have no {name}; reduce their parts or magnitudes"
        ))),
        _ => Ok(op),
    }
}
