use ndlake_core::{Attributes, Result, Snapshot, Transaction, fail};

use crate::args::{Commit, When};
use crate::context::Context;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ndlake mv ./lake temps era/t2m\n  ndlake cp ./lake bert bert-baseline --version 3"
)]
pub struct Args {
    lake: String,
    /// A tensor or a group
    from: String,
    to: String,
    /// Replace tensors that exist
    #[arg(short, long)]
    force: bool,
    #[command(flatten)]
    commit: Commit,
}

#[derive(clap::Args)]
pub struct FromVersion {
    #[command(flatten)]
    args: Args,
    #[command(flatten)]
    when: When,
}

impl Args {
    fn transfer(&self, tx: &mut Transaction, source: &Snapshot, removes: bool) -> Result<()> {
        let (from, to) = (self.from.trim_end_matches('/'), self.to.trim_end_matches('/'));
        let moved = |name: &str| {
            name.strip_prefix(from)
                .filter(|rest| rest.is_empty() || rest.starts_with('/'))
                .map(|rest| format!("{to}{rest}"))
        };
        let tensors: Vec<_> = source
            .tensors_named(|name| moved(name).is_some())?
            .into_iter()
            .filter_map(|tensor| Some((moved(tensor.name())?, tensor)))
            .collect();
        let groups: Vec<_> = source
            .groups()?
            .into_iter()
            .filter_map(|(group, attributes)| Some((moved(&group)?, group, attributes)))
            .collect();
        if tensors.is_empty() {
            source.tensor(from)?;
        }
        if removes {
            tensors.iter().try_for_each(|(_, tensor)| tx.remove(tensor.name()))?;
            groups.iter().try_for_each(|(_, group, _)| tx.set_group_attributes(group, &Attributes::new()))?;
        }
        for (name, tensor) in &tensors {
            if !self.force && tx.find(name)?.is_some() {
                fail!(Invalid, "{name:?} exists; --force replaces it");
            }
            tx.copy_from(tensor, name)?;
        }
        groups.iter().try_for_each(|(group, _, attributes)| tx.set_group_attributes(group, attributes))
    }

    fn run(&self, context: &Context, verb: &str, when: Option<&When>) -> Result<()> {
        let lake = context.open(&self.lake)?;
        self.commit.run(context, lake, format!("{verb} {} to {}", self.from, self.to), |mut tx| {
            let source = match (when.filter(|when| when.is_given()), tx.base()) {
                (Some(when), _) => lake.at(when.at_on(&self.commit.target.branch)?)?,
                (None, base) => base.cloned().map_or_else(|| lake.head(), Ok)?,
            };
            self.transfer(&mut tx, &source, when.is_none()).map(|()| tx)
        })
    }

    pub fn rename(self, context: &Context) -> Result<()> {
        self.run(context, "rename", None)
    }
}

impl FromVersion {
    pub fn run(self, context: &Context) -> Result<()> {
        self.args.run(context, "copy", Some(&self.when))
    }
}
