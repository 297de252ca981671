//! LoRA files, the models that they are fitted to, and the patches that result.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use lorasafe_core::lora::algebra::{self, Change, Delta, LowRank};
use lorasafe_core::lora::model::{Model, Rows, Slot};
use lorasafe_core::lora::names::Part;
use lorasafe_core::lora::values::Values;
use lorasafe_core::lora::{Lora, Tensor, checkpoint, description, file, merge, message};
use lorasafe_core::{Error, Result};
use numpy::{IntoPyArray, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::error::guarded;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<LoraFile>()?;
    module.add_class::<LoraModel>()?;
    module.add_class::<LoraFit>()?;
    module.add_class::<LoraPatch>()?;
    module.add_function(wrap_pyfunction!(lora_config_beside, module)?)?;
    module.add_function(wrap_pyfunction!(describe_lora, module)?)?;
    module.add_function(wrap_pyfunction!(lora_trigger_words, module)?)?;
    module.add_function(wrap_pyfunction!(merge_loras, module)?)?;
    module.add_function(wrap_pyfunction!(printable, module)?)
}

/// Flat values, torch's name for their type, and their shape.
type Array<'py> = (Bound<'py, PyAny>, &'static str, Vec<usize>);

/// ComfyUI's name for a module, the module's path, its rows, and whether their halves are exchanged.
type Alias = (String, String, Option<(usize, usize)>, bool);

fn array<'py>(py: Python<'py>, tensor: &Tensor) -> Result<Array<'py>> {
    let (values, dtype) = match Values::of(tensor)? {
        Values::F32(values) => (values.into_pyarray(py).into_any(), "float32"),
        Values::F16(bits) => (bits.into_pyarray(py).into_any(), "float16"),
        Values::Bf16(bits) => (bits.into_pyarray(py).into_any(), "bfloat16"),
    };
    Ok((values, dtype, tensor.dims().to_vec()))
}

#[pyclass(frozen, module = "lorasafe._native")]
struct LoraFile(Lora);

#[pymethods]
impl LoraFile {
    #[new]
    #[pyo3(signature = (path, name, converted=None))]
    fn new(py: Python<'_>, path: PathBuf, name: OsString, converted: Option<&[u8]>) -> PyResult<Self> {
        guarded(|| py.detach(|| Lora::read(&path, &name.to_string_lossy(), converted)).map(Self))
    }

    fn format(&self) -> PyResult<String> {
        guarded(|| Ok(self.0.format()))
    }

    fn summary(&self) -> PyResult<String> {
        guarded(|| Ok(self.0.summary()))
    }

    fn made_for(&self) -> PyResult<Option<String>> {
        guarded(|| Ok(self.0.made_for()))
    }

    fn metadata(&self) -> BTreeMap<String, String> {
        self.0.metadata.clone()
    }

    /// The modules whose attention kernel the file chooses, each with that choice as JSON.
    fn attention(&self) -> Vec<(String, Vec<u8>)> {
        self.0.attention.clone()
    }

    fn warnings(&self) -> PyResult<Vec<String>> {
        guarded(|| Ok(self.0.doubts()))
    }

    /// Each layer's name, kind, rank and scale.
    fn layers(&self) -> Vec<(String, &'static str, Option<usize>, f64)> {
        let layers = self.0.layers.iter().filter_map(|layer| {
            let scale = layer.scale.map_or(1.0, |(scale, _)| scale);
            Some((layer.stem.clone(), layer.pieces.first()?.change.kind(), layer.rank, scale))
        });
        layers.collect()
    }

    fn patches(&self, py: Python<'_>) -> PyResult<Vec<LoraPatch>> {
        guarded(|| Ok(py.detach(|| self.0.patches())?.into_iter().map(LoraPatch).collect()))
    }

    #[pyo3(signature = (denoiser, text, anyway=false))]
    fn fit(&self, py: Python<'_>, denoiser: &LoraModel, text: Option<&LoraModel>, anyway: bool) -> PyResult<LoraFit> {
        guarded(|| {
            let fit = py.detach(|| self.0.fit(&denoiser.0, text.map(|text| &text.0), anyway))?;
            Ok(LoraFit {
                report: self.0.report(&fit),
                warnings: self.0.warnings_on(&fit),
                complete: fit.is_complete(),
                mismatch: fit.mismatch.as_deref().map(message::printable),
                placed: fit.patches,
            })
        })
    }
}

#[pyclass(frozen, module = "lorasafe._native")]
struct LoraModel(Model);

#[pymethods]
impl LoraModel {
    #[new]
    fn new(py: Python<'_>, label: &str, shapes: BTreeMap<String, Vec<usize>>, aliases: Vec<Alias>) -> PyResult<Self> {
        let aliases = aliases.into_iter().map(|(name, path, range, swapped)| {
            let whole = Rows::Part(if swapped { Part::Swapped } else { Part::Whole });
            (name, Slot { path, rows: range.map_or(whole, |(first, count)| Rows::Range(first, count)) })
        });
        guarded(|| Ok(Self(py.detach(|| Model::new(label, shapes.into_iter().collect(), aliases.collect())))))
    }

    #[staticmethod]
    fn from_checkpoint(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        guarded(|| py.detach(|| checkpoint::model(&path)).map(Self))
    }
}

#[pyclass(frozen, module = "lorasafe._native")]
struct LoraFit {
    #[pyo3(get)]
    report: Vec<String>,
    #[pyo3(get)]
    warnings: Vec<String>,
    #[pyo3(get)]
    complete: bool,
    #[pyo3(get)]
    mismatch: Option<String>,
    placed: Vec<algebra::Patch>,
}

#[pymethods]
impl LoraFit {
    fn patches(&self) -> Vec<LoraPatch> {
        self.placed.iter().cloned().map(LoraPatch).collect()
    }
}

#[pyclass(frozen, module = "lorasafe._native")]
struct LoraPatch(algebra::Patch);

/// Appends the tensors of `delta` to `named`, and returns the name of its form.
fn name_tensors<'a>(delta: &'a Delta, named: &mut Vec<(&'static str, &'a Tensor)>) -> &'static str {
    match delta {
        Delta::LowRank(LowRank { up, down }) => {
            named.extend([("up", up), ("down", down)]);
            "lora"
        }
        Delta::Hadamard(first, second) => {
            named.extend([("up", &first.up), ("down", &first.down), ("up2", &second.up), ("down2", &second.down)]);
            "loha"
        }
        Delta::Kronecker(left, right) => {
            named.push(("left", left));
            name_tensors(right, named);
            "lokr"
        }
        Delta::Dense(values) => {
            named.push(("values", values));
            "diff"
        }
    }
}

#[pymethods]
impl LoraPatch {
    #[getter]
    fn key(&self) -> &str {
        &self.0.key
    }

    #[getter]
    fn text(&self) -> bool {
        self.0.text
    }

    #[getter]
    fn rows(&self) -> Option<(usize, usize)> {
        self.0.rows
    }

    #[getter]
    fn widens(&self) -> bool {
        self.0.widens
    }

    /// Whether it adds something that does not depend on the weight.
    #[getter]
    fn adds(&self) -> bool {
        matches!(self.0.change, Change::Add { magnitude: None, .. })
    }

    /// Its form, its scale and a copy of its tensors.
    fn parts<'py>(&self, py: Python<'py>) -> PyResult<(&'static str, f64, BTreeMap<&'static str, Array<'py>>)> {
        let mut named = Vec::new();
        let (form, scale) = match &self.0.change {
            Change::Add { delta, scale, magnitude } => {
                named.extend(magnitude.iter().map(|magnitude| ("magnitude", magnitude.values())));
                (name_tensors(delta, &mut named), *scale)
            }
            Change::Set(values) => {
                named.push(("values", values));
                ("set", 1.0)
            }
            Change::Comfy { tensors, .. } => {
                named.extend(tensors.iter().map(|(suffix, tensor)| (*suffix, tensor)));
                (if self.0.change.kind() == "OFT" { "oft" } else { "comfy" }, 1.0)
            }
        };
        let arrays = named.into_iter().map(|(name, tensor)| Ok((name, array(py, tensor)?)));
        guarded(|| Ok((form, scale, arrays.collect::<Result<_>>()?)))
    }

    fn delta<'py>(&self, py: Python<'py>, strength: f64) -> PyResult<Array<'py>> {
        guarded(|| array(py, &py.detach(|| self.0.change.delta(strength))?))
    }
}

#[pyfunction]
fn lora_config_beside(path: PathBuf) -> PathBuf {
    file::config_beside(&path)
}

/// The model that a file seems made for, its rank and its trigger words.
#[pyfunction]
fn describe_lora(py: Python<'_>, path: PathBuf) -> PyResult<(Option<String>, Option<usize>, Vec<String>)> {
    let described = guarded(|| py.detach(|| description::describe(&path)))?;
    Ok((described.made_for, described.rank, described.trigger_words))
}

#[pyfunction]
fn lora_trigger_words(metadata: BTreeMap<String, String>) -> PyResult<Vec<String>> {
    guarded(|| Ok(description::trigger_words(&metadata)))
}

#[pyfunction]
fn printable(text: OsString) -> String {
    message::printable(&text.to_string_lossy())
}

#[pyfunction]
fn merge_loras<'py>(
    py: Python<'py>,
    shapes: BTreeMap<String, Vec<usize>>,
    stack: Vec<(Py<LoraFile>, f64)>,
    read: Py<PyAny>,
) -> PyResult<BTreeMap<String, Array<'py>>> {
    let stack: Vec<_> = stack.iter().map(|(file, strength)| (&file.get().0, *strength)).collect();
    let values = |key: &str| {
        let values = Python::attach(|py| -> PyResult<Vec<f32>> {
            Ok(read.bind(py).call1((key,))?.extract::<PyReadonlyArray1<f32>>()?.as_array().to_vec())
        });
        values.map_err(|error| Error::Input(format!("{key}: {error}")))
    };
    guarded(|| {
        let merged = py.detach(|| merge::merge(shapes, &stack, values))?;
        merged.into_iter().map(|(key, tensor)| Ok((key, array(py, &tensor)?))).collect()
    })
}
