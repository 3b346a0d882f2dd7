//! Sums that do not depend on who added what.

use pyo3::prelude::*;

use crate::group::Group;

/// Sums that are kept without rounding.
#[pyclass(frozen, module = "podrun._native")]
pub struct Metrics(podrun::internal::Metrics);

#[pymethods]
impl Metrics {
    #[new]
    fn new(len: usize) -> Self {
        Self(podrun::internal::Metrics::new(len))
    }

    fn add(&self, values: Vec<f64>) {
        self.0.add(&values);
    }

    /// The sums over all members. A collective call.
    fn totals(&self, py: Python<'_>, group: &Group) -> PyResult<Vec<f64>> {
        group.call(py, |group| self.0.totals(group))
    }
}
