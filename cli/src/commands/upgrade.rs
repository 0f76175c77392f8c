use ndlake_core::Result;
use serde_json::json;

use crate::context::Context;

#[derive(clap::Args)]
#[command(
    after_help = "Once a feature is used, the releases that lack it refuse the lake.\n\nExample:\n  ndlake upgrade ./lake"
)]
pub struct Args {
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
