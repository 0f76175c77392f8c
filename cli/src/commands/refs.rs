use ndlake_core::{RefKind, Result, fail};
use serde_json::json;

use crate::args::When;
use crate::context::Context;
use crate::print::{columns, safe};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ndlake tag ./lake v1.0 --version 3\n  ndlake branch ./lake experiment\n  ndlake branch ./lake experiment --delete"
)]
pub struct Args {
    lake: String,
    /// Without a name, it lists them
    name: Option<String>,
    /// Delete the name; its versions stay until they are expired
    #[arg(short, long, requires = "name", conflicts_with_all = ["version", "as_of"])]
    delete: bool,
    /// Move a tag that exists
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
                context.report(&refs, || {
                    columns(
                        [["NAME", "VERSION"].map(str::to_owned)]
                            .into_iter()
                            .chain(refs.iter().map(|found| [found.name.clone(), found.version.to_string()])),
                    )
                })
            }
            Some(name) if self.delete => lake
                .delete_ref(kind, name)
                .and_then(|()| context.report(&json!({"deleted": name}), || format!("deleted {}", safe(name)))),
            Some(name) => {
                let version = match (self.force, kind) {
                    (true, RefKind::Tag) => lake.move_tag(name, self.when.at()?)?,
                    (true, _) => {
                        fail!(Invalid, "a branch cannot be moved; restore a version on it instead")
                    }
                    _ => lake.create_ref(kind, name, self.when.at()?)?,
                };
                context.report(&json!({"name": name, "kind": kind, "version": version}), || {
                    format!("{} is version {version}", safe(name))
                })
            }
        }
    }
}
