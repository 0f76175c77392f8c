//! `ndlake tag` and `ndlake branch`: list, create and delete *refs*, the names that stand for versions.

use ndlake_core::{RefKind, Result, fail};
use serde_json::json;

use crate::args::When;
use crate::context::Context;
use crate::print::{safe, table};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake tag ./lake v1.0 --version 3
  ndlake branch ./lake experiment
  ndlake branch ./lake experiment --delete")]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// The tag or branch to create or delete; leave it out to list them all
    name: Option<String>,
    /// Delete the name; its versions stay until they are expired
    #[arg(short, long, requires = "name", conflicts_with_all = ["version", "as_of"])]
    delete: bool,
    /// Move the tag if it exists already; a branch cannot be moved
    #[arg(short, long, requires = "name", conflicts_with = "delete")]
    force: bool,
    #[command(flatten)]
    when: When,
}

impl Args {
    pub fn run(self, context: &Context, kind: RefKind) -> Result<()> {
        let lake = context.open(&self.lake)?;
        match &self.name {
            None if self.when.is_given() => {
                fail!(Invalid, "--version and --as-of go with a name to give to that version")
            }
            None => {
                let refs: Vec<_> = lake.refs()?.into_iter().filter(|found| found.kind == kind).collect();
                let rows = refs.iter().map(|found| [found.name.clone(), found.version.to_string()]);
                context.report(&refs, || table(["NAME", "VERSION"], rows))
            }
            Some(name) if self.delete => {
                let old = lake.refs()?.into_iter().find(|found| found.name == *name);
                lake.delete_ref(kind, name)?;
                let was = old.map(|old| format!(", which was version {}", old.version)).unwrap_or_default();
                context.report(&json!({"deleted": name}), || format!("deleted {}{was}", safe(name)))
            }
            Some(name) => {
                let version = if !self.force {
                    lake.create_ref(kind, name, self.when.at()?)?
                } else if kind == RefKind::Tag {
                    lake.move_tag(name, self.when.at()?)?
                } else {
                    fail!(Invalid, "a branch cannot be moved; restore a version on it instead")
                };
                let report = json!({"name": name, "kind": kind, "version": version});
                context.report(&report, || format!("{} is version {version}", safe(name)))
            }
        }
    }
}
