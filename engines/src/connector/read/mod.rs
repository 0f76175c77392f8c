//! Reading. The driver opens a `table`, narrows it by a `query` whose expressions it has to `translate`, and cuts it into
//! parts. A `task` gives the rows of one part. A `stream` reads the changes from one version to the next.

mod partial;
mod query;
mod stream;
mod table;
mod task;
mod translate;

pub(super) use query::Query;
pub(super) use stream::{Offset, Stream};
pub(super) use table::Source;
pub use task::{Reader, plan_read};
