//! The shapes of the denoiser in a checkpoint, for fitting a LoRA without loading the model.

use std::path::Path;

use super::key::{Component, Name};
use super::model::Model;

/// The denoiser in a safetensors or GGUF checkpoint. No weight is read.
pub fn model(path: &Path) -> crate::Result<Model> {
    let denoiser = crate::checkpoint::tensors(path, true)?.into_iter().filter_map(|tensor| {
        let (name, shape) = (Name::parse(&tensor.name), tensor.shape.iter().map(|&size| size as usize));
        (name.component == Component::Denoiser).then(|| (name.path, shape.collect()))
    });
    Ok(Model::new(&path.display().to_string(), denoiser.collect(), Vec::new()))
}
