//! The formats that the loaders make, and their packing.

use lorasafe_core::Error;
use lorasafe_core::dtype::{DType, Gguf, Rotation, Storage};
use lorasafe_core::placement::quantise;
use numpy::{PyReadonlyArray1, PyReadwriteArray1};
use pyo3::prelude::*;

use crate::error::guarded;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(gguf_formats, module)?)?;
    module.add_function(wrap_pyfunction!(choose_storage, module)?)?;
    module.add_function(wrap_pyfunction!(pack_blocks, module)?)?;
    module.add_function(wrap_pyfunction!(pack_int8, module)?)
}

/// Each GGUF format that the back ends read, with the values and bytes in one of its blocks.
#[pyfunction]
fn gguf_formats() -> Vec<(&'static str, usize, usize)> {
    Gguf::ALL.iter().map(|format| (format.name(), format.block().0, format.block().1)).collect()
}

/// The fields of a `lorasafe.engine.formats.WeightFormat`.
#[pyfunction]
fn choose_storage(name: &str, shape: Vec<u64>, wanted: &str) -> PyResult<Option<(&'static str, String, usize, usize)>> {
    guarded(|| {
        Ok(match quantise::choose(name, &shape, quantise::storage(wanted)?) {
            Some(Storage::Float(dtype @ DType::Fp8E4M3)) => Some(("float", dtype.name().into(), 1, 1)),
            Some(Storage::Int8(rotation)) => Some(match rotation.group() {
                1 => ("int8", "int8".into(), 1, 1),
                group => ("int8", format!("int8_convrot_{group}"), group, group),
            }),
            Some(Storage::Gguf(format)) => Some(("gguf", format.name().into(), format.block().0, format.block().1)),
            _ => None,
        })
    })
}

#[pyfunction]
fn pack_blocks(
    py: Python<'_>,
    values: PyReadonlyArray1<'_, f32>,
    storage: &str,
    mut out: PyReadwriteArray1<'_, u8>,
) -> PyResult<()> {
    let (values, out) = (values.as_slice()?, out.as_slice_mut()?);
    py.detach(|| {
        guarded(|| match quantise::storage(storage)? {
            Storage::Gguf(format) => quantise::pack(values, format, out),
            _ => Err(Error::Input(format!("{storage} is not a block format"))),
        })
    })
}

/// Rotates the rows of `values` in place, one for each of `scales`, and rounds them into `codes`.
#[pyfunction]
fn pack_int8(
    py: Python<'_>,
    mut values: PyReadwriteArray1<'_, f32>,
    group: usize,
    mut codes: PyReadwriteArray1<'_, i8>,
    mut scales: PyReadwriteArray1<'_, f32>,
) -> PyResult<()> {
    let (values, codes, scales) = (values.as_slice_mut()?, codes.as_slice_mut()?, scales.as_slice_mut()?);
    py.detach(|| {
        guarded(|| {
            let rotation = Rotation::new(group).ok_or_else(|| Error::Input(format!("{group} is no power of 4")))?;
            lorasafe_cpu::quantise_rows(values, rotation, codes, scales)
        })
    })
}
