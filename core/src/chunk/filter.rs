//! Undoing the compressors and filters of HDF5's and Zarr's chunks.

use std::fmt;
use std::io::Read;
use std::str::FromStr;

use ndlake_array::{DType, Error, Kind, Result, fail};
use rust_hdf5::format::messages::filter as hdf5;

fn invalid(cause: impl ToString) -> Error {
    Error::Invalid(cause.to_string())
}

/// One step by which another format encodes a chunk. As text, it is what a [`Piece`](crate::Piece) lists.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Filter {
    /// One that only rounds when it writes.
    Nothing,
    Zlib,
    Gzip,
    Zstd,
    Bzip2,
    Lzma,
    Blosc,
    /// Four bytes of checksum after the rest.
    Crc32c,
    /// Four bytes of checksum before the rest.
    Crc32,
    /// One block after its size, as numcodecs writes it.
    Lz4,
    /// Any other of HDF5's, with its number and parameters.
    Hdf5(u16, Vec<u32>),
    /// Booleans, eight to a byte.
    PackedBits,
    /// Little-endian numbers that are stored in the first dtype and read in the second.
    Cast(DType, DType),
    Delta(DType, DType),
    /// The same, with a scale and an offset.
    Scaled(DType, DType, f64, f64),
}

const WITHOUT_PARAMETERS: [(Filter, &str); 11] = [
    (Filter::Nothing, "nothing"),
    (Filter::Zlib, "zlib"),
    (Filter::Gzip, "gzip"),
    (Filter::Zstd, "zstd"),
    (Filter::Bzip2, "bz2"),
    (Filter::Lzma, "lzma"),
    (Filter::Blosc, "blosc"),
    (Filter::Crc32c, "crc32c"),
    (Filter::Crc32, "crc32"),
    (Filter::Lz4, "lz4"),
    (Filter::PackedBits, "packbits"),
];

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Filter::Hdf5(id, parameters) => {
                write!(f, "hdf5 {id}").and_then(|()| parameters.iter().try_for_each(|number| write!(f, " {number}")))
            }
            Filter::Cast(stored, read) => write!(f, "astype {stored} {read}"),
            Filter::Delta(stored, read) => write!(f, "delta {stored} {read}"),
            Filter::Scaled(stored, read, scale, offset) => {
                write!(f, "fixedscaleoffset {stored} {read} {scale:?} {offset:?}")
            }
            _ => f.write_str(WITHOUT_PARAMETERS.iter().find(|known| known.0 == *self).map_or("", |known| known.1)),
        }
    }
}

impl FromStr for Filter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let real =
            |name: &str| name.parse().ok().filter(|dtype: &DType| !dtype.is_text() && *dtype == dtype.component());
        let parsed = || match Vec::from_iter(text.split(' '))[..] {
            ["hdf5", id, ref parameters @ ..] => {
                let parameters = parameters.iter().map(|number| number.parse().ok()).collect::<Option<Vec<u32>>>()?;
                Filter::of_hdf5(id.parse().ok()?, &parameters)
            }
            ["astype", stored, read] => Some(Filter::Cast(real(stored)?, real(read)?)),
            ["delta", stored, read] => Some(Filter::Delta(real(stored)?, real(read)?)),
            ["fixedscaleoffset", stored, read, scale, offset] => {
                Some(Filter::Scaled(real(stored)?, real(read)?, scale.parse().ok()?, offset.parse().ok()?))
            }
            _ => WITHOUT_PARAMETERS.into_iter().find(|known| known.1 == text).map(|known| known.0),
        };
        parsed().ok_or_else(|| invalid(format_args!("unknown filter {text:?}")))
    }
}

impl Filter {
    /// The most that a chunk of another format may decode to.
    pub const MAX_BYTES: usize = 4 << 30;

    /// HDF5's own filters are below 256, and the others are registered with the HDF Group.
    pub const HDF5_PLUGINS: [i32; 9] = [307, 32000, 32001, 32004, 32008, 32015, 32022, 32023, 32026];

    /// By HDF5's number and parameters.
    pub fn of_hdf5(id: i32, parameters: &[u32]) -> Option<Filter> {
        Some(match id {
            1 => Filter::Zlib,
            32001 => Filter::Blosc,
            32015 => Filter::Zstd,
            32022 | 32023 => Filter::Nothing,
            _ if (2..=4).contains(&id) || Self::HDF5_PLUGINS.contains(&id) => {
                Filter::Hdf5(id as u16, parameters.to_vec())
            }
            _ => return None,
        })
    }

    /// It refuses to give more than `limit` bytes.
    pub fn undo(&self, bytes: &[u8], limit: usize) -> Result<Vec<u8>> {
        match self {
            Filter::Nothing => Ok(bytes.to_vec()),
            Filter::Zlib => drain(flate2::bufread::ZlibDecoder::new(bytes), bytes, limit),
            Filter::Gzip => drain(flate2::bufread::MultiGzDecoder::new(bytes), bytes, limit),
            Filter::Zstd => drain(zstd::Decoder::with_buffer(bytes).map_err(invalid)?, bytes, limit),
            Filter::Bzip2 => drain(bzip2::bufread::MultiBzDecoder::new(bytes), bytes, limit),
            Filter::Lzma => drain(lzma_rust2::XzReader::new_mem_limit(bytes, true, 1 << 20), bytes, limit),

            Filter::Blosc => blosc(bytes, limit),
            Filter::Crc32 => {
                let mut crc = flate2::Crc::new();
                let (sum, rest) = bytes.split_at(bytes.len().min(4));
                crc.update(rest);
                if crc.sum().to_le_bytes() != sum {
                    fail!(Invalid, "a chunk does not match its checksum");
                }
                Ok(rest.to_vec())
            }
            Filter::Crc32c => match bytes.split_last_chunk() {
                Some((rest, sum)) if crc32c::crc32c(rest) == u32::from_le_bytes(*sum) => Ok(rest.to_vec()),
                _ => fail!(Invalid, "a chunk does not match its checksum"),
            },

            Filter::Lz4 => {
                let (size, block) = lz4_flex::block::uncompressed_size(bytes).map_err(invalid)?;
                lz4_block(block, within(size, limit)?)
            }
            Filter::Hdf5(id, parameters) => {
                let filters = vec![hdf5::Filter { id: *id, flags: 0, name: None, cd_values: parameters.clone() }];
                hdf5::reverse_filters_masked_bounded(&hdf5::FilterPipeline { filters }, bytes, 0, limit)
                    .map_err(invalid)
            }
            Filter::PackedBits => {
                let Some((&unused, bits)) = bytes.split_first() else { fail!(Invalid, "a chunk is empty") };
                let count = within((8 * bits.len()).saturating_sub(unused.into()), limit)?;
                Ok((0..count).map(|index| bits[index / 8] >> (7 - index % 8) & 1).collect())
            }
            Filter::Cast(stored, dtype) => Ok(cast(*stored, *dtype, bytes)),
            Filter::Delta(stored, dtype) => Ok(running_sum(*dtype, &cast(*stored, *dtype, bytes))),
            Filter::Scaled(stored, dtype, scale, offset) => {
                let values: Vec<f64> = stored.to_f64s(bytes).into_iter().map(|value| value / scale + offset).collect();
                Ok(cast(DType::Float64, *dtype, bytemuck::cast_slice(&values)))
            }
        }
    }
}

fn within(size: usize, limit: usize) -> Result<usize> {
    if size > limit {
        fail!(Invalid, "a compressed chunk holds more than the {limit} bytes that it can have");
    }
    Ok(size)
}

fn drain(reader: impl Read, packed: &[u8], limit: usize) -> Result<Vec<u8>> {
    let mut out = Vec::with_capacity(limit.min(packed.len().saturating_mul(16)));
    let size = reader
        .take(limit as u64 + 1)
        .read_to_end(&mut out)
        .map_err(|error| invalid(format_args!("a chunk is corrupt: {error}")))?;
    within(size, limit).map(|_| out)
}

fn lz4_block(block: &[u8], size: usize) -> Result<Vec<u8>> {
    let mut out = vec![0; within(size, block.len().saturating_mul(255))?];
    match lz4_flex::block::decompress_into(block, &mut out) {
        Ok(len) if len == size => Ok(out),
        _ => fail!(Invalid, "an LZ4 chunk is corrupt"),
    }
}

fn blosc(bytes: &[u8], limit: usize) -> Result<Vec<u8>> {
    let mut size = 0;
    // SAFETY: the buffer has the length given.
    if unsafe { blosc_src::blosc_cbuffer_validate(bytes.as_ptr().cast(), bytes.len(), &mut size) } == 0 {
        let mut out = vec![0u8; within(size, limit)?];
        // SAFETY: the input has been validated, and the output has the length given.
        if unsafe { blosc_src::blosc_decompress_ctx(bytes.as_ptr().cast(), out.as_mut_ptr().cast(), size, 1) } as usize
            == size
        {
            return Ok(out);
        }
    }
    fail!(Invalid, "a Blosc chunk is corrupt")
}

/// As NumPy's `astype`.
fn cast(from: DType, to: DType, cells: &[u8]) -> Vec<u8> {
    match (from.kind(), to.kind()) {
        _ if from == to => cells.to_vec(),
        (_, Kind::Float) => to.narrow_f64s(&from.to_f64s(cells)),
        (Kind::Float, _) => {
            to.narrow_i64s(&Vec::from_iter(from.to_f64s(cells).into_iter().map(|value| value as i128 as i64)))
        }
        _ => to.narrow_i64s(&from.to_i64s(cells)),
    }
}

fn running_sum(dtype: DType, cells: &[u8]) -> Vec<u8> {
    if dtype.kind() != Kind::Float {
        let mut values = dtype.to_i64s(cells);
        (1..values.len()).for_each(|index| values[index] = values[index].wrapping_add(values[index - 1]));
        return dtype.narrow_i64s(&values);
    }
    // Each sum is rounded to the dtype.
    let rounded = |sum: f64| match dtype {
        DType::Float64 => sum,
        DType::Float32 => f64::from(sum as f32),
        _ => dtype.to_f64s(&dtype.narrow_f64s(&[sum]))[0],
    };
    let mut values = dtype.to_f64s(cells);
    (1..values.len()).for_each(|index| values[index] = rounded(values[index] + values[index - 1]));
    dtype.narrow_f64s(&values)
}
