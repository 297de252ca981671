//! Element types and weight storage formats.

use serde::Deserialize;

use crate::{Error, Result};

/// The element type of a tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum DType {
    F32,
    F16,
    Bf16,
    Fp8E4M3,
    Fp8E5M2,
    I8,
    U8,
}

impl DType {
    /// The type that torch calls `name`, without the `torch.` prefix.
    pub fn from_name(name: &str) -> Option<Self> {
        let all = [Self::F32, Self::F16, Self::Bf16, Self::Fp8E4M3, Self::Fp8E5M2, Self::I8, Self::U8];
        all.into_iter().find(|dtype| dtype.name() == name)
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "float32",
            Self::F16 => "float16",
            Self::Bf16 => "bfloat16",
            Self::Fp8E4M3 => "float8_e4m3fn",
            Self::Fp8E5M2 => "float8_e5m2",
            Self::I8 => "int8",
            Self::U8 => "uint8",
        }
    }

    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Fp8E4M3 | Self::Fp8E5M2 | Self::I8 | Self::U8 => 1,
        }
    }

    pub const fn is_float(self) -> bool {
        !matches!(self, Self::I8 | Self::U8)
    }

    /// Whether activations can have this type.
    pub const fn is_compute(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }
}

/// Declares [`Gguf`] from one row for each format: its variant, GGUF's name, and the values and bytes in a block.
macro_rules! gguf_formats {
    ($($format:ident $name:literal $values:literal $bytes:literal,)*) => {
        /// A GGUF block format. Each row of a weight is a whole number of blocks.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum Gguf {
            $($format,)*
        }

        impl Gguf {
            /// Every format that the back ends read.
            pub const ALL: &[Self] = &[$(Self::$format,)*];

            /// What GGUF calls it, such as `Q4_K`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$format => $name,)*
                }
            }

            /// Values and bytes in one block.
            pub const fn block(self) -> (usize, usize) {
                match self {
                    $(Self::$format => ($values, $bytes),)*
                }
            }
        }
    };
}

gguf_formats! {
    Q8_0 "Q8_0" 32 34,
    Q5_1 "Q5_1" 32 24,
    Q5_0 "Q5_0" 32 22,
    Q4_1 "Q4_1" 32 20,
    Q4_0 "Q4_0" 32 18,
    Q6K "Q6_K" 256 210,
    Q5K "Q5_K" 256 176,
    Q4K "Q4_K" 256 144,
    Q3K "Q3_K" 256 110,
    Q2K "Q2_K" 256 84,
}

impl Gguf {
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|format| format.name() == name)
    }
}

/// ComfyUI's ConvRot: each group of a row's values is multiplied by one orthogonal matrix, which spreads outliers.
///
/// The matrix is the Kronecker power of the 4×4 matrix that is 1 everywhere but −1 on its anti-diagonal, over
/// √group. It is its own inverse, so rotating both operands of a matmul leaves their product as it was.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rotation(usize);

impl Rotation {
    /// Groups of one value.
    pub const NONE: Self = Self(1);
    /// The group that ComfyUI's files have, and that its own fast kernels take.
    const USUAL: usize = 256;

    /// `None` unless `group` is a power of 4.
    pub fn new(group: usize) -> Option<Self> {
        (group.is_power_of_two() && group.trailing_zeros().is_multiple_of(2)).then_some(Self(group))
    }

    /// The rotation of a weight that we quantise: the largest group, up to the usual one, that divides `inputs`.
    pub fn for_width(inputs: usize) -> Self {
        Self(1 << (((inputs | Self::USUAL).trailing_zeros() / 2) * 2))
    }

    pub const fn group(self) -> usize {
        self.0
    }
}

/// How a weight's values are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Storage {
    /// One float per value.
    Float(DType),
    /// ComfyUI's `int8_tensorwise`: the codes of rows that were rotated first.
    Int8(Rotation),
    Gguf(Gguf),
}

impl Storage {
    /// From the fields of Python's `WeightFormat`. `None` for the kind that our kernels do not read.
    ///
    /// # Errors
    ///
    /// If the fields describe no format of their kind.
    pub fn from_fields(kind: &str, name: &str, block_values: usize) -> Result<Option<Self>> {
        let storage = match kind {
            "other" => return Ok(None),
            "float" => DType::from_name(name).filter(|dtype| dtype.is_float()).map(Self::Float),
            "int8" => Rotation::new(block_values).map(Self::Int8),
            "gguf" => Gguf::from_name(name).map(Self::Gguf),
            _ => None,
        };
        storage.map(Some).ok_or_else(|| Error::Input(format!("unknown weight storage: {name}")))
    }

    /// Whether a value has 8 bits or fewer, so that a LoRA must not be rounded into it.
    pub const fn is_narrow(self) -> bool {
        !matches!(self, Self::Float(dtype) if dtype.is_compute())
    }
}

/// The format of a layer's weight, whether or not our kernels read it. `python/lorasafe/engine/formats.py` mirrors it.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "(String, String, usize, usize)")]
pub struct WeightFormat {
    /// As users read it.
    pub name: String,
    /// Absent where only ComfyUI multiplies it.
    pub storage: Option<Storage>,
}

impl WeightFormat {
    pub fn is_int8(&self) -> bool {
        matches!(self.storage, Some(Storage::Int8(_)))
    }

    /// Whether it is one float of the dtype that torch calls `name` for each value.
    pub fn is_dtype(&self, name: &str) -> bool {
        matches!(self.storage, Some(Storage::Float(dtype)) if dtype.name() == name)
    }

    /// As [`Storage::is_narrow`]. A format that we do not read is taken to be.
    pub fn is_narrow(&self) -> bool {
        self.storage.is_none_or(Storage::is_narrow)
    }
}

impl TryFrom<(String, String, usize, usize)> for WeightFormat {
    type Error = Error;

    fn try_from((kind, name, block_values, _): (String, String, usize, usize)) -> Result<Self> {
        Ok(Self { storage: Storage::from_fields(&kind, &name, block_values)?, name })
    }
}

#[cfg(test)]
impl From<&str> for WeightFormat {
    fn from(name: &str) -> Self {
        let known = |kind| Storage::from_fields(kind, name, 1).ok().flatten();
        let storage = if name.starts_with("int8") { known("int8") } else { known("float").or(known("gguf")) };
        Self { name: name.into(), storage }
    }
}
