//! What a patch does to a parameter. The maths is in f32, whatever the factors are stored in.
//!
//! A parameter is a matrix here: its first axis by all the others. A bias or a norm's scale is one column.

use candle_core::{DType, Result, Tensor};

/// `up · down`.
#[derive(Debug, Clone)]
pub struct LowRank {
    pub up: Tensor,
    pub down: Tensor,
}

#[derive(Debug, Clone)]
pub enum Delta {
    LowRank(LowRank),
    /// LoHa: the two products, multiplied element by element.
    Hadamard(LowRank, LowRank),
    /// LoKr: the Kronecker product of a small matrix and a [`Delta::LowRank`] or [`Delta::Dense`].
    Kronecker(Tensor, Box<Delta>),
    Dense(Tensor),
}

/// DoRA's trained norms.
#[derive(Debug, Clone)]
pub enum Magnitude {
    /// `[outputs, 1]`.
    Rows(Tensor),
    /// `[1, input channels]`.
    Columns(Tensor),
}

#[derive(Debug, Clone)]
pub enum Change {
    /// `W + scale · delta`, then brought to `magnitude`. A strength moves from `W` towards that in a straight line.
    Add { delta: Delta, scale: f64, magnitude: Option<Magnitude> },
    /// Replaces the values, at any strength.
    Set(Tensor),
    /// An adapter that only the node computes: its tensors by name, and the shapes of layer that it fits.
    Comfy { tensors: Vec<(&'static str, Tensor)>, rows: Extent, columns: Extent },
}

/// The lengths of an axis that an adapter fits.
#[derive(Debug, Clone, Copy)]
pub enum Extent {
    Exactly(usize),
    MultipleOf(usize),
}

impl Extent {
    /// `length` if it fits that, and otherwise one that it does fit.
    pub fn on(self, length: usize) -> usize {
        match self {
            Self::MultipleOf(step) if length.is_multiple_of(step) => length,
            Self::Exactly(own) | Self::MultipleOf(own) => own,
        }
    }
}

fn wide(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_dtype(DType::F32)
}

fn pick(tensor: &Tensor, rows: &[u32]) -> Result<Tensor> {
    tensor.contiguous()?.index_select(&Tensor::new(rows, tensor.device())?, 0)
}

fn pad(tensor: &Tensor, columns: usize) -> Result<Tensor> {
    tensor.pad_with_zeros(1, 0, columns.saturating_sub(tensor.dim(1)?))?.contiguous()
}

impl LowRank {
    pub fn rank(&self) -> usize {
        self.up.dims()[1]
    }

    pub fn product(&self) -> Result<Tensor> {
        wide(&self.up)?.matmul(&wide(&self.down)?)
    }

    /// The down factor of a Tucker form: `core` is `[rank, rank, kernel…]` and `down` is `[rank, channels]`.
    pub fn fold_core(core: &Tensor, down: &Tensor) -> Result<Tensor> {
        let core = wide(core)?.reshape((core.dim(0)?, core.dim(1)?, ()))?;
        wide(down)?.t()?.contiguous()?.broadcast_matmul(&core)?.flatten_from(1)
    }

    fn picked(&self, rows: &[u32]) -> Result<Self> {
        Ok(Self { up: pick(&self.up, rows)?, down: self.down.clone() })
    }

    fn padded(&self, columns: usize) -> Result<Self> {
        Ok(Self { up: self.up.clone(), down: pad(&self.down, columns)? })
    }
}

impl Delta {
    /// Rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        match self {
            Self::LowRank(factors) | Self::Hadamard(factors, _) => (factors.up.dims()[0], factors.down.dims()[1]),
            Self::Kronecker(left, right) => {
                (left.dims()[0].saturating_mul(right.shape().0), left.dims()[1].saturating_mul(right.shape().1))
            }
            Self::Dense(values) => (values.dims()[0], values.dims()[1]),
        }
    }

    pub fn dense(&self) -> Result<Tensor> {
        match self {
            Self::LowRank(factors) => factors.product(),
            Self::Hadamard(first, second) => first.product()? * second.product()?,
            Self::Kronecker(left, right) => {
                let left = wide(left)?.unsqueeze(1)?.unsqueeze(3)?;
                left.broadcast_mul(&right.dense()?.unsqueeze(0)?.unsqueeze(2)?)?.reshape(self.shape())
            }
            Self::Dense(values) => wide(values),
        }
    }

    fn picked(&self, rows: &[u32]) -> Result<Self> {
        Ok(match self {
            Self::LowRank(factors) => Self::LowRank(factors.picked(rows)?),
            Self::Hadamard(first, second) => Self::Hadamard(first.picked(rows)?, second.picked(rows)?),
            Self::Kronecker(left, right) => {
                // Whole runs of the right side's rows are rows of the left side, so the product stays factored.
                let run = right.shape().0 as u32;
                let is_run = |rows: &[u32]| rows.iter().copied().eq(rows[0] / run * run..(rows[0] / run + 1) * run);
                if rows.chunks(run as usize).all(is_run) {
                    let runs: Vec<_> = rows.iter().step_by(run as usize).map(|row| row / run).collect();
                    Self::Kronecker(pick(left, &runs)?, right.clone())
                } else {
                    Self::Dense(pick(&self.dense()?, rows)?)
                }
            }
            Self::Dense(values) => Self::Dense(pick(values, rows)?),
        })
    }

    /// Its product with a few fixed vectors, which tells deltas apart without multiplying a LoRA out.
    fn probed(&self) -> Result<Tensor> {
        let columns = self.shape().1;
        let values = (0..columns * 4).map(|index| (index as f64).powi(2).sin() as f32).collect();
        let probes = Tensor::from_vec(values, (columns, 4), &candle_core::Device::Cpu)?;
        match self {
            Self::LowRank(LowRank { up, down }) => wide(up)?.matmul(&wide(down)?.matmul(&probes)?),
            _ => self.dense()?.matmul(&probes),
        }
    }

    /// With zeros for the inputs that it lacks, up to `columns`.
    pub fn padded(&self, columns: usize) -> Result<Self> {
        Ok(match self {
            Self::LowRank(factors) => Self::LowRank(factors.padded(columns)?),
            Self::Hadamard(first, second) => Self::Hadamard(first.padded(columns)?, second.padded(columns)?),
            Self::Kronecker(..) | Self::Dense(_) => Self::Dense(pad(&self.dense()?, columns)?),
        })
    }
}

impl Magnitude {
    pub fn values(&self) -> &Tensor {
        let (Self::Rows(values) | Self::Columns(values)) = self;
        values
    }

    /// `magnitude · weight / ‖weight‖`. A row or column of zeros stays zero.
    fn rescale(&self, weight: &Tensor) -> Result<Tensor> {
        let magnitude = self.values();
        let grouped = weight.reshape((weight.dim(0)?, magnitude.dim(1)?, ()))?;
        let squares = grouped.sqr()?.sum_keepdim(2)?;
        let squares = if matches!(self, Self::Columns(_)) { squares.sum_keepdim(0)? } else { squares };
        let unit = grouped.broadcast_div(&squares.sqrt()?.maximum(f32::MIN_POSITIVE)?)?;
        unit.broadcast_mul(&wide(magnitude)?.unsqueeze(2)?)?.reshape(weight.shape())
    }
}

impl Change {
    /// Rows and columns, unless only the node computes it.
    pub fn shape(&self) -> Option<(usize, usize)> {
        match self {
            Self::Add { delta, .. } => Some(delta.shape()),
            Self::Set(values) => values.dims2().ok(),
            Self::Comfy { .. } => None,
        }
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Add { magnitude: Some(_), .. } => "DoRA",
            Self::Add { delta: Delta::LowRank(_), .. } => "LoRA",
            Self::Add { delta: Delta::Hadamard(..), .. } => "LoHa",
            Self::Add { delta: Delta::Kronecker(..), .. } => "LoKr",
            Self::Add { delta: Delta::Dense(_), .. } => "diff",
            Self::Set(_) => "set",
            Self::Comfy { tensors, .. } if tensors.iter().any(|(suffix, _)| suffix.starts_with("oft_")) => "OFT",
            Self::Comfy { .. } => "GLoRA",
        }
    }

    /// The change that it makes to these rows, in this order.
    pub fn picked(&self, rows: impl IntoIterator<Item = usize>) -> Result<Self> {
        let rows: Vec<_> = rows.into_iter().map(|row| row as u32).collect();
        Ok(match self {
            Self::Add { delta, scale, magnitude } => {
                let magnitude = match magnitude {
                    Some(Magnitude::Rows(values)) => Some(Magnitude::Rows(pick(values, &rows)?)),
                    Some(Magnitude::Columns(_)) if rows.len() != delta.shape().0 => {
                        candle_core::bail!("is a DoRA by columns, which cannot be split into rows")
                    }
                    other => other.clone(),
                };
                Self::Add { delta: delta.picked(&rows)?, scale: *scale, magnitude }
            }
            Self::Set(values) => Self::Set(pick(values, &rows)?),
            Self::Comfy { rows: Extent::MultipleOf(1), .. } => self.clone(),
            Self::Comfy { .. } => candle_core::bail!("is {}, whose rows cannot be rearranged", self.kind()),
        })
    }

    /// The same values for a parameter of another shape, if it holds plain values.
    pub fn reshaped(&self, shape: (usize, usize)) -> Option<Self> {
        match self {
            Self::Add { delta: Delta::Dense(values), scale, magnitude: None } => {
                Some(Self::Add { delta: Delta::Dense(values.reshape(shape).ok()?), scale: *scale, magnitude: None })
            }
            Self::Set(values) => values.reshape(shape).ok().map(Self::Set),
            _ => None,
        }
    }

    /// Whether the two do the same to a parameter, to within the rounding of factors stored in bf16.
    pub fn same_as(&self, other: &Self) -> Result<bool> {
        let close = |ours: &Tensor, theirs: &Tensor| -> Result<bool> {
            let size = |values: Tensor| values.sqr()?.sum_all()?.to_scalar::<f32>().map(f32::sqrt);
            Ok(ours.dims() == theirs.dims() && size((wide(ours)? - wide(theirs)?)?)? <= 0.01 * size(wide(ours)?)?)
        };
        match (self, other) {
            (Self::Set(ours), Self::Set(theirs)) => close(ours, theirs),
            (Self::Add { delta, scale, magnitude }, Self::Add { delta: theirs, scale: by, magnitude: to }) => {
                let same_magnitude = match (magnitude, to) {
                    (Some(ours), Some(theirs)) => close(ours.values(), theirs.values())?,
                    (ours, theirs) => ours.is_none() && theirs.is_none(),
                };
                Ok(same_magnitude
                    && delta.shape() == theirs.shape()
                    && close(&(delta.probed()? * *scale)?, &(theirs.probed()? * *by)?)?)
            }
            _ => Ok(false),
        }
    }

    /// What it adds at `strength`, if that does not depend on the weight.
    pub fn delta(&self, strength: f64) -> Result<Tensor> {
        match self {
            Self::Add { delta, scale, magnitude: None } => delta.dense()? * (scale * strength),
            _ => candle_core::bail!("what {} adds depends on the weight", self.kind()),
        }
    }

    /// `weight`, in f32, after the change.
    pub fn apply(&self, weight: &Tensor, strength: f64) -> Result<Tensor> {
        match self {
            Self::Add { magnitude: None, .. } => weight + self.delta(strength)?,
            Self::Add { delta, scale, magnitude: Some(magnitude) } => {
                let full = magnitude.rescale(&(weight + (delta.dense()? * *scale)?)?)?;
                weight + ((full - weight)? * strength)?
            }
            Self::Set(values) => wide(values),
            Self::Comfy { .. } => candle_core::bail!("{} adapters are computed by the stack node only", self.kind()),
        }
    }
}

/// A change, placed on a model's parameter.
#[derive(Debug, Clone)]
pub struct Patch {
    /// The parameter's name in the model.
    pub key: String,
    /// Whether the model is a text encoder.
    pub text: bool,
    /// The first row and the count, where it covers only some.
    pub rows: Option<(usize, usize)>,
    /// Whether the parameter first gains rows and columns of zeros, up to the change's own.
    pub widens: bool,
    pub change: Change,
}

impl Patch {
    /// `weight`, in f32, after the patch. Patches apply one after another, so those that do not commute keep their order.
    pub fn apply(&self, weight: &Tensor, strength: f64) -> Result<Tensor> {
        let (rows, columns) = self.change.shape().unwrap_or(weight.dims2()?);
        let grown = || pad(weight, columns)?.pad_with_zeros(0, 0, rows.saturating_sub(weight.dim(0)?));
        let weight = if self.widens { grown()? } else { weight.clone() };
        let first = self.rows.map_or(0, |(first, _)| first);
        let changed = self.change.apply(&weight.narrow(0, first, rows)?, strength)?;
        weight.slice_scatter0(&changed.contiguous()?, first)
    }
}
