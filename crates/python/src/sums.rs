//! Gradient sums in shared memory, for replicas that are Python threads.
//!
//! In Rust a step borrows its sums, and a Python object cannot borrow. So one object holds both.

use std::ops::Div;
use std::sync::{PoisonError, RwLock};

use podrun::{Error, Float, Result, Step, Sums};
use podrun_collective::{divide, gradient_sums};
use pyo3::prelude::*;
use self_cell::{MutBorrow, self_cell};

use crate::array::{Array, Scalar};
use crate::error::exception;
use crate::job::Job;
use crate::schedule::Schedule;
use crate::waiting;

trait Gradient: Float + Div<Output = Self> {
    const SCALAR: Scalar;

    fn rounded(value: f64) -> Self;
}

impl Gradient for f32 {
    const SCALAR: Scalar = Scalar::F32;

    fn rounded(value: f64) -> Self {
        value as f32
    }
}

impl Gradient for f64 {
    const SCALAR: Scalar = Scalar::F64;

    fn rounded(value: f64) -> Self {
        value
    }
}

/// A `GradientReducer` of either type.
trait AnySums: Send + Sync {
    fn begin(&mut self, num_micro_batches: usize) -> Result<BoxedStep<'_>>;
}

impl<T: Gradient> AnySums for podrun_collective::GradientReducer<T> {
    fn begin(&mut self, num_micro_batches: usize) -> Result<BoxedStep<'_>> {
        Ok(Box::new(StepPhases { open: Some(self.begin(num_micro_batches)?), finished: None }))
    }
}

trait AnyStep: Send + Sync {
    fn contribute(&self, micro_batch: usize, gradients: &[(usize, Option<Array>)]) -> Result<()>;
    fn finish(&mut self) -> Result<()>;
    fn divide(&self, parameter: usize, divisor: f64, output: &mut Array) -> Result<()>;
}

type BoxedStep<'a> = Box<dyn AnyStep + 'a>;

struct StepPhases<'a, T: Gradient> {
    open: Option<Step<'a, T>>,
    finished: Option<Sums<'a, T>>,
}

impl<T: Gradient> AnyStep for StepPhases<'_, T> {
    fn contribute(&self, micro_batch: usize, gradients: &[(usize, Option<Array>)]) -> Result<()> {
        let step = self.open.as_ref().ok_or_else(out_of_order)?;
        gradients.iter().try_for_each(|(parameter, gradient)| {
            gradient.iter().try_for_each(check_type::<T>)?;
            let values = gradient.as_ref().map(Array::values);
            step.contribute(micro_batch, *parameter, values.as_deref())
        })
    }

    fn finish(&mut self) -> Result<()> {
        self.finished = Some(self.open.take().ok_or_else(out_of_order)?.finish()?);
        Ok(())
    }

    fn divide(&self, parameter: usize, divisor: f64, output: &mut Array) -> Result<()> {
        check_type::<T>(output)?;
        let (sums, divisor) =
            (self.finished.as_ref().ok_or_else(out_of_order)?, T::rounded(divisor));
        output.update(|all| divide(sums, parameter, divisor, all)).ok_or_else(out_of_order)
    }
}

fn check_type<T: Gradient>(array: &Array) -> Result<()> {
    let wrong = || Error::InvalidArgument("a gradient is not of the type of its sums".into());
    (array.scalar == T::SCALAR).then_some(()).ok_or_else(wrong)
}

fn out_of_order() -> Error {
    Error::InvalidArgument("steps of one model overlap; make one after the other".into())
}

self_cell!(
    struct InStep {
        owner: MutBorrow<Box<dyn AnySums>>,
        #[not_covariant]
        dependent: BoxedStep,
    }
);

#[derive(Default)]
struct SumsState {
    idle: Option<Box<dyn AnySums>>,
    in_step: Option<InStep>,
}

/// The buffers of one model. A step is `begin`, `contribute`, `finish`, `divide` and `end`.
#[pyclass(frozen, module = "podrun._native")]
pub struct GradientSums {
    /// This is locked only without the GIL, since a wait takes the GIL to run signal handlers.
    state: RwLock<SumsState>,
}

impl GradientSums {
    fn in_step(&self, work: impl FnOnce(&dyn AnyStep) -> Result<()>) -> Result<()> {
        let state = self.state.read().unwrap_or_else(PoisonError::into_inner);
        state.in_step.as_ref().ok_or_else(out_of_order)?.with_dependent(|_, step| work(&**step))
    }

    fn change<R>(&self, work: impl FnOnce(&mut SumsState) -> R) -> R {
        work(&mut self.state.write().unwrap_or_else(PoisonError::into_inner))
    }
}

#[pymethods]
impl GradientSums {
    /// Sets up the sums. A collective call.
    #[new]
    #[pyo3(signature = (job, lens, longest, is_double, usual_slots = None))]
    fn new(
        py: Python<'_>,
        job: &Job,
        lens: Vec<usize>,
        longest: &Schedule,
        is_double: bool,
        usual_slots: Option<usize>,
    ) -> PyResult<Self> {
        let &Schedule { schedule, shape, .. } = longest;
        let sums = waiting::collective(py, None, || -> Result<Box<dyn AnySums>> {
            Ok(match is_double {
                true => {
                    Box::new(gradient_sums::<f64>(&job.now(), shape, &lens, schedule, usual_slots)?)
                }
                false => {
                    Box::new(gradient_sums::<f32>(&job.now(), shape, &lens, schedule, usual_slots)?)
                }
            })
        })?;
        let state = RwLock::new(SumsState { idle: Some(sums), in_step: None });
        Ok(Self { state })
    }

    fn begin(&self, py: Python<'_>, num_micro_batches: usize) -> PyResult<()> {
        let begin = |state: &mut SumsState| {
            let sums = MutBorrow::new(state.idle.take().ok_or_else(out_of_order)?);
            let step =
                InStep::try_new_or_recover(sums, |sums| sums.borrow_mut().begin(num_micro_batches));
            step.map(|step| state.in_step = Some(step)).map_err(|(sums, error)| {
                state.idle = Some(sums.into_inner());
                error
            })
        };
        waiting::collective(py, None, || self.change(begin))
    }

    /// Submits gradients of one micro-batch, each with its parameter. Replicas may call it at once.
    fn contribute(
        &self,
        py: Python<'_>,
        micro_batch: usize,
        gradients: Vec<(usize, Option<Bound<'_, PyAny>>)>,
    ) -> PyResult<()> {
        let arrays = gradients.iter().map(|(parameter, one)| {
            Ok((*parameter, one.as_ref().map(Array::readable).transpose()?))
        });
        let arrays = arrays.collect::<PyResult<Vec<_>>>()?;
        py.detach(|| self.in_step(|step| step.contribute(micro_batch, &arrays))).map_err(exception)
    }

    /// Waits for all instances.
    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        let finish = |state: &mut SumsState| {
            let step = state.in_step.as_mut().ok_or_else(out_of_order)?;
            step.with_dependent_mut(|_, step| step.finish())
        };
        waiting::in_turn(py, None, || self.change(finish))
    }

    /// Fills `output` with a parameter's sum, divided by `divisor`.
    fn divide(&self, parameter: usize, divisor: f64, output: &Bound<'_, PyAny>) -> PyResult<()> {
        let mut array = Array::writable(output)?;
        let divide = || self.in_step(|step| step.divide(parameter, divisor, &mut array));
        output.py().detach(divide).map_err(exception)
    }

    /// Closes the step. If it was not finished, that fails the other instances.
    fn end(&self, py: Python<'_>) {
        py.detach(|| {
            self.change(|state| {
                if let Some(step) = state.in_step.take() {
                    state.idle = Some(step.into_owner().into_inner());
                }
            });
        });
    }
}
