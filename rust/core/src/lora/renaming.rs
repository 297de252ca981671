//! What a file's names must become before they lead to a model's layers.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::key::{Component, Name, flatten, split_at_number};
use super::layer::Layer;
use super::model::Model;

/// The changes that one file's names need on one model.
#[derive(Debug, Default)]
pub struct Renaming {
    prefix: String,
    /// The paths that had lost their first letters, and what they were.
    completed: HashMap<String, String>,
}

impl Renaming {
    /// `layers` are the file's layers of the denoiser.
    pub fn new(layers: &[&Layer], model: &Model) -> Self {
        let prefix = unknown_prefix(layers, model);
        let lost = layers.iter().map(|layer| (layer, without(&layer.name, prefix)));
        let lost = lost.filter(|(layer, name)| model.slots(&layer.stem, name).is_empty()).map(|(_, name)| name);
        Self { prefix: prefix.into(), completed: completions(&lost.collect::<Vec<_>>(), model) }
    }

    /// `name` without an unknown prefix, and with the letters that it lost.
    pub fn whole(&self, name: &Name) -> Name {
        if name.component != Component::Denoiser {
            return name.clone();
        }
        let name = without(name, &self.prefix);
        Name { path: self.completed.get(&name.path).cloned().unwrap_or(name.path), ..name }
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        let prefix = (!self.prefix.is_empty()).then(|| format!("the prefix `{}` was ignored", self.prefix));
        let example = self.completed.iter().min();
        let cut = example.map(|(cut, whole)| format!("its names lack their first letters: `{cut}` is `{whole}`"));
        prefix.into_iter().chain(cut)
    }
}

/// The name under which ComfyUI keeps a module that trainers count as part of the denoiser, which may be in the CLIP.
pub fn in_comfyui(name: Name, denoiser: &Model, text: Option<&Model>) -> Name {
    let Some(family) = denoiser.family().filter(|_| name.component == Component::Denoiser) else { return name };
    let flat = flatten(&name.path);
    let moved = family.moved.iter().find_map(|(start, component, new)| {
        let path = format!("{new}{}", flat.strip_prefix(&flatten(start))?);
        Some(Name { component: *component, path, ..name.clone() })
    });
    // Where both have a layer, the text encoder runs it, and the denoiser's copy is idle.
    let shared = || {
        let path = family.layer(&name.path)?.path();
        text?.parameter(&path, false).map(|_| Name { component: Component::Text(0), path, ..name.clone() })
    };
    moved.or_else(shared).unwrap_or(name)
}

fn without(name: &Name, prefix: &str) -> Name {
    Name { path: name.path.strip_prefix(prefix).unwrap_or(&name.path).into(), ..name.clone() }
}

/// A prefix that we do not know, where every layer has it and none matches with it.
fn unknown_prefix<'a>(layers: &[&'a Layer], model: &Model) -> &'a str {
    let matches = |prefix: &&str| layers.iter().any(|it| !model.slots(&it.stem, &without(&it.name, prefix)).is_empty());
    let path = layers.first().map_or("", |layer| &layer.name.path);
    let other_network =
        |prefix: &str| ["control", "text", "vae", "refiner", "connector"].iter().any(|word| prefix.contains(word));
    let prefixes = path.match_indices('.').map(|(dot, _)| &path[..=dot]).take_while(|prefix| {
        !prefix.contains(|c: char| c.is_ascii_digit())
            && !other_network(prefix)
            && layers.iter().all(|layer| layer.name.path.starts_with(prefix))
    });
    std::iter::once("").chain(prefixes).find(matches).unwrap_or("")
}

/// A flattened path up to its first number: a list of blocks, or a layer outside them.
fn start_of(flat: &str) -> &str {
    split_at_number(flat).map_or(flat, |(start, ..)| start)
}

/// The whole paths of `lost` names, if a converter cut their first letters off, as in `sformer_blocks`.
///
/// A converter that takes off a prefix of the wrong length cuts as many letters from every name. So the number of
/// letters that restores the most layers is taken, unless another restores as many.
fn completions(lost: &[Name], model: &Model) -> HashMap<String, String> {
    if lost.is_empty() {
        return HashMap::new();
    }
    let starts: BTreeSet<String> = model.denoiser_names().map(|flat| start_of(&flat).to_owned()).collect();
    let mut by_length: BTreeMap<usize, BTreeMap<&str, Vec<String>>> = BTreeMap::new();
    let mut cuts_a_word = BTreeSet::new();
    for name in lost {
        let flat = flatten(&name.path);
        let own = start_of(&flat);
        if own.is_empty() || starts.contains(own) {
            continue;
        }
        for letters in starts.iter().filter_map(|start| start.strip_suffix(own)) {
            let path = format!("{letters}{}", name.path);
            if !model.slots("", &Name { path: path.clone(), ..name.clone() }).is_empty() {
                by_length.entry(letters.len()).or_default().entry(&name.path).or_default().push(path);
                // Whole words may be another model's name, as `blocks` is beside `transformer_blocks`.
                cuts_a_word.extend((!letters.ends_with('_')).then_some(letters.len()));
            }
        }
    }
    let most = by_length.values().map(BTreeMap::len).max();
    by_length.retain(|_, restored| Some(restored.len()) == most);
    match by_length.pop_first() {
        Some((length, restored)) if by_length.is_empty() && cuts_a_word.contains(&length) => {
            let sure = restored.into_iter().filter(|(_, paths)| paths.len() == 1);
            sure.map(|(cut, mut paths)| (cut.into(), paths.remove(0))).collect()
        }
        _ => HashMap::new(),
    }
}
