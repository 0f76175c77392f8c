//! `files(pattern)`: the cells of files that are in no lake.
//!
//! The files are linked into a temporary lake, whose tensors refer to their cells. That waits until the query's filters
//! on file names are known, so only the files that pass are opened, besides those that it takes to find the variable.

use std::collections::HashMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringViewArray};
use arrow::datatypes::{DataType, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::DFSchema;
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use ndlake_compute::{Boxes, Member, Scan, Stored, holds};
use ndlake_core::{DType, Error, Lake, Tensor, fail};
use ndlake_formats::ReadOptions;
use parking_lot::Mutex;

use super::arguments::Arguments;
use super::members::{MemberColumns, label, type_name};
use crate::error::{LakeResult, external};
use crate::table::{Content, Deferred, LakeTable};
use crate::translate::{evaluate, is_pure};

/// Links files into temporary lakes when they are first needed. A file's number is its place in `files`.
struct Linker {
    /// The lake whose settings reach the files.
    lake: Lake,
    files: Vec<String>,
    variable: Option<String>,
    /// Whether a file may lack the variable or the selection.
    skips_missing: bool,
    /// The tensor of each file that has been linked, by its number; `None` if the file lacks the variable.
    linked: Mutex<HashMap<usize, Option<Tensor>>>,
}

impl Linker {
    /// A tensor for each of these files that has the variable. Its name is the file's position in `files`, such as `0`.
    fn link(&self, files: &[&str]) -> LakeResult<Vec<Tensor>> {
        // The temporary lake may follow links to the places where these files are.
        let mut options = self.lake.options().clone();
        for file in files {
            let bucket = Vec::from_iter(file.split('/').take(3)).join("/");
            let prefix = if ndlake_core::local_path(file)?.is_some() { "/".to_owned() } else { bucket };
            if let Entry::Vacant(unknown) = options.link_storage.entry(prefix) {
                unknown.insert(self.lake.options().for_links(self.lake.location(), file)?.storage);
            }
        }
        options.allow_links = options.link_storage.keys().cloned().collect();

        let scratch = Lake::temporary(options)?;
        let mut reading = ReadOptions::default();
        reading.store = self.lake.options().clone();
        let mut tx = scratch.begin()?;
        ndlake_formats::internal::link_variable(
            &mut tx,
            files,
            self.variable.as_deref(),
            self.skips_missing,
            (self.lake.location(), &reading),
        )?;
        tx.commit("")?;
        scratch.head()?.tensors()
    }

    /// The number and the tensor of each wanted file that has the variable.
    fn tensors(&self, wanted: &[usize]) -> LakeResult<Vec<(usize, Tensor)>> {
        let mut linked = self.linked.lock();
        let new = Vec::from_iter(wanted.iter().copied().filter(|number| !linked.contains_key(number)));
        if !new.is_empty() {
            let tensors = self.link(&Vec::from_iter(new.iter().map(|&number| &self.files[number][..])))?;
            let mut tensors: HashMap<_, _> =
                tensors.into_iter().map(|tensor| (tensor.name().to_owned(), tensor)).collect();
            for (index, &number) in new.iter().enumerate() {
                linked.insert(number, tensors.remove(&index.to_string()));
            }
        }
        Ok(wanted.iter().filter_map(|number| Some((*number, linked[number].clone()?))).collect())
    }
}

/// The table of one call. Each file is a *member* of it, whose rows have the file's name in the column `file`.
struct Files {
    linker: Linker,
    selection: String,
    read: fn(Tensor) -> Stored,
    /// Whether `cast_to` was given, so that the files may differ in dtype.
    is_cast: bool,
    /// The number of the first file that has the variable.
    first_file: usize,
    /// The variable in that file. It decides the table's columns.
    model: Stored,
    columns: MemberColumns,
    schema: SchemaRef,
}

impl Files {
    /// The numbers of the files whose names pass the filters on names.
    fn passing(&self, filters: &[Expr]) -> Result<Vec<usize>> {
        let schema = DFSchema::try_from(self.schema.clone())?;
        let is_on_names =
            |filter: &&Expr| is_pure(filter) && filter.column_refs().iter().all(|column| column.name == "file");
        let mut numbers = Vec::from_iter(0..self.linker.files.len());
        for filter in filters.iter().filter(is_on_names) {
            let names: ArrayRef =
                Arc::new(StringViewArray::from_iter_values(numbers.iter().map(|&number| &self.linker.files[number])));
            let passes = holds(&evaluate(filter, &schema, numbers.len(), |_| Ok(names.clone()))?);
            numbers = passes.set_indices().map(|place| numbers[place]).collect();
        }
        Ok(numbers)
    }

    /// One file's part of the table; `None` for a file that is skipped.
    fn member(&self, number: usize, stored: Stored) -> LakeResult<Option<Member>> {
        let file = &self.linker.files[number];
        let first = &self.linker.files[self.first_file];
        let model = &self.model;
        let data_type = self.columns.values[0].data_type();
        let [dims, model_dims] = [&stored, model].map(|own| own.tensor().spec().dim_names());
        if dims != model_dims {
            fail!(Query, "{file:?} has the dimensions {dims:?}, but {first:?} has {model_dims:?}; query them apart");
        }
        let is_unpacked =
            model.coding().is_scaled() && *data_type == DataType::Float64 && stored.value_type().is_numeric();
        if !self.is_cast && !is_unpacked && stored.value_type() != data_type {
            let [own, other] = [&stored, model].map(type_name);
            fail!(
                Query,
                "{file:?} has the dtype {own}, but {first:?} has {other}; give a common one, such as cast_to => 'float64'"
            );
        }

        match Boxes::parse(&self.selection, stored.tensor().shape()) {
            Err(Error::OutOfRange(_)) if self.linker.skips_missing => Ok(None),
            Err(error) => Err(error.about(file.escape_debug())),
            Ok(boxes) => {
                Ok(Some(Member { scan: Scan::of_tensor(stored.cast_to(data_type), boxes), labels: vec![label(file)] }))
            }
        }
    }

    fn scan_of(&self, filters: &[Expr]) -> Result<Scan> {
        let tensors = self.linker.tensors(&self.passing(filters)?).map_err(external)?;
        let members =
            tensors.into_iter().filter_map(|(number, tensor)| self.member(number, (self.read)(tensor)).transpose());
        let members = members.collect::<LakeResult<_>>().map_err(external)?;
        self.columns.scan(&self.linker.lake, members).map_err(external)
    }
}

#[async_trait]
impl Deferred for Files {
    fn scan_for(&self, filters: &[Expr]) -> Result<Option<Scan>> {
        self.scan_of(filters).map(Some)
    }

    async fn scan(&self, _: &dyn Session, filters: &[Expr]) -> Result<Scan> {
        self.scan_of(filters)
    }
}

pub(super) fn files(lake: &Lake, args: &mut Arguments) -> LakeResult<LakeTable> {
    let Some(patterns) = args.next_list("pattern") else { fail!(Query, "the argument pattern is missing") };
    let variable = args.next("variable").filter(|name| !name.is_empty());
    let selection = args.next("selection").unwrap_or_default();
    let cast = args.option::<DType>("cast_to")?;
    let skips_missing = args.option("skip_missing")?.unwrap_or(false);
    let read = args.reader()?;

    let expand =
        |pattern: &String| ndlake_formats::expand(pattern, &lake.options().for_links(lake.location(), pattern)?);
    let files = patterns.iter().map(expand).collect::<LakeResult<Vec<_>>>()?.concat();
    let linker = Linker { lake: lake.clone(), files, variable, skips_missing, linked: Mutex::default() };
    let found =
        (0..linker.files.len()).find_map(|number| linker.tensors(&[number]).map(|mut found| found.pop()).transpose());
    let Some((number, tensor)) = found.transpose()? else {
        fail!(Query, "no file that matches {patterns:?} has that variable")
    };

    let model = read(tensor);
    // Each file may be packed in its own way, and Float64 holds the values of all.
    let own_type = if model.coding().is_scaled() { DataType::Float64 } else { model.value_type().clone() };
    let columns = MemberColumns::of(
        [model.tensor()].into_iter(),
        &["value"],
        &cast.map_or(own_type, DType::arrow_type),
        &["file"],
    );
    let schema = columns.scan(lake, Vec::new())?.schema().clone();
    let mut origins = columns.origins();
    for axis in origins.iter_mut().flat_map(|origin| &mut origin.index_of) {
        axis.is_in_file = true;
    }

    let files = Files {
        linker,
        selection,
        read,
        is_cast: cast.is_some(),
        first_file: number,
        model,
        columns,
        schema: schema.clone(),
    };
    Ok(LakeTable::new(Content::Deferred(Arc::new(files)), schema, origins))
}
