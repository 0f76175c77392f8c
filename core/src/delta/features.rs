//! The features of Delta and of ndlake, and whether this release reads and writes each.
//!
//! A lake *names* an ndlake feature in a table property from the commit that first uses it, and releases that lack the
//! feature then refuse the lake. So a writer uses a feature unasked only if the lake *allows* it, which a lake does if
//! it was created with that feature or upgraded to it.

use ndlake_array::{DType, Result, fail};

use super::actions::Metadata;
use super::column_rules;
use super::state::LogState;
use crate::chunk::codec::table::{FeatureSet, OPEN_CELLS, RowCodec};
use crate::store::backend::Store;
use crate::{Codec, TensorSpec};

/// The version of the ndlake format that this release reads and writes.
pub(crate) const FORMAT_VERSION: u32 = 1;

const FORMAT: &str = "ndlake.formatVersion";
const READER_FEATURES: &str = "ndlake.readerFeatures";
const WRITER_FEATURES: &str = "ndlake.writerFeatures";
const ALLOWED_FEATURES: &str = "ndlake.allowedFeatures";
/// The feature of chunks that stand at another origin than the one for which their rows were written.
pub(crate) const MOVED_CHUNKS: &str = "movedChunks";
/// The feature of tensors whose chunks have kept their keys while the steps before them were dropped.
pub(crate) const OFFSET_CHUNKS: &str = "offsetChunks";
/// The feature of deltas of text that are shorter than their bases.
pub(crate) const CROPPED_TEXT: &str = "croppedText";
/// The feature of tensors and groups that have expired in versions which are otherwise kept.
pub(crate) const EXPIRED_TENSORS: &str = "expiredTensors";
/// The feature of tensors that belong to materialized views.
pub(crate) const DERIVED_TENSORS: &str = "derivedTensors";
const NARROW_FLOATS: &str = "narrowFloats";
const TEXT_CELLS: &str = "textCells";
const TOLERANCE: &str = "tolerance";

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Delta,
    /// Holds the table property in which a lake names the feature.
    Ndlake(&'static str),
}

/// What this release can do with a table that has a feature. Writing includes reading.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Support {
    None,
    Read,
    Write,
}

#[derive(Clone, Copy)]
struct Feature {
    name: &'static str,
    owner: Owner,
    support: Support,
}

impl Feature {
    const fn delta(name: &'static str, support: Support) -> Self {
        Feature { name, owner: Owner::Delta, support }
    }

    /// A feature that this release reads and writes, and that a lake names in `property`.
    const fn ndlake(name: &'static str, property: &'static str) -> Self {
        Feature { name, owner: Owner::Ndlake(property), support: Support::Write }
    }

    fn is_delta(&self) -> bool {
        self.owner == Owner::Delta
    }
}

/// Any feature that is missing here is refused. A codec's feature comes from the table of codecs.
const FEATURES: &[Feature] = &[
    Feature::delta("appendOnly", Support::Write),
    // Without change files, the feed is the rows of the files that a commit adds and removes.
    Feature::delta("changeDataFeed", Support::Write),
    // Only while the table has no constraint. The same goes for invariants, and generated and identity columns.
    Feature::delta("checkConstraints", Support::Write),
    // With this feature, we never clean up the log.
    Feature::delta("checkpointProtection", Support::Write),
    Feature::delta("clustering", Support::Read),
    Feature::delta("columnMapping", Support::Write),
    Feature::delta("deletionVectors", Support::Write),
    Feature::delta("domainMetadata", Support::Write),
    Feature::delta("generatedColumns", Support::Write),
    Feature::delta("identityColumns", Support::Write),
    Feature::delta("inCommitTimestamp", Support::Write),
    Feature::delta("invariants", Support::Write),
    Feature::delta("rowTracking", Support::Write),
    Feature::delta("timestampNtz", Support::Write),
    // This feature lets a writer keep to classic checkpoints, and we do.
    Feature::delta("v2Checkpoint", Support::Write),
    Feature::delta("vacuumProtocolCheck", Support::Write),
    Feature::delta("variantType", Support::Write),
    Feature::ndlake(CROPPED_TEXT, READER_FEATURES),
    Feature::ndlake(DERIVED_TENSORS, WRITER_FEATURES),
    Feature::ndlake(EXPIRED_TENSORS, WRITER_FEATURES),
    Feature::ndlake(MOVED_CHUNKS, READER_FEATURES),
    Feature::ndlake(NARROW_FLOATS, WRITER_FEATURES),
    Feature::ndlake(OFFSET_CHUNKS, READER_FEATURES),
    Feature::ndlake(TEXT_CELLS, WRITER_FEATURES),
    Feature::ndlake(TOLERANCE, WRITER_FEATURES),
];

/// The features that a lake names once it has such a tensor.
pub(crate) fn of_tensor(spec: &TensorSpec) -> impl Iterator<Item = &'static str> + use<> {
    let open = (spec.codec == Codec::Open).then_some(OPEN_CELLS);
    let offset = (!spec.offset.is_empty()).then_some(OFFSET_CHUNKS);
    let derived = spec.derived.as_ref().map(|_| DERIVED_TENSORS);
    [of_dtype(spec.dtype), open, offset, derived, spec.tolerance.map(|_| TOLERANCE)].into_iter().flatten()
}

fn of_dtype(dtype: DType) -> Option<&'static str> {
    match dtype {
        DType::String | DType::Bytes => Some(TEXT_CELLS),
        DType::Float8E4M3Fnuz | DType::Float8E5M2Fnuz | DType::Float8E8M0Fnu | DType::Float4E2M1Fn => {
            Some(NARROW_FLOATS)
        }
        _ => None,
    }
}

fn all_features() -> impl Iterator<Item = Feature> {
    let codecs = RowCodec::all().filter_map(RowCodec::feature);
    FEATURES.iter().copied().chain(codecs.map(|name| Feature::ndlake(name, READER_FEATURES)))
}

fn support(name: &str, is_delta: bool) -> Support {
    let found = all_features().find(|feature| feature.name == name && feature.is_delta() == is_delta);
    found.map_or(Support::None, |feature| feature.support)
}

/// The ndlake features that this release writes.
pub(crate) fn known() -> FeatureSet {
    let written = all_features().filter(|feature| !feature.is_delta() && feature.support == Support::Write);
    written.map(|feature| feature.name.to_owned()).collect()
}

/// Reads a comma-separated list of features.
fn parse_list(list: Option<&str>) -> FeatureSet {
    list.unwrap_or_default().split(',').map(str::trim).filter(|name| !name.is_empty()).map(str::to_owned).collect()
}

/// The ndlake features that the lake names.
pub(crate) fn used(state: &LogState) -> FeatureSet {
    &parse_list(state.setting(READER_FEATURES)) | &parse_list(state.setting(WRITER_FEATURES))
}

/// The features that a writer may use without being asked to. A lake that does not exist yet allows all.
pub(crate) fn allowed(state: &LogState) -> FeatureSet {
    if state.version < 0 { known() } else { &parse_list(state.setting(ALLOWED_FEATURES)) | &used(state) }
}

/// A copy of `metadata` that also names the features in `uses`, and allows those in `allows`. Returns `None` if that
/// changes nothing.
pub(crate) fn recorded(metadata: &Metadata, uses: &FeatureSet, allows: &FeatureSet) -> Option<Metadata> {
    let named =
        all_features().filter(|feature| uses.contains(feature.name)).filter_map(|feature| match feature.owner {
            Owner::Ndlake(property) => Some((property, feature.name)),
            Owner::Delta => None,
        });
    let mut changed: Option<Metadata> = None;
    for (property, name) in named.chain(allows.iter().map(|name| (ALLOWED_FEATURES, name.as_str()))) {
        let mut names = parse_list(changed.as_ref().unwrap_or(metadata).configuration.get(property));
        if names.insert(name.to_owned()) {
            let changed = changed.get_or_insert_with(|| metadata.clone());
            changed.configuration.set(property, Vec::from_iter(names).join(","));
        }
    }
    changed
}

/// The features of a lake, each list sorted.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Features {
    /// The ndlake features that the lake uses. A release that lacks one refuses to read or to write the lake.
    pub used: Vec<String>,
    /// The features that writers may use unasked.
    pub allowed: Vec<String>,
    /// The features of this release that an upgrade of the lake would allow.
    pub available: Vec<String>,
    /// The Delta table features that the lake's protocol lists.
    pub delta: Vec<String>,
}

impl Features {
    /// Whether the lake has ever had a chunk whose cells are in an outside file.
    pub fn has_links(&self) -> bool {
        let mut of_links = RowCodec::all().filter(|codec| codec.is_link()).filter_map(RowCodec::feature);
        of_links.any(|feature| self.used.iter().any(|used| used == feature))
    }

    /// Whether the lake has ever had a materialized view.
    pub fn has_views(&self) -> bool {
        self.used.iter().any(|used| used == DERIVED_TENSORS)
    }

    pub(crate) fn of(state: &LogState) -> Self {
        let delta =
            state.protocol.iter().flat_map(|protocol| protocol.reader_features.iter().chain(&protocol.writer_features));
        Features {
            used: Vec::from_iter(used(state)),
            allowed: Vec::from_iter(allowed(state)),
            available: Vec::from_iter(&known() - &allowed(state)),
            delta: Vec::from_iter(delta.flatten().cloned().collect::<FeatureSet>()),
        }
    }
}

/// Refuses a lake if this release lacks the `needed` support for an ndlake feature in the list `named`, or for one
/// of the `delta` features.
fn check(named: Option<&str>, delta: &Option<Vec<String>>, needed: Support) -> Result<()> {
    let verb = if needed == Support::Read { "read" } else { "write" };
    let lacking = Vec::from_iter(parse_list(named).into_iter().filter(|name| support(name, false) < needed));
    if !lacking.is_empty() {
        fail!(Unsupported, "the lake uses the features {:?}; upgrade ndlake to {verb} it", lacking.join(","));
    }
    if let Some(feature) = delta.iter().flatten().find(|name| support(name, true) < needed) {
        fail!(
            Unsupported,
            "ndlake cannot {verb} a table with the Delta feature {feature:?}; drop it with ALTER TABLE ... DROP FEATURE"
        );
    }
    Ok(())
}

/// Refuses a table whose properties name a format version or a feature of ndlake that this release cannot read.
pub(crate) fn check_properties<'a>(property: impl Fn(&str) -> Option<&'a str>) -> Result<()> {
    if let Some(version) = property(FORMAT).filter(|version| version.parse() != Ok(FORMAT_VERSION)) {
        fail!(
            Unsupported,
            "the lake has format version {version:?} and this release reads version {FORMAT_VERSION}; upgrade ndlake"
        );
    }
    check(property(READER_FEATURES), &None, Support::Read)
}

pub(crate) fn check_readable(state: &LogState, store: &Store) -> Result<()> {
    if state.version < 0 {
        return Ok(());
    }
    let (Some(protocol), Some(_)) = (&state.protocol, &state.metadata) else {
        fail!(Damaged, "the Delta log has no protocol or no metadata")
    };
    if state.setting(FORMAT).is_none() {
        return Err(store.not_a_lake("it is a Delta table that ndlake did not create"));
    }
    check_properties(|key| state.setting(key))?;
    if protocol.min_reader_version > 3 {
        fail!(Unsupported, "ndlake cannot read a table with Delta reader version {}", protocol.min_reader_version);
    }
    check(None, &protocol.reader_features, Support::Read)
}

pub(crate) fn check_writable(state: &LogState) -> Result<()> {
    let Some(protocol) = &state.protocol else { return Ok(()) };
    if let Some(metadata) = &state.metadata {
        column_rules::check(metadata)?;
    }
    if protocol.min_writer_version > 7 {
        fail!(Unsupported, "ndlake cannot write a table with Delta writer version {}", protocol.min_writer_version);
    }
    check(state.setting(WRITER_FEATURES), &protocol.writer_features, Support::Write)
}
