//! How the files of each format begin. A build that lacks a format still knows these, and so can name it.

pub(crate) const NPY: &[u8] = b"\x93NUMPY";
pub(crate) const GZIP: &[u8] = b"\x1f\x8b";
/// A zip file with members, and an empty one.
pub(crate) const ZIP: [&[u8]; 2] = [b"PK\x03\x04", b"PK\x05\x06"];
/// Classic NetCDF with offsets of 32 bits, with offsets of 64 bits, and with sizes of 64 bits.
pub(crate) const CLASSIC_NETCDF: [&[u8]; 3] = [b"CDF\x01", b"CDF\x02", b"CDF\x05"];
pub(crate) const HDF4: &[u8] = b"\x0e\x03\x13\x01";
pub(crate) const HDF5: &[u8] = b"\x89HDF\r\n\x1a\n";
pub(crate) const PARQUET: &[u8] = b"PAR1";
pub(crate) const ARROW_FILE: &[u8] = b"ARROW1";
pub(crate) const ARROW_STREAM: &[u8] = b"\xff\xff\xff\xff";

/// A safetensors file begins with the length of its JSON header in eight bytes, of which the last three are zero.
pub(crate) fn is_safetensors(head: &[u8]) -> bool {
    head.get(5..9) == Some(b"\0\0\0{")
}

/// A pickle begins with the opcode `PROTO` and its protocol's number.
pub(crate) fn is_pickle(head: &[u8]) -> bool {
    matches!(head, [0x80, 2..=5, ..])
}

/// Whether the file at the path `key` describes an array or a group of a Zarr store.
pub(crate) fn is_zarr_metadata(key: &str) -> bool {
    matches!(key.rsplit('/').next(), Some("zarr.json" | ".zarray" | ".zgroup"))
}
