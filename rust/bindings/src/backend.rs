//! A back end, as Python holds it.

use std::sync::Arc;

use lorasafe_core::backend::{self, Capture};
use pyo3::prelude::*;

use crate::region::unknown;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Backend>()
}

pub fn capture_named(name: &str) -> lorasafe_core::Result<Capture> {
    match name {
        "never" => Ok(Capture::Never),
        "when_stable" => Ok(Capture::WhenStable),
        "always" => Ok(Capture::Always),
        other => Err(unknown("capture", other)),
    }
}

#[pyclass(frozen, module = "lorasafe._native")]
pub struct Backend(pub Arc<dyn backend::Backend>);
