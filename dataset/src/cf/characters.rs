//! NetCDF's arrays of characters, which a lake holds as one cell for each run along their last dimension.

use ndlake_core::{Attributes, DType, TensorSpec};

/// The attributes that say how cells of `bytes` were spelled out.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Characters {
    /// The name and the length of the dimension that the runs lay along; `None` if each cell is one character.
    pub dimension: Option<(String, u64)>,
}

impl Characters {
    /// The attributes that it uses.
    pub const KEYS: [&str; 2] = ["_char_dim", "_char_length"];

    /// `None` if the tensor did not come from characters.
    pub fn of(spec: &TensorSpec) -> Option<Self> {
        let length = spec.attributes.get(Self::KEYS[1])?.as_u64().filter(|_| spec.dtype == DType::Bytes)?;
        let name = spec.attributes.get(Self::KEYS[0]).and_then(|name| name.as_str());
        Some(Characters { dimension: name.map(|name| (name.to_owned(), length)) })
    }

    /// Sets the attributes.
    pub fn put(self, attributes: &mut Attributes) {
        attributes.insert(Self::KEYS[1].to_owned(), self.dimension.as_ref().map_or(1, |dim| dim.1).into());
        attributes.extend(self.dimension.map(|(name, _)| (Self::KEYS[0].to_owned(), name.into())));
    }
}
