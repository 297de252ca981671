//! What one pass through the text encoders on one device takes, and its plan.

use serde::Deserialize;

use super::model::{self, Tensor, limit};
use super::solve::{Demand, solve};
use super::{Device, DeviceMap, refusal};
use crate::Result;

const BLOCK_LISTS: [&str; 2] = ["layers", "block"];
/// Token tables are read in RAM: a prompt needs a few hundred of their rows, so only those are copied.
const TABLES: [&str; 3] = [".embed_tokens", ".shared", ".token_embedding"];
/// ComfyUI runs text encoders in f32.
const VALUE_BYTES: u64 = 4;
const SMALLEST_HEAD: u64 = 64;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    /// The length of the longest sequence.
    pub tokens: u64,
    /// How many sequences an encoder takes at once.
    pub batch: u64,
    pub workspace_bytes: u64,
}

fn table(tensor: &Tensor) -> Option<&str> {
    let (module, _) = tensor.name.rsplit_once('.')?;
    TABLES.iter().any(|name| module.ends_with(name)).then_some(module)
}

/// Encoders keep their layers at any depth. They take turns, so their order does not matter.
fn block_of(tensor: &Tensor) -> Option<(usize, &str)> {
    let owners = tensor.name.match_indices('.').map(|(end, _)| &tensor.name[..end]);
    let is_list = |owner: &&str| owner.rsplit('.').next().is_some_and(|name| BLOCK_LISTS.contains(&name));
    owners.filter(is_list).find_map(|list| Some((0, tensor.block_in(list)?)))
}

/// Plans `work` for the encoders made of `tensors`, which take turns on `device`.
///
/// Encoders differ too much for an exact count, so activations are bounded from above.
pub fn plan(tensors: &[Tensor], work: &Workload, device: &Device) -> Result<DeviceMap> {
    model::check(tensors)?;
    limit("the number of tokens in a prompt", work.tokens, 1..=1 << 17)?;
    limit("the number of sections in a prompt", work.batch, 1..=1024)?;
    limit("the workspace in bytes", work.workspace_bytes, 0..=1 << 40)?;
    let placed = || tensors.iter().filter(|tensor| table(tensor).is_none());
    let (blocks, outer) = model::group(placed(), block_of, VALUE_BYTES)?;

    let matrices = || placed().filter(|tensor| tensor.shape.len() == 2 && block_of(tensor).is_some());
    let hidden = matrices().map(|tensor| tensor.shape[0].min(tensor.shape[1])).max().unwrap_or(0);
    let mlp = matrices().map(|tensor| tensor.shape[0]).max().unwrap_or(0);
    // One layer's own, the outputs of up to eight layers and their join, and scores, bias, mask and softmax.
    let per_token = 10 * hidden + 3 * mlp + 16 * hidden + 4 * hidden.div_ceil(SMALLEST_HEAD) * work.tokens;
    let scratch = matrices().map(|tensor| tensor.scratch(VALUE_BYTES)).max().unwrap_or(0);
    let working = work.batch * work.tokens * per_token * VALUE_BYTES + scratch + work.workspace_bytes;

    let demand = Demand { blocks, outer_weights: outer.bytes, outer_held: outer.held, outer_working: working, working };
    let devices = std::slice::from_ref(device);
    let remedy = "quantise it, shorten the prompt, or set text_encoders to cpu";
    let shares = solve(&demand, devices).ok_or_else(|| refusal("The text encoder", &demand, devices, remedy))?;
    let mut in_ram: Vec<String> = tensors.iter().filter_map(table).map(String::from).collect();
    in_ram.dedup();
    Ok(DeviceMap { devices: shares, chunk_tokens: None, in_ram })
}
