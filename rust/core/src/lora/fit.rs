//! What of a file applies to a model. A file for a variant applies what fits, and one for another model nothing.

use std::collections::{BTreeSet, HashSet};

use super::algebra::{Change, Magnitude, Patch};
use super::copies::{self, Named};
use super::depth::{self, BlockMap};
use super::file::Lora;
use super::key::{Component, Name};
use super::layer::Layer;
use super::message::{examples, refusal};
use super::model::{Model, Rows, Slot};
use super::names::{Part, RENAMED_WITHOUT_A_MODEL};
use super::place::{self, Misfit, Placer};
use super::renaming::{self, Renaming};
use crate::Result;

/// With this many layers that fit, a single one of another shape is an oddity and not another size of model.
const ENOUGH_FOR_ONE_ODD_LAYER: usize = 4;
const CONNECT_CLIP: &str = "ComfyUI runs some of its layers in the text encoder. Connect `clip` to apply them";
const ONE_NAMING: &str = "Save it with one set of names.";

#[derive(Debug, Default)]
pub struct Fit {
    /// In the order in which they apply. Empty with a `mismatch`.
    pub patches: Vec<Patch>,
    pub matched: usize,
    /// Layers and keys that the model has no place for.
    pub unmatched: Vec<String>,
    /// Layers that the model has in another shape, each with both shapes.
    pub misfits: Vec<String>,
    /// Text-encoder layers left out because there is no text encoder.
    pub without_text_encoder: usize,
    pub notes: BTreeSet<String>,
    /// What may make the image differ from the one that the file was trained to give.
    pub warnings: BTreeSet<String>,
    /// Why the file is not for this model.
    pub mismatch: Option<String>,
    /// Whether the file was applied in spite of something that would have been refused.
    forced: bool,
    /// Whether layers that its trainer counts as the denoiser's are idle, since ComfyUI runs them in the CLIP.
    needs_clip: bool,
}

impl Fit {
    /// Whether all of the file applies, its text-encoder layers aside if there is no text encoder.
    pub fn is_complete(&self) -> bool {
        self.unmatched.is_empty() && self.misfits.is_empty() && !self.forced && !self.needs_clip
    }
}

/// A file's layers on their way onto a model.
#[derive(Default)]
struct Placing<'a> {
    fit: Fit,
    patches: Vec<Named<'a>>,
    /// How many denoiser layers the model or its family has a name for.
    named: usize,
    /// Whether any layer belongs in the denoiser.
    for_denoiser: bool,
    /// The kinds of layer that fit somewhere: paths without their block's number.
    kinds_that_fit: HashSet<String>,
    /// The misfits that variants of the family are not known for: each one's index, and its kind if it is in a block.
    odd: Vec<(usize, Option<String>)>,
    /// A replacement in the denoiser that has no place.
    lost_replacement: Option<&'a str>,
}

/// `path` without the number of its block, if it is in one. A short list such as `head.2` is no list of blocks.
fn kind_in_block(path: &str) -> Option<String> {
    let parts: Vec<_> = path.split('.').collect();
    let number = parts[..parts.len() - 1].iter().position(|part| part.parse::<usize>().is_ok())?;
    Some([&parts[..number], &parts[number + 1..]].concat().join("."))
}

fn replaces(change: &Change) -> bool {
    matches!(change, Change::Set(_))
}

impl<'a> Placing<'a> {
    fn add(&mut self, layer: &'a Layer, name: &Name, model: &Model, file_replaces_values: bool) {
        let in_denoiser = name.component == Component::Denoiser;
        // ComfyUI's map of whole keys would undo a renaming.
        let stem = if *name == layer.name { &layer.stem } else { "" };
        let (slots, family) = (model.slots(stem, name), model.family());
        let native = family.and_then(|family| family.layer(&name.path));
        self.named += usize::from(in_denoiser && (!slots.is_empty() || native.is_some()));
        let varies = family.zip(native).is_some_and(|(family, native)| family.varying.contains(&native.leaf));
        let kind = slots.first().and_then(|slot| kind_in_block(&slot.path));

        let mut placer = Placer { model, layer, text: !in_denoiser, file_replaces_values, notes: &mut self.fit.notes };
        let placed: Vec<_> = layer.pieces.iter().map(|piece| placer.place(piece, &slots)).collect();
        let problem = placed.iter().find_map(|result| match result {
            Err(Misfit::Shape(problem)) => Some(problem),
            _ => None,
        });
        let mut pieces = layer.pieces.iter().zip(&placed);
        if in_denoiser
            && pieces.any(|(piece, result)| replaces(&piece.change) && (result.is_err() || problem.is_some()))
        {
            self.lost_replacement.get_or_insert(&layer.stem);
        }
        if slots.is_empty() {
            return self.fit.unmatched.push(layer.stem.clone());
        }
        // A bias that was trained beside a weight of another shape is left out with it.
        if let Some(problem) = problem {
            self.fit.warnings.extend(family.filter(|_| varies).map(|family| family.without_varying.into()));
            self.odd.extend((!varies).then_some((self.fit.misfits.len(), kind)));
            return self.fit.misfits.push(format!("`{}` {problem}", layer.stem));
        }
        for (piece, result) in layer.pieces.iter().zip(placed) {
            match result {
                Ok(patches) => self.patches.extend(patches.into_iter().map(|patch| (layer.stem.as_str(), patch))),
                Err(_) => self.fit.unmatched.push(layer.stem.clone() + if piece.bias { " (bias)" } else { "" }),
            }
        }
        self.kinds_that_fit.extend(kind);
        self.check_gate(layer, &slots[0], model);
    }

    /// A converter may or may not have exchanged the halves of a layer that it renamed.
    fn check_gate(&mut self, layer: &Layer, slot: &Slot, model: &Model) {
        if layer.gate_first == Some(false) && model.is_gated(&slot.path) && slot.rows == Rows::Part(Part::Whole) {
            let warning = "its `swiglu_gate_first` is false, but its names are ComfyUI's, which have the gate first. \
                The names were believed";
            self.fit.warnings.insert(warning.into());
        }
    }

    fn ask_for_clip(&mut self) {
        self.fit.needs_clip = true;
        self.fit.warnings.insert(CONNECT_CLIP.into());
    }

    /// Replaced values may only make sense as a set, such as a table and the projections that read it.
    fn keep_replacements_together(&mut self) {
        let Some(lost) = self.lost_replacement else { return };
        let replacing = self.patches.iter().filter(|(_, patch)| !patch.text && replaces(&patch.change));
        let stems: BTreeSet<&str> = replacing.map(|(stem, _)| *stem).collect();
        if !stems.is_empty() {
            self.patches.retain(|(stem, _)| !stems.contains(stem));
            let stems: Vec<_> = stems.into_iter().map(String::from).collect();
            let names = examples(&stems);
            self.fit
                .notes
                .insert(format!("its replaced values go together, and `{lost}` has no place; left out: {names}"));
            self.fit.unmatched.extend(stems);
        }
    }

    /// A misfit that shows another size of model: a kind of layer that fits in no block, or most of the file.
    fn other_size(&self, matched: usize) -> Option<String> {
        let fits_nowhere = |kind: &String| !self.kinds_that_fit.contains(kind);
        let systematic = self.odd.iter().find(|(_, kind)| kind.as_ref().is_some_and(fits_nowhere));
        let lone = self.odd.len() == 1 && matched >= ENOUGH_FOR_ONE_ODD_LAYER;
        let (index, _) = systematic.filter(|_| !lone).or(self.odd.first().filter(|_| self.odd.len() > matched))?;
        Some(self.fit.misfits[*index].clone())
    }
}

impl Lora {
    /// Places the file on a denoiser and, if there is one, its text encoders. With `anyway`, nothing is a mismatch.
    pub fn fit(&self, denoiser: &Model, text: Option<&Model>, anyway: bool) -> Result<Fit> {
        let renaming = Renaming::new(&self.denoiser_layers().collect::<Vec<_>>(), denoiser);
        let origin = self.origin(|name| renaming.whole(name));
        let lineages = denoiser.lineage.as_ref().and_then(|model| Some((origin.within(model.family)?, model)));
        let blocks = lineages.and_then(|(file, model)| BlockMap::new(file, model));
        let mut placing = self.place(denoiser, text, &renaming, blocks.as_ref());
        placing.fit.notes.extend(renaming.notes());
        match blocks {
            Some(blocks) if blocks.is_certain() => _ = placing.fit.notes.insert(blocks.description()),
            Some(blocks) => _ = placing.fit.warnings.insert(blocks.description()),
            None => {
                placing.fit.warnings.extend(lineages.into_iter().flat_map(|(file, model)| depth::warnings(file, model)))
            }
        }
        placing.keep_replacements_together();
        let matched = placing.patches.iter().map(|(stem, _)| stem).collect::<HashSet<_>>().len();

        let lost = match placing.for_denoiser {
            true => placing.patches.iter().all(|(_, patch)| patch.text),
            false => matched + placing.fit.without_text_encoder == 0,
        };
        let nothing = || lost.then(|| placing.fit.misfits.first().map_or("it matches no layer", |it| it).to_owned());
        let other_family = || origin.contradicts(denoiser.lineage.as_ref()?, placing.named).map(String::from);
        let resembled = || {
            let published = origin.within(denoiser.resembles?)?.published().next();
            let is_borrowed = |layer: &Layer| {
                let name = renaming.whole(&layer.name);
                denoiser.own_slots(&layer.stem, &name) != denoiser.slots(&layer.stem, &name)
            };
            published
                .filter(|_| self.denoiser_layers().any(is_borrowed))
                .map(|_| "its names and depth are that model's".into())
        };
        let mismatch =
            placing.other_size(matched).or_else(nothing).or_else(other_family).or_else(resembled).map(|cause| {
                let origin = origin.name().unwrap_or("another model".into());
                format!("seems made for {origin}, but the model loaded is {}: {cause}", denoiser.name())
            });
        if mismatch.is_some() && !anyway {
            let unmatched = self.layers.iter().map(|layer| layer.stem.clone()).chain(self.unread.clone()).collect();
            return Ok(Fit { unmatched, mismatch, ..Fit::default() });
        }

        let Placing { mut fit, mut patches, .. } = placing;
        let copies = copies::remove(&mut patches);
        fit.forced = mismatch.is_some() || copies.different.is_some();
        fit.warnings.extend(mismatch.map(|mismatch| format!("only what fits was applied: it {mismatch}")));
        match copies.different {
            Some(both) if anyway => _ = fit.warnings.insert(format!("{both}; only the first was applied")),
            Some(both) => return Err(refusal(&self.name, format!("{both}. {ONE_NAMING}"))),
            None if copies.same > 0 => {
                _ = fit.notes.insert("it holds layers under two names; each applies once".into())
            }
            None => {}
        }
        fit.patches = patches.into_iter().map(|(_, patch)| patch).collect();
        if fit.patches.iter().any(|it| matches!(it.change, Change::Add { magnitude: Some(Magnitude::Rows(_)), .. })) {
            let note = "its DoRA is normalised as in training; ComfyUI's own loader differs, and gives another image";
            fit.notes.insert(note.into());
        }
        Ok(Fit { matched, ..fit })
    }

    fn place(
        &self,
        denoiser: &Model,
        text: Option<&Model>,
        renaming: &Renaming,
        blocks: Option<&BlockMap>,
    ) -> Placing<'_> {
        let mut placing = Placing::default();
        let is_parameter = |layer: &&Layer| {
            let name = renaming.whole(&layer.name);
            let in_family = denoiser.family().is_some_and(|family| family.layer(&name.path).is_some());
            name.component == Component::Denoiser && (in_family || !denoiser.slots("", &name).is_empty())
        };
        let loose: Vec<_> = self.loose.iter().filter(is_parameter).collect();
        let taken: HashSet<_> = loose.iter().map(|layer| &layer.stem).collect();
        placing.fit.unmatched = self.unread.iter().filter(|key| !taken.contains(key)).cloned().collect();

        let replaces_values = self.layers.iter().flat_map(|layer| &layer.pieces).any(|piece| replaces(&piece.change));
        for layer in loose.into_iter().chain(&self.layers) {
            let name = renaming::in_comfyui(renaming.whole(&layer.name), denoiser, text);
            placing.for_denoiser |= name.component == Component::Denoiser && !taken.contains(&layer.stem);
            match (name.component, text) {
                (Component::Denoiser, _) => match blocks.map_or(Some(name.clone()), |blocks| blocks.moved(name)) {
                    Some(name) => placing.add(layer, &name, denoiser, replaces_values),
                    None => {
                        placing.named += 1;
                        placing.fit.unmatched.push(layer.stem.clone());
                    }
                },
                (_, Some(text)) => {
                    placing.named += usize::from(layer.name.component == Component::Denoiser);
                    placing.add(layer, &name, text, replaces_values)
                }
                (_, None) => {
                    placing.fit.without_text_encoder += 1;
                    if layer.name.component == Component::Denoiser {
                        placing.ask_for_clip();
                    }
                }
            }
        }
        if let Some((word, inputs)) = denoiser.family().and_then(|family| family.run_by_text_encoder) {
            let is_idle =
                |key: &str| key.contains(word) && denoiser.parameter(key, false).is_some_and(|it| it.shape.1 == inputs);
            if text.is_none() && placing.patches.iter().any(|(_, patch)| is_idle(&patch.key)) {
                placing.ask_for_clip();
            }
        }
        placing
    }

    /// The patches for no model in particular, under the file's own names but for [`RENAMED_WITHOUT_A_MODEL`].
    pub fn patches(&self) -> Result<Vec<Patch>> {
        let family = Some(RENAMED_WITHOUT_A_MODEL).filter(|family| self.origin(Name::clone).may_be(family));
        let mut patches = Vec::new();
        for layer in &self.layers {
            for piece in &layer.pieces {
                let unusable = |error| refusal(&self.name, format!("`{}` {error}", layer.stem));
                patches.push((layer.stem.as_str(), place::without_a_model(layer, piece, family).map_err(unusable)?));
            }
        }
        match copies::remove(&mut patches).different {
            Some(both) => Err(refusal(&self.name, format!("{both}. {ONE_NAMING}"))),
            None => Ok(patches.into_iter().map(|(_, patch)| patch).collect()),
        }
    }
}
