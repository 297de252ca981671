//! Tensors' values on their way in from a file and out to Python.

use std::cell::RefCell;
use std::io::{Read, Seek, SeekFrom};

use candle_core::{DType, Device, Tensor};
use half::{bf16, f16};
use safetensors::Dtype;

use super::header::Header;

pub trait Seekable: Read + Seek {}

impl<T: Read + Seek> Seekable for T {}

/// The tensors of a safetensors file. It is read, never mapped: a mapped file that shrinks ends the process.
pub struct Source<'a> {
    pub header: &'a Header,
    pub file: RefCell<&'a mut dyn Seekable>,
}

/// A tensor's values, row by row. 16-bit floats are given as their bits, since numpy has no bf16.
pub enum Values {
    F32(Vec<f32>),
    F16(Vec<i16>),
    Bf16(Vec<i16>),
}

impl Values {
    pub fn of(tensor: &Tensor) -> candle_core::Result<Self> {
        let flat = tensor.flatten_all()?;
        Ok(match tensor.dtype() {
            DType::F16 => Self::F16(flat.to_vec1::<f16>()?.into_iter().map(|x| x.to_bits().cast_signed()).collect()),
            DType::BF16 => Self::Bf16(flat.to_vec1::<bf16>()?.into_iter().map(|x| x.to_bits().cast_signed()).collect()),
            _ => Self::F32(flat.to_vec1()?),
        })
    }
}

impl Source<'_> {
    /// A copy of the tensor `key`: f32, f16 and bf16 as stored, fp8 widened exactly to bf16, the rest as f32.
    pub fn tensor(&self, key: &str) -> Result<Tensor, String> {
        let (dtype, shape, stored) = self.find(key)?;
        let bytes = stored.as_slice();
        let raw = |dtype| Tensor::from_raw_buffer(bytes, dtype, shape, &Device::Cpu);
        let (tensor, finite) = match dtype {
            Dtype::F32 => (raw(DType::F32), all(bytes, |x| f32::from_le_bytes(x).is_finite())),
            Dtype::F16 => (raw(DType::F16), all(bytes, |x| f16::from_le_bytes(x).is_finite())),
            Dtype::BF16 => (raw(DType::BF16), all(bytes, |x| bf16::from_le_bytes(x).is_finite())),
            Dtype::F64 | Dtype::F8_E4M3 | Dtype::F8_E5M2 | Dtype::F8_E4M3FNUZ | Dtype::F8_E5M2FNUZ => {
                let values = self.numbers(key)?;
                let finite = values.iter().all(|x| x.is_finite());
                let kept = if dtype == Dtype::F64 { DType::F32 } else { DType::BF16 };
                (Tensor::from_vec(values, shape, &Device::Cpu).and_then(|tensor| tensor.to_dtype(kept)), finite)
            }
            _ => {
                return Err(format!(
                    "`{key}` is stored as {dtype}, which is not a float. Export the LoRA unquantised."
                ));
            }
        };
        if !finite {
            return Err(format!("`{key}` holds NaN or infinite values: training diverged. Use an earlier save."));
        }
        tensor.map_err(|error| format!("`{key}`: {error}"))
    }

    /// The values of `key`, which may be integers.
    pub fn numbers(&self, key: &str) -> Result<Vec<f32>, String> {
        let (dtype, _, stored) = self.find(key)?;
        let bytes = stored.as_slice();
        Ok(match dtype {
            Dtype::F64 => each(bytes, |x| f64::from_le_bytes(x) as f32),
            Dtype::F32 => each(bytes, f32::from_le_bytes),
            Dtype::F16 => each(bytes, |x| f16::from_le_bytes(x).to_f32()),
            Dtype::BF16 => each(bytes, |x| bf16::from_le_bytes(x).to_f32()),
            Dtype::F8_E4M3 => fp8(bytes, 3, 7, |byte| byte & 0x7f == 0x7f),
            Dtype::F8_E5M2 => fp8(bytes, 2, 15, |byte| byte & 0x7c == 0x7c),
            Dtype::F8_E4M3FNUZ => fp8(bytes, 3, 8, |byte| byte == 0x80),
            Dtype::F8_E5M2FNUZ => fp8(bytes, 2, 16, |byte| byte == 0x80),
            Dtype::I64 => each(bytes, |x| i64::from_le_bytes(x) as f32),
            Dtype::I32 => each(bytes, |x| i32::from_le_bytes(x) as f32),
            Dtype::I16 => each(bytes, |x| i16::from_le_bytes(x).into()),
            Dtype::I8 => each(bytes, |x| i8::from_le_bytes(x).into()),
            Dtype::U8 => each(bytes, |[x]| x.into()),
            _ => return Err(format!("`{key}` is stored as {dtype}, which cannot be read. Export the LoRA again.")),
        })
    }

    /// The type, shape and bytes of `key`.
    pub fn find(&self, key: &str) -> Result<(Dtype, &[usize], Vec<u8>), String> {
        let info = self.header.tensors.get(key).filter(|info| info.data_offsets.0 < info.data_offsets.1);
        let info = info.ok_or_else(|| format!("`{key}` is empty. Export the LoRA again, from gathered weights."))?;
        let (start, end) = info.data_offsets;
        let (mut file, mut bytes) = (self.file.borrow_mut(), Vec::new());
        bytes.try_reserve_exact(end - start).map_err(|_| format!("`{key}` does not fit in memory."))?;
        bytes.resize(end - start, 0);
        let read =
            file.seek(SeekFrom::Start(self.header.data_start + start as u64)).and_then(|_| file.read_exact(&mut bytes));
        read.map_err(|error| format!("the file is truncated or still being written ({error}). Try again."))?;
        Ok((info.dtype, &info.shape, bytes))
    }
}

fn each<const N: usize>(bytes: &[u8], read: impl Fn([u8; N]) -> f32) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|chunk| read(*chunk)).collect()
}

/// No early exit, so that the loop vectorises.
fn all<const N: usize>(bytes: &[u8], holds: impl Fn([u8; N]) -> bool) -> bool {
    bytes.as_chunks().0.iter().fold(true, |all, chunk| all & holds(*chunk))
}

fn fp8(bytes: &[u8], mantissa_bits: i32, bias: i32, not_finite: impl Fn(u8) -> bool) -> Vec<f32> {
    let table: [f32; 256] = std::array::from_fn(|byte| {
        let (exponent, mantissa) = ((byte as i32 & 0x7f) >> mantissa_bits, byte as i32 & ((1 << mantissa_bits) - 1));
        let significand = if exponent == 0 { mantissa } else { mantissa | (1 << mantissa_bits) };
        let size = significand as f32 * 2f32.powi(exponent.max(1) - bias - mantissa_bits);
        match byte as u8 {
            byte if not_finite(byte) => f32::NAN,
            0x80.. => -size,
            _ => size,
        }
    });
    bytes.iter().map(|byte| table[usize::from(*byte)]).collect()
}
