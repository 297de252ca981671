//! What the tensors of a checkpoint become when it is loaded.

use std::collections::HashSet;

use super::model::{self, Tensor};
use super::quantise;
use crate::Result;
use crate::checkpoint::Stored;
use crate::dtype::{DType, Storage};

/// How a model will be loaded and run.
pub struct Options {
    /// The format to convert to, or `None` for the model as it is stored.
    pub weights: Option<Storage>,
    pub compute: DType,
    /// The summed rank of LoRAs on every matrix of every block.
    pub lora_rank: u64,
    /// The paths of the lists that hold the model's blocks.
    pub lists: Vec<String>,
}

impl Options {
    /// The planner's view of a diffusion model's tensors.
    pub fn load(&self, stored: Vec<Stored>) -> Result<Vec<Tensor>> {
        let plain = |Stored { name, shape, bytes, dtype }| (Tensor { name, shape, bytes, ..Tensor::default() }, dtype);
        let (tensors, dtypes): (Vec<_>, Vec<_>) = stored.into_iter().map(plain).unzip();
        model::check(&tensors)?;
        let matrices = tensors.iter().filter(|tensor| tensor.shape.len() > 1);
        let layers: HashSet<String> =
            matrices.filter_map(|it| it.name.strip_suffix(".weight")).map(Into::into).collect();
        let load = |(tensor, dtype): (Tensor, String)| {
            let stays = !tensor.name.rsplit_once('.').is_some_and(|(layer, _)| layers.contains(layer));
            self.convert(Tensor { stays, ..tensor }, &dtype)
        };
        Ok(tensors.into_iter().zip(dtypes).map(load).collect())
    }

    fn convert(&self, mut tensor: Tensor, dtype: &str) -> Tensor {
        let stored = quantise::storage(if dtype == "I8" { "int8" } else { dtype }).ok();
        let wanted = self.weights.and_then(|wanted| {
            if wanted.is_narrow() { quantise::choose(&tensor.name, &tensor.shape, wanted) } else { Some(wanted) }
        });
        let values = tensor.values();
        tensor.bytes = match wanted {
            Some(Storage::Float(float)) => values * float.size() as u64,
            Some(Storage::Gguf(format)) => values / format.block().0 as u64 * format.block().1 as u64,
            // Codes, and an f32 scale for each output. In a file that is int8 already, the scales count themselves.
            Some(Storage::Int8(_)) if dtype != "I8" => values + 4 * tensor.shape[0],
            _ => tensor.bytes,
        };
        let storage = wanted.or(stored);
        let matrix = tensor.shape.len() == 2 && tensor.name.ends_with(".weight");
        let adapted = matrix && self.lists.iter().any(|list| tensor.block_in(list).is_some());
        Tensor {
            widened: storage != Some(Storage::Float(self.compute)),
            int8: matrix && matches!(storage, Some(Storage::Int8(_))),
            rank: if adapted { self.lora_rank } else { 0 },
            ..tensor
        }
    }
}
