//! `ndlake upgrade`: lets a lake use the format features of this release.

use ndlake_core::Result;
use serde_json::json;

use crate::context::Context;

#[derive(clap::Args)]
#[command(after_help = "Once the lake uses a feature, older releases of ndlake that lack it cannot open the lake.

Example:
  ndlake upgrade ./lake")]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let gained = context.open(&self.lake)?.upgrade()?;
        context.report(&json!({"gained": gained}), || match &gained[..] {
            [] => "the lake may use every feature of this release already".to_owned(),
            _ => format!("the lake may now use {}", gained.join(", ")),
        })
    }
}
