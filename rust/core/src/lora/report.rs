//! What users are told about a file.

use std::collections::BTreeSet;

use super::file::Lora;
use super::fit::Fit;
use super::layer::ScaleSource;
use super::message::{examples, layers, printable, short};

fn span(values: impl Iterator<Item = f64> + Clone) -> Option<String> {
    let (low, high): (f64, f64) = (short(values.clone().reduce(f64::min)?), short(values.reduce(f64::max)?));
    Some(if low == high { format!("{low}") } else { format!("{low} to {high}") })
}

fn join(words: impl Iterator<Item = &'static str>) -> String {
    words.collect::<BTreeSet<_>>().into_iter().collect::<Vec<_>>().join(" + ")
}

impl Lora {
    /// The naming convention and the kinds of adapter, such as `kohya LoRA`.
    pub fn format(&self) -> String {
        if self.layers.is_empty() {
            return "no adapter".into();
        }
        let conventions = self.layers.iter().map(|layer| match layer.name.convention {
            _ if layer.name.path.contains("processor.qkv") || layer.name.path.contains("processor.proj") => "XLabs",
            convention => convention.unwrap_or("unprefixed"),
        });
        let kinds = self.layers.iter().flat_map(|layer| &layer.pieces).map(|piece| piece.change.kind());
        format!("{} {}", join(conventions), join(kinds))
    }

    /// Format, rank and scale.
    pub fn summary(&self) -> String {
        let ranks = span(self.layers.iter().filter_map(|layer| Some(layer.rank? as f64)));
        let scales = self.layers.iter().filter_map(|layer| layer.scale);
        let sources = join(scales.clone().map(|(_, source)| match source {
            ScaleSource::Tensor => "from alpha",
            ScaleSource::Split => "from kohya's split_qkv, which ComfyUI's loader overlooks",
            ScaleSource::Config => "from PEFT's configuration",
            ScaleSource::Header => "from alpha in the header",
            ScaleSource::Assumed => "assumed, with no alpha",
        }));
        let scale = span(scales.map(|(scale, _)| scale)).map_or("1".into(), |scale| format!("{scale} ({sources})"));
        format!("{}, rank {}, scale {scale}", self.format(), ranks.unwrap_or("full".into()))
    }

    /// What a user should know of the file, with no model to fit it to.
    pub fn doubts(&self) -> Vec<String> {
        let (count, names) = (self.unread.len(), examples(&self.unread));
        let unread = (count > 0).then(|| format!("no adapter uses {count} of its tensors: {names}"));
        unread.iter().chain(&self.warnings).map(|line| printable(line)).collect()
    }

    /// A line on the file and its fit, then one for each thing that a user should know.
    pub fn report(&self, fit: &Fit) -> Vec<String> {
        let unmatched = fit.unmatched.len() + fit.misfits.len();
        let counts = format!("{} matched, {unmatched} unmatched", layers(fit.matched));
        let mut lines = vec![format!("{}; {counts}", self.summary())];
        if let Some(mismatch) = &fit.mismatch {
            lines.push(format!("not applied: it {mismatch}"));
        } else if !fit.unmatched.is_empty() {
            lines.push(format!("unmatched: {}", examples(&fit.unmatched)));
        }
        if !fit.misfits.is_empty() {
            lines.push(format!("left out for another shape: {}", examples(&fit.misfits)));
        }
        if fit.without_text_encoder > 0 {
            lines.push(format!("text encoder: {} left out, since no CLIP is given", layers(fit.without_text_encoder)));
        }
        if self.spare_bytes > 0 {
            lines.push(format!("{} bytes of the file belong to no tensor, and were ignored", self.spare_bytes));
        }
        lines.iter().chain(&fit.notes).chain(&fit.warnings).chain(&self.warnings).map(|line| printable(line)).collect()
    }

    /// What a user must see without asking for the report: each way in which the file may not act as it was trained to.
    pub fn warnings_on(&self, fit: &Fit) -> Vec<String> {
        let lost = [fit.unmatched.as_slice(), &fit.misfits].concat();
        let part = (!lost.is_empty())
            .then(|| format!("it applies only in part, with {} left out: {}", layers(lost.len()), examples(&lost)));
        part.iter().chain(&fit.warnings).chain(&self.warnings).map(|line| printable(line)).collect()
    }
}
