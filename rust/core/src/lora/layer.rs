//! One module's tensors, checked against each other and turned into changes.

use candle_core::{DType, Tensor};

use super::algebra::{Change, Delta, Extent, LowRank, Magnitude};
use super::config::Settings;
use super::header::{Module, as_matrix};
use super::key::{Name, Role};
use super::values::Source;
use super::{names, oft};

/// The most values that one patched parameter may have. Small factors can describe a huge product.
const MAX_VALUES: usize = 1 << 30;

/// The most values that are multiplied out while a file is read: a Tucker core, or the left side of a LoKr.
const MAX_FOLDED: usize = 1 << 26;

/// Everything that a file does to one module.
#[derive(Debug)]
pub struct Layer {
    pub stem: String,
    pub name: Name,
    pub rank: Option<usize>,
    pub scale: Option<(f64, ScaleSource)>,
    /// Whether the file says that the module must grow to fit.
    pub reshapes: bool,
    /// Whether its keys keep `default`, the name that PEFT gives an adapter, as DiffSynth's do.
    pub named_default: bool,
    /// [`Settings::gate_first`].
    pub gate_first: Option<bool>,
    /// In the order in which they apply.
    pub pieces: Vec<Piece>,
}

#[derive(Debug, Clone)]
pub struct Piece {
    pub bias: bool,
    /// The first row and the module's row count, where it covers only some.
    pub within: Option<(usize, usize)>,
    pub change: Change,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ScaleSource {
    Tensor,
    /// The tensor, over the rank of one of the pieces that kohya's `split_qkv` joined.
    Split,
    Config,
    Header,
    Assumed,
}

/// Why a module cannot be used.
pub struct Problem(pub String);

impl From<String> for Problem {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl From<candle_core::Error> for Problem {
    fn from(error: candle_core::Error) -> Self {
        Self(format!("its factors' shapes disagree ({error}). Export the LoRA again."))
    }
}

type Result<T> = std::result::Result<T, Problem>;

struct Reader<'a, 'file> {
    module: &'a Module,
    source: &'a Source<'file>,
    settings: &'a Settings,
}

/// Query, key and value, and the MLP if there are rows after them.
fn fused_pieces(rows: usize, hidden: usize) -> usize {
    if rows > 3 * hidden { 4 } else { 3 }
}

impl Piece {
    /// The rows and columns that the whole parameter has, going by this piece.
    pub fn module_shape(&self) -> Option<(usize, usize)> {
        let (rows, columns) = self.change.shape()?;
        Some((self.within.map_or(rows, |(_, all)| all), columns))
    }
}

impl Layer {
    pub fn read(module: &Module, source: &Source, settings: &Settings) -> Result<Self> {
        let reader = Reader { module, source, settings };
        let (stem, name) = (module.stem.clone(), module.name.clone());
        let reshapes = module.keys.contains_key(&Role::Reshape);
        let named_default = module.keys.values().any(|key| key.ends_with(".default.weight"));
        let (gate_first, pieces) = (settings.gate_first, Vec::new());
        let mut layer = Self { stem, name, rank: None, scale: None, reshapes, named_default, gate_first, pieces };
        let whole = |bias, change| Piece { bias, within: None, change };
        let dense = |values, scale| Change::Add { delta: Delta::Dense(values), scale, magnitude: None };

        for (role, bias) in [(Role::Set, false), (Role::SetBias, true)] {
            layer.pieces.extend(reader.matrix(role)?.map(|values| whole(bias, Change::Set(values))));
        }
        let mut scale = 1.0;
        if let Some(pieces) = reader.rotations()? {
            layer.pieces.extend(pieces);
        } else if let Some(change) = reader.glora()? {
            layer.pieces.push(whole(false, change));
        } else if let Some((delta, rank)) = reader.delta()? {
            let split = reader.split_rank(&delta)?;
            layer.rank = split.or(rank);
            layer.scale =
                reader.scale(layer.rank)?.map(|(scale, source)| (scale, split.map_or(source, |_| ScaleSource::Split)));
            scale = layer.scale.map_or(1.0, |(scale, _)| scale);
            layer.pieces.extend(reader.pieces(delta, scale)?);
        } else if reader.has(Role::Magnitude) {
            return Err(reader.incomplete());
        }
        for (role, bias, scale) in [(Role::Diff, false, 1.0), (Role::DiffBias, true, 1.0), (Role::UpBias, true, scale)]
        {
            layer.pieces.extend(reader.matrix(role)?.map(|values| whole(bias, dense(values, scale))));
        }
        Ok(layer)
    }
}

impl Reader<'_, '_> {
    fn has(&self, role: Role) -> bool {
        self.module.keys.contains_key(&role)
    }

    fn tensor(&self, role: Role) -> Result<Option<Tensor>> {
        Ok(self.module.keys.get(&role).map(|key| self.source.tensor(key)).transpose()?)
    }

    fn matrix(&self, role: Role) -> Result<Option<Tensor>> {
        let flat = |tensor: Tensor| Ok(tensor.reshape((tensor.dims().first().copied().unwrap_or(1), ()))?);
        self.tensor(role)?.map(flat).transpose()
    }

    fn incomplete(&self) -> Problem {
        let keys: Vec<_> = self.module.keys.values().map(String::as_str).collect();
        Problem(format!("a factor is missing beside `{}`. Export the LoRA again.", keys.join("`, `")))
    }

    fn disagree(&self) -> Problem {
        let shape = |key: &String| Some(format!("`{key}` is {:?}", self.source.header.shape(key)?));
        let shapes: Vec<_> = self.module.keys.values().filter_map(shape).collect();
        Problem(format!("factors' shapes disagree: {}. Export the LoRA again.", shapes.join(", ")))
    }

    /// An OFT of any kind: one piece, or one for each part of a fused layer.
    fn rotations(&self) -> Result<Option<Vec<Piece>>> {
        let count = self.module.keys.keys().filter(|role| matches!(role, Role::OftBlocks(_))).count();
        let triangles = self.tensor(Role::OftTriangles)?;
        if count == 0 && triangles.is_none() {
            return Ok(None);
        }
        if self.has(Role::Magnitude) || self.delta()?.is_some() || count > 0 && triangles.is_some() {
            return Err(self.two_kinds());
        }
        let piece = |within, change: Option<Change>| -> Result<Piece> {
            Ok(Piece { bias: false, within, change: change.ok_or_else(|| self.disagree())? })
        };
        if let Some(triangles) = triangles {
            let by_peft = self.settings.oft.configured || self.module.name.convention == Some("PEFT");
            let change = oft::of_inputs(&triangles, self.has(Role::OftScaled), &self.settings.oft, by_peft)?;
            return Ok(Some(vec![piece(None, change)?]));
        }
        let alpha = self.module.keys.get(&Role::Alpha).map(|key| self.alpha(key)).transpose()?.unwrap_or(0.0);
        let blocks = |index| self.tensor(Role::OftBlocks(index as u8))?.ok_or_else(|| self.incomplete());
        let blocks = (0..count).map(blocks).collect::<Result<Vec<_>>>()?;
        let rows = |blocks: &Tensor| blocks.dims().iter().rev().skip(1).take(2).product::<usize>();
        let (all, mut first, mut pieces) = (blocks.iter().map(rows).sum(), 0, Vec::new());
        for blocks in blocks {
            let within = (count > 1).then_some((first, all));
            first += rows(&blocks);
            pieces.push(piece(within, oft::of_outputs(blocks, alpha, self.tensor(Role::OftRescale)?)?)?);
        }
        Ok(Some(pieces))
    }

    fn two_kinds(&self) -> Problem {
        Problem(format!("`{}` has two kinds of adapter. Save each in a file of its own.", self.module.stem))
    }

    fn glora(&self) -> Result<Option<Change>> {
        if !self.has(Role::Comfy("a1.weight")) {
            return Ok(None);
        }
        let mut tensors = Vec::new();
        for (role, key) in &self.module.keys {
            match role {
                Role::Comfy(suffix) => tensors.push((*suffix, self.source.tensor(key)?)),
                Role::Magnitude => tensors.push(("dora_scale", self.source.tensor(key)?)),
                Role::Alpha => {
                    tensors.push(("alpha", Tensor::new(self.alpha(key)? as f32, &candle_core::Device::Cpu)?))
                }
                _ => {}
            }
        }
        let (rows, columns) = self.glora_shape()?;
        Ok(Some(Change::Comfy { tensors, rows: Extent::Exactly(rows), columns: Extent::Exactly(columns) }))
    }

    /// The shape of the layer that a GLoRA is for.
    fn glora_shape(&self) -> Result<(usize, usize)> {
        let shape = |suffix| self.source.header.shape(self.module.keys.get(&Role::Comfy(suffix))?);
        let matrix = |suffix| shape(suffix).map(as_matrix).ok_or_else(|| self.incomplete());
        let (a1, a2, b1, b2) = (matrix("a1.weight")?, matrix("a2.weight")?, matrix("b1.weight")?, matrix("b2.weight")?);
        // LyCORIS has saved GLoRA's pairs in both orders. On a square layer, only the rank being smaller tells which.
        if [a2.1, b1.0, b2.1] == [a1.0; 3] && a1.1 == a2.0 && a1.0 <= a1.1 {
            Ok((b2.0, b1.1))
        } else if [a2.0, b1.1, b2.0] == [a1.1; 3] && a1.0 == a2.1 {
            Ok((b1.0, b2.1))
        } else {
            Err(self.disagree())
        }
    }

    /// A pair of factors, with a Tucker core folded in. Their ranks are not compared yet.
    fn factors(&self, up: Role, down: Role, core: Option<Role>) -> Result<Option<LowRank>> {
        let core = core.map(|core| self.tensor(core)).transpose()?.flatten();
        match (self.matrix(up)?, self.matrix(down)?, core) {
            (None, None, None) => Ok(None),
            (Some(up), Some(down), None) => Ok(Some(LowRank { up, down })),
            (Some(factor), Some(down), Some(core)) => {
                if core.rank() < 2 || core.dims()[1] != down.dim(0)? || core.elem_count() * down.dim(1)? > MAX_FOLDED {
                    return Err(self.disagree());
                }
                // LoHa and LoKr store the up factor of a Tucker form transposed.
                let up = if up == Role::Up { factor } else { factor.t()?.contiguous()? };
                Ok(Some(LowRank { up, down: LowRank::fold_core(&core, &down)? }))
            }
            _ => Err(self.incomplete()),
        }
    }

    fn matched_factors(&self, up: Role, down: Role, core: Option<Role>) -> Result<Option<LowRank>> {
        match self.factors(up, down, core)? {
            Some(factors) if factors.rank() != factors.down.dim(0)? => Err(self.disagree()),
            factors => Ok(factors),
        }
    }

    /// The module's delta, and the rank that its alpha is divided by.
    fn delta(&self) -> Result<Option<(Delta, Option<usize>)>> {
        let lora = self.factors(Role::Up, Role::Down, Some(Role::Mid))?.map(|factors| {
            let rank = factors.rank();
            (Delta::LowRank(factors), Some(rank))
        });
        let mut found = [lora, self.hadamard()?, self.kronecker()?].into_iter().flatten();
        let first = found.next();
        if found.next().is_some() {
            return Err(self.two_kinds());
        }
        first.as_ref().map_or(Ok(()), |(delta, _)| self.check_size(delta, MAX_VALUES))?;
        Ok(first)
    }

    fn check_size(&self, delta: &Delta, limit: usize) -> Result<()> {
        let (rows, columns) = delta.shape();
        if rows.saturating_mul(columns) > limit {
            let stem = &self.module.stem;
            return Err(Problem(format!("`{stem}` is {rows}×{columns}, over the limit of {limit} values.")));
        }
        Ok(())
    }

    fn hadamard(&self) -> Result<Option<(Delta, Option<usize>)>> {
        let product = |n| self.matched_factors(Role::HadaUp(n), Role::HadaDown(n), Some(Role::HadaCore(n)));
        match (product(1)?, product(2)?) {
            (None, None) => Ok(None),
            (Some(first), Some(second)) => {
                if (first.up.dim(0)?, first.down.dim(1)?) != (second.up.dim(0)?, second.down.dim(1)?) {
                    return Err(self.disagree());
                }
                let rank = first.rank();
                Ok(Some((Delta::Hadamard(first, second), Some(rank))))
            }
            _ => Err(self.incomplete()),
        }
    }

    fn kronecker(&self) -> Result<Option<(Delta, Option<usize>)>> {
        let side = |n, core| -> Result<Option<(Delta, Option<usize>)>> {
            let factors = self.matched_factors(Role::KronUp(n), Role::KronDown(n), core)?;
            Ok(match (self.matrix(Role::Kron(n))?, factors) {
                (Some(_), Some(_)) => return Err(self.disagree()),
                (Some(whole), None) => Some((Delta::Dense(whole), None)),
                (None, factors) => factors.map(|factors| (Delta::LowRank(factors.clone()), Some(factors.rank()))),
            })
        };
        match (side(1, None)?, side(2, Some(Role::KronCore))?) {
            (None, None) => Ok(None),
            (Some((left, left_rank)), Some((right, right_rank))) => {
                self.check_size(&left, MAX_FOLDED)?;
                Ok(Some((Delta::Kronecker(left.dense()?, Box::new(right)), right_rank.or(left_rank))))
            }
            _ => Err(self.incomplete()),
        }
    }

    fn alpha(&self, key: &str) -> Result<f64> {
        match self.source.numbers(key)?[..] {
            [alpha] if alpha.is_finite() => Ok(alpha.into()),
            _ => Err(Problem(format!("`{key}` is NaN, infinite or not a single number. Export the LoRA again."))),
        }
    }

    /// The rank that a fused layer was trained at, if kohya's `split_qkv` saved it. That lays the pieces' up factors
    /// along a diagonal, which multiplies the rank by their number, and leaves alpha as it was.
    fn split_rank(&self, delta: &Delta) -> Result<Option<usize>> {
        let (Delta::LowRank(factors), Some(trained), Some(key)) =
            (delta, self.settings.split_alpha, self.module.keys.get(&Role::Alpha))
        else {
            return Ok(None);
        };
        let (rows, hidden) = delta.shape();
        let (count, joined) = (fused_pieces(rows, hidden), factors.rank());
        let unchanged = (self.alpha(key)? / trained - 1.0).abs() < 0.01; // The tensor may be in bf16.
        if !unchanged || rows < 3 * hidden || joined != factors.down.dim(0)? || !joined.is_multiple_of(count) {
            return Ok(None);
        }
        let rank = joined / count;
        let up = factors.up.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
        let diagonal = up.chunks(joined).enumerate().all(|(row, values)| {
            let own = (row / hidden).min(count - 1);
            values.chunks(rank).enumerate().all(|(piece, values)| piece == own || values.iter().all(|x| *x == 0.0))
        });
        Ok(diagonal.then_some(rank))
    }

    fn scale(&self, rank: Option<usize>) -> Result<Option<(f64, ScaleSource)>> {
        let Settings { alpha: configured, rank_stabilised, .. } = *self.settings;
        let Some(rank) = rank.map(|rank| rank as f64) else {
            // A LoKr with no factored side. LyCORIS ignores its alpha, which is often infinite; PEFT does not.
            let ratio = configured.zip(self.settings.rank).map(|(alpha, rank)| alpha / rank);
            return Ok(ratio.filter(|ratio| ratio.is_finite()).map(|ratio| (ratio, ScaleSource::Config)));
        };
        let stored = self.module.keys.get(&Role::Alpha).map(|key| self.alpha(key)).transpose()?;
        let divisor = if rank_stabilised { rank.sqrt() } else { rank };
        Ok(Some(match (stored, configured) {
            // A converter that wrote another alpha than the configuration's has already allowed for rsLoRA.
            (Some(alpha), Some(other)) if alpha as f32 != other as f32 => (alpha / rank, ScaleSource::Tensor),
            (Some(alpha), _) => (alpha / divisor, ScaleSource::Tensor),
            (None, _) => {
                let configured = self.settings.scale(rank).map(|scale| (scale, ScaleSource::Config));
                let in_header = self.settings.header.scale(rank).map(|scale| (scale, ScaleSource::Header));
                configured.or(in_header).unwrap_or((1.0, ScaleSource::Assumed))
            }
        }))
    }

    fn magnitude(&self, (rows, columns): (usize, usize)) -> Result<Option<Magnitude>> {
        let Some(values) = self.matrix(Role::Magnitude)? else { return Ok(None) };
        match values.dims2()? {
            (length, 1) if length == rows => Ok(Some(Magnitude::Rows(values))),
            (1, length) if columns.is_multiple_of(length) && length > 1 => Ok(Some(Magnitude::Columns(values))),
            _ => Err(self.disagree()),
        }
    }

    /// One piece, or for a fused layer whose factors were trained apart and stacked, one each for q, k, v and the MLP.
    fn pieces(&self, delta: Delta, scale: f64) -> Result<Vec<Piece>> {
        let (rows, inputs) = delta.shape();
        let magnitude = self.magnitude((rows, inputs))?;
        let stacked = match delta {
            Delta::LowRank(factors) if factors.rank() != factors.down.dim(0)? => factors,
            delta => {
                return Ok(vec![Piece { bias: false, within: None, change: Change::Add { delta, scale, magnitude } }]);
            }
        };
        let rank = stacked.rank();
        let hidden = names::query_rows(&self.module.name.path, rows, inputs).ok_or_else(|| self.disagree())?;
        let count = fused_pieces(rows, hidden);
        if stacked.down.dim(0)? != count * rank {
            return Err(self.disagree());
        }
        let piece = |index: usize| {
            let (first, length) = (index * hidden, if index < 3 { hidden } else { rows - 3 * hidden });
            let (up, down) = (stacked.up.narrow(0, first, length)?, stacked.down.narrow(0, index * rank, rank)?);
            let magnitude = match &magnitude {
                Some(Magnitude::Rows(values)) => Some(Magnitude::Rows(values.narrow(0, first, length)?)),
                Some(Magnitude::Columns(_)) => return Err(self.disagree()),
                None => None,
            };
            let change = Change::Add { delta: Delta::LowRank(LowRank { up, down }), scale, magnitude };
            Ok(Piece { bias: false, within: Some((first, rows)), change })
        };
        (0..count).map(piece).collect()
    }
}
