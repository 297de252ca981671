//! A tensor's name, read by its parts: prefixes, module path, role, adapter name.
//!
//! A new trainer's naming is one line in [`PREFIXES`] or [`MARKERS`].

/// The network that a key patches.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Component {
    Denoiser,
    /// A text encoder, counted from 1. With 0, the module path names it.
    Text(u8),
}

/// What a tensor is to its module.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    Down,
    Up,
    UpBias,
    Mid,
    Alpha,
    Magnitude,
    /// LoHa's parts, for each of its two products.
    HadaUp(u8),
    HadaDown(u8),
    HadaCore(u8),
    /// LoKr's two matrices, each whole or factored.
    Kron(u8),
    KronUp(u8),
    KronDown(u8),
    KronCore,
    Diff,
    DiffBias,
    Set,
    SetBias,
    Reshape,
    /// OFT's rotations of outputs. kohya numbers one for each piece of a fused layer.
    OftBlocks(u8),
    OftRescale,
    /// OFTv2's rotations of inputs, and OneTrainer's mark that they are scaled.
    OftTriangles,
    OftScaled,
    /// Part of a GLoRA, whose maths is ComfyUI's, with the suffix that ComfyUI expects.
    Comfy(&'static str),
}

/// A module's name, without its prefixes and wrappers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Name {
    pub component: Component,
    /// Joined by dots or underscores, as in the file.
    pub path: String,
    /// Who writes the first prefix.
    pub convention: Option<&'static str>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Key {
    /// The key up to its suffix.
    pub stem: String,
    pub role: Role,
    /// A parameter under its own name, as in a checkpoint.
    pub bare: bool,
}

/// Dots and underscores stand for each other in these, as far as [`after_prefix`] allows.
const PREFIXES: &[(&str, Component, Option<&str>)] = &[
    ("lora_unet_", Component::Denoiser, Some("kohya")),
    ("oft_unet_", Component::Denoiser, Some("kohya")),
    ("lora_transformer_", Component::Denoiser, Some("OneTrainer")),
    ("lycoris_", Component::Denoiser, Some("LyCORIS")),
    ("diffusion_model.", Component::Denoiser, Some("ComfyUI")),
    ("transformer.", Component::Denoiser, Some("diffusers")),
    ("unet.", Component::Denoiser, Some("diffusers")),
    ("base_model.model.", Component::Denoiser, Some("PEFT")),
    ("dit.", Component::Denoiser, None),
    ("pipe.dit.", Component::Denoiser, Some("DiffSynth")),
    ("model.", Component::Denoiser, None),
    ("module.", Component::Denoiser, None),
    ("_", Component::Denoiser, None),
    ("lora_te_", Component::Text(1), Some("kohya")),
    ("lora_te1_", Component::Text(1), Some("kohya")),
    ("lora_te2_", Component::Text(2), Some("kohya")),
    ("lora_te3_", Component::Text(3), Some("kohya")),
    ("lora_prior_te_", Component::Text(1), Some("kohya")),
    ("text_encoder_2.", Component::Text(2), Some("diffusers")),
    ("text_encoder_3.", Component::Text(3), Some("diffusers")),
    ("text_encoder.", Component::Text(1), Some("diffusers")),
    ("clip_l.", Component::Text(1), Some("OMI")),
    ("t5.", Component::Text(3), Some("OMI")),
    ("text_encoders.", Component::Text(0), Some("ComfyUI")),
];

/// What torch.compile, checkpointing, FSDP and PEFT insert into a module's path.
const WRAPPERS: &[&str] =
    &["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "base_layer", "modules_to_save"];

const MARKERS: &[(&str, Role)] = &[
    ("lora_down", Role::Down),
    ("lora_A", Role::Down),
    ("lora_a", Role::Down),
    ("lora_up", Role::Up),
    ("lora_B", Role::Up),
    ("lora_b", Role::Up),
    ("lora_mid", Role::Mid),
    ("alpha", Role::Alpha),
    ("lora_alpha", Role::Alpha),
    ("network_alpha", Role::Alpha),
    ("dora_scale", Role::Magnitude),
    ("lora_magnitude_vector", Role::Magnitude),
    ("magnitude", Role::Magnitude),
    ("hada_w1_a", Role::HadaUp(1)),
    ("hada_w1_b", Role::HadaDown(1)),
    ("hada_t1", Role::HadaCore(1)),
    ("hada_w2_a", Role::HadaUp(2)),
    ("hada_w2_b", Role::HadaDown(2)),
    ("hada_t2", Role::HadaCore(2)),
    ("lokr_w1", Role::Kron(1)),
    ("lokr_w1_a", Role::KronUp(1)),
    ("lokr_w1_b", Role::KronDown(1)),
    ("lokr_w2", Role::Kron(2)),
    ("lokr_w2_a", Role::KronUp(2)),
    ("lokr_w2_b", Role::KronDown(2)),
    ("lokr_t2", Role::KronCore),
    ("diff", Role::Diff),
    ("w_norm", Role::Diff),
    ("diff_b", Role::DiffBias),
    ("diff_bias", Role::DiffBias),
    ("b_norm", Role::DiffBias),
    ("set_weight", Role::Set),
    ("reshape_weight", Role::Reshape),
    ("oft_blocks", Role::OftBlocks(0)),
    ("oft_R", Role::OftTriangles),
    ("rescale", Role::OftRescale),
    ("a1", Role::Comfy("a1.weight")),
    ("a2", Role::Comfy("a2.weight")),
    ("b1", Role::Comfy("b1.weight")),
    ("b2", Role::Comfy("b2.weight")),
];

impl Key {
    /// Reads `stem.marker[.adapter][.weight|.bias]`, or a bare `stem.weight`, `stem.scale` or `stem.bias`.
    pub fn parse(key: &str) -> Option<Self> {
        let (head, last) = key.rsplit_once('.')?;
        if last == "diff_m" {
            // lightx2v's spelling of a difference on a module's table of modulation values.
            let stem = format!("{}.modulation", head.trim_end_matches(".modulation"));
            return Some(Self { stem, role: Role::Diff, bare: false });
        }
        if let Some(stem) = head.strip_suffix(".oft_R").filter(|_| last != "weight") {
            return (last == "scaled_oft").then(|| Self { stem: stem.into(), role: Role::OftScaled, bare: false });
        }
        if let Some((stem, piece)) = head.strip_suffix(".oft_blocks").zip(last.parse().ok()) {
            return Some(Self { stem: stem.into(), role: Role::OftBlocks(piece), bare: false });
        }
        let marked = if matches!(last, "weight" | "bias") { head } else { key };
        let found = split_marker(marked).or_else(|| split_marker(marked.rsplit_once('.')?.0));
        let (stem, role, bare) = match (found, last) {
            (Some((stem, Role::Up)), "bias") => (stem, Role::UpBias, false),
            (Some(_), "bias") => return None,
            (Some((stem, role @ (Role::Diff | Role::Set))), _) => match stem.rsplit_once('.') {
                // ComfyUI also takes these after a parameter's own name.
                Some((module, "bias")) => {
                    (module, if role == Role::Diff { Role::DiffBias } else { Role::SetBias }, false)
                }
                Some((module, "weight")) => (module, role, false),
                Some((module, "scale")) if module.ends_with("norm") => (module, role, false),
                _ => (stem, role, false),
            },
            (Some((stem, role)), _) => (stem, role, false),
            (None, "weight" | "scale") => (head, Role::Set, true),
            (None, "bias") => (head, Role::SetBias, true),
            (None, _) => return None,
        };
        (!stem.is_empty()).then(|| Self { stem: stem.into(), role, bare })
    }
}

/// Splits off the marker that ends `text`.
fn split_marker(text: &str) -> Option<(&str, Role)> {
    let (stem, role) = MARKERS
        .iter()
        .find_map(|(marker, role)| {
            let head = text.strip_suffix(marker)?;
            let joined = || head.strip_suffix('_').filter(|_| marker.starts_with("lora_"));
            Some((head.strip_suffix('.').or_else(joined)?, *role))
        })
        .or_else(|| {
            // `down` and `up` are also ordinary module names, so they count only under a module named for LoRA.
            let (stem, last) = text.rsplit_once('.')?;
            let role = [("down", Role::Down), ("up", Role::Up)].into_iter().find(|(name, _)| *name == last)?.1;
            stem.rsplit('.').next()?.contains("lora").then_some((stem, role))
        })?;
    let holder = [".lora_linear_layer", ".lora", "_lora"].iter().find_map(|holder| stem.strip_suffix(holder));
    Some((holder.unwrap_or(stem), role))
}

/// What follows `prefix` in `stem`.
fn after_prefix<'a>(stem: &'a str, prefix: &str) -> Option<&'a str> {
    let (start, rest) = stem.split_at_checked(prefix.len())?;
    let dotted = prefix.len() > 1 && start.strip_suffix('.').is_some_and(|name| prefix.strip_suffix('_') == Some(name));
    // With an underscore, these could as well begin a module's own name, as in `transformer_blocks`.
    let ambiguous = match prefix {
        "transformer." => rest.starts_with("blocks") || rest.starts_with(|c: char| c.is_ascii_digit()),
        "model." => !rest.starts_with("diffusion_model"),
        _ => ["module.", "dit.", "t5."].contains(&prefix),
    };
    let flattened = !ambiguous && !stem.contains('.') && start == prefix.replace('.', "_");
    (start == prefix || dotted || flattened).then_some(rest)
}

impl Name {
    pub fn parse(stem: &str) -> Self {
        let joined = stem.split('.').filter(|part| !WRAPPERS.contains(part)).collect::<Vec<_>>().join(".");
        let mut name = Self { component: Component::Denoiser, path: String::new(), convention: None };
        let mut rest = joined.as_str();
        while name.component == Component::Denoiser
            && let Some((after, (_, component, convention))) =
                PREFIXES.iter().find_map(|entry| Some((after_prefix(rest, entry.0)?, entry)))
        {
            rest = after;
            name.component = *component;
            name.convention = name.convention.or(*convention);
        }
        name.path = rest.trim_start_matches("base_model.model.").to_owned();
        name
    }

    /// The same for every spelling of one module's name.
    pub fn identity(&self) -> (Component, String) {
        let flat = flatten(&self.path);
        // CLIP's layers sit under `text_model` in some versions of transformers only.
        (self.component, flat.strip_prefix("text_model_").map(str::to_owned).unwrap_or(flat))
    }
}

/// What comes before the first number in a flattened path, that number, and the rest from its underscore on.
pub fn split_at_number(flat: &str) -> Option<(&str, usize, &str)> {
    flat.match_indices('_').find_map(|(at, _)| {
        let word = flat[at + 1..].split('_').next()?;
        Some((&flat[..at], word.parse().ok()?, &flat[at + 1 + word.len()..]))
    })
}

/// `path` joined by underscores: the one form that every naming can be brought to. Some trainers leave one at the end.
pub fn flatten(path: &str) -> String {
    path.trim_end_matches('_').replace('.', "_")
}
