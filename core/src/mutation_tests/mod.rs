//! Checksums normally stop corrupt bytes before the decoders. These go around them, or make them valid again.

mod lakes;
mod rows;
