//! LoRA files, from their bytes to patches on a model's parameters.
//!
//! Each module uses only those above it in this list.
//!
//! | Module | Job |
//! |---|---|
//! | [`message`], [`algebra`], [`key`] | Text for users; what a patch does; a tensor's name, by its parts |
//! | [`names`] | Each family's layers under all their names. Nothing else knows a family |
//! | [`header`], [`config`], [`values`] | A file's tensors by module; PEFT's configuration; the numbers |
//! | `oft`, [`layer`], `lineage` | Rotations; one module's changes; which model a set of layers comes from |
//! | `doubts`, [`file`], [`model`] | What a file leaves unclear; a whole LoRA; the model that it is to fit |
//! | `renaming`, `depth` | A file's names, made to lead to the model's layers; its blocks, in a model of another depth |
//! | `place`, `copies` | One layer's rows in the model; a layer that a file holds twice |
//! | [`fit`] | What of a file applies, or that it is for another model |
//! | [`report`], [`merge`], [`description`], [`checkpoint`] | What callers ask for |

pub mod algebra;
pub mod checkpoint;
pub mod config;
mod copies;
mod depth;
pub mod description;
mod doubts;
pub mod file;
pub mod fit;
pub mod header;
pub mod key;
pub mod layer;
mod lineage;
pub mod merge;
pub mod message;
pub mod model;
pub mod names;
mod oft;
mod place;
mod renaming;
pub mod report;
#[cfg(test)]
mod tests;
pub mod values;

pub use candle_core::Tensor;
pub use file::Lora;

impl From<candle_core::Error> for crate::Error {
    fn from(error: candle_core::Error) -> Self {
        Self::Input(error.to_string())
    }
}
