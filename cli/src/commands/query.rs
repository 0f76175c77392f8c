//! Running one statement, for `sql`, its prompt and the demo.

use std::path::Path;
use std::sync::Arc;

use ndlake_core::{Result, fail};
use ndlake_datafusion::{Session, lake_error};
use ndlake_formats::internal::Staging;

use crate::results::{self, Format};

/// Runs a statement. Writes its rows to standard output, or to a file that appears whole or not at all.
pub fn execute(session: &Arc<Session>, query: &str, format: Format, output: Option<&Path>) -> Result<()> {
    execute_with(session, query, Default::default(), format, output)
}

/// Like [`execute`], with values for the statement's `$NAME` parameters.
pub fn execute_with(
    session: &Arc<Session>,
    query: &str,
    parameters: ndlake_datafusion::Parameters,
    format: Format,
    output: Option<&Path>,
) -> Result<()> {
    if output.is_none() && matches!(format, Format::Parquet | Format::Delta) {
        fail!(Invalid, "this format needs -o");
    }
    let staging = output.map(Staging::new).transpose()?;
    if let Some(staging) = &staging {
        session.lake().check_not_linked_to(staging.target())?;
    }

    let session = session.clone();
    let query = query.to_owned();
    let path = staging.as_ref().map(|staging| staging.path().to_owned());
    let written = ndlake_datafusion::run(async move {
        let frame = session.sql_with(&query, &parameters).await.map_err(lake_error)?;
        let rows = frame.execute_stream().await.map_err(lake_error)?;
        results::write(rows, format, path.as_deref()).await
    });
    crate::print::ignore_closed_pipe(written)?;
    staging.map_or(Ok(()), Staging::publish)
}
