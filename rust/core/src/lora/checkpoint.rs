//! The shapes of the denoiser in a checkpoint, for fitting a LoRA without loading the model.

use std::cell::RefCell;
use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::path::Path;

use candle_core::quantized::gguf_file;
use safetensors::Dtype;
use serde_json::Value;

use super::file::open;
use super::header::Header;
use super::key::{Component, Name};
use super::message::refusal;
use super::model::Model;
use super::values::Source;

type Shapes = Result<Vec<(String, Vec<usize>)>, String>;

/// The denoiser in a safetensors or GGUF checkpoint. No weight is read.
pub fn model(path: &Path) -> crate::Result<Model> {
    let name = path.display().to_string();
    let (mut file, mut magic) = (open(path, &name)?, [0; 4]);
    let is_gguf = file.read_exact(&mut magic).and_then(|()| file.rewind()).is_ok() && magic == *b"GGUF";
    let shapes = if is_gguf { gguf_shapes(file) } else { safetensors_shapes(file) };
    let denoiser = shapes.map_err(|problem| refusal(&name, problem))?.into_iter().filter_map(|(key, shape)| {
        let name = Name::parse(&key);
        (name.component == Component::Denoiser).then_some((name.path, shape))
    });
    Ok(Model::new(&name, denoiser.collect(), Vec::new()))
}

fn gguf_shapes(file: File) -> Shapes {
    let content = gguf_file::Content::read(&mut BufReader::new(file)).map_err(|error| match error.to_string() {
        text if text.contains("unknown dtype") => {
            "it holds an I-quant or a newer type, and a type such as IQ4_XS is not supported here. \
             Give another file of the same model."
                .to_owned()
        }
        text => format!("its GGUF header cannot be read ({text})."),
    })?;
    Ok(content.tensor_infos.into_iter().map(|(key, info)| (key, info.shape.into_dims())).collect())
}

fn safetensors_shapes(mut file: File) -> Shapes {
    let header = Header::read(&mut file)?;
    let source = Source { header: &header, file: RefCell::new(&mut file) };
    let listed: Option<Value> = header.metadata.get("_quantization_metadata").and_then(|json| json.parse().ok());
    let format = |layer: &str| {
        let own = source.find(&format!("{layer}.comfy_quant")).ok();
        let own: Option<Value> = own.and_then(|(_, _, json)| serde_json::from_slice(&json).ok());
        let settings = own.as_ref().or_else(|| {
            let layers = &listed.as_ref()?["layers"];
            layers.get(layer).or_else(|| layers.get(Name::parse(layer).path))
        })?;
        settings["format"].as_str().map(str::to_owned)
    };
    let shape = |(key, info): (&String, &safetensors::tensor::TensorInfo)| {
        let key = key.clone();
        let Some(layer) = key.strip_suffix(".weight").filter(|_| matches!(info.dtype, Dtype::U8 | Dtype::I8)) else {
            return Ok((key, info.shape.clone()));
        };
        match (format(layer).as_deref(), &info.shape[..]) {
            (Some("int8_tensorwise"), shape) => Ok((key, shape.to_vec())),
            (Some("nvfp4"), &[rows, pairs]) => Ok((key, vec![rows, pairs.saturating_mul(2)])),
            _ => Err(format!(
                "`{key}` holds integer codes, as in NF4, so the header may not give its real shape. \
                 Give a 16-bit, fp8, int8 or GGUF file of the same model."
            )),
        }
    };
    header.tensors.iter().map(shape).collect()
}
