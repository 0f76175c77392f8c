//! The table of the cells of files that are in no lake. They are linked into a temporary one,
//! once the filters on their names are known.

use std::collections::HashMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use ndlake_core::{DType, Error, Lake, Tensor, fail};
use ndlake_formats::ReadOptions;
use parking_lot::Mutex;

use crate::boxes::Boxes;
use crate::cells::{CellTable, Member};
use crate::exec::{LakeResult, external};
use crate::gather::{dim_fields, value_field};

#[derive(Debug)]
struct Linker {
    /// The lake whose settings reach the files.
    lake: Lake,
    files: Vec<String>,
    variable: Option<String>,
    skips: bool,
    /// By file; `None` if it lacks the variable.
    linked: Mutex<HashMap<usize, Option<Tensor>>>,
}

impl Linker {
    /// The tensors of those of these files that have the variable.
    fn tensors(&self, wanted: &[usize]) -> LakeResult<Vec<(usize, Tensor)>> {
        let mut linked = self.linked.lock();
        let new = Vec::from_iter(wanted.iter().copied().filter(|number| !linked.contains_key(number)));
        let files = Vec::from_iter(new.iter().map(|&number| &self.files[number][..]));
        if !files.is_empty() {
            // Its only links are to the files that the query names.
            let mut options = self.lake.options().clone();
            for file in &files {
                let bucket = Vec::from_iter(file.split('/').take(3)).join("/");
                let prefix = if ndlake_core::local_path(file)?.is_some() { "/".to_owned() } else { bucket };
                if let Entry::Vacant(unknown) = options.link_storage.entry(prefix) {
                    unknown.insert(self.lake.options().for_links(self.lake.location(), file)?.storage);
                }
            }
            options.allow_links = options.link_storage.keys().cloned().collect();
            let (scratch, mut reading) = (Lake::temporary(options)?, ReadOptions::default());
            reading.store = self.lake.options().clone();
            let mut tx = scratch.begin()?;
            ndlake_formats::link_variable(
                &mut tx,
                &files,
                self.variable.as_deref(),
                self.skips,
                (self.lake.location(), &reading),
            )?;
            let tensors = tx.commit("").and_then(|_| scratch.head()?.tensors())?;
            let mut tensors: HashMap<_, _> =
                tensors.into_iter().map(|tensor| (tensor.name().to_owned(), tensor)).collect();
            linked.extend(new.iter().enumerate().map(|(index, &number)| (number, tensors.remove(&index.to_string()))));
        }
        Ok(wanted.iter().filter_map(|number| Some((*number, linked[number].clone()?))).collect())
    }
}

#[derive(Debug)]
pub(crate) struct FileTable {
    linker: Linker,
    selection: String,
    cast: Option<DType>,
    /// The first file that has the variable, which gives the columns.
    first: (usize, Tensor),
    /// Those columns, without cells.
    empty: CellTable,
}

impl FileTable {
    /// The cells of the files whose names pass the filters.
    pub fn opened(&self, filters: &[Expr]) -> Result<CellTable> {
        let labels = |file: &String| vec![ScalarValue::Utf8View(Some(file.clone()))];
        let (files, (first, model)) = (&self.linker.files, &self.first);
        let all = Vec::from_iter(files.iter().map(labels));
        let wanted = self.empty.passing(filters, &Vec::from_iter(all.iter().map(Vec::as_slice)))?;
        let mut members = Vec::new();
        for (number, tensor) in self.linker.tensors(&wanted).map_err(external)? {
            let differs = |what: &str, own: String, other: String, advice: &str| {
                let (file, first) = (&files[number], &files[*first]);
                Err(external(Error::Invalid(format!(
                    "{file:?} has the {what} {own}, but {first:?} has {other}; {advice}"
                ))))
            };
            let (dims, model_dims) = (tensor.spec().dim_names(), model.spec().dim_names());
            if dims != model_dims {
                return differs("dimensions", format!("{dims:?}"), format!("{model_dims:?}"), "query them apart");
            } else if self.cast.is_none() && tensor.dtype() != model.dtype() {
                let advice = "give a common one, such as cast_to => 'float64'";
                return differs("dtype", tensor.dtype().to_string(), model.dtype().to_string(), advice);
            }
            match Boxes::parse(&self.selection, tensor.shape()) {
                Err(Error::OutOfRange(_)) if self.linker.skips => {}
                boxes => members.push(Member {
                    boxes: boxes.map_err(|error| external(error.about(files[number].escape_debug())))?,
                    labels: all[number].clone(),
                    tensor,
                }),
            }
        }
        Ok(CellTable { members, ..self.empty.clone() })
    }
}

#[async_trait]
impl TableProvider for FileTable {
    fn schema(&self) -> SchemaRef {
        self.empty.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        self.empty.supports_filters_pushdown(filters)
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.opened(filters)?.scan(state, projection, filters, limit).await
    }
}

/// With `skips`, a file may lack the variable or the selection.
pub(crate) fn table(
    lake: &Lake,
    patterns: &[String],
    (variable, selection): (Option<String>, String),
    cast: Option<DType>,
    skips: bool,
) -> LakeResult<FileTable> {
    let expand =
        |pattern: &String| ndlake_formats::expand(pattern, &lake.options().for_links(lake.location(), pattern)?);
    let files = patterns.iter().map(expand).collect::<LakeResult<Vec<_>>>()?.concat();
    let linker = Linker { lake: lake.clone(), files, variable, skips, linked: Mutex::default() };
    let found =
        (0..linker.files.len()).find_map(|number| linker.tensors(&[number]).map(|mut found| found.pop()).transpose());
    let Some(first) = found.transpose()? else { fail!(Invalid, "no file that matches {patterns:?} has that variable") };
    let mut fields = vec![Field::new("file", DataType::Utf8View, false)];
    fields.extend(dim_fields(&first.1.spec().dim_names(), &["file", "value"]));
    fields.push(value_field("value", cast.unwrap_or(first.1.dtype())).with_nullable(true));
    let (rank, schema) = (first.1.shape().len(), Arc::new(Schema::new(fields)));
    let empty = CellTable { members: Vec::new(), schema, first_dim: 1, rank, branch: None };
    Ok(FileTable { linker, selection, cast, first, empty })
}
