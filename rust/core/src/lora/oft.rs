//! Orthogonal fine-tuning (OFT), which rotates blocks of a layer's outputs or inputs, as each trainer means it.
//!
//! The node builds the rotations, in `comfyui/lora/rotations.py`, from these tensors:
//!
//! | Name | Meaning |
//! |---|---|
//! | `oft_blocks` | For outputs: `[blocks, size, size]`, after an axis of stages in BOFT. Q is this less its transpose |
//! | `limit` | The largest norm that Q may have |
//! | `rescale` | A factor for each output |
//! | `oft_R` | For inputs: `[blocks, size · (size − 1) / 2]`, the upper triangle of each Q. One block serves all |
//! | `series` | The coefficients of Q's powers in the rotation. Without it, the rotation is the exact Cayley transform |
//! | `transposed_on_convolutions` | A mark that a convolution gets the inverse rotation, as in OneTrainer |

use candle_core::{DType, Device, Result, Tensor};

use super::algebra::{Change, Extent};
use super::config::Oft;

fn number(value: f64) -> Result<Tensor> {
    Tensor::new(value as f32, &Device::Cpu)
}

/// kohya's and LyCORIS's OFT and BOFT, or `None` if the shapes disagree.
///
/// Their `alpha` is a constraint for each output, so the limit is that times the outputs. At 0 there is none.
pub fn of_outputs(blocks: Tensor, alpha: f64, rescale: Option<Tensor>) -> Result<Option<Change>> {
    let rows = match *blocks.dims() {
        [count, size, other] if size == other => count * size,
        // The last stage pairs runs of rows that are twice as long as the stage before it does.
        [stages, count, size, other]
            if size == other && size % 2 == 0 && stages <= count.trailing_zeros() as usize + 1 =>
        {
            count * size
        }
        _ => return Ok(None),
    };
    if rescale.as_ref().is_some_and(|rescale| rescale.elem_count() != rows) {
        return Ok(None);
    }
    let mut tensors = vec![("oft_blocks", blocks)];
    tensors.extend(rescale.map(|rescale| ("rescale", rescale)));
    if alpha > 0.0 {
        tensors.push(("limit", number(alpha * rows as f64)?));
    }
    Ok(Some(Change::Comfy { tensors, rows: Extent::Exactly(rows), columns: Extent::MultipleOf(1) }))
}

/// OFTv2, as PEFT and OneTrainer save it, or `None` if `triangles` holds no triangles. `scaled` is OneTrainer's option.
pub fn of_inputs(triangles: &Tensor, scaled: bool, settings: &Oft, by_peft: bool) -> Result<Option<Change>> {
    let &[count, values] = triangles.dims() else { return Ok(None) };
    let size = (2 * values).isqrt() + 1;
    if size * (size - 1) != 2 * values {
        return Ok(None);
    }
    let mut triangles = triangles.to_dtype(DType::F32)?;
    if scaled {
        triangles = (triangles / (2.0 * ((size - 1) as f64).sqrt()))?;
    }
    if settings.constrained {
        let limit = settings.eps / (count as f64).sqrt();
        let norms = (triangles.sqr()?.sum_keepdim(1)? * 2.0)?.sqrt()?;
        triangles = triangles.broadcast_div(&(norms / limit)?.maximum(1f32)?)?;
    }
    let mut tensors = vec![("oft_R", triangles)];
    if settings.neumann {
        tensors.push(("series", Tensor::new(series(settings), &Device::Cpu)?));
    }
    if !by_peft {
        tensors.push(("transposed_on_convolutions", number(1.0)?));
    }
    let columns = if count == 1 { Extent::MultipleOf(size) } else { Extent::Exactly(count * size) };
    Ok(Some(Change::Comfy { tensors, rows: Extent::MultipleOf(1), columns }))
}

/// `I + 2Q + 2Q² + …`. From PEFT 0.18 on, a series of more than two terms ends with a plain power, at least the third.
fn series(settings: &Oft) -> Vec<f32> {
    let doubled = |count| std::iter::once(1.0).chain(std::iter::repeat_n(2.0, count));
    match settings.terms {
        terms @ 3.. if !settings.before_peft_0_18 => doubled(terms.max(4) - 2).chain([1.0]).collect(),
        terms => doubled(terms.saturating_sub(1)).collect(),
    }
}
