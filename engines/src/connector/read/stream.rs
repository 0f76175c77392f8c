//! The offsets of a stream. A batch has the changes from the version of one offset to that of the next.

use ndlake_core::{Error, Result, Snapshot, fail};
use serde::{Deserialize, Serialize};

use super::table::Source;
use crate::connector::access::{OF_READS, snapshot_at};

/// How far a stream has come. Spark keeps it in the stream's checkpoint, so later releases must still read it.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::connector) struct Offset {
    /// 0 is the empty lake.
    version: u64,
    /// The version at which the batch that ends here begins. Spark does not keep a stream's first offset, and that may be
    /// another after a restart.
    since: u64,
    /// By which a lake that has been replaced is noticed.
    mark: String,
}

/// A table that is read as a stream.
#[derive(Deserialize)]
pub(in crate::connector) struct Stream(Source);

impl Stream {
    /// By default a stream begins with the empty lake, and its first batch is then the whole table.
    pub fn first_offset(&self) -> Result<Offset> {
        let (_, settings) = self.0.given.sorted_out(OF_READS)?;
        if ["version", "versionasof", "timestampasof"].iter().any(|name| settings.text(name).is_some()) {
            fail!(
                Invalid,
                "a stream follows a branch; to begin after some version, give it as the option changesSince"
            );
        }
        let version = self.0.pin.since.unwrap_or(0);
        Ok(Offset { version, since: version, mark: self.0.pin.mark.clone() })
    }

    fn has_changed(&self, old: Option<&Snapshot>, new: &Snapshot) -> Result<bool> {
        old.map_or_else(|| self.0.is_in(new), |old| old.differs_in(new, self.0.name.trim_matches('/')))
    }

    /// The end of the batch that begins at `after`, which is `after` itself if there is nothing new. It goes no further
    /// than `until`, and unless it `takes_all`, has as many changes of the table as the options allow.
    pub fn next_offset(&self, after: Offset, until: Option<Offset>, takes_all: bool) -> Result<Offset> {
        let (access, settings) = self.0.given.sorted_out(OF_READS)?;
        let mut changes_left = settings.number::<std::num::NonZeroU64>("maxversionspertrigger")?.map_or(1, u64::from);
        let lake = access.continuing(&after.mark)?;
        lake.refresh()?;
        let last = until
            .map_or_else(|| Ok(lake.at(settings.branch())?.version().number), |until| Ok::<_, Error>(until.version))?;
        if last <= after.version {
            return Ok(after);
        }
        if takes_all || after.version == 0 && self.0.pin.since.is_none() {
            return Ok(Offset { version: last, since: after.version, mark: lake.mark() });
        }

        // The batch also passes the versions that leave the table alone, so that its offset is not left behind to expire.
        let mut reached = snapshot_at(&lake, after.version).map_err(|error| {
            error.about("the stream cannot go on from its last version, and needs a new checkpoint")
        })?;
        for number in lake.line_since(after.version, last)? {
            let next = lake.at(number)?;
            if self.has_changed(reached.as_ref(), &next)? {
                let Some(fewer) = changes_left.checked_sub(1) else { break };
                changes_left = fewer;
            }
            reached = Some(next);
        }
        Ok(Offset {
            version: reached.map_or(0, |reached| reached.version().number),
            since: after.version,
            mark: lake.mark(),
        })
    }
}
