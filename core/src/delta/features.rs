//! The features of Delta and of ndlake, and whether this release reads and writes each.
//!
//! A lake *names* an ndlake feature from the commit that first uses it, and older releases then
//! refuse it. So a writer reaches for one unasked only if the lake *allows* it: one that was created
//! with it, or upgraded.

use crate::Codec;
use crate::TensorSpec;
use crate::chunk::codec::table::OPEN_CELLS;
use ndlake_array::{DType, Result, fail};

use super::actions::Metadata;
use super::column_rules;
use super::state::LogState;
use crate::chunk::codec::table::{FeatureSet, RowCodec};
use crate::store::backend::Store;

/// The version of the ndlake format that this release reads and writes.
pub(crate) const FORMAT_VERSION: u32 = 1;

const READER_FEATURES: &str = "ndlake.readerFeatures";
const WRITER_FEATURES: &str = "ndlake.writerFeatures";
const ALLOWED_FEATURES: &str = "ndlake.allowedFeatures";
pub(crate) const MOVED_CHUNKS: &str = "movedChunks";
const NARROW_FLOATS: &str = "narrowFloats";
const TEXT_CELLS: &str = "textCells";
const TOLERANCE: &str = "tolerance";

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Delta,
    /// With the property that names it.
    Ndlake(&'static str),
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Support {
    None,
    Read,
    Write,
}

/// Any feature that is missing here is refused. A codec's feature comes from the table of codecs.
const FEATURES: &[(&str, Owner, Support)] = &[
    ("appendOnly", Owner::Delta, Support::Write),
    // Without change files, the feed is the rows of the files that a commit adds and removes.
    ("changeDataFeed", Owner::Delta, Support::Write),
    // Only while there is none, as for generated and identity columns.
    ("checkConstraints", Owner::Delta, Support::Write),
    // We then leave the log alone.
    ("checkpointProtection", Owner::Delta, Support::Write),
    ("clustering", Owner::Delta, Support::Read),
    ("columnMapping", Owner::Delta, Support::Write),
    ("deletionVectors", Owner::Delta, Support::Write),
    ("domainMetadata", Owner::Delta, Support::Write),
    ("generatedColumns", Owner::Delta, Support::Write),
    ("identityColumns", Owner::Delta, Support::Write),
    ("inCommitTimestamp", Owner::Delta, Support::Write),
    ("invariants", Owner::Delta, Support::Write),
    ("rowTracking", Owner::Delta, Support::Write),
    ("timestampNtz", Owner::Delta, Support::Write),
    // It lets a writer keep to classic checkpoints, and we do.
    ("v2Checkpoint", Owner::Delta, Support::Write),
    ("vacuumProtocolCheck", Owner::Delta, Support::Write),
    ("variantType", Owner::Delta, Support::Write),
    (MOVED_CHUNKS, Owner::Ndlake(READER_FEATURES), Support::Write),
    (NARROW_FLOATS, Owner::Ndlake(WRITER_FEATURES), Support::Write),
    (TEXT_CELLS, Owner::Ndlake(WRITER_FEATURES), Support::Write),
    (TOLERANCE, Owner::Ndlake(WRITER_FEATURES), Support::Write),
];

/// The features that a lake names once it has such a tensor.
pub(crate) fn of_tensor(spec: &TensorSpec) -> impl Iterator<Item = &'static str> + use<> {
    [of_dtype(spec.dtype), (spec.codec == Codec::Open).then_some(OPEN_CELLS), spec.tolerance.map(|_| TOLERANCE)]
        .into_iter()
        .flatten()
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

fn table() -> impl Iterator<Item = (&'static str, Owner, Support)> {
    let codecs = RowCodec::all().filter_map(RowCodec::feature);
    FEATURES.iter().copied().chain(codecs.map(|name| (name, Owner::Ndlake(READER_FEATURES), Support::Write)))
}

fn support(name: &str, is_delta: bool) -> Support {
    table().find(|row| row.0 == name && (row.1 == Owner::Delta) == is_delta).map_or(Support::None, |row| row.2)
}

/// The ndlake features that this release writes.
pub(crate) fn known() -> FeatureSet {
    table().filter(|row| row.1 != Owner::Delta && row.2 == Support::Write).map(|row| row.0.to_owned()).collect()
}

fn listed(list: Option<&str>) -> FeatureSet {
    list.unwrap_or_default().split(',').map(str::trim).filter(|name| !name.is_empty()).map(str::to_owned).collect()
}

fn used(state: &LogState) -> FeatureSet {
    &listed(state.setting(READER_FEATURES)) | &listed(state.setting(WRITER_FEATURES))
}

/// Those that a writer may use without being asked to.
pub(crate) fn allowed(state: &LogState) -> FeatureSet {
    if state.version < 0 { known() } else { &listed(state.setting(ALLOWED_FEATURES)) | &used(state) }
}

/// `metadata` with the features that a commit uses and those that it allows; `None` if it has them all.
pub(crate) fn recorded(metadata: &Metadata, uses: &FeatureSet, allows: &FeatureSet) -> Option<Metadata> {
    let named = table().filter(|row| uses.contains(row.0)).filter_map(|(name, owner, _)| match owner {
        Owner::Ndlake(property) => Some((property, name)),
        Owner::Delta => None,
    });
    let mut changed: Option<Metadata> = None;
    for (property, name) in named.chain(allows.iter().map(|name| (ALLOWED_FEATURES, name.as_str()))) {
        let mut names = listed(changed.as_ref().unwrap_or(metadata).configuration.get(property));
        if names.insert(name.to_owned()) {
            changed
                .get_or_insert_with(|| metadata.clone())
                .configuration
                .set(property, Vec::from_iter(names).join(","));
        }
    }
    changed
}

/// The features of a lake, each list sorted.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Features {
    /// The ndlake features that it uses. A release that lacks one refuses to read or to write it.
    pub used: Vec<String>,
    /// Those that writers may use unasked.
    pub allowed: Vec<String>,
    /// Those of this release that an upgrade would allow.
    pub available: Vec<String>,
    /// The Delta table features that its protocol lists.
    pub delta: Vec<String>,
}

impl Features {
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

fn check(state: &LogState, property: &str, delta: &Option<Vec<String>>, needed: Support) -> Result<()> {
    let verb = if needed == Support::Read { "read" } else { "write" };
    let lacking =
        Vec::from_iter(listed(state.setting(property)).into_iter().filter(|name| support(name, false) < needed));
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

pub(crate) fn check_readable(state: &LogState, store: &Store) -> Result<()> {
    if state.version < 0 {
        return Ok(());
    }
    let (Some(protocol), Some(_)) = (&state.protocol, &state.metadata) else {
        fail!(Damaged, "the Delta log has no protocol or no metadata")
    };
    match state.setting("ndlake.formatVersion") {
        None => return Err(store.not_a_lake("it is a Delta table that ndlake did not create")),
        Some(version) if version.parse() == Ok(FORMAT_VERSION) => {}
        Some(version) => fail!(
            Unsupported,
            "the lake has format version {version:?} and this release reads version {FORMAT_VERSION}; upgrade ndlake"
        ),
    }
    if protocol.min_reader_version > 3 {
        fail!(Unsupported, "ndlake cannot read a table with Delta reader version {}", protocol.min_reader_version);
    }
    check(state, READER_FEATURES, &protocol.reader_features, Support::Read)
}

pub(crate) fn check_writable(state: &LogState) -> Result<()> {
    let Some(protocol) = &state.protocol else { return Ok(()) };
    if let Some(metadata) = &state.metadata {
        column_rules::check(metadata)?;
    }
    if protocol.min_writer_version > 7 {
        fail!(Unsupported, "ndlake cannot write a table with Delta writer version {}", protocol.min_writer_version);
    }
    check(state, WRITER_FEATURES, &protocol.writer_features, Support::Write)
}
