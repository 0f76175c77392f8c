//! The log, checkpoints, metadata pages and receipts, each as a part of a lake that is then used.

use std::sync::Arc;

use bytes::Bytes;
use object_store::memory::InMemory;
use serde_json::Value;

use crate::delta::actions::Action;
use crate::delta::live_file::FileKind;
use crate::delta::paths::{POINTER, checkpoint_path, entry_path};
use crate::history::record::Record;
use crate::metadata::{housekeeping, meta_file};
use crate::mutation::{Mutation, survives};
use crate::store::object::Put;
use crate::{
    Array, DType, ExpireOptions, Lake, LayoutChoice, Options, Receipt, RefKind, Region, Result, Selection, Transaction,
    WriteOptions,
};

const SHAPE: [u64; 2] = [70, 4];

fn open(store: &Arc<InMemory>) -> Result<Lake> {
    Lake::open_with("memory", Options { object_store: Some(store.clone()), ..Options::default() })
}

fn write_all(tx: &mut Transaction, first: u8) -> Result<()> {
    let cells = Array::new(
        DType::UInt8,
        &SHAPE,
        Vec::from_iter((0..280u16).map(|at| if at < 9 { first } else { (at % 7) as u8 })),
    )?;
    for (name, layout, chunks) in [
        ("dense", LayoutChoice::Ftsf, Some(vec![1, 4])),
        ("blocks", LayoutChoice::Bsgs, Some(vec![40, 4])),
        ("fibres", LayoutChoice::Csf, None),
    ] {
        tx.write(name, &cells, &WriteOptions { layout, chunks, ..WriteOptions::default() })?;
    }
    Ok(())
}

fn sound() -> Arc<InMemory> {
    let store = Arc::new(InMemory::new());
    let lake = open(&store).unwrap();
    for first in [1, 2] {
        let mut tx = lake.begin().unwrap();
        write_all(&mut tx, first).and_then(|()| tx.commit("")).unwrap();
    }
    lake.create_ref(RefKind::Tag, "tag", 2).and_then(|_| lake.create_ref(RefKind::Branch, "branch", 2)).unwrap();
    store
}

/// Whether every kind of call works. Each is tried even if an earlier one has failed.
fn is_usable(store: &Arc<InMemory>) -> bool {
    let Ok(lake) = open(store) else { return false };
    let read = |version: u64| -> Result<()> {
        for tensor in lake.at(version)?.tensors()? {
            let corner =
                Selection::of_region(&Region::whole(&Vec::from_iter(tensor.shape().iter().map(|&len| len.min(70)))));
            tensor.read(&corner).and(tensor.read_cells(&corner)).and(tensor.usage())?;
        }
        Ok(())
    };
    let write = || {
        let mut tx = lake.begin()?;
        write_all(&mut tx, 3).and_then(|()| tx.commit(""))
    };
    [
        read(1).is_ok(),
        read(2).is_ok(),
        lake.log("tag").is_ok(),
        lake.refs().is_ok(),
        lake.history("dense", "branch").is_ok(),
        lake.at(1).and_then(|old| old.diff(&lake.head()?, None)).is_ok(),
        lake.verify().is_ok_and(|report| report.damage.is_empty()),
        write().is_ok(),
        lake.merge("main", "branch", "").is_ok(),
        lake.compact(&Default::default()).is_ok(),
        lake.expire(&ExpireOptions { keep_last: Some(1), ..Default::default() }).is_ok(),
        lake.vacuum(&Default::default()).is_ok(),
    ]
    .iter()
    .all(|&works| works)
}

/// [`is_usable`] for a copy of the lake with these files.
fn is_usable_with(store: &InMemory, files: impl IntoIterator<Item = (String, Bytes)>) -> bool {
    let copy = Arc::new(store.fork());
    let lake = open(&copy).unwrap();
    files.into_iter().for_each(|(path, bytes)| lake.table.store.put(&path, bytes, Put::Hint).wait().unwrap());
    is_usable(&copy)
}

fn get(lake: &Lake, path: &str) -> Bytes {
    lake.table.store.read_if_present(path).unwrap().unwrap()
}

#[test]
fn the_log() {
    let store = sound();
    let lake = open(&store).unwrap();
    let entries = [0, 1, 3].map(|version| (entry_path(version), get(&lake, &entry_path(version))));
    survives(250, |mutation| {
        let (path, entry) = &entries[mutation.pick(12) % 3];
        let lines = || serde_json::Deserializer::from_slice(entry).into_iter::<Value>().map(Result::unwrap);
        let mutated = match mutation.pick(12) / 3 {
            0 => mutation.of_bytes(entry),
            _ => {
                let named =
                    Value::Object(lines().enumerate().map(|(index, line)| (format!("{index:02}"), line)).collect());
                mutation
                    .of_json(&named)
                    .as_object()
                    .unwrap()
                    .values()
                    .flat_map(|line| format!("{line}\n").into_bytes())
                    .collect()
            }
        };
        is_usable_with(&store, [(path.clone(), mutated.into())])
    });
}

#[test]
fn a_checkpoint_and_its_pointer() {
    let store = sound();
    let lake = open(&store).unwrap();
    housekeeping::write_checkpoint(&lake.table).unwrap();
    let files = [checkpoint_path(3), POINTER.to_owned()].map(|path| (get(&lake, &path), path));
    survives(400, |mutation| {
        let (bytes, path) = &files[usize::from(mutation.pick(10) == 0)];
        is_usable_with(&store, [(path.clone(), mutation.of_bytes(bytes).into())])
    });
}

fn mutate<T: serde::Serialize + serde::de::DeserializeOwned>(part: &mut Option<T>, mutation: Mutation) {
    if let Some(Ok(mutated)) =
        part.as_ref().map(|part| serde_json::from_value(mutation.of_json(&serde_json::to_value(part).unwrap())))
    {
        *part = Some(mutated);
    }
}

#[test]
fn metadata_pages() {
    let store = sound();
    let lake = open(&store).unwrap();
    let mut records = Vec::new();
    let state = lake.table.state();
    let files = Vec::from_iter(state.files_of(FileKind::Meta));
    meta_file::read(
        &lake.table,
        &files,
        meta_file::RowKinds::All,
        |_| true,
        |_, found| {
            records.extend_from_slice(found);
            Ok(())
        },
    )
    .unwrap();
    records.sort_by_key(|record| meta_file::key_of(record));
    let remove = |file: &&Arc<crate::delta::live_file::LiveFile>| serde_json::json!({"remove": {"path": &*file.path, "dataChange": false}});
    survives(500, |mutation| {
        let mut records = records.clone();
        let victim = mutation.pick(records.len());
        let mut record = Record::clone(&records[victim]);
        if let Some(version) = &mut record.version {
            let mut parts = Some((version.number, version.parents.clone(), version.catalog));
            mutate(&mut parts, mutation);
            (version.number, version.parents, version.catalog) = parts.unwrap();
        }
        mutate(&mut record.commit, mutation);
        mutate(&mut record.catalog, mutation);
        mutate(&mut record.chunk_map, mutation);
        mutate(&mut record.names, mutation);
        records[victim] = meta_file::sealed(record);
        let (file, bytes) = meta_file::encode(&records, 0, &Default::default()).unwrap();
        let add = serde_json::to_value(Action { add: Some(file.add.clone()), ..Action::default() }).unwrap();
        let entry: String = files.iter().map(remove).chain([add]).map(|line| format!("{line}\n")).collect();
        is_usable_with(&store, [(file.path.to_string(), bytes), (entry_path(4), entry.into())])
    });
}

#[test]
fn a_receipt() {
    let store = sound();
    let mut tx = open(&store).unwrap().begin().unwrap();
    let receipt = write_all(&mut tx, 9).and_then(|()| tx.stage()).unwrap().to_bytes();
    let json: Value = serde_json::from_slice(&receipt).unwrap();
    survives(400, |mutation| {
        let bytes = if mutation.pick(8) == 0 {
            mutation.of_bytes(&receipt)
        } else {
            mutation.of_json(&json).to_string().into_bytes()
        };
        let copy = Arc::new(store.fork());
        let mut tx = open(&copy).unwrap().begin().unwrap();
        Receipt::from_bytes(&bytes).and_then(|receipt| tx.absorb(receipt)).and_then(|()| tx.commit("")).is_ok()
            && is_usable(&copy)
    });
}
