//! `ndlake tag` and `ndlake branch`: list, create and delete *refs*, the names that stand for versions.

use ndlake_core::{Ref, RefKind, Result, fail};
use serde_json::json;

use crate::args::When;
use crate::context::Context;
use crate::print::{safe, table};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake tag ./lake v1.0 --version 3 -m 'as published'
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

#[derive(clap::Args)]
pub struct Tag {
    #[command(flatten)]
    args: Args,
    /// A message that says what the tagged version is
    #[arg(short, long, requires = "name", conflicts_with = "delete")]
    message: Option<String>,
}

impl Tag {
    pub fn run(self, context: &Context) -> Result<()> {
        self.args.run(context, RefKind::Tag, &self.message.unwrap_or_default())
    }
}

fn list(refs: &[Ref]) -> String {
    if refs.iter().all(|found| found.message.is_none()) {
        return table(["NAME", "VERSION"], refs.iter().map(|found| [found.name.clone(), found.version.to_string()]));
    }
    let row = |found: &Ref| [found.name.clone(), found.version.to_string(), found.message.clone().unwrap_or_default()];
    table(["NAME", "VERSION", "MESSAGE"], refs.iter().map(row))
}

impl Args {
    /// `message` is for a new tag.
    pub fn run(self, context: &Context, kind: RefKind, message: &str) -> Result<()> {
        let lake = context.open(&self.lake)?;
        match &self.name {
            None if self.when.is_given() => {
                fail!(Invalid, "--version and --as-of go with a name to give to that version")
            }
            None => {
                let refs: Vec<_> = lake.refs()?.into_iter().filter(|found| found.kind == kind).collect();
                context.report(&refs, || list(&refs))
            }
            Some(name) if self.delete => {
                let old = lake.refs()?.into_iter().find(|found| found.name == *name);
                lake.delete_ref(kind, name)?;
                let was = old.map(|old| format!(", which was version {}", old.version)).unwrap_or_default();
                context.report(&json!({"deleted": name}), || format!("deleted {}{was}", safe(name)))
            }
            Some(name) => {
                let version = if kind == RefKind::Tag {
                    lake.tag(name, self.when.at()?, message, self.force)?
                } else if !self.force {
                    lake.create_ref(kind, name, self.when.at()?)?
                } else {
                    fail!(Invalid, "a branch cannot be moved; restore a version on it instead")
                };
                let report = json!({"name": name, "kind": kind, "version": version});
                context.report(&report, || format!("{} is version {version}", safe(name)))
            }
        }
    }
}
