//! The native `Snapshot`: the tensors and groups of one version. A report is returned as JSON text.

use pyo3::prelude::*;

use crate::call::{json, released, settle};
use crate::tensor::{Tensor, export};

#[pyclass(frozen)]
pub struct Snapshot(pub ndlake_core::Snapshot);

impl Drop for Snapshot {
    fn drop(&mut self) {
        settle(self.0.lake())
    }
}

#[pymethods]
impl Snapshot {
    fn number(&self) -> u64 {
        self.0.version().number
    }

    /// When the version was made, in microseconds since 1970. With the number, it tells the version from those of any
    /// other lake.
    fn time(&self) -> i64 {
        self.0.version().time.timestamp_micros()
    }

    fn version(&self) -> String {
        serde_json::json!(self.0.version()).to_string()
    }

    fn tensor(&self, py: Python<'_>, name: &str) -> PyResult<Tensor> {
        released(py, || self.0.tensor(name).map(Tensor))
    }

    fn has(&self, py: Python<'_>, name: &str) -> PyResult<bool> {
        released(py, || Ok(self.0.find_tensor(name)?.is_some()))
    }

    /// The names of the tensors within a group, or only the first `count` of them.
    #[pyo3(signature = (group = "", count = None))]
    fn names(&self, py: Python<'_>, group: &str, count: Option<usize>) -> PyResult<Vec<String>> {
        released(py, || count.map_or_else(|| self.0.names_within(group), |count| self.0.first_names(group, count)))
    }

    fn group_attributes(&self, py: Python<'_>, group: &str) -> PyResult<String> {
        json(py, || self.0.group_attributes(group))
    }

    fn export(&self, py: Python<'_>, pattern: &str, path: std::path::PathBuf, as_vectors: bool) -> PyResult<()> {
        released(py, || {
            let selected = ndlake_formats::Selected::matching(&self.0, pattern)?;
            export(&selected, &path, as_vectors)
        })
    }

    /// The name and the attributes of a group and of each one within it, without those that hold SQL views.
    #[pyo3(signature = (group = ""))]
    fn groups(&self, py: Python<'_>, group: &str) -> PyResult<String> {
        json(py, || ndlake_dataset::internal::plain_groups(&self.0, group))
    }

    fn diff_groups(&self, py: Python<'_>, old: &str, new: &str) -> PyResult<String> {
        json(py, || self.0.diff_groups(old, new))
    }

    fn diff(&self, py: Python<'_>, new: &Snapshot, name: Option<&str>) -> PyResult<String> {
        json(py, || self.0.diff(&new.0, name))
    }
}
