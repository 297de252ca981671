//! Lists the tensors of a safetensors or GGUF checkpoint, with their real shapes. No weight is read.

use std::cell::RefCell;
use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::path::Path;

use candle_core::quantized::gguf_file;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::lora::file::open;
use crate::lora::header::Header;
use crate::lora::key::{Component, Name};
use crate::lora::message::refusal;
use crate::lora::values::Source;

/// A layer's `comfy_quant` is a few dozen bytes of JSON.
const MAX_SETTINGS_BYTES: usize = 1 << 16;

/// A tensor as a file holds it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stored {
    pub name: String,
    /// Of its values, even where a byte holds two.
    pub shape: Vec<u64>,
    pub bytes: u64,
    /// As safetensors names it, or `GGUF`.
    pub dtype: String,
}

/// Every tensor of the file. Without `whole`, one that is still being downloaded will do.
pub fn tensors(path: &Path, whole: bool) -> crate::Result<Vec<Stored>> {
    let name = path.display().to_string();
    let (mut file, mut magic) = (open(path, &name)?, [0; 4]);
    let is_gguf = file.read_exact(&mut magic).and_then(|()| file.rewind()).is_ok() && magic == *b"GGUF";
    if is_gguf { in_gguf(file) } else { in_safetensors(file, whole) }.map_err(|problem| refusal(&name, problem))
}

fn wide(shape: &[usize]) -> Vec<u64> {
    shape.iter().map(|&size| size as u64).collect()
}

fn in_gguf(file: File) -> Result<Vec<Stored>, String> {
    let content = gguf_file::Content::read(&mut BufReader::new(file)).map_err(|error| match error.to_string() {
        text if text.contains("unknown dtype") => {
            "it holds an I-quant or a newer type, and a type such as IQ4_XS is not supported here. \
             Give another file of the same model, such as its Q4_K."
                .to_owned()
        }
        text => format!("its GGUF header cannot be read ({text}). Download it again."),
    })?;
    let stored = |(name, info): (String, gguf_file::TensorInfo)| {
        let (shape, format) = (wide(info.shape.dims()), info.ggml_dtype);
        let blocks = shape.iter().fold(1u64, |all, &size| all.saturating_mul(size)) / format.block_size() as u64;
        Stored { name, shape, bytes: blocks.saturating_mul(format.type_size() as u64), dtype: "GGUF".into() }
    };
    Ok(content.tensor_infos.into_iter().map(stored).collect())
}

fn in_safetensors(mut file: File, whole: bool) -> Result<Vec<Stored>, String> {
    let header = Header::read_needing(&mut file, whole)?;
    let source = Source { header: &header, file: RefCell::new(&mut file) };
    let listed: Option<Value> = header.metadata.get("_quantization_metadata").and_then(|json| json.parse().ok());
    let bytes = |info: &TensorInfo| info.data_offsets.1 - info.data_offsets.0;
    let format = |layer: &str| {
        let key = format!("{layer}.comfy_quant");
        let own = header.tensors.get(&key).filter(|info| bytes(info) <= MAX_SETTINGS_BYTES);
        let own: Option<Value> = own.and_then(|_| serde_json::from_slice(&source.find(&key).ok()?.2).ok());
        let settings = own.as_ref().or_else(|| {
            let layers = &listed.as_ref()?["layers"];
            layers.get(layer).or_else(|| layers.get(Name::parse(layer).path))
        })?;
        settings["format"].as_str().map(str::to_owned)
    };
    let real_shape = |key: &str, info: &TensorInfo| {
        let layer = key.strip_suffix(".weight").filter(|_| matches!(info.dtype, Dtype::U8 | Dtype::I8));
        let Some(layer) = layer.filter(|_| Name::parse(key).component == Component::Denoiser) else {
            return Ok(wide(&info.shape));
        };
        match (format(layer).as_deref(), &info.shape[..]) {
            (Some("int8_tensorwise"), shape) => Ok(wide(shape)),
            (None, shape) if !whole && info.dtype == Dtype::I8 => Ok(wide(shape)), // Its settings may be yet to come.
            (Some("nvfp4"), &[rows, pairs]) => Ok(wide(&[rows, pairs.saturating_mul(2)])),
            _ => Err(format!(
                "`{key}` holds integer codes, as in NF4, so the header may not give its real shape. \
                 Give a 16-bit, fp8, int8 or GGUF file of the same model."
            )),
        }
    };
    let stored = |(name, info): (&String, &TensorInfo)| {
        let (shape, dtype) = (real_shape(name, info)?, format!("{:?}", info.dtype));
        Ok(Stored { name: name.clone(), shape, bytes: bytes(info) as u64, dtype })
    };
    header.tensors.iter().map(stored).collect()
}
