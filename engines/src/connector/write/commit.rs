//! The driver's work once all rows are spooled.

use ndlake_core::{Lake, Result};

use super::job::{Cluster, Jobs};
use super::request::Write;
use super::spool::{Sheaf, discard_files};
use super::survey::Spooled;
use super::table::heed_null_columns;
use crate::connector::access::parsed;
use crate::wire::from_bytes;
use crate::write::{Planned, Routing, Writing};

/// The buckets of each task that stores rows. It holds the rows of only a few at once.
const BUCKETS_OF_A_TASK: u64 = 64;

fn sheaves_of(messages: &[Vec<u8>]) -> Result<Vec<Sheaf>> {
    Ok(messages.iter().map(|message| from_bytes(message)).collect::<Result<Vec<Vec<Sheaf>>>>()?.concat())
}

fn store(lake: &Lake, write: &Write, sheaves: &[Sheaf], cluster: &dyn Cluster) -> Result<()> {
    let jobs = Jobs { lake, write, sheaves, cluster };
    // A stream that follows the same lake would otherwise never come to rest.
    if write.batch.is_some() && write.appends() && jobs.rows() == 0 {
        return Ok(());
    }
    let schema = write.schema()?;
    let (tx, settings, mut intent) = write.begin(lake)?;
    let frame = Spooled { lake, schema: &schema, jobs: &jobs };
    heed_null_columns(&mut intent, &schema, &frame, write.batch.is_none())?;
    match Writing::plan_in(tx, &write.name, &schema, &settings, &intent, Some(&frame))? {
        Planned::Committed(_) => Ok(()),
        Planned::Ready(writing, labels) => {
            let routing = Routing::new(Writing::clone(&writing), &labels, jobs.tasks().max(1) * BUCKETS_OF_A_TASK)?;
            writing.commit(lake, &jobs.store(routing, &writing)?).map(drop)
        }
    }
}

/// Stores the rows that the tasks' `messages` name as one version. `write` is the JSON that describes the write.
pub fn commit(write: &str, messages: &[Vec<u8>], cluster: &dyn Cluster) -> Result<()> {
    let write: Write = parsed(write)?;
    let lake = write.access()?.newest()?;
    let sheaves = sheaves_of(messages)?;
    let stored = store(&lake, &write, &sheaves, cluster);
    discard_files(&lake, &sheaves);
    stored
}

/// Deletes the rows of a write that has failed.
pub fn discard(write: &str, messages: &[Vec<u8>]) -> Result<()> {
    discard_files(&*parsed::<Write>(write)?.access()?.newest()?, &sheaves_of(messages)?);
    Ok(())
}
