//! Reads the coordinates that a statement finds in a transaction, and writes those of a new tensor.
//!
//! A coordinate has one *label* for each *step*, or position, of its dimension.

use arrow::array::{Array as _, ArrayRef, Int64Array};
use ndlake_compute::{GroupTable, Stored, as_written, converted};
use ndlake_core::{
    Array, Attributes, Catalog, DType, Region, Selection, Source, Tensor, Transaction, WriteOptions, fail, split_name,
};
use ndlake_dataset::internal::{descriptions, without_references};
use ndlake_dataset::{Calendar, Coding, Group, Role, Variable};

use super::axes::exact_integers;
use super::shape::{Ordered, dtype_of};
use crate::dialect::as_dates;
use crate::error::LakeResult;
use crate::origin::Origin;
use crate::udfs::StepOf;

/// The name of a tensor in the same group as another.
pub(super) fn beside(other: &str, name: &str) -> String {
    format!("{}{name}", &other[..other.rfind('/').map_or(0, |slash| slash + 1)])
}

/// A coordinate as a transaction sees it, with that transaction's changes.
pub(super) struct Coordinate {
    coding: Coding,
    pub labels: ArrayRef,
    name: String,
}

impl Coordinate {
    pub fn read(catalog: &mut dyn Catalog, name: &str) -> LakeResult<Coordinate> {
        let Some(spec) = catalog.find(name)? else { fail!(Invalid, "there is no coordinate {name:?}") };
        if spec.shape.len() != 1 {
            fail!(
                Query,
                "the tensor {name:?} stands where a coordinate of the result would; name another group, or rename the column"
            );
        }
        let coding = Coding::of(&spec);
        let labels = coding.to_arrow(catalog.cells(name, &Region::whole(&spec.shape))?)?;
        // `as_written` turns a Float32 into the double of its shortest decimal, which is how SQL sees a label.
        Ok(Coordinate { coding, labels: as_written(&labels), name: name.to_owned() })
    }

    pub fn step_count(&self) -> u64 {
        self.labels.len() as u64
    }

    /// Whether these are all of the coordinate's labels, in its order.
    pub fn has_exactly(&self, labels: &ArrayRef) -> bool {
        self.normalized(labels).is_ok_and(|labels| *labels == *self.labels)
    }

    /// Labels in the type and precision that they would have if they were stored in the coordinate and read back.
    pub fn normalized(&self, labels: &ArrayRef) -> LakeResult<ArrayRef> {
        let own = self.coding.arrow_type();
        let given = labels.data_type();
        if own.is_numeric() && given.is_temporal() || self.coding.is_date() && given.is_numeric() {
            fail!(Mismatch, "its labels are {own}, and not {given}");
        }
        match own {
            _ if self.coding.is_date() => as_dates(labels, &own, self.coding.model_calendar()),
            _ if own.is_integer() => exact_integers(labels, &own),
            _ if self.coding.is_scaled() => {
                Ok(as_written(&self.coding.to_arrow(self.coding.cells_from_arrow(labels)?)?))
            }
            _ => Ok(as_written(&converted(&as_written(labels), &own)?)),
        }
    }

    /// The step of each label, or NULL for one that the coordinate lacks.
    pub fn find(&self, labels: &ArrayRef) -> LakeResult<Int64Array> {
        StepOf::new(self.labels.clone(), &self.name)?.find(&self.normalized(labels)?)
    }
}

/// Encodes dates of a model's calendar as numbers, in the coarsest unit that holds them, and sets the attributes that
/// say so.
fn numbered_dates(dates: &ArrayRef, calendar: Calendar, attributes: &mut Attributes) -> LakeResult<Vec<u8>> {
    attributes.insert("calendar".to_owned(), calendar.name().into());
    let mut counting = |unit: &str| {
        attributes.insert("units".to_owned(), format!("{unit} since 1970-01-01").into());
        Coding::new(DType::Int64, attributes).cells_from_arrow(dates)
    };
    counting("days").or_else(|_| counting("seconds")).or_else(|_| counting("microseconds"))
}

/// Writes a new coordinate. Labels that come from a stored one keep its dtype and its attributes.
pub(super) fn write(tx: &mut Transaction, name: &str, ordered: &Ordered, origin: &Origin) -> LakeResult<()> {
    let source = origin.source.as_ref().map(Stored::tensor);
    let mut attributes = source.map(|source| descriptions(&source.spec().attributes)).unwrap_or_default();
    let (dtype, cells) = match (source.zip(ordered.source_steps.as_ref()), origin.calendar) {
        (Some((source, steps)), _) => {
            attributes = without_references(&source.spec().attributes);
            let all = source.read(&Selection::all(source.shape()))?;
            let all = Vec::from_iter(source.dtype().split(&all));
            (source.dtype(), steps.iter().flat_map(|&step| all[step as usize]).copied().collect())
        }
        (None, Some(calendar)) => (DType::Int64, numbered_dates(&ordered.labels, calendar, &mut attributes)?),
        (None, None) => {
            let dtype = dtype_of(ordered.labels.data_type())?;
            (dtype, dtype.cells_from_arrow(&ordered.labels)?)
        }
    };
    let mut options = WriteOptions::default();
    options.dims = Some(vec![split_name(name).1.to_owned()]);
    options.attributes = Some(attributes);
    tx.write(name, &Array::new(dtype, &[ordered.labels.len() as u64], cells)?, &options)
}

fn copy(tx: &mut Transaction, from: &Tensor, to: &str) -> LakeResult<()> {
    let mut options = WriteOptions::default();
    options.dims = Some(from.spec().dims.clone());
    options.attributes = Some(without_references(&from.spec().attributes));
    tx.write(to, Source::Dense(&from.slice(Selection::all(from.shape()))?), &options)
}

/// Gives the new tensor `name` those auxiliary coordinates of `table` that fit it, such as a curvilinear grid's.
/// Returns the names of the copies that it has made.
pub(super) fn add_auxiliary(tx: &mut Transaction, name: &str, table: &GroupTable) -> LakeResult<Vec<String>> {
    let mut spec = tx.spec(name)?;
    let tensors = Vec::from_iter(table.variables.iter().map(|(stored, _)| stored.tensor()));
    let specs = tensors.iter().map(|tensor| (tensor.name().to_owned(), tensor.spec().clone()));
    let group = Group::of(&tensors[0].snapshot()?, specs.collect())?;
    let fits = |variable: &&Variable| {
        let mut axes = variable.spec().dims.iter().zip(&variable.spec().shape);
        variable.role() == Role::Auxiliary && axes.all(|axis| spec.dims.iter().zip(&spec.shape).any(|own| own == axis))
    };

    let mut names = Vec::new();
    let mut copies = Vec::new();
    for variable in group.variables().filter(fits) {
        let path = beside(name, variable.short_name());
        let Some(tensor) = tensors.iter().find(|tensor| tensor.name() == variable.name() && path != name) else {
            continue;
        };
        if tx.find(&path)?.is_none() {
            copy(tx, tensor, &path)?;
            copies.push(path);
        }
        names.push(variable.short_name());
    }
    if !names.is_empty() {
        spec.attributes.insert("coordinates".to_owned(), names.join(" ").into());
        tx.set_attributes(name, spec.attributes)?;
    }
    Ok(copies)
}
