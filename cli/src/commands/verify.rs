use ndlake_core::{Damage, Result, fail};

use crate::context::Context;
use crate::print::{count, list, safe};

#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 if anything is damaged.\n\nExample:\n  ndlake verify ./lake")]
pub struct Args {
    lake: String,
}

fn line(damage: &Damage) -> String {
    let versions = (!damage.versions.is_empty()).then(|| format!("at versions {}", list(&damage.versions)));
    let place: Vec<String> = [damage.tensor.clone(), damage.region.as_ref().map(ToString::to_string), versions]
        .into_iter()
        .flatten()
        .collect();
    safe(&format!("{}: {}", if place.is_empty() { "lake".to_owned() } else { place.join(" ") }, damage.cause)) + "\n"
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let lake = context.open(&self.lake)?;
        let report = context.progress("verifying", None, || lake.verify())?;
        let verdict = if report.damage.is_empty() { "no damage" } else { "damaged" };
        context.report(&report, || {
            format!(
                "{}checked {} and {}: {verdict}",
                report.damage.iter().map(line).collect::<String>(),
                count(report.versions, "version"),
                count(report.chunks, "chunk")
            )
        })?;
        if !report.damage.is_empty() {
            fail!(
                Damaged,
                "{} found; to repair a tensor, remove it before you write it again",
                count(report.damage.len(), "problem")
            );
        }
        Ok(())
    }
}
