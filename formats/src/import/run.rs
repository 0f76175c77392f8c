//! Writing the tensors of several files to one transaction.

use std::collections::{BTreeMap, BTreeSet};

use ndlake_core::{
    Attributes, Codec, LayoutChoice, Result, Setting, Source, Transaction, WriteOptions, fail, is_within, overlaid,
};

use ndlake_dataset::{Combine, Role, labels_among};

use super::combine::{join_file, write_file};
use super::null_masks;
use crate::files::opener::Opener;
use crate::files::pattern;
use crate::source::input::{Input, InputTensor, ReadOptions, Syntax, join};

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
    /// Whether to remove the group's other tensors, and the attributes of the group and of those below it.
    pub replace: bool,
    /// How the files go together.
    pub combine: Combine,
    /// After appending, stacking, inserting or upserting, drop all but this many of the last steps.
    pub keep_last: Option<u64>,
    /// Whether to record where the cells lie in the files, in place of copying them.
    pub link: bool,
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
    /// The settings that would settle what the warnings say was assumed.
    #[serde(skip)]
    pub settings: BTreeSet<Setting>,
}

/// A file's name without its extensions.
fn stem(location: &str) -> &str {
    let name = crate::files::opener::split(location).1;
    let name = name.strip_suffix(".gz").or(name.strip_suffix(".GZ")).or(name.strip_suffix(".zip")).unwrap_or(name);
    name.rsplit_once('.').map(|(stem, _)| stem).filter(|stem| !stem.is_empty()).unwrap_or(name)
}

/// The role of each tensor of a file that describes others, by its name in the file.
fn labels_in(input: &Input) -> Result<BTreeMap<String, Role>> {
    let named = input.tensors.iter().filter_map(|tensor| Some(tensor.as_described(tensor.name.clone()?)));
    labels_among(&Vec::from_iter(named))
}

/// Leaves links to the tensors that are worth it, and warns of those that cannot have any.
fn choose_links(input: &mut Input, combine: &Combine, labels: &BTreeMap<String, Role>) -> Result<()> {
    let along = match combine {
        Combine::Append(dim) | Combine::Insert(dim) | Combine::Upsert(dim) | Combine::Region(dim) => Some(dim),
        _ => None,
    };
    let has_axis =
        |tensor: &InputTensor, dim: &String| tensor.options.dims.as_ref().is_none_or(|dims| dims.contains(dim));
    let along =
        along.filter(|dim| input.tensors.iter().any(|tensor| tensor.options.dims.is_some() && has_axis(tensor, dim)));
    for tensor in std::mem::take(&mut input.tensors) {
        // A variable that every file repeats is compared with each, so it is read anyway.
        let is_repeated = along.is_some_and(|dim| !has_axis(&tensor, dim));
        // Every reader of a dataset needs its coordinates.
        let is_coordinate = tensor.name.as_ref().and_then(|name| labels.get(name)) == Some(&Role::Coordinate);
        let (tensor, is_as_asked) = tensor.for_linking(!is_repeated && !is_coordinate)?;
        if !is_as_asked {
            let name = tensor.name.as_ref().map_or("its tensor".to_owned(), |name| format!("{name:?}"));
            input.warnings.push(format!("{name} is stored in a way that cannot be linked, and is copied"));
        }
        input.tensors.push(tensor);
    }
    Ok(())
}

/// Writes every tensor of `files` to `tx`, which the caller then commits. If it fails half-way,
/// the transaction cannot commit.
pub fn import(tx: &mut Transaction, files: &[impl AsRef<str>], options: &ImportOptions) -> Result<ImportReport> {
    let window = match (options.combine.growing(), options.keep_last) {
        (_, None) => None,
        (Some(dim), Some(count)) => Some((dim, count)),
        _ => fail!(Invalid, "keeping the last steps goes with appending, stacking, inserting or upserting"),
    };
    let WriteOptions { layout, codec, tolerance, axis_order, .. } = &options.write;
    let is_stored_anew = codec.is_some_and(|codec| codec != Codec::Auto)
        || tolerance.is_some_and(|tolerance| tolerance != 0.0)
        || matches!(layout, LayoutChoice::Bsgs | LayoutChoice::Csf)
        || axis_order.is_some();
    if options.link && (is_stored_anew || options.combine == Combine::Add) {
        fail!(
            Invalid,
            "linked cells stay as they are in their files, so they take no codec, tolerance or sparse layout, and cannot be added"
        );
    }
    // No shell expands a pattern in a URL, or one that a program gives.
    let expanded = files.iter().map(|file| {
        let file = file.as_ref();
        let given = &options.read.store;
        pattern::matches(file, &if options.link { given.for_links(tx.lake().location(), file)? } else { given.clone() })
    });
    let matches = expanded.collect::<Result<Vec<_>>>()?;
    let unreachable = matches.iter().flat_map(|matches| &matches.unreachable);
    if options.read.strict {
        pattern::refuse_unreachable(unreachable.clone())?;
    }
    tx.as_one(|tx| {
        let files = Vec::from_iter(matches.iter().flat_map(|matches| &matches.found).map(String::as_str));
        let before = tx.chunks_not_linked();
        let mut report = import_each(tx, &files, options)?;
        report.warnings.extend(unreachable.map(|key| pattern::about_unreachable(key)));
        if let copied @ 1.. = tx.chunks_not_linked() - before {
            report.warnings.push(format!(
                "some cells are copied and not linked, since their chunks hold copied cells or cut across too many of a file's; that happened {copied} times"
            ));
        }
        let written = Vec::from_iter(report.written.iter().cloned());
        window.map_or(Ok(()), |(dim, count)| ndlake_dataset::keep_last(tx, &written, dim, count)).map(|()| report)
    })
}

fn import_each(tx: &mut Transaction, files: &[&str], options: &ImportOptions) -> Result<ImportReport> {
    let mut report = ImportReport::default();
    let mut groups = BTreeMap::<String, Attributes>::new();
    let prefix = options.prefix.trim_matches('/');
    let is_combined = options.combine != Combine::Separate;
    // Only combined files make a tensor that has the prefix as its name.
    let is_inside = |name: &str| is_within(name, prefix) && (is_combined || name != prefix);
    let mut syntax = Syntax::default();
    let mut skipped = BTreeMap::new();
    let before = if options.replace { tx.names()? } else { Vec::new() };
    let mut opener = Opener::new(&options.read, files, options.link.then(|| tx.lake().location().to_owned()));
    for (index, file) in files.iter().enumerate() {
        let mut input = opener.open(index)?;
        let labels = labels_in(&input)?;
        if options.link {
            choose_links(&mut input, &options.combine, &labels).map_err(|error| error.about(file.escape_debug()))?;
        }
        for tensor in &mut input.tensors {
            let is_label =
                tensor.source().rank() == 0 || tensor.name.as_ref().is_some_and(|name| labels.contains_key(name));
            // A tolerance is meant for a file's data, and none outlives the group that it was given for.
            let stays_exact = if options.write.tolerance.is_some() { is_label } else { options.replace };
            if stays_exact {
                tensor.options.tolerance = Some(0.0);
            }
        }
        syntax = syntax.or(input.syntax);
        // The files of several models cannot be combined, and would have the same names.
        if is_combined || files.len() > 1 {
            let is_file = |tensor: &mut InputTensor| {
                tensor.options.attributes.as_ref().is_some_and(crate::common::model::is_file)
            };
            let names = Vec::from_iter(input.tensors.extract_if(.., is_file).filter_map(|tensor| tensor.name));
            if !names.is_empty() {
                let warning = format!("skipped {names:?}: a model's own files are kept only if it is imported alone");
                options.read.check_strict(file, std::slice::from_ref(&warning))?;
                input.warnings.push(warning);
            }
        }
        let nameless = || match (is_combined, prefix) {
            (false, _) => Ok(join(prefix, stem(file))),
            (true, "") => {
                fail!(needs Setting::Prefix, "{file:?} holds a tensor without a name; give a prefix to name the combined tensor")
            }
            (true, _) => Ok(prefix.to_owned()),
        };
        // The fields of records without a name are a group where another array would be a tensor.
        let top = if input.is_records { nameless()? } else { prefix.to_owned() };
        let name = |own: Option<&str>| own.map_or_else(nameless, |own| Ok(join(&top, own)));
        let named = input
            .tensors
            .iter()
            .map(|tensor| Ok((name(tensor.name.as_deref())?, tensor)))
            .collect::<Result<Vec<_>>>()?;
        // Files may share their labels, which must then agree.
        let is_data = |tensor: &InputTensor| {
            tensor.source().rank() == 0 || tensor.name.as_ref().is_none_or(|name| !labels.contains_key(name))
        };
        let repeated = named.iter().filter(|(name, tensor)| !report.written.insert(name.clone()) && is_data(tensor));
        if let Some((name, _)) = repeated.last().filter(|_| !is_combined) {
            fail!(needs Setting::Combine,
                "{file:?} has {name:?} too; import the files one at a time, or append or stack them"
            );
        }
        skipped.extend(
            input.skipped.iter().map(|own| (join(&top, own), format!("{file:?}: {}", input.warnings.join("; ")))),
        );
        for (name, reason) in &skipped {
            if report.written.contains(name) || tx.find(name)?.is_some() || before.contains(name) {
                fail!(Mismatch, "the tensor {name:?} would be out of step with the others, since {reason}");
            }
        }
        report.settings.extend(input.settings);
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
                let leaving = before.iter().filter(|name| is_inside(name) && !report.written.contains(*name));
                write_file(tx, &named, &options.write, &leaving.cloned().collect()).map(|more| warnings.extend(more))
            }
        };
        written.map_err(|error| error.about(file.escape_debug()))?;
        null_masks::extend(tx, &unmarked)?;
        for ((name, tensor), old) in named.iter().zip(olds) {
            // A coordinate that the group has from further up is not stored again.
            let Some(new) = tx.find(name)? else {
                report.written.remove(name);
                continue;
            };
            let takes_links = new.codec == Codec::Auto && new.tolerance.is_none() && !new.layout.is_sparse();
            if options.link && !takes_links && index == 0 && matches!(tensor.source(), Source::Dense(_)) {
                warnings.push(format!("{name:?} is sparse or has a codec or a tolerance, so its cells are copied"));
            }
            let shrinks = |old: &Vec<u64>| old.iter().zip(&new.shape).any(|(old, new)| new < old);
            if let Some(old) = old.map(|old| old.shape).filter(shrinks)
                && !options.replace
                && !crate::common::model::is_file(&new.attributes)
            {
                let shape = &new.shape;
                warnings.push(format!(
                    "{name:?} had the shape {old:?} and is replaced by {shape:?}; appending would add to it instead"
                ));
                report.settings.insert(Setting::Combine);
            }
        }
        report.warnings.extend(warnings.iter().map(|warning| format!("{}: {warning}", file.escape_debug())));
        input.groups.into_iter().for_each(|(group, attributes)| {
            let known = groups.entry(join(&top, &group)).or_default();
            *known = overlaid(std::mem::take(known), attributes);
        });
    }
    options.read.check_heeded(syntax)?;
    if options.replace {
        let is_other = |name: &String| is_inside(name) && !report.written.contains(name);
        report.removed = before.into_iter().filter(is_other).collect();
        tx.names()?.into_iter().filter(is_other).try_for_each(|name| tx.remove(&name))?;
        tx.group_names()?
            .iter()
            .filter(|group| is_within(group, prefix))
            .try_for_each(|group| tx.set_group_attributes_and_notes(group, &Attributes::new()))?;
    }
    let names = Vec::from_iter(report.written.iter().chain(groups.keys()).cloned());
    let parents =
        BTreeSet::from_iter(names.iter().flat_map(|name| name.match_indices('/').map(|(end, _)| &name[..end])));
    for (group, attributes) in groups {
        let stored = tx.group_attributes(&group)?;
        // A correction or a late step says less about the whole group than the group does.
        let is_amendment =
            matches!(options.combine, Combine::Region(_) | Combine::Insert(_) | Combine::Upsert(_) | Combine::Add);
        let mut attributes = if is_amendment { overlaid(attributes, stored) } else { overlaid(stored, attributes) };
        // A group with neither tensors nor attributes would not be there.
        if attributes.is_empty() && group != prefix && !parents.contains(&group[..]) {
            attributes.insert("_ndlake:exists".to_owned(), true.into());
        }
        tx.set_group_attributes(&group, &attributes)?;
    }
    Ok(report)
}
