//! NetCDF's arrays of characters. A lake holds each string of such an array, which lay along its last dimension, as one
//! cell of `bytes`.

use ndlake_core::{Attributes, DType, TensorSpec};

/// How the `bytes` cells of a tensor were laid out as characters in their file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Characters {
    /// The name and the length of the dimension along which the characters lay; `None` if each cell is one character.
    pub dimension: Option<(String, u64)>,
}

impl Characters {
    /// The attributes that hold the dimension's name and its length.
    pub const KEYS: [&str; 2] = ["_char_dim", "_char_length"];

    /// Reads the attributes; `None` if the tensor did not come from characters.
    pub fn of(spec: &TensorSpec) -> Option<Self> {
        let length = spec.attributes.get(Self::KEYS[1])?.as_u64().filter(|_| spec.dtype == DType::Bytes)?;
        let name = spec.attributes.get(Self::KEYS[0]).and_then(|name| name.as_str());
        Some(Characters { dimension: name.map(|name| (name.to_owned(), length)) })
    }

    /// Sets the attributes.
    pub fn put(self, attributes: &mut Attributes) {
        attributes.insert(Self::KEYS[1].to_owned(), self.dimension.as_ref().map_or(1, |(_, length)| *length).into());
        if let Some((name, _)) = self.dimension {
            attributes.insert(Self::KEYS[0].to_owned(), name.into());
        }
    }
}
