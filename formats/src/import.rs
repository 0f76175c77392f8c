//! Writing the tensors of several files to one transaction.

use std::collections::{BTreeMap, BTreeSet};

use ndlake_core::{Attributes, Result, Transaction, WriteOptions, fail, is_within, overlaid};

use crate::combine::{Combine, join_file};
use crate::input::{ReadOptions, join};
use crate::null_masks;
use crate::place::Destination;

/// How to import.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ImportOptions {
    /// How to read the files.
    pub read: ReadOptions,
    /// How to store new tensors. It overrides what the files say.
    pub write: WriteOptions,
    /// The group to put the tensors in. When nameless tensors are combined, it is their name.
    pub prefix: String,
    /// Whether to remove the group's other tensors.
    pub replace: bool,
    /// How the files go together.
    pub combine: Combine,
    /// After appending, stacking or inserting, drop all but this many of the last steps.
    pub keep_last: Option<u64>,
}

/// What an import did.
#[derive(Debug, Clone, Default, serde::Serialize)]
#[non_exhaustive]
pub struct ImportReport {
    /// The tensors that the files hold.
    pub written: BTreeSet<String>,
    /// Those that `replace` removed.
    pub removed: Vec<String>,
    /// What was skipped or assumed.
    pub warnings: Vec<String>,
}

/// A file's name without its extensions.
fn stem(location: &str) -> &str {
    let name = crate::detect::split(location).1;
    let name = name.strip_suffix(".gz").or(name.strip_suffix(".GZ")).or(name.strip_suffix(".zip")).unwrap_or(name);
    name.rsplit_once('.').map(|(stem, _)| stem).filter(|stem| !stem.is_empty()).unwrap_or(name)
}

/// Writes every tensor of `files` to `tx`, which the caller then commits. If it fails half-way,
/// the transaction cannot commit.
pub fn import(tx: &mut Transaction, files: &[impl AsRef<str>], options: &ImportOptions) -> Result<ImportReport> {
    let window = match (&options.combine, options.keep_last) {
        (_, None) => None,
        (Combine::Append(dim) | Combine::Stack(dim) | Combine::Insert(dim), Some(count)) => Some((dim, count)),
        _ => fail!(Invalid, "keeping the last steps goes with appending, stacking or inserting"),
    };
    tx.as_one(|tx| {
        let report = import_each(tx, files, options)?;
        let written = Vec::from_iter(report.written.iter().cloned());
        window.map_or(Ok(()), |(dim, count)| ndlake_dataset::keep_last(tx, &written, dim, count)).map(|()| report)
    })
}

fn import_each(tx: &mut Transaction, files: &[impl AsRef<str>], options: &ImportOptions) -> Result<ImportReport> {
    let (mut report, mut groups) = (ImportReport::default(), BTreeMap::<String, Attributes>::new());
    let prefix = options.prefix.trim_matches('/');
    let is_inside = |name: &str| is_within(name, prefix);
    let mut skipped = BTreeMap::new();
    let before = if options.replace { tx.names()? } else { Vec::new() };
    for (index, file) in files.iter().map(AsRef::as_ref).enumerate() {
        let input = crate::detect::open(file, &options.read)?;
        let is_combined = options.combine != Combine::Separate;
        let name = |own: Option<&str>| match own {
            None if is_combined && !prefix.is_empty() => Ok(prefix.to_owned()),
            None if is_combined => {
                fail!(Invalid, "{file:?} holds a tensor without a name; give the combined tensor one with --prefix")
            }
            own => Ok(join(prefix, own.unwrap_or(stem(file)))),
        };
        let named = input
            .tensors
            .iter()
            .map(|tensor| Ok((name(tensor.name.as_deref())?, tensor)))
            .collect::<Result<Vec<_>>>()?;
        if let Some((name, _)) =
            named.iter().filter(|(name, _)| !report.written.insert(name.clone())).last().filter(|_| !is_combined)
        {
            fail!(
                Invalid,
                "{file:?} has {name:?} too; import the files one at a time, or combine them with --append or --stack"
            );
        }
        skipped.extend(
            input.skipped.iter().map(|own| (join(prefix, own), format!("{file:?}: {}", input.warnings.join("; ")))),
        );
        for (name, reason) in &skipped {
            if report.written.contains(name) || tx.find(name)?.is_some() || before.contains(name) {
                fail!(Invalid, "the tensor {name:?} would be out of step with the others, since {reason}");
            }
        }
        let mut warnings = input.warnings;
        let olds = named.iter().map(|(name, _)| tx.find(name)).collect::<Result<Vec<_>>>()?;
        let unmarked = null_masks::prepare(tx, &named, is_combined)?;
        let written = match &options.combine {
            Combine::Region(_) if options.replace => fail!(Invalid, "a region cannot replace a group"),
            how if is_combined => {
                if index == 0 && options.replace {
                    tx.names()?.iter().filter(|name| is_inside(name)).try_for_each(|name| tx.remove(name))?;
                }
                join_file(tx, &named, how, &options.write).map(|more| warnings.extend(more))
            }
            _ => {
                named.iter().try_for_each(|(name, tensor)| tensor.write(tx, name, &Destination::Whole, &options.write))
            }
        };
        written.map_err(|error| error.about(file.escape_debug()))?;
        null_masks::extend(tx, &unmarked)?;
        for ((name, tensor), old) in named.iter().zip(olds) {
            let new = tx.spec(name)?;
            warnings.extend(match old.map(|old| old.shape) {
                None => tensor.layout_note(name, &new),
                Some(old) if !options.replace && old.iter().zip(&new.shape).any(|(old, new)| new < old) => {
                    Some(format!(
                        "{name:?} had the shape {old:?} and is replaced by {:?}; --append adds to it instead",
                        new.shape
                    ))
                }
                Some(_) => None,
            });
        }
        report.warnings.extend(warnings.iter().map(|warning| format!("{}: {warning}", file.escape_debug())));
        input.groups.into_iter().for_each(|(group, attributes)| {
            let known = groups.entry(join(prefix, &group)).or_default();
            *known = overlaid(std::mem::take(known), attributes);
        });
    }
    if options.replace {
        let is_other = |name: &String| is_inside(name) && !report.written.contains(name);
        report.removed = before.into_iter().filter(is_other).collect();
        tx.names()?.into_iter().filter(is_other).try_for_each(|name| tx.remove(&name))?;
        tx.group_names()?
            .iter()
            .filter(|group| is_inside(group))
            .try_for_each(|group| tx.set_group_attributes(group, &Attributes::new()))?;
    }
    let names = Vec::from_iter(report.written.iter().chain(groups.keys()).cloned());
    let parents =
        BTreeSet::from_iter(names.iter().flat_map(|name| name.match_indices('/').map(|(end, _)| &name[..end])));
    for (group, attributes) in groups {
        let mut attributes = overlaid(tx.group_attributes(&group)?, attributes);
        // A group with neither tensors nor attributes would not be there.
        if attributes.is_empty() && group != prefix && !parents.contains(&group[..]) {
            attributes.insert("_ndlake:exists".to_owned(), true.into());
        }
        tx.set_group_attributes(&group, &attributes)?;
    }
    Ok(report)
}
