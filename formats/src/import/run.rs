//! The entry point of an import: the checks that come before any file is opened, and the steps after the last.

use ndlake_core::{Codec, LayoutChoice, Result, Transaction, WriteOptions, fail};
use ndlake_dataset::Combine;

use super::importer::import_files;
use super::options::{ImportOptions, ImportReport};
use crate::files::pattern;

/// Writes every tensor of `files` to `tx`, which the caller then commits. A file may be given as a pattern. If the
/// import fails half-way, the transaction cannot commit.
pub fn import(tx: &mut Transaction, files: &[impl AsRef<str>], options: &ImportOptions) -> Result<ImportReport> {
    let window = match (options.combine.growing(), options.keep_last) {
        (_, None) => None,
        (Some(dim), Some(count)) => Some((dim, count)),
        _ => fail!(Invalid, "keeping the last steps goes with appending, stacking, inserting or upserting"),
    };
    if options.link {
        check_linkable(options)?;
    }

    // No shell expands a pattern in a URL, or one that a program gives.
    let mut matches = Vec::new();
    for file in files {
        let file = file.as_ref();
        let given = &options.read.store;
        let store = if options.link { given.for_links(tx.lake().location(), file)? } else { given.clone() };
        matches.push(pattern::matches(file, &store)?);
    }
    let unreachable = matches.iter().flat_map(|matches| &matches.unreachable);
    if options.read.strict {
        pattern::refuse_unreachable(unreachable.clone())?;
    }

    tx.as_one(|tx| {
        let files = Vec::from_iter(matches.iter().flat_map(|matches| &matches.found).map(String::as_str));
        let copied_before = tx.chunks_not_linked();
        let mut report = import_files(tx, &files, options)?;

        report.warnings.extend(unreachable.map(|key| pattern::about_unreachable(key)));
        let copied = tx.chunks_not_linked() - copied_before;
        if copied > 0 {
            report.warnings.push(format!(
                "some cells are copied and not linked, since their chunks hold copied cells or cut across too many of a file's; that happened {copied} times"
            ));
        }

        if let Some((dim, count)) = window {
            let written = Vec::from_iter(report.written.iter().cloned());
            ndlake_dataset::keep_last(tx, &written, dim, count)?;
        }
        Ok(report)
    })
}

/// Refuses options that would change how cells are stored, or their values. Linked cells stay in their files.
fn check_linkable(options: &ImportOptions) -> Result<()> {
    let WriteOptions { layout, codec, tolerance, axis_order, .. } = &options.write;
    let is_stored_anew = codec.is_some_and(|codec| codec != Codec::Auto)
        || tolerance.is_some_and(|tolerance| tolerance != 0.0)
        || matches!(layout, LayoutChoice::Bsgs | LayoutChoice::Csf)
        || axis_order.is_some();
    if is_stored_anew || options.combine == Combine::Add {
        fail!(
            Invalid,
            "linked cells stay as they are in their files, so they take no codec, tolerance or sparse layout, and cannot be added"
        );
    }
    Ok(())
}
