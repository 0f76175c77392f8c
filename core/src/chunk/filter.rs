//! Undoing the compressors and filters with which HDF5 and Zarr encode their chunks.

use std::fmt;
use std::io::Read;
use std::str::FromStr;

use ndlake_array::{DType, Error, Kind, Result, fail};
use rust_hdf5::format::messages::filter as hdf5;

/// One step by which another format encodes a chunk. As text, it is what a [`Piece`](crate::Piece) lists.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Filter {
    /// A filter that only rounds when it writes, and so leaves nothing to undo.
    Nothing,
    Zlib,
    Gzip,
    Zstd,
    Bzip2,
    Lzma,
    Blosc,
    /// The data, followed by its four-byte CRC-32C.
    Crc32c,
    /// The data, preceded by its four-byte CRC-32.
    Crc32,
    /// One LZ4 block, preceded by its uncompressed size, as numcodecs writes it.
    Lz4,
    /// Any other filter of HDF5, with its number and parameters.
    Hdf5(u16, Vec<u32>),
    /// Booleans, eight to a byte.
    PackedBits,
    /// Little-endian numbers that are stored in the first dtype and read in the second.
    Cast(DType, DType),
    /// Differences between neighbours, which are stored in the first dtype and summed in the second.
    Delta(DType, DType),
    /// The stored dtype, the dtype to read, a scale and an offset. A value is `stored / scale + offset`.
    Scaled(DType, DType, f64, f64),
}

/// The filters that have no parameters, with their names.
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
                write!(f, "hdf5 {id}")?;
                for number in parameters {
                    write!(f, " {number}")?;
                }
                Ok(())
            }
            Filter::Cast(stored, read) => write!(f, "astype {stored} {read}"),
            Filter::Delta(stored, read) => write!(f, "delta {stored} {read}"),
            Filter::Scaled(stored, read, scale, offset) => {
                write!(f, "fixedscaleoffset {stored} {read} {scale:?} {offset:?}")
            }
            _ => {
                let name = WITHOUT_PARAMETERS.iter().find(|(filter, _)| filter == self).map_or("", |&(_, name)| name);
                f.write_str(name)
            }
        }
    }
}

impl FromStr for Filter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let real_dtype =
            |name: &str| name.parse().ok().filter(|dtype: &DType| !dtype.is_text() && *dtype == dtype.component());
        let parsed = || match Vec::from_iter(text.split(' '))[..] {
            ["hdf5", id, ref parameters @ ..] => {
                let parameters = parameters.iter().map(|number| number.parse().ok()).collect::<Option<Vec<u32>>>()?;
                Filter::of_hdf5(id.parse().ok()?, &parameters)
            }
            ["astype", stored, read] => Some(Filter::Cast(real_dtype(stored)?, real_dtype(read)?)),
            ["delta", stored, read] => Some(Filter::Delta(real_dtype(stored)?, real_dtype(read)?)),
            ["fixedscaleoffset", stored, read, scale, offset] => {
                Some(Filter::Scaled(real_dtype(stored)?, real_dtype(read)?, scale.parse().ok()?, offset.parse().ok()?))
            }
            _ => WITHOUT_PARAMETERS.into_iter().find(|(_, name)| *name == text).map(|(filter, _)| filter),
        };
        parsed().ok_or_else(|| Error::bad_file(format_args!("unknown filter {text:?}")))
    }
}

impl Filter {
    /// The most bytes that a chunk of another format may decode to.
    pub const MAX_BYTES: usize = 4 << 30;

    /// The numbers of the HDF5 plugin filters that can be undone, as registered with the HDF Group. HDF5's own filters
    /// have numbers below 256, and are not listed.
    pub const HDF5_PLUGINS: [i32; 9] = [307, 32000, 32001, 32004, 32008, 32015, 32022, 32023, 32026];

    /// The filter with this HDF5 number and these parameters; `None` if ndlake cannot undo it.
    pub fn of_hdf5(id: i32, parameters: &[u32]) -> Option<Filter> {
        Some(match id {
            1 => Filter::Zlib,
            32001 => Filter::Blosc,
            32015 => Filter::Zstd,
            // BitGroom and Granular BitRound.
            32022 | 32023 => Filter::Nothing,
            // 2 to 4 are shuffle, Fletcher-32 and SZIP.
            _ if (2..=4).contains(&id) || Self::HDF5_PLUGINS.contains(&id) => {
                Filter::Hdf5(id as u16, parameters.to_vec())
            }
            _ => return None,
        })
    }

    /// Decodes `bytes`. A filter that decompresses or unpacks fails if the result would exceed `limit` bytes.
    pub fn undo(&self, bytes: &[u8], limit: usize) -> Result<Vec<u8>> {
        match self {
            Filter::Nothing => Ok(bytes.to_vec()),
            Filter::Zlib => read_limited(flate2::bufread::ZlibDecoder::new(bytes), bytes, limit),
            Filter::Gzip => read_limited(flate2::bufread::MultiGzDecoder::new(bytes), bytes, limit),
            Filter::Zstd => read_limited(zstd::Decoder::with_buffer(bytes).map_err(Error::bad_file)?, bytes, limit),
            Filter::Bzip2 => read_limited(bzip2::bufread::MultiBzDecoder::new(bytes), bytes, limit),
            Filter::Lzma => read_limited(lzma_rust2::XzReader::new_mem_limit(bytes, true, 1 << 20), bytes, limit),
            Filter::Blosc => blosc(bytes, limit),
            Filter::Crc32 => {
                let mut crc = flate2::Crc::new();
                let (sum, rest) = bytes.split_at(bytes.len().min(4));
                crc.update(rest);
                if crc.sum().to_le_bytes() != sum {
                    fail!(BadFile, "a chunk does not match its checksum");
                }
                Ok(rest.to_vec())
            }
            Filter::Crc32c => match bytes.split_last_chunk() {
                Some((rest, sum)) if crc32c::crc32c(rest) == u32::from_le_bytes(*sum) => Ok(rest.to_vec()),
                _ => fail!(BadFile, "a chunk does not match its checksum"),
            },
            Filter::Lz4 => {
                let (size, block) = lz4_flex::block::uncompressed_size(bytes).map_err(Error::bad_file)?;
                lz4_block(block, check_size(size, limit)?)
            }
            Filter::Hdf5(id, parameters) => {
                let filters = vec![hdf5::Filter { id: *id, flags: 0, name: None, cd_values: parameters.clone() }];
                hdf5::reverse_filters_masked_bounded(&hdf5::FilterPipeline { filters }, bytes, 0, limit)
                    .map_err(Error::bad_file)
            }
            Filter::PackedBits => {
                let Some((&unused, bits)) = bytes.split_first() else { fail!(BadFile, "a chunk is empty") };
                let count = check_size((8 * bits.len()).saturating_sub(unused.into()), limit)?;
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

/// Returns `size`, or fails if it exceeds `limit`.
fn check_size(size: usize, limit: usize) -> Result<usize> {
    if size > limit {
        fail!(BadFile, "a compressed chunk holds more than the {limit} bytes that it can have");
    }
    Ok(size)
}

/// Reads all output of a `decoder` of `compressed`, and fails if there is more than `limit` bytes of it.
fn read_limited(decoder: impl Read, compressed: &[u8], limit: usize) -> Result<Vec<u8>> {
    let mut out = Vec::with_capacity(limit.min(compressed.len().saturating_mul(16)));
    let size = decoder
        .take(limit as u64 + 1)
        .read_to_end(&mut out)
        .map_err(|error| Error::bad_file(format_args!("a chunk is corrupt: {error}")))?;
    check_size(size, limit)?;
    Ok(out)
}

/// Decompresses a block that must hold `size` bytes. LZ4 expands at most 255 times, which bounds the allocation.
fn lz4_block(block: &[u8], size: usize) -> Result<Vec<u8>> {
    let mut out = vec![0; check_size(size, block.len().saturating_mul(255))?];
    match lz4_flex::block::decompress_into(block, &mut out) {
        Ok(len) if len == size => Ok(out),
        _ => fail!(BadFile, "an LZ4 chunk is corrupt"),
    }
}

fn blosc(bytes: &[u8], limit: usize) -> Result<Vec<u8>> {
    let mut size = 0;
    // SAFETY: the buffer has the length given.
    let status = unsafe { blosc_src::blosc_cbuffer_validate(bytes.as_ptr().cast(), bytes.len(), &mut size) };
    if status != 0 {
        fail!(BadFile, "a Blosc chunk is corrupt");
    }

    let mut out = vec![0u8; check_size(size, limit)?];
    // SAFETY: the input has been validated, and the output has the length given.
    let written = unsafe { blosc_src::blosc_decompress_ctx(bytes.as_ptr().cast(), out.as_mut_ptr().cast(), size, 1) };
    if written as usize != size {
        fail!(BadFile, "a Blosc chunk is corrupt");
    }
    Ok(out)
}

/// Converts cells to another dtype, as NumPy's `astype` does.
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

/// Replaces each cell by the sum of all cells up to it.
fn running_sum(dtype: DType, cells: &[u8]) -> Vec<u8> {
    if dtype.kind() != Kind::Float {
        let mut values = dtype.to_i64s(cells);
        for index in 1..values.len() {
            values[index] = values[index].wrapping_add(values[index - 1]);
        }
        return dtype.narrow_i64s(&values);
    }

    // Each sum is rounded to the dtype.
    let rounded = |sum: f64| match dtype {
        DType::Float64 => sum,
        DType::Float32 => f64::from(sum as f32),
        _ => dtype.to_f64s(&dtype.narrow_f64s(&[sum]))[0],
    };
    let mut values = dtype.to_f64s(cells);
    for index in 1..values.len() {
        values[index] = rounded(values[index] + values[index - 1]);
    }
    dtype.narrow_f64s(&values)
}
