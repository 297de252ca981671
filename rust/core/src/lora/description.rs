//! What a file's header alone says of it, for lists of files.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use fancy_regex::Regex;
use serde_json::Value;

use super::file::open;
use super::header::{self, Header, Module, as_matrix};
use super::key::{Component, Role};
use super::lineage::Origin;
use super::message::{printable, refusal};
use crate::Result;

/// The entries in which trainers and sites state trigger words.
const STATED: [&str; 9] = [
    "modelspec.trigger_phrase",
    "trigger_words",
    "trigger_word",
    "trigger_phrase",
    "ss_trigger_words",
    "trained_words",
    "trainedWords",
    "activation_text",
    "instance_prompt",
];
const MAX_WORDS: usize = 32;
const MAX_WORD_BYTES: usize = 500;
/// If more tags than this are equally frequent, they are captions.
const MAX_TIED_TAGS: usize = 3;

#[derive(Debug)]
pub struct Description {
    pub made_for: Option<String>,
    /// The rank that most layers have.
    pub rank: Option<usize>,
    pub trigger_words: Vec<String>,
}

pub fn describe(path: &Path) -> Result<Description> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let header = Header::read(&mut open(path, &name)?).map_err(|problem| refusal(&name, problem))?;
    let modules = header::contents(&header).map_err(|problem| refusal(&name, problem))?.modules;
    let matrix = |module: &Module, role| Some(as_matrix(header.shape(module.keys.get(&role)?)?));
    let product = |module: &Module, up, down| Some((matrix(module, up)?.0, matrix(module, down)?.1));
    let shape = |module: &Module| {
        let side = |n| matrix(module, Role::Kron(n)).or_else(|| product(module, Role::KronUp(n), Role::KronDown(n)));
        let kronecker = side(1).zip(side(2)).map(|(a, b)| (a.0.saturating_mul(b.0), a.1.saturating_mul(b.1)));
        let factored = product(module, Role::Up, Role::Down).or(product(module, Role::HadaUp(1), Role::HadaDown(1)));
        factored.or(kronecker).or(matrix(module, Role::Diff))
    };
    let denoiser = modules.iter().filter(|module| module.name.component == Component::Denoiser);
    let layers: Vec<_> = denoiser.map(|module| (module.name.path.as_str(), shape(module))).collect();

    let mut ranks: BTreeMap<usize, usize> = BTreeMap::new();
    for module in &modules {
        let up =
            [Role::Up, Role::HadaUp(1), Role::KronUp(2), Role::KronUp(1)].iter().find_map(|up| matrix(module, *up));
        up.inspect(|(_, rank)| *ranks.entry(*rank).or_default() += 1);
    }
    let metadata = header.metadata;
    Ok(Description {
        made_for: Origin::new(&layers, &metadata).name().map(|name| printable(&name)),
        rank: ranks.into_iter().max_by_key(|(_, count)| *count).map(|(rank, _)| rank),
        trigger_words: trigger_words(&metadata),
    })
}

/// The words that the metadata states or, with none, the most frequent tag of each folder of training images.
pub fn trigger_words(metadata: &BTreeMap<String, String>) -> Vec<String> {
    let stated = tidied(STATED.iter().filter_map(|key| metadata.get(*key)).flat_map(|text| listed(text)));
    if !stated.is_empty() {
        return stated;
    }
    let folders: Option<Value> = metadata.get("ss_tag_frequency").and_then(|json| json.parse().ok());
    let most_frequent = |tags: &serde_json::Map<String, Value>| {
        let most = tags.values().filter_map(Value::as_u64).max();
        let tied: Vec<_> =
            tags.iter().filter(|(_, count)| count.as_u64() == most).map(|(tag, _)| tag.clone()).collect();
        if tied.len() <= MAX_TIED_TAGS { tied } else { Vec::new() }
    };
    let folders = folders.iter().filter_map(Value::as_object).flat_map(|folders| folders.values());
    tidied(folders.filter_map(Value::as_object).flat_map(most_frequent))
}

/// The entries of a list as JSON or Python writes it, or as a person types it.
fn listed(text: &str) -> Vec<String> {
    static QUOTED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*""#).expect("a valid pattern"));
    let text = text.trim_start_matches('\u{feff}').trim();
    let quoted: Vec<_> = QUOTED.find_iter(text).flatten().map(|word| word.as_str()).collect();
    let between = QUOTED.split(text).flatten().collect::<String>().replace("None", "").replace("null", "");
    if !quoted.is_empty() && between.chars().all(|c| c.is_whitespace() || "[](){},".contains(c)) {
        let unquoted = |word: &&str| {
            serde_json::from_str(word)
                .unwrap_or_else(|_| word[1..word.len() - 1].replace("\\'", "'").replace(r"\\", r"\"))
        };
        return quoted.iter().map(unquoted).collect();
    }
    // Brackets around one word stay, since `[trigger]` and `(word:1.2)` mean something in a prompt.
    let inner = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let list = inner.filter(|inner| inner.trim().is_empty() || inner.contains(',') && !inner.contains(['[', ']']));
    list.unwrap_or(text).split([',', '\n', '\r', '，', '、']).map(str::to_owned).collect()
}

fn tidied(words: impl Iterator<Item = String>) -> Vec<String> {
    let mut kept = Vec::new();
    for word in words.map(|word| printable(&word.replace('\0', "").split_whitespace().collect::<Vec<_>>().join(" "))) {
        let usable = !["", "None", "null"].contains(&word.as_str()) && word.len() <= MAX_WORD_BYTES;
        if usable && kept.len() < MAX_WORDS && !kept.contains(&word) {
            kept.push(word);
        }
    }
    kept
}
