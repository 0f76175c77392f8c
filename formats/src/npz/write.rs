//! Writing slices as an `.npz` archive: a zip file of `.npy` members, which are not compressed.

use std::io::{Seek, Write};
use std::path::Path;

use ndlake_core::{DenseSource, Error, Result, Slice, SparseSource};
use zip::write::{SimpleFileOptions, ZipWriter};

use crate::npy::write::{self as npy, descr, header};
use crate::sink::cells::is_scipy_matrix;
use crate::sink::output::{Output, safe_path};

struct Archive<'a, W: Write + Seek> {
    zip: ZipWriter<W>,
    path: &'a Path,
}

impl<W: Write + Seek> Archive<'_, W> {
    /// Begins the member that holds the array `name`.
    fn member(&mut self, name: &str) -> Result<Output<'_>> {
        let options = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored).large_file(true);
        let file_name = format!("{}.npy", safe_path(name));
        self.zip.start_file(file_name, options).map_err(|error| Error::io(self.path, &error.into()))?;
        Ok(Output { writer: &mut self.zip, path: self.path })
    }

    /// Adds a small array, whose `cells` are at hand.
    fn put_array(&mut self, name: &str, descr: &str, shape: &[u64], cells: &[u8]) -> Result<()> {
        let mut out = self.member(name)?;
        out.put(header(descr, shape))?;
        out.put(cells)
    }
}

/// Writes a single sparse slice as SciPy's COO format, and anything else as a dense array for each slice.
pub(crate) fn write(slices: &[(String, Slice)], file: impl Write + Seek, path: &Path) -> Result<()> {
    let mut archive = Archive { zip: ZipWriter::new(file), path };
    if is_scipy_matrix(slices) {
        write_coo(&slices[0].1, &mut archive)?;
    } else {
        for (name, slice) in slices {
            npy::write(slice, &mut archive.member(name)?)?;
        }
    }
    archive.zip.finish().map_err(|error| Error::io(path, &error.into()))?;
    Ok(())
}

fn write_coo(slice: &Slice, archive: &mut Archive<'_, impl Write + Seek>) -> Result<()> {
    let shape = DenseSource::shape(slice);
    let rank = shape.len();
    let mut count = 0;
    slice.stream(&mut |cells| {
        count += cells.len() as u64;
        Ok(())
    })?;

    archive.put_array("format", "|S3", &[], b"coo")?;
    archive.put_array("shape", "<i8", &[rank as u64], bytemuck::cast_slice(shape))?;
    archive.put_array("_is_array", "|b1", &[], &[1])?;

    let mut data = archive.member("data")?;
    data.put(header(&descr(slice.tensor().dtype())?, &[count]))?;
    slice.stream(&mut |cells| data.put(cells.values()))?;

    if rank == 2 {
        for (axis, name) in ["row", "col"].into_iter().enumerate() {
            let mut out = archive.member(name)?;
            out.put(header("<i8", &[count]))?;
            put_coordinates(slice, axis, &mut out)?;
        }
    } else {
        let mut out = archive.member("coords")?;
        out.put(header("<i8", &[rank as u64, count]))?;
        for axis in 0..rank {
            put_coordinates(slice, axis, &mut out)?;
        }
    }
    Ok(())
}

/// Writes the index of each stored cell along one axis.
fn put_coordinates(slice: &Slice, axis: usize, out: &mut Output<'_>) -> Result<()> {
    slice.stream(&mut |cells| out.put(Vec::from_iter(cells.iter().flat_map(|(point, _)| point[axis].to_le_bytes()))))
}
