//! Every public path of the first release. Nothing here runs: the build fails if a path goes.

#![allow(unused)]

use ndlake_core::{
    Array, At, Attributes, Axis, CF_PACKING, CF_UNITS, CellList, Cells, CfTime, Chunk, ChunkInfo, Codec,
    CompactOptions, CompactReport, Conflict, DType, Damage, DenseSource, Difference, Duplicates, Error, ExpireOptions,
    ExpireReport, Fault, Files, Glob, Index, IoStats, Kind, Lake, LakeUsage, Layout, LayoutChoice, MAX_CHUNK_BYTES,
    MAX_RANK, Merged, Options, ReadStats, Receipt, Ref, RefKind, Region, Result, Run, Scalar, Selection, Slice,
    Snapshot, Source, SparseSource, Stats, Tensor, TensorDiff, TensorSpec, TensorUsage, TimeUnit, Transaction,
    VacuumOptions, VacuumReport, VerifyReport, Version, WriteOptions, arrow, check_interrupt, chrono,
    chunks_for_slices, fail, object_store, slabs, with_interrupt,
};
use ndlake_datafusion::{LakeCatalog, Session, block_on, datafusion, lake_error, parse, store, table};
use ndlake_formats::{
    Combine, ImportOptions, ImportReport, Input, InputTensor, Place, ReadOptions, Staging, export, import, open,
};

/// Names methods and associated constants.
macro_rules! methods {
    ($kind:ty: $($name:ident)*) => { $(let _ = <$kind>::$name;)* };
}

macro_rules! variants {
    ($kind:ident: $($name:ident)*) => { $(use $kind::$name as _;)* };
}

macro_rules! fields {
    ($kind:ty: $($name:ident)*) => { let _ = |value: &$kind| { $(let _ = &value.$name;)* }; };
}

fn named() {
    methods! { Array: with_big_endian transposed with_leading_axis into_bytes }
    methods! { At: parse as_of }
    methods! { Axis: range len is_empty span as_run within runs contains covers }
    methods! {
        Cells: new from_parts from_axes into_parts len is_empty coords values point value iter push clear from_batch
    }
    methods! { CfTime: UNITS of instant }
    methods! { ChunkInfo: region hash stats byte_size }
    methods! { Codec: name }
    methods! { Combine: of }
    methods! {
        DType: PLAIN kind size component swap_bytes to_i64s to_f64s decode encode format arrow_type to_arrow from_arrow
        cells_from_arrow
    }
    methods! { Files: open list size }
    methods! { Glob: new matches }
    methods! { Index: parse_all }
    methods! { InputTensor: source write layout_note }
    methods! {
        Lake: open open_with location options exists refresh stats settle compact expire usage vacuum verify head
        versions refs delete_ref begin begin_on begin_from
    }
    methods! { LakeCatalog: snapshot refresh register }
    methods! { LakeUsage: advice }
    methods! { Layout: name is_sparse chunks }
    methods! { Merged: version }
    methods! { Receipt: to_bytes from_bytes }
    methods! { Region: whole end volume of_chunk point_at }
    methods! { Run: at }
    methods! { Scalar: to_f64 }
    methods! {
        Selection: slabs from_axes all of_region parse new axes result_axes within shape bounds volume touches covers
        contains cut grid
    }
    methods! { Session: new context sql }
    methods! { Slice: tensor selection }
    methods! { Snapshot: diff lake version tensor names tensors group_attributes groups }
    methods! { Source: dtype rank shape stream }
    methods! { Staging: new path publish }
    methods! { Stats: of merged }
    methods! {
        Tensor: usage diff stored_chunks plan slice read_cells lake name version spec shape dtype chunk_count
        shares_rows_with grid_size batches read_into read dense_size
    }
    methods! { TensorSpec: dim_names attributes_for }
    methods! { TimeUnit: base multiple }
    methods! {
        Transaction: commit create set_cells clear resize rechunk stage absorb lake base on_duplicates duplicates_found
        set_idempotency_key find spec names group_names set_attributes set_dims group_attributes set_group_attributes
        remove copy copy_from rename
    }
    methods! { dyn CellList: count part }
    methods! { dyn DenseSource: dtype shape read }
    methods! { dyn SparseSource: dtype rank shape fill stream as_list }

    variants! { At: Head Version Name Time }
    variants! { Chunk: Dense Sparse }
    variants! { Codec: Auto Raw }
    variants! { Combine: Separate Append Stack Region }
    variants! {
        DType: Bool Int8 Int16 Int32 Int64 UInt8 UInt16 UInt32 UInt64 Float16 BFloat16 Float32 Float64 Float8E4M3Fn
        Float8E5M2 Complex64 Complex128 DateTime64 TimeDelta64
    }
    variants! { Duplicates: Sum Last Error }
    variants! {
        Error: Invalid OutOfRange Limit NotALake UnknownTensor UnknownVersion Expired Unsupported Damaged Conflict Stale
        Storage OutcomeUnknown Interrupted
    }
    variants! { Fault: NotFound AlreadyExists Denied NoBucket NoCredentials Full Other }
    variants! { Index: At Slice List Ellipsis NewAxis }
    variants! { Kind: Bool Signed Unsigned Float Complex Time }
    variants! { Layout: Ftsf Bsgs Csf }
    variants! { LayoutChoice: Auto Ftsf Bsgs Csf }
    variants! { Merged: UpToDate FastForward Joined }
    variants! { Place: Whole At Append Cells }
    variants! { RefKind: Branch Tag }
    variants! { Scalar: Int Float Complex }
    variants! { Source: Dense Sparse }

    fields! { CfTime: unit_nanos epoch_nanos }
    fields! { CompactOptions: dry_run link }
    fields! {
        CompactReport: files_removed bytes_removed files_added bytes_added chunks_recoded rows_dropped incomplete
    }
    fields! { Conflict: tensor region reason }
    fields! { Damage: tensor region versions cause }
    fields! { Difference: old new }
    fields! { ExpireOptions: keep_last older_than dry_run }
    fields! { ExpireReport: expired rewritten }
    fields! { ImportOptions: read write prefix replace combine }
    fields! { ImportReport: written removed warnings }
    fields! { Input: tensors groups warnings }
    fields! { InputTensor: name options }
    fields! {
        IoStats: requests bytes_fetched payload_bytes bytes_written chunks_read chunks_total max_chain bytes_processed
    }
    fields! { LakeUsage: data_files data_bytes metadata_files metadata_bytes fragments foreign_files }
    fields! { Options: storage object_store memory_budget chain_factor author }
    fields! { ReadOptions: store dtype index_base coordinates header decimal_comma }
    fields! { ReadStats: chunks payload_bytes max_chain }
    fields! { Ref: name kind version }
    fields! { Region: origin extent }
    fields! { Run: start count step }
    fields! { Stats: count range sum nans negative_nans }
    fields! { TensorDiff: name old new cells_changed largest_difference }
    fields! { TensorSpec: dtype shape fill dims attributes layout layout_reason codec }
    fields! { TensorUsage: chunks stored_cells logical_bytes stored_bytes files max_chain mean_chain }
    fields! { VacuumOptions: grace dry_run }
    fields! { VacuumReport: files_deleted log_files_deleted bytes_deleted files_spared uploads_aborted }
    fields! { VerifyReport: versions chunks damage }
    fields! { Version: number parents time author message tensors_changed bytes_added expired }
    fields! { WriteOptions: layout keep_kind chunks axis_order dims shape fill codec attributes }
}

/// What takes `impl Trait` can only be named by a call.
fn called(lake: &Lake, tx: &mut Transaction, tensor: &Tensor, files: &Files, source: Source<'_>) -> Result<()> {
    Array::new(DType::Bool, &[], vec![0u8])?;
    Array::strided(DType::Bool, &[], &[], 0, vec![0u8])?;
    let _ = Axis::new(Vec::<Run>::new());
    let _ = Cells::new(DType::Bool, 1).filter(|_, _| true);
    let _ = Error::io("", &std::io::Error::other("")).about("");
    files.read("", Some(0..1))?;
    lake.at(At::Head)?.tensors_named(|_| true)?;
    lake.create_ref(RefKind::Tag, "", At::Head)?;
    lake.history("", At::Head)?;
    lake.log(At::Head)?;
    lake.merge(At::Head, "", "")?;
    lake.move_tag("", At::Head)?;
    lake.restore(At::Head, "", "")?;
    tensor.map_chunks(&[], |_, _| Ok(()))?;
    tensor.read_chunks(&[], |_, _| Ok(()))?;
    tx.append("", 0, source)?;
    tx.assign("", &Selection::all(&[]), source)?;
    tx.write("", source, &WriteOptions::default())?;
    tx.write_at("", &[], source)?;
    with_interrupt(|| false, check_interrupt)?;
    import(tx, &[""], &ImportOptions::default())?;
    LakeCatalog::new(lake, At::Head)?;
    Session::at(lake, At::Head)?;
    block_on(async { Ok(()) })?;
    fail!(Invalid, "{}", MAX_RANK)
}
