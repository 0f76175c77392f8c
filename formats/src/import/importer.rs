//! The steps of an import: each file is opened, its tensors are named and written, and the groups are updated last.
//!
//! The *prefix* is the group that the import goes to. Files are *combined* if their tensors are joined to the stored
//! ones, as by appending, and are else written whole. A *label* is a tensor that describes others, such as a coordinate.

use std::collections::{BTreeMap, BTreeSet};

use ndlake_core::{Attributes, Codec, Result, Setting, Source, Transaction, fail, is_within, overlaid};
use ndlake_dataset::internal::labels_among;
use ndlake_dataset::{Combine, Role};

use super::combine::{fits_chunks, join_file, write_file};
use super::link::choose_links;
use super::null_masks;
use super::options::{ImportOptions, ImportReport};
use crate::common::model;
use crate::files::opener::{Opener, split};
use crate::source::input::{Input, InputTensor, Syntax, join};

/// The role of each label of a file, by its name in the file.
type Labels = BTreeMap<String, Role>;

/// A tensor of a file, with its name in the lake.
type Named<'a> = (String, &'a InputTensor);

/// The name of the tensor `prefix` if there is one, and the names within the group `prefix`.
fn names_at(tx: &Transaction, prefix: &str) -> Result<Vec<String>> {
    let name = prefix.trim_matches('/');
    Ok(tx.find(name)?.map(|_| name.to_owned()).into_iter().chain(tx.names_within(name)?).collect())
}

/// Writes the tensors of `files`, which are no patterns, one file after another.
pub(super) fn import_files(tx: &mut Transaction, files: &[&str], options: &ImportOptions) -> Result<ImportReport> {
    let mut importer = Importer {
        options,
        prefix: options.prefix.trim_matches('/'),
        is_combined: options.combine != Combine::Separate,
        names_before: if options.replace { names_at(tx, &options.prefix)? } else { Vec::new() },
        syntax: Syntax::default(),
        skipped: BTreeMap::new(),
        groups: BTreeMap::new(),
        report: ImportReport::default(),
    };

    let linking_lake = options.link.then(|| tx.lake().location().to_owned());
    let mut opener = Opener::new(&options.read, files, linking_lake);
    for (index, file) in files.iter().enumerate() {
        let mut input = opener.open(index)?;
        let labels = labels_in(&input)?;
        if options.link {
            choose_links(&mut input, &options.combine, &labels).map_err(|error| error.about(file.escape_debug()))?;
        }
        check_chunks(&input, &labels, options).map_err(|error| error.about(file.escape_debug()))?;
        importer.mark_exact_tensors(&mut input, &labels);
        if importer.is_combined || files.len() > 1 {
            importer.skip_model_files(&mut input, file)?;
        }
        importer.add_file(tx, file, input, &labels, index == 0)?;
    }

    options.read.check_heeded(importer.syntax)?;
    if options.replace {
        importer.remove_replaced(tx)?;
    }
    importer.write_groups(tx)?;
    Ok(importer.report)
}

/// The state of an import between its files.
struct Importer<'a> {
    options: &'a ImportOptions,
    /// The prefix, without slashes at its ends.
    prefix: &'a str,
    is_combined: bool,
    /// The lake's tensors before the import. Empty unless the import replaces a group.
    names_before: Vec<String>,
    /// What the files so far were read as.
    syntax: Syntax,
    /// The reason why each skipped variable was skipped, by the name that it would have in the lake.
    skipped: BTreeMap<String, String>,
    /// The attributes that the files give to each group. A later file overrides an earlier one.
    groups: BTreeMap<String, Attributes>,
    report: ImportReport,
}

impl Importer<'_> {
    /// Whether the tensor `name` is under the prefix. Only combined files make one that has the prefix as its name.
    fn is_inside(&self, name: &str) -> bool {
        is_within(name, self.prefix) && (self.is_combined || name != self.prefix)
    }

    /// Whether the tensor `name` is under the prefix, and no file so far has brought it.
    fn is_left_over(&self, name: &str) -> bool {
        self.is_inside(name) && !self.report.written.contains(name)
    }

    /// Sets the tolerance to zero for the tensors that must be stored exactly. The user's tolerance is meant for data,
    /// and not for labels or scalars. A stored tolerance must not outlive a group that is replaced.
    fn mark_exact_tensors(&self, input: &mut Input, labels: &Labels) {
        let has_tolerance = self.options.write.tolerance.is_some();
        for tensor in &mut input.tensors {
            let is_label_or_scalar = tensor.source().rank() == 0 || is_label(tensor, labels);
            let stays_exact = if has_tolerance { is_label_or_scalar } else { self.options.replace };
            if stays_exact {
                tensor.options.tolerance = Some(0.0);
            }
        }
    }

    /// Leaves out a model's small files, such as its configuration, with a warning. Those of several models cannot be
    /// combined, and would have the same names.
    fn skip_model_files(&self, input: &mut Input, file: &str) -> Result<()> {
        let is_file = |tensor: &mut InputTensor| tensor.options.attributes.as_ref().is_some_and(model::is_file);
        let names = Vec::from_iter(input.tensors.extract_if(.., is_file).filter_map(|tensor| tensor.name));
        if !names.is_empty() {
            let warning = format!("skipped {names:?}: a model's own files are kept only if it is imported alone");
            self.options.read.check_strict(file, std::slice::from_ref(&warning))?;
            input.warnings.push(warning);
        }
        Ok(())
    }

    /// Writes the tensors of one file, and keeps its warnings and the attributes of its groups.
    fn add_file(
        &mut self,
        tx: &mut Transaction,
        file: &str,
        input: Input,
        labels: &Labels,
        is_first: bool,
    ) -> Result<()> {
        self.syntax = self.syntax.or(input.syntax);

        // An array of records has no name. Its fields become a group where another array would become a tensor.
        let root = if input.is_records { self.default_name(file)? } else { self.prefix.to_owned() };
        let mut named = Vec::new();
        for tensor in &input.tensors {
            let name = match &tensor.name {
                Some(name) => join(&root, name),
                None => self.default_name(file)?,
            };
            named.push((name, tensor));
        }
        self.claim_names(file, &named, labels)?;

        for name in &input.skipped {
            self.skipped.insert(join(&root, name), format!("{file:?}: {}", input.warnings.join("; ")));
        }
        self.check_skipped(tx)?;

        let mut old_shapes = Vec::new();
        for (name, _) in &named {
            old_shapes.push(tx.find(name)?.map(|old| old.shape));
        }
        let mut warnings = input.warnings;
        warnings.extend(self.write_tensors(tx, file, &named, is_first)?);
        for (tensor, old_shape) in named.iter().zip(old_shapes) {
            warnings.extend(self.review_written(tx, tensor, old_shape, is_first)?);
        }

        self.report.settings.extend(input.settings);
        self.report.warnings.extend(warnings.iter().map(|warning| format!("{}: {warning}", file.escape_debug())));
        for (group, attributes) in input.groups {
            let known = self.groups.entry(join(&root, &group)).or_default();
            *known = overlaid(std::mem::take(known), attributes);
        }
        Ok(())
    }

    /// The name in the lake of an array that has no name in `file`.
    fn default_name(&self, file: &str) -> Result<String> {
        if !self.is_combined {
            return Ok(join(self.prefix, stem(file)));
        }
        if self.prefix.is_empty() {
            fail!(needs Setting::Prefix, "{file:?} holds a tensor without a name; give a prefix to name the combined tensor");
        }
        Ok(self.prefix.to_owned())
    }

    /// Reports the tensors as written. Unless the files are combined, refuses a name that the import has already used.
    fn claim_names(&mut self, file: &str, named: &[Named<'_>], labels: &Labels) -> Result<()> {
        let mut repeated = None;
        for (name, tensor) in named {
            let is_new = self.report.written.insert(name.clone());
            // Files may share their labels, which must then agree.
            let may_be_shared = tensor.source().rank() > 0 && is_label(tensor, labels);
            if !is_new && !may_be_shared {
                repeated = Some(name);
            }
        }
        if let Some(name) = repeated
            && !self.is_combined
        {
            fail!(needs Setting::Combine,
                "{file:?} has {name:?} too; import the files one at a time, or append or stack them"
            );
        }
        Ok(())
    }

    /// Refuses a variable that was skipped in one file, if another file or the lake has a tensor of its name.
    fn check_skipped(&self, tx: &Transaction) -> Result<()> {
        for (name, reason) in &self.skipped {
            if self.report.written.contains(name) || tx.find(name)?.is_some() || self.names_before.contains(name) {
                fail!(Mismatch, "the tensor {name:?} would be out of step with the others, since {reason}");
            }
        }
        Ok(())
    }

    /// Writes the tensors whole or joins them to the stored ones, and returns the warnings.
    fn write_tensors(
        &self,
        tx: &mut Transaction,
        file: &str,
        named: &[Named<'_>],
        is_first: bool,
    ) -> Result<Vec<String>> {
        let options = self.options;
        let unmarked = null_masks::prepare(tx, named, self.is_combined)?;
        if options.replace && matches!(options.combine, Combine::Region(_)) {
            fail!(Invalid, "a region cannot replace a group");
        }

        let written = if self.is_combined {
            if is_first && options.replace {
                for name in names_at(tx, self.prefix)? {
                    if self.is_inside(&name) {
                        tx.remove(&name)?;
                    }
                }
            }
            join_file(tx, named, &options.combine, &options.write)
        } else {
            let leaving = self.names_before.iter().filter(|name| self.is_left_over(name));
            write_file(tx, named, &options.write, &leaving.cloned().collect())
        };
        let warnings = written.map_err(|error| error.about(file.escape_debug()))?;

        null_masks::extend(tx, &unmarked)?;
        Ok(warnings)
    }

    /// Looks at how a tensor has been stored, corrects the report, and returns warnings of what may surprise the user.
    fn review_written(
        &mut self,
        tx: &Transaction,
        named: &Named<'_>,
        old_shape: Option<Vec<u64>>,
        is_first: bool,
    ) -> Result<Vec<String>> {
        let (name, tensor) = named;
        let mut warnings = Vec::new();
        // A coordinate that the group inherits from a group above it is not stored again.
        let Some(new) = tx.find(name)? else {
            self.report.written.remove(name);
            return Ok(warnings);
        };

        let takes_links = new.codec == Codec::Auto && new.tolerance.is_none() && !new.layout.is_sparse();
        if self.options.link && !takes_links && is_first && matches!(tensor.source(), Source::Dense(_)) {
            warnings.push(format!("{name:?} is sparse or has a codec or a tolerance, so its cells are copied"));
        }

        let shape = &new.shape;
        if let Some(old) = old_shape
            && old.iter().zip(shape).any(|(old, new)| new < old)
            && !self.options.replace
            && !model::is_file(&new.attributes)
        {
            warnings.push(format!(
                "{name:?} had the shape {old:?} and is replaced by {shape:?}; appending would add to it instead"
            ));
            self.report.settings.insert(Setting::Combine);
        }
        Ok(warnings)
    }

    /// Removes the tensors under the prefix that no file has brought, and clears the attributes of the groups there.
    fn remove_replaced(&mut self, tx: &mut Transaction) -> Result<()> {
        let removed = self.names_before.iter().filter(|name| self.is_left_over(name)).cloned().collect();
        self.report.removed = removed;
        for name in names_at(tx, self.prefix)? {
            if self.is_left_over(&name) {
                tx.remove(&name)?;
            }
        }
        for group in tx.group_names_within(self.prefix)? {
            tx.set_group_attributes_and_notes(&group, &Attributes::new())?;
        }
        Ok(())
    }

    /// Merges the attributes that the files give to each group with the stored ones.
    fn write_groups(&mut self, tx: &mut Transaction) -> Result<()> {
        let names = Vec::from_iter(self.report.written.iter().chain(self.groups.keys()).cloned());
        let parents =
            BTreeSet::from_iter(names.iter().flat_map(|name| name.match_indices('/').map(|(end, _)| &name[..end])));
        // A file with a correction or a late step knows less about the whole group than the stored attributes do.
        let is_amendment =
            matches!(self.options.combine, Combine::Region(_) | Combine::Insert(_) | Combine::Upsert(_) | Combine::Add);

        for (group, attributes) in std::mem::take(&mut self.groups) {
            let stored = tx.group_attributes(&group)?;
            let mut attributes = if is_amendment { overlaid(attributes, stored) } else { overlaid(stored, attributes) };
            // A group with neither tensors nor attributes would not exist in the lake.
            if attributes.is_empty() && group != self.prefix && !parents.contains(&group[..]) {
                attributes.insert("_ndlake:exists".to_owned(), true.into());
            }
            tx.set_group_attributes(&group, &attributes)?;
        }
        Ok(())
    }
}

/// Refuses a chunk shape that is meant for none of the file's data, and would at most apply to its labels.
fn check_chunks(input: &Input, labels: &Labels, options: &ImportOptions) -> Result<()> {
    let Some(chunks) = &options.write.chunks else { return Ok(()) };
    let data = input.tensors.iter().filter(|tensor| !is_label(tensor, labels));
    let ranks = BTreeSet::from_iter(data.map(|tensor| tensor.source().rank()));
    if !ranks.is_empty() && !ranks.iter().any(|&rank| fits_chunks(rank, chunks, &options.combine)) {
        let ranks = Vec::from_iter(ranks.iter().map(usize::to_string)).join(" or ");
        fail!(Invalid, "the chunk shape {chunks:?} needs a length for each axis, and the data has {ranks} axes");
    }
    Ok(())
}

fn labels_in(input: &Input) -> Result<Labels> {
    let named = input.tensors.iter().filter_map(|tensor| Some(tensor.as_described(tensor.name.clone()?)));
    labels_among(&Vec::from_iter(named))
}

fn is_label(tensor: &InputTensor, labels: &Labels) -> bool {
    tensor.name.as_ref().is_some_and(|name| labels.contains_key(name))
}

/// A file's name without its extension, and without a `.gz` or `.zip` after that.
fn stem(location: &str) -> &str {
    let (_, name) = split(location);
    let is_compressed = |ending: &str| ending.eq_ignore_ascii_case("gz") || ending.eq_ignore_ascii_case("zip");
    let name = name.rsplit_once('.').filter(|(_, ending)| is_compressed(ending)).map_or(name, |(inner, _)| inner);
    name.rsplit_once('.').map(|(stem, _)| stem).filter(|stem| !stem.is_empty()).unwrap_or(name)
}
