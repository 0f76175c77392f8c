//! Finds the shape of the arrays in a column, from the stored tensor, the first row and the option `shape`.

use ndlake_array::volume;
use ndlake_core::{DType, Result, fail};

use super::columns::{ValueColumn, leaf_of};
use super::create::asked_dtype;
use super::prepare::Preparation;

impl Preparation<'_> {
    /// The shape of each value in a column. For a new tensor it also notes what the option `shape` says of the keys.
    pub fn inner_shape(&mut self, value: &ValueColumn) -> Result<Vec<u64>> {
        let keys = self.columns.keys.len();
        let shape = self.settings.numbers::<i64>("shape")?;
        let lengths = |shape: &[i64]| Vec::from_iter(shape.iter().map(|&len| u64::try_from(len).ok()));
        let stored = value.old.as_ref().filter(|_| !value.is_new).map(|old| old.shape[keys..].to_vec());
        let has_arrays = self.columns.values.iter().any(ValueColumn::is_array);
        if !value.is_array() {
            match shape.filter(|_| !has_arrays) {
                Some(shape) if shape.len() == keys => self.stated = lengths(&shape),
                Some(shape) => fail!(Mismatch, "the shape {shape:?} does not fit the {keys} columns of coordinates"),
                None => {}
            }
            return Ok(Vec::new());
        }

        let seen = match (&stored, self.frame) {
            (None, Some(frame)) => frame.first_lengths(value.column, leaf_of(value.field.data_type()).1)?,
            _ => None,
        };
        let cell_bytes =
            asked_dtype(self.columns, self.settings, value)?.filter(|_| value.has_bytes).map_or(1, DType::size);
        let cells = stored.as_deref().map(volume).or(seen.as_deref().map(|seen| volume(seen) / cell_bytes as u64));
        let Some(shape) = shape else {
            return match stored.or(seen.filter(|_| !value.has_bytes)) {
                Some(inner) => Ok(inner),
                None => fail!(Invalid, "the option shape must say what shape its arrays have, as in -1,224,224,3"),
            };
        };

        // The option is the shape of the whole tensor, or of one row's array.
        let fits = |inner: &[i64]| {
            let inner = lengths(inner).into_iter().collect::<Option<Vec<u64>>>()?;
            cells.is_none_or(|cells| cells == volume(&inner)).then_some(inner)
        };
        let of_row = fits(&shape).filter(|_| {
            cells.is_some() && seen.as_ref().is_none_or(|seen| seen.len() == 1 || seen.len() == shape.len())
        });
        let of_whole = shape.get(keys..).and_then(fits).filter(|inner| !inner.is_empty());
        match (of_row, of_whole) {
            (Some(inner), _) => Ok(stored.unwrap_or(inner)),
            (None, Some(inner)) => {
                self.stated = lengths(&shape[..keys]);
                Ok(stored.unwrap_or(inner))
            }
            (None, None) => match stored
                .or(seen)
                .filter(|_| self.columns.values.len() > 1 && !value.has_bytes && shape.len() == keys)
            {
                Some(inner) => {
                    self.stated = lengths(&shape);
                    Ok(inner)
                }
                None => fail!(
                    Mismatch,
                    "the shape {shape:?} fits neither its arrays of {} cells nor a tensor of those",
                    cells.unwrap_or(0)
                ),
            },
        }
    }
}
