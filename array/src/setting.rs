//! The settings that an error or a warning can recommend.

/// A choice that only the caller can make. The library's messages describe it in words. The command adds its flag, and
/// Python its argument.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Setting {
    /// Follow links to files under some prefix.
    AllowLinks,
    /// Take moved files for exact copies, though their times or ETags differ.
    Copied,
    /// Have compaction copy linked cells into the lake.
    Materialize,
    /// Replace what has the name already.
    Replace,
    /// Put what is imported under a name.
    Prefix,
    /// Append or stack the imported files.
    Combine,
    /// Write a part of a tensor from a position on.
    Position,
    /// State the shape of a list of cells.
    Shape,
    /// State the dtype of the values in a text file.
    Dtype,
    /// State whether the indices in a text file count from 0 or from 1.
    IndexBase,
    /// State whether a table lists coordinates and values, or is a matrix.
    Coordinates,
    /// State that a table's first row is its header.
    Header,
    /// State that commas are decimal marks.
    DecimalComma,
    /// Read the other files to which an HDF5 file refers.
    FollowLinks,
}
