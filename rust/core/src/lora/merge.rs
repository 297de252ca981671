//! A stack of LoRAs, merged into weights that the caller holds.

use std::collections::BTreeMap;

use candle_core::{Device, Tensor};

use super::file::Lora;
use super::message::refusal;
use super::model::Model;
use crate::Result;

/// Applies `stack`, in order, to the denoiser whose parameters have `shapes`, and returns those that changed.
///
/// `read` gives a parameter's values, so that only the patched ones are ever widened to f32.
pub fn merge(
    mut shapes: BTreeMap<String, Vec<usize>>,
    stack: &[(&Lora, f64)],
    mut read: impl FnMut(&str) -> Result<Vec<f32>>,
) -> Result<BTreeMap<String, Tensor>> {
    let mut merged = BTreeMap::new();
    for &(lora, strength) in stack.iter().filter(|(_, strength)| *strength != 0.0) {
        let fit =
            lora.fit(&Model::new("the given weights", shapes.clone().into_iter().collect(), Vec::new()), None, false)?;
        if let Some(mismatch) = fit.mismatch {
            return Err(refusal(&lora.name, mismatch));
        }
        for patch in fit.patches {
            let shape = shapes.entry(patch.key.clone()).or_default();
            let weight = match merged.remove(&patch.key) {
                Some(weight) => weight,
                None => Tensor::from_vec(read(&patch.key)?, shape.as_slice(), &Device::Cpu)?,
            };
            let matrix = weight.reshape((shape.first().copied().unwrap_or(1), ()))?;
            let patched = patch.apply(&matrix, strength).map_err(|error| refusal(&lora.name, error.to_string()))?;
            if patch.widens {
                let kernel: usize = shape.iter().skip(2).product();
                let grown = [patched.dim(0)?, patched.dim(1)? / kernel];
                shape.iter_mut().zip(grown).for_each(|(axis, size)| *axis = size);
            }
            merged.insert(patch.key, patched.reshape(shape.as_slice())?);
        }
    }
    Ok(merged)
}
