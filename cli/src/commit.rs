//! The flags of the commands that make a version, and the steps that they share: begin, change, commit and report.

use ndlake_core::{Lake, Result, Transaction, Turn, Version};

use crate::context::Context;
use crate::print::{count, size};

/// The flags that give a new version its message and its branch.
#[derive(clap::Args)]
pub struct Target {
    /// A message that describes the new version in the log
    #[arg(short, long)]
    message: Option<String>,
    /// The branch to commit to
    #[arg(long, default_value = "main")]
    pub branch: String,
}

impl Target {
    /// The user's message, or else `default`.
    pub fn message(&self, default: String) -> String {
        self.message.clone().unwrap_or(default)
    }
}

/// The flags of a command that runs a transaction.
#[derive(clap::Args)]
pub struct Commit {
    #[command(flatten)]
    pub target: Target,
    /// Make the command safe to repeat: it does nothing if a version was already committed with this key
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
    /// Refresh the stale materialized views in the same version
    #[arg(long)]
    refresh: bool,
}

impl Commit {
    /// Begins the transaction. If a version has the same idempotency key, reports that version and returns `None`.
    fn begin(&self, context: &Context, lake: &Lake) -> Result<Option<Transaction>> {
        let mut tx = lake.begin_on(&self.target.branch)?;
        if let Some(key) = &self.idempotency_key
            && let Some(number) = tx.set_idempotency_key(key)?
        {
            context.report(&lake.version(number)?, || format!("already committed as version {number}"))?;
            return Ok(None);
        }
        Ok(Some(tx))
    }

    fn refreshed(&self, context: &Context, tx: Transaction) -> Result<Transaction> {
        if self.refresh { context.progress("refreshing", None, || ndlake_datafusion::refresh_in(tx)) } else { Ok(tx) }
    }

    /// Commits what `change` does, and reports the new version.
    pub fn run(
        &self,
        context: &Context,
        lake: &Lake,
        default_message: String,
        change: impl FnOnce(Transaction) -> Result<Transaction>,
    ) -> Result<()> {
        let Some(tx) = self.begin(context, lake)? else { return Ok(()) };
        let tx = change(tx)?;
        warn_of_duplicates(context, tx.duplicates_found());
        let tx = self.refreshed(context, tx)?;

        let message = self.target.message(default_message);
        let version = context.progress("committing", None, || tx.commit(&message))?;
        report_version(context, &version)
    }

    /// Like [`Commit::run`], for a `change` that can be repeated and that returns warnings.
    ///
    /// If `retries_conflicts` is true and the commit conflicts with another writer's, `change` runs again on the newer
    /// version. Only the warnings of the attempt that commits are printed.
    pub fn run_repeatable(
        &self,
        context: &Context,
        lake: &Lake,
        default_message: String,
        retries_conflicts: bool,
        change: impl Fn(&mut Transaction) -> Result<Vec<String>>,
    ) -> Result<()> {
        let Some(mut tx) = self.begin(context, lake)? else { return Ok(()) };
        let message = self.target.message(default_message);
        loop {
            let warnings = change(&mut tx)?;
            let duplicates = tx.duplicates_found();
            tx = self.refreshed(context, tx)?;
            let commit = || {
                if retries_conflicts {
                    tx.commit_or_begin_again(&message)
                } else {
                    tx.commit(&message).map(Turn::Committed)
                }
            };
            match context.progress("committing", None, commit)? {
                Turn::Lost(next) => tx = *next,
                Turn::Committed(version) => {
                    for warning in &warnings {
                        context.warn("warning", warning);
                    }
                    warn_of_duplicates(context, duplicates);
                    return report_version(context, &version);
                }
            }
        }
    }
}

fn warn_of_duplicates(context: &Context, found: u64) {
    if found > 0 {
        let cells = count(found, "cell");
        let advice = "--duplicates sum|last|error says what to do, and the default is sum";
        context.warn("warning", &format!("{cells} repeated a coordinate; {advice}"));
    }
}

/// Prints the number of a new version, and how much it changed.
pub fn report_version(context: &Context, version: &Version) -> Result<()> {
    context.report(version, || {
        let tensors = count(version.tensors_changed, "tensor");
        format!("version {}: {tensors} changed, {} added", version.number, size(version.bytes_added))
    })
}
