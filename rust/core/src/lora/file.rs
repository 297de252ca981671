//! Reading a LoRA file. Its values are copied out and the file is closed, so a trainer can overwrite it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Cursor, Read, Seek};
use std::path::{Path, PathBuf};

use super::config::{self, Config, PlainEntries, Settings};
use super::doubts::Doubts;
use super::header::{self, Contents, Header, Module};
use super::key::{Component, Name, Role};
use super::layer::{Layer, ScaleSource};
use super::lineage::Origin;
use super::message::refusal;
use super::values::Source;
use crate::Result;

const CONFIG: &str = "adapter_config.json";
const NEEDS_PEFTS_NAME: &str = "it counts only for weights named adapter_model, so rename them if it is theirs";

/// A LoRA file's contents, not yet placed on any model.
#[derive(Debug)]
pub struct Lora {
    /// What messages call the file.
    pub name: String,
    pub metadata: BTreeMap<String, String>,
    pub layers: Vec<Layer>,
    /// Keys that are no part of an adapter.
    pub unread: Vec<String>,
    /// Those of them that hold floats. Each replaces the parameter of its name, in a model that has one.
    pub loose: Vec<Layer>,
    /// The path of each `comfy_attention` module that the file configures, and its JSON.
    pub attention: Vec<(String, Vec<u8>)>,
    /// Doubts about the file that do not stop it from loading.
    pub warnings: BTreeSet<String>,
    /// [`Header::spare_bytes`].
    pub spare_bytes: u64,
}

/// PEFT's configuration in the weights' folder.
#[derive(Debug, Default)]
pub enum Beside {
    #[default]
    Absent,
    /// It is absent, though the weights have the name that PEFT gives them.
    Lost,
    Json(Vec<u8>),
    /// It is there, and this is why it was not read.
    Unused(String),
    /// It is there, and so are the weights that it belongs to.
    Anothers,
}

pub(crate) fn open(path: &Path, name: &str) -> Result<File> {
    let unreadable = |error| refusal(name, format!("cannot be read ({error}). Check its name and permissions."));
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err(refusal(name, "is not a file. Name the .safetensors file itself."));
    }
    File::open(path).map_err(unreadable)
}

fn has_pefts_name(path: &Path) -> bool {
    path.file_stem().is_some_and(|stem| stem.eq_ignore_ascii_case("adapter_model"))
}

/// `path` or, if it is a link and only its target lies beside a configuration or has PEFT's name, that target.
fn beside_its_config(path: &Path) -> PathBuf {
    let claim = |path: &Path| path.with_file_name(CONFIG).symlink_metadata().ok().map(|_| has_pefts_name(path));
    path.canonicalize().ok().filter(|target| claim(target) > claim(path)).unwrap_or_else(|| path.into())
}

/// Where PEFT's configuration of the weights at `path` is, if there is one.
pub fn config_beside(path: &Path) -> PathBuf {
    beside_its_config(path).with_file_name(CONFIG)
}

impl Beside {
    fn read(weights: &Path) -> std::io::Result<Self> {
        let weights = beside_its_config(weights);
        let path = weights.with_file_name(CONFIG);
        Ok(if path.symlink_metadata().is_err() {
            if has_pefts_name(&weights) { Self::Lost } else { Self::Absent }
        } else if !path.is_file() {
            Self::Unused("it is a dead link, or not a file".into())
        } else if !has_pefts_name(&weights) && path.with_file_name("adapter_model.safetensors").is_file() {
            Self::Anothers
        } else if !has_pefts_name(&weights) {
            Self::Unused(NEEDS_PEFTS_NAME.into())
        } else {
            let mut json = Vec::new();
            File::open(path)?.take(config::MAX_BYTES as u64 + 1).read_to_end(&mut json)?;
            Self::Json(json)
        })
    }
}

impl Lora {
    /// Reads the safetensors file at `path`, or `converted` in its place for a file of another type.
    pub fn read(path: &Path, name: &str, converted: Option<&[u8]>) -> Result<Self> {
        let beside = Beside::read(path).map_err(|error| refusal(name, format!("{CONFIG}: {error}")))?;
        if let Some(bytes) = converted {
            return Self::parse(name, &mut Cursor::new(bytes), beside);
        }
        let mut file = open(path, name)?;
        let version = |file: &File| file.metadata().ok().map(|metadata| (metadata.len(), metadata.modified().ok()));
        let before = version(&file);
        let lora = Self::parse(name, &mut file, beside);
        if version(&file) != before {
            return Err(refusal(
                name,
                "the file is truncated or still being written: it changed as it was read. Try again.",
            ));
        }
        lora
    }

    /// Reads a safetensors `file`. PEFT's configuration in its header takes precedence over the one `beside` it.
    pub fn parse(name: &str, file: &mut (impl Read + Seek), beside: Beside) -> Result<Self> {
        let refuse = |problem| refusal(name, problem);
        let header = Header::read(file).map_err(refuse)?;
        let Contents { modules, mut unread, repeated, attention } = header::contents(&header).map_err(refuse)?;
        let (metadata, source) = (header.metadata.clone(), Source { header: &header, file: RefCell::new(file) });
        for (first, second) in repeated {
            if source.find(&first).map_err(refuse)? != source.find(&second).map_err(refuse)? {
                let remedy = "Save each adapter in a file of its own.";
                return Err(refuse(format!("`{first}` and `{second}` fill the same place. {remedy}")));
            }
        }

        // finetrainers keeps it in `lora_config`, a name that other tools use for settings of their own.
        let finetrainers = metadata.get("lora_config").filter(|json| json.contains("\"lora_alpha\""));
        let (json, place) = match (metadata.get("lora_adapter_metadata").or(finetrainers), &beside) {
            (Some(json), _) => (Some(json.as_bytes()), "the header"),
            (None, Beside::Json(json)) => (Some(json.as_slice()), CONFIG),
            _ => (None, ""),
        };
        let bad_config =
            |problem| refuse(format!("its PEFT configuration is unusable: {problem}, in {place}. Save it again."));
        let config = json.map(Config::parse).transpose().map_err(bad_config)?.unwrap_or_default();

        let (mut layers, mut doubts) = (Vec::new(), Doubts::default());
        let has_alpha = modules.iter().any(|module| module.keys.contains_key(&Role::Alpha));
        let plain = PlainEntries::read(&metadata);
        let of_the_file = Settings {
            split_alpha: config::split_alpha(&metadata),
            gate_first: config::header_switch(&metadata, "swiglu_gate_first"),
            header: plain.clone().unwrap_or_default(),
            ..Settings::default()
        };
        for module in modules {
            // PEFT matched its patterns against everything after its own prefix, wrappers included.
            let path = module.stem.split_once("base_model.model.").map_or(&*module.name.path, |(_, path)| path);
            let settings = config.settings(&Name { path: path.into(), ..module.name.clone() }).map_err(bad_config)?;
            let settings = Settings {
                split_alpha: of_the_file.split_alpha,
                gate_first: settings.gate_first.or(of_the_file.gate_first),
                header: if has_alpha { PlainEntries::default() } else { of_the_file.header.clone() },
                ..settings
            };
            let layer = Layer::read(&module, &source, &settings).map_err(|problem| refuse(problem.0))?;
            doubts.check_layer(&layer, &settings);
            if layer.pieces.is_empty() {
                unread.extend(module.keys.into_values());
            } else {
                layers.push(layer);
            }
        }
        doubts.check_header(&layers, &metadata, &of_the_file);
        if let Some(layer) = layers.iter().find(|layer| matches!(layer.scale, Some((_, ScaleSource::Assumed)))) {
            doubts.add(unused_config(&beside, place == CONFIG, layer.name.convention == Some("PEFT")));
            doubts.add(plain.err().filter(|_| !has_alpha));
        }

        let as_replacement = |key: &String| {
            let module = Module { keys: [(Role::Set, key.clone())].into(), ..Module::new(key.clone()) };
            Layer::read(&module, &source, &Settings::default()).ok()
        };
        let loose = unread.iter().filter_map(as_replacement).collect();
        let choice = |key: &String| Ok((Name::parse(key.trim_end_matches(".config")).path, source.find(key)?.2));
        let attention = attention.iter().map(choice).collect::<std::result::Result<_, String>>().map_err(refuse)?;
        let (warnings, spare_bytes) = (doubts.into_warnings(), header.spare_bytes);
        Ok(Self { name: name.into(), metadata, layers, unread, loose, attention, warnings, spare_bytes })
    }

    pub(super) fn denoiser_layers(&self) -> impl Iterator<Item = &Layer> {
        self.layers.iter().filter(|layer| layer.name.component == Component::Denoiser)
    }

    /// What its layers show of their model, under the names that `renamed` gives them.
    pub(super) fn origin(&self, renamed: impl Fn(&Name) -> Name) -> Origin {
        let shape = |layer: &Layer| layer.pieces.iter().filter(|piece| !piece.bias).find_map(|it| it.module_shape());
        let named: Vec<_> = self.denoiser_layers().map(|layer| (renamed(&layer.name), shape(layer))).collect();
        let layers: Vec<_> = named.iter().map(|(name, shape)| (name.path.as_str(), *shape)).collect();
        Origin::new(&layers, &self.metadata)
    }

    /// The model that the file's layers point to, or else the one that its trainer named.
    pub fn made_for(&self) -> Option<String> {
        self.origin(Name::clone).name()
    }
}

/// What to say of the configuration beside a file whose scale had to be assumed.
fn unused_config(beside: &Beside, was_read: bool, has_pefts_keys: bool) -> Option<String> {
    match beside {
        Beside::Unused(cause) => Some(format!("{CONFIG} beside it was not used: {cause}")),
        Beside::Anothers => has_pefts_keys.then(|| format!("{CONFIG} beside it was not used: {NEEDS_PEFTS_NAME}")),
        Beside::Lost => Some(format!("its scale is in {CONFIG}, which is missing. Download that into the same folder")),
        _ => was_read.then(|| format!("{CONFIG} beside it gives no `lora_alpha` for it. Download that file again")),
    }
}
