//! Joining categorical columns, whose `codes` are indices into the `categories` of the same group.
//!
//! An *arrival* is a new variable on its way into the lake. It is *settled* once the lake is known to hold the same
//! values.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use ndlake_core::{Array, DType, Region, Result, Scalar, WriteOptions, fail};

use super::arranged::Arranged;
use super::arrival::Arrival;
use super::new_variable::IfStored;
use super::pair::Pair;
use super::state::{Join, about_tensor};
use crate::variable::{Role, Variable, categories_of};

/// The code of a cell that has no category.
const NO_CATEGORY: i64 = -1;

/// The stored dtype if it holds the codes of this many categories, and else the narrowest that does.
fn dtype_for(count: usize, stored: DType) -> DType {
    let holds = |dtype: &DType| {
        [NO_CATEGORY.into(), count as i128 - 1]
            .iter()
            .all(|&code| dtype.encode(Scalar::Int(code), &mut Vec::new()).is_ok())
    };
    [stored, DType::Int16, DType::Int32].into_iter().find(holds).unwrap_or(DType::Int64)
}

impl Join<'_> {
    /// Appends the categories that the lake lacks to the stored ones. Returns the stored code of each category of
    /// `new`.
    fn add_categories(&mut self, new: &Arrival<'_>, stored: &Variable) -> Result<Vec<i64>> {
        let known = self.stored_values(stored, &self.budget.whole(&stored.spec.shape)?)?;
        let whole = self.budget.whole(&new.variable.spec.shape)?;
        let mut code_of: HashMap<_, i64> = known.iter().copied().zip(0..).collect();
        let mut added = Vec::new();
        let mut codes = Vec::new();
        for (step, category) in (0..).zip(new.values(&whole)?) {
            let code = match code_of.entry(category) {
                Entry::Occupied(entry) => *entry.get(),
                Entry::Vacant(entry) => {
                    let code = (known.len() + added.len()) as i64;
                    added.push(step);
                    *entry.insert(code)
                }
            };
            codes.push(code);
        }

        let is_ordered = self.tx.group_attributes(stored.group())?.get("ordered").is_some_and(|flag| flag == true);
        if is_ordered && !codes.is_sorted() {
            fail!(Mismatch, "its categories are ordered, and the new ones do not follow the stored order");
        }
        if !added.is_empty() {
            let mut rest = new.clone();
            rest.take(0, whole.volume(), &added)?;
            let region = Region { origin: stored.spec.shape.clone(), extent: vec![added.len() as u64] };
            self.put_box(&Pair::new(&rest, stored.clone())?, &region, true)?;
        }
        Ok(codes)
    }

    /// Translates the codes of `new` by `stored_codes`. The stored codes are widened first if their dtype cannot number
    /// `count` categories.
    fn recode(&mut self, new: &mut Arrival<'_>, stored: &Variable, stored_codes: &[i64], count: usize) -> Result<()> {
        let dtype = dtype_for(count, stored.spec.dtype);
        if dtype != stored.spec.dtype {
            let old = self.tx.read(&stored.name, &Region::whole(&stored.spec.shape))?;
            let old_codes = stored.spec.dtype.to_i64s(&old);
            let widened = Array::new(dtype, &stored.spec.shape, dtype.narrow_i64s(&old_codes))?;
            let mut options = WriteOptions::default();
            options.keep_kind = true;
            self.tx.write(&stored.name, &widened, &options)?;
        }

        let shape = new.variable.spec.shape.clone();
        let mut codes = new.variable.spec.dtype.to_i64s(&new.dense()?.read(&Region::whole(&shape))?.into_bytes()?);
        for code in &mut codes {
            *code = match stored_codes.get(*code as usize) {
                Some(&stored) => stored,
                None if *code < 0 => NO_CATEGORY,
                None => fail!(Invalid, "it has the code {code}, and only {} categories", stored_codes.len()),
            };
        }
        new.cells = Arranged::holding(Array::new(dtype, &shape, dtype.narrow_i64s(&codes))?);
        new.variable.spec.dtype = dtype;
        Ok(())
    }

    /// For each categorical column that joins a stored one, adds its categories to the stored ones and translates its
    /// codes.
    pub fn unite_categories(&mut self, arrivals: &mut [Arrival<'_>]) -> Result<()> {
        for index in 0..arrivals.len() {
            let codes = &arrivals[index];
            let Some(name) = categories_of(codes.name(), &codes.variable.spec) else { continue };
            let is_categories = |new: &Arrival<'_>| new.name() == name && new.variable.role == Role::Categories;
            let stored = self.stored(&name)?.filter(|stored| stored.role == Role::Categories);
            let (Some(position), Some(stored), Some(stored_codes)) =
                (arrivals.iter().position(is_categories), stored, self.stored(codes.name())?)
            else {
                continue;
            };
            if codes.if_stored.starts_afresh() {
                continue;
            }

            let mapping = self.add_categories(&arrivals[position], &stored).map_err(about_tensor(&name))?;
            let count = self.tx.spec(&name)?.shape[0] as usize;
            self.recode(&mut arrivals[index], &stored_codes, &mapping, count)
                .map_err(about_tensor(&stored_codes.name))?;
            arrivals[position].is_settled = true;
            arrivals[position].if_stored = IfStored::Keep;
        }
        Ok(())
    }
}
