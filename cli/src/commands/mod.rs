//! The subcommands. Each file holds one command, or two related ones: it declares the arguments, calls the library and
//! prints the result. `prompt` and `query` are parts of `sql`.

mod clean_up;
mod compact;
mod copy;
mod decode;
mod demo;
mod derived;
mod diff;
mod drop;
mod export;
mod import;
mod info;
mod log;
mod ls;
mod maintain;
mod merge;
mod prompt;
mod query;
mod rechunk;
mod refs;
mod relink;
mod replay;
mod resize;
mod restore;
mod rm;
mod slice;
mod sql;
mod upgrade;
mod verify;
mod views;
mod write;

use ndlake_core::{RefKind, Result};

use crate::context::Context;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make an evolving tensor in a local lake, then slice, time-travel and query it
    Demo(demo::Args),
    /// Write one tensor from a file or a query, whole or in part
    Write(write::Args),
    /// Import all tensors of some files as one version
    Import(import::Args),
    /// Print or save a part of a tensor
    Slice(slice::Args),
    /// Save whole tensors to a file
    Export(export::Args),
    /// Run a SQL query, or open a SQL prompt
    Sql(sql::Args),
    /// Bring materialized views up to date
    Refresh(derived::Refresh),
    /// Keep overviews of a tensor or a group at halved resolutions
    Pyramid(derived::Pyramid),
    /// List the tensors
    Ls(ls::Args),
    /// Describe a lake, a group or a tensor, and say whether compaction would pay
    Info(info::Args),
    /// List the versions
    Log(log::Args),
    /// Show what changed between two versions
    Diff(diff::Args),
    /// Change a tensor's shape
    Resize(resize::Args),
    /// Remove steps of a dimension, such as some days of time, from a group or a tensor
    Drop(drop::Args),
    /// Remove tensors; earlier versions keep them
    Rm(rm::Args),
    /// Rename a tensor or a group
    Mv(copy::Args),
    /// Copy a tensor or a group, without storing its cells again
    Cp(copy::FromVersion),
    /// Store a tensor with other chunks, another layout or another codec
    Rechunk(rechunk::Args),
    /// Give a version a name (a tag), or list the tags
    Tag(refs::Tag),
    /// Begin a branch, or list the branches
    Branch(refs::Args),
    /// Bring another branch's changes into a branch
    Merge(merge::Args),
    /// Make a new version that equals an old one
    Restore(restore::Args),
    /// Make a new version that undoes the changes of one version
    Revert(replay::Args),
    /// Bring the changes of one version to a branch
    CherryPick(replay::Args),
    /// Do whatever is due: refresh views, expire by the lake's retention, compact and vacuum
    Maintain(maintain::Maintain),
    /// Set or list the rules by which maintain expires old versions
    Retention(maintain::Rules),
    /// Merge small files, and make the newest version the quickest to read
    Compact(compact::Args),
    /// Update the links to outside files after those files have moved
    Relink(relink::Args),
    /// Give up old versions, or old states of one tensor or group, so that vacuum can delete their files
    Expire(clean_up::Expire),
    /// Delete the files that no kept version needs
    Vacuum(clean_up::Vacuum),
    /// Let a lake use the format features of this release
    Upgrade(upgrade::Args),
    /// Check every kept version for damage
    Verify(verify::Args),
    /// Print the SQL views through which Spark or DuckDB read a lake's table
    Views(views::Args),
    /// Decode the chunks that such a view sends on standard input; Spark runs this
    Decode,
    /// Print a completion script for a shell
    Completions {
        /// The shell that will load the script
        shell: clap_complete::Shell,
    },
}

impl Command {
    /// Runs the command. `grammar` gives the definition of the whole command line, which completions are made from.
    pub fn run(self, context: &Context, grammar: fn() -> clap::Command) -> Result<()> {
        match self {
            Command::Demo(args) => args.run(context),
            Command::Write(args) => args.run(context),
            Command::Import(args) => args.run(context),
            Command::Slice(args) => args.run(context),
            Command::Export(args) => args.run(context),
            Command::Sql(args) => args.run(context),
            Command::Refresh(args) => args.run(context),
            Command::Pyramid(args) => args.run(context),
            Command::Ls(args) => args.run(context),
            Command::Info(args) => args.run(context),
            Command::Log(args) => args.run(context),
            Command::Diff(args) => args.run(context),
            Command::Resize(args) => args.run(context),
            Command::Drop(args) => args.run(context),
            Command::Rm(args) => args.run(context),
            Command::Mv(args) => args.rename(context),
            Command::Cp(args) => args.run(context),
            Command::Rechunk(args) => args.run(context),
            Command::Tag(args) => args.run(context),
            Command::Branch(args) => args.run(context, RefKind::Branch, ""),
            Command::Merge(args) => args.run(context),
            Command::Restore(args) => args.run(context),
            Command::Revert(args) => args.revert(context),
            Command::CherryPick(args) => args.cherry_pick(context),
            Command::Maintain(args) => args.run(context),
            Command::Retention(args) => args.run(context),
            Command::Compact(args) => args.run(context),
            Command::Relink(args) => args.run(context),
            Command::Expire(args) => args.run(context),
            Command::Vacuum(args) => args.run(context),
            Command::Upgrade(args) => args.run(context),
            Command::Verify(args) => args.run(context),
            Command::Views(args) => args.run(context),
            Command::Decode => decode::run(),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut grammar(), "ndlake", &mut script);
                crate::print::line(&String::from_utf8_lossy(&script))
            }
        }
    }
}
