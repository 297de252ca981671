//! A safetensors header, grouped by module, and what to tell the owner of a file that has none.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Seek, SeekFrom};

use safetensors::tensor::TensorInfo;
use safetensors::{SafeTensorError, SafeTensors};
use serde_json::Value;

use super::key::{Component, Key, Name, Role};

/// How many bytes show what a file is.
const GLANCE: u64 = 256;
const MAX_HEADER_BYTES: u64 = 100_000_000;
const MAX_TENSORS: usize = 100_000;
const MAX_KEY_BYTES: usize = 1_024;

/// The tensors of one module.
#[derive(Debug)]
pub struct Module {
    /// As the file spells it, with its prefixes.
    pub stem: String,
    pub name: Name,
    pub keys: BTreeMap<Role, String>,
}

impl Module {
    pub fn new(stem: String) -> Self {
        Self { name: Name::parse(&stem), stem, keys: BTreeMap::new() }
    }
}

#[derive(Debug, Default)]
pub struct Contents {
    pub modules: Vec<Module>,
    /// Keys that are no part of an adapter, such as bundled embeddings.
    pub unread: Vec<String>,
    /// Pairs of keys with one role in one module. Only the first of each is in `modules`.
    pub repeated: Vec<(String, String)>,
    /// Keys that hold a module's choice of attention kernel, as JSON.
    pub attention: Vec<String>,
}

/// A safetensors header, and where in its file the data starts.
#[derive(Debug)]
pub struct Header {
    pub tensors: BTreeMap<String, TensorInfo>,
    pub metadata: BTreeMap<String, String>,
    pub data_start: u64,
    /// How many bytes of the file belong to no tensor.
    pub spare_bytes: u64,
}

#[derive(serde::Deserialize)]
struct Json {
    #[serde(rename = "__metadata__")]
    metadata: Option<BTreeMap<String, Value>>,
    #[serde(flatten)]
    tensors: BTreeMap<String, TensorInfo>,
}

impl Header {
    /// Reads no more of `file` than its header.
    pub fn read(file: &mut (impl Read + Seek)) -> Result<Self, String> {
        Self::read_needing(file, true)
    }

    /// Without `whole`, the file may end after its header.
    pub fn read_needing(file: &mut (impl Read + Seek), whole: bool) -> Result<Self, String> {
        let unreadable = |error| format!("cannot be read ({error}). Check its permissions.");
        let length = file.seek(SeekFrom::End(0)).map_err(unreadable)?;
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.take(GLANCE).read_to_end(&mut bytes)).map_err(unreadable)?;
        let claimed = bytes.first_chunk().map_or(0, |start| u64::from_le_bytes(*start));
        let data_start = 8 + if claimed <= MAX_HEADER_BYTES { claimed } else { 0 };
        file.take(data_start.saturating_sub(GLANCE)).read_to_end(&mut bytes).map_err(unreadable)?;
        Self::parse(&bytes, data_start, if whole { length } else { u64::MAX }).ok_or_else(|| {
            // The library checks the header first, and only then that the data is all there.
            let error = SafeTensors::read_metadata(&bytes).err().unwrap_or(SafeTensorError::MetadataIncompleteBuffer);
            diagnose(&bytes, length, &error)
        })
    }

    /// Takes any file that holds all of its tensors, as ComfyUI does under dynamic VRAM. The library also refuses
    /// bytes between or after them, and metadata that is not text.
    fn parse(bytes: &[u8], data_start: u64, length: u64) -> Option<Self> {
        let Json { metadata, tensors } = serde_json::from_slice(bytes.get(8..data_start as usize)?).ok()?;
        let data_bytes = length.checked_sub(data_start)?;
        let mut spare_bytes = data_bytes;
        for TensorInfo { dtype, shape, data_offsets: (start, end) } in tensors.values() {
            let bits = shape.iter().try_fold(dtype.bitsize(), |bits, axis| bits.checked_mul(*axis))?;
            let size = end.checked_sub(*start).filter(|size| *size == bits.div_ceil(8) && *end as u64 <= data_bytes)?;
            spare_bytes = spare_bytes.checked_sub(size as u64)?;
        }
        let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let metadata = metadata.into_iter().flatten().map(|(key, value)| (key, text(value))).collect();
        Some(Self { tensors, metadata, data_start, spare_bytes })
    }

    pub fn shape(&self, key: &str) -> Option<&[usize]> {
        self.tensors.get(key).map(|info| info.shape.as_slice())
    }
}

/// A shape's first axis, and the product of the others.
pub fn as_matrix(shape: &[usize]) -> (usize, usize) {
    let (rows, rest) = shape.split_first().unwrap_or((&1, &[]));
    (*rows, rest.iter().fold(1, |count: usize, axis| count.saturating_mul(*axis)))
}

fn diagnose(bytes: &[u8], length: u64, error: &SafeTensorError) -> String {
    const AGAIN: &str = "Download or save it again.";
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(GLANCE as usize)]).to_lowercase();
    let text = start.trim_start_matches('\u{feff}').trim_start();
    let has_header = bytes.get(8) == Some(&b'{');
    match error {
        _ if bytes.is_empty() => format!("the file is empty. {AGAIN}"),
        _ if text.starts_with("version https://git-lfs") => {
            "this is a Git LFS pointer, not the weights. Run `git lfs pull`, or download the file itself.".into()
        }
        _ if !has_header && text.starts_with('<') => {
            "this is an HTML page, not the weights. Sign in to the site and use its download link.".into()
        }
        _ if !has_header && text.starts_with('{') => {
            format!("this is JSON text, probably a site's error message, not the weights. {AGAIN}")
        }
        _ if !has_header && (bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\x80\x02")) => {
            "this is a zip archive or a pickled torch file, not safetensors. Unpack an archive. \
             ComfyUI's nodes read a torch file that is named .pt or .ckpt."
                .into()
        }
        SafeTensorError::HeaderTooLarge if has_header => format!("its header is over the limit of 100 MB. {AGAIN}"),
        SafeTensorError::HeaderTooLarge => {
            format!("it is not a safetensors file, or its header is over 100 MB. {AGAIN}")
        }
        SafeTensorError::HeaderTooSmall | SafeTensorError::InvalidHeaderLength => {
            format!("the file is truncated: it ends inside its header. {AGAIN}")
        }
        SafeTensorError::MetadataIncompleteBuffer => format!(
            "the file is truncated or still being written: it ends before its tensors do, at {length} bytes. {AGAIN}"
        ),
        SafeTensorError::InvalidOffset(_) | SafeTensorError::TensorInvalidInfo => {
            format!("its tensors' offsets are outside the file or disagree with their shapes ({error}). {AGAIN}")
        }
        _ => format!("its header is damaged ({error}). {AGAIN}"),
    }
}

/// Groups the header's keys by module.
pub fn contents(header: &Header) -> Result<Contents, String> {
    let keys: Vec<_> = header.tensors.keys().cloned().collect();
    if keys.len() > MAX_TENSORS || keys.iter().any(|key| key.len() > MAX_KEY_BYTES) {
        return Err(format!("it is over the limit of {MAX_TENSORS} tensors, or of {MAX_KEY_BYTES} bytes in a name."));
    }
    let mut by_module: BTreeMap<(Component, String), Vec<(Key, String)>> = BTreeMap::new();
    let mut contents = Contents::default();
    let (mut has_adapter, mut has_matrix) = (false, false);
    for key in keys {
        if key.ends_with(".comfy_attention.config") {
            contents.attention.push(key);
        } else if let Some(parsed) = Key::parse(&key) {
            has_adapter |= !parsed.bare;
            has_matrix |= header.shape(&key).is_some_and(|shape| shape.len() > 1);
            by_module.entry(Name::parse(&parsed.stem).identity()).or_default().push((parsed, key));
        } else {
            contents.unread.push(key);
        }
    }
    if has_matrix && !has_adapter {
        return Err("it holds whole weights and no adapter, like a checkpoint. Load it with a model loader.".into());
    }
    // Without such a tensor (AdaLoRA's singular values, a factor's own scale) the layer would be silently wrong.
    let belongs = |key: &&String| {
        let stem = key.rsplit_once('.').map(|(stem, _)| stem.trim_end_matches(".oft_R"));
        stem.is_some_and(|stem| by_module.contains_key(&Name::parse(stem).identity()))
    };
    if let Some(key) = contents.unread.iter().find(belongs) {
        return Err(unsupported(key));
    }
    for keys in by_module.into_values() {
        // Spellings of one module's name may complete each other. If they repeat a role, each is a copy of the layer.
        let repeats = keys.iter().map(|(parsed, _)| parsed.role).collect::<BTreeSet<_>>().len() < keys.len();
        let mut spellings: BTreeMap<String, Module> = BTreeMap::new();
        for (Key { stem, role, .. }, key) in keys {
            let spelling = if repeats { stem.clone() } else { String::new() };
            let module = spellings.entry(spelling).or_insert_with(|| Module::new(stem));
            match module.keys.get(&role) {
                Some(first) => contents.repeated.push((first.clone(), key)),
                None => _ = module.keys.insert(role, key),
            }
        }
        contents.modules.extend(spellings.into_values());
    }
    Ok(contents)
}

fn unsupported(key: &str) -> String {
    format!("`{key}` belongs to a kind of adapter that is not supported. Export it as a plain LoRA.")
}
