//! Raw views, and the formats and precisions that Python names.

use lorasafe_core::dtype::{DType, Storage};
use lorasafe_core::leaf::Matmul;
use lorasafe_core::region;
use lorasafe_core::view::{Device, View};
use lorasafe_core::{Error, Result};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::error::{exception, guarded};
use crate::parts::Object;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(rotation_group, module)?)
}

/// Pointer, dtype name, CUDA ordinal (`None` on the CPU), shape and strides.
#[derive(FromPyObject)]
pub struct RawView(usize, PyBackedStr, Option<u32>, Vec<usize>, Vec<usize>);

impl RawView {
    pub fn checked(&self, name: &'static str) -> Result<View> {
        let Self(ptr, dtype, ordinal, shape, strides) = self;
        let unknown = || Error::Tensor { name, problem: format!("the dtype {dtype} is not supported") };
        let dtype = DType::from_name(dtype).ok_or_else(unknown)?;
        View::new(name, *ptr, dtype, ordinal.map_or(Device::Cpu, Device::Cuda), shape, strides)
    }
}

/// `view` is `Executor.view`.
pub fn viewed<'py>(view: &Object<'py>, tensor: &Object<'py>, name: &'static str) -> PyResult<View> {
    view.call1((tensor,))?.extract::<RawView>()?.checked(name).map_err(exception)
}

pub fn unknown(what: &str, name: &str) -> Error {
    Error::Input(format!("unknown {what}: {name}"))
}

/// The fields of `lorasafe.engine.formats.WeightFormat`.
pub type RawFormat = (PyBackedStr, PyBackedStr, usize, usize);

pub fn storage_of((kind, name, block_values, _): &RawFormat) -> Result<Storage> {
    Storage::from_fields(kind, name, *block_values)?.ok_or_else(|| unknown("weight storage", name))
}

pub fn matmul_named(name: &str) -> Result<Matmul> {
    match name {
        "widened" => Ok(Matmul::Widened),
        "fp8" => Ok(Matmul::Fp8),
        "int8" => Ok(Matmul::Int8),
        other => Err(unknown("matmul", other)),
    }
}

/// The group in which such a leaf rotates its input, and so in which its down factors must be rotated. 1 for none.
#[pyfunction]
fn rotation_group(storage: RawFormat, matmul: &str, inputs: usize) -> PyResult<usize> {
    guarded(|| Ok(matmul_named(matmul)?.rotation(storage_of(&storage)?, inputs).group()))
}

/// A view as Python has it, and whether it is written.
type Access = ((usize, &'static str, Option<u32>, [usize; 3], [usize; 3]), bool);

/// All memory that a launch may touch.
pub fn raw_views(region: &region::Region, workspace: Option<View>) -> Vec<Access> {
    let access = |(name, view): (&str, View)| {
        let ordinal = if let Device::Cuda(ordinal) = view.device { Some(ordinal) } else { None };
        ((view.ptr, view.dtype.name(), ordinal, view.shape(), [view.batch_stride, view.row_stride, 1]), name == "out")
    };
    region.views().into_iter().chain(workspace.map(|view| ("out", view))).map(access).collect()
}
