//! What the library's end-to-end tests share: places for lakes, a model, and an unreliable store.

pub mod changes;
pub mod foreign;
pub mod model;
pub mod mutation;
pub mod sql;
pub mod store;

use std::path::PathBuf;

use ndlake_core::{
    Array, At, CompactOptions, DType, ExpireOptions, Lake, Options, Selection, Transaction, VacuumOptions, WriteOptions,
};

/// Where a test keeps its lake.
pub struct TestLake {
    pub location: String,
    pub options: Options,
    _folder: Option<tempfile::TempDir>,
}

/// A test may go without what it needs on a user's machine, but never under CI.
pub fn skip(missing: &str) {
    assert!(std::env::var_os("CI").is_none(), "CI must provide {missing}");
    eprintln!("skipped: needs {missing}");
}

impl TestLake {
    pub fn disk() -> TestLake {
        let folder = tempfile::tempdir().unwrap();
        TestLake {
            location: folder.path().join("lake").display().to_string(),
            options: Options::default(),
            _folder: Some(folder),
        }
    }

    pub fn memory(store: std::sync::Arc<dyn object_store::ObjectStore>) -> TestLake {
        let mut options = Options::default();
        options.object_store = Some(store);
        TestLake { location: "memory".into(), options, _folder: None }
    }

    /// On the S3 server that `.ci/run` starts.
    pub fn s3() -> Option<TestLake> {
        let Ok(endpoint) = std::env::var("NDLAKE_TEST_S3") else {
            skip("an S3 server at NDLAKE_TEST_S3");
            return None;
        };
        let mut options = Options::default();
        let settings = [
            ("endpoint", &*endpoint),
            ("region", "us-east-1"),
            ("access_key_id", "ndlake-test"),
            ("secret_access_key", "ndlake-test-secret"),
        ];
        options.storage.extend(settings.map(|(key, value)| (key.to_owned(), value.to_owned())));
        Some(TestLake { location: format!("s3://ndlake-test/{:016x}", fastrand::u64(..)), options, _folder: None })
    }

    /// On disk, and on S3 if there is a server.
    pub fn all() -> impl Iterator<Item = TestLake> {
        std::iter::once(TestLake::disk()).chain(TestLake::s3())
    }

    /// A new handle, with cold caches.
    pub fn open(&self) -> Lake {
        ndlake_dataset::open(&self.location, self.options.clone()).unwrap()
    }

    /// The files of a lake on disk below `folder`, sorted.
    pub fn files(&self, folder: &str) -> Vec<PathBuf> {
        let mut files = Vec::new();
        let mut folders = vec![PathBuf::from(&self.location).join(folder)];
        while let Some(folder) = folders.pop() {
            for path in std::fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()) {
                if path.is_dir() { folders.push(path) } else { files.push(path) }
            }
        }
        files.sort();
        files
    }

    pub fn bytes(&self) -> u64 {
        self.files("").iter().map(|file| file.metadata().unwrap().len()).sum()
    }
}

/// Runs `check` on seeded cases, and shrinks the first that fails.
pub fn for_all<S: proptest::strategy::Strategy>(cases: u32, strategy: S, check: impl FnMut(S::Value)) {
    let check = std::cell::RefCell::new(check);
    let run = |case| {
        check.borrow_mut()(case);
        Ok(())
    };
    proptest::test_runner::TestRunner::new(mutation::seeded(cases)).run(&strategy, run).unwrap();
}

pub fn floats(shape: &[u64], values: impl IntoIterator<Item = f32>) -> Array<'static> {
    Array::new(DType::Float32, shape, values.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>()).unwrap()
}

/// Floats that do not compress.
pub fn noise(seed: u64, count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.f32() + 0.5).collect()
}

pub fn chunked(chunks: &[u64]) -> WriteOptions {
    let mut options = WriteOptions::default();
    options.chunks = Some(chunks.to_vec());
    options
}

/// Commits what `change` does, and returns the version's number.
pub fn commit(lake: &Lake, change: impl FnOnce(&mut Transaction) -> ndlake_core::Result<()>) -> u64 {
    let mut tx = lake.begin().unwrap();
    change(&mut tx).unwrap();
    tx.commit("").unwrap().number
}

pub fn read_floats(lake: &Lake, at: impl Into<At>, name: &str, selection: &str) -> Vec<f32> {
    let tensor = lake.at(at).unwrap().tensor(name).unwrap();
    let bytes = tensor.read(&Selection::parse(selection, tensor.shape()).unwrap()).unwrap();
    bytes.as_chunks().0.iter().map(|&cell| f32::from_le_bytes(cell)).collect()
}

pub fn compact(lake: &Lake) -> ndlake_core::Result<ndlake_core::CompactReport> {
    lake.compact(&CompactOptions::default())
}

pub fn expire(lake: &Lake, keep_last: u64) -> ndlake_core::Result<Vec<u64>> {
    let mut options = ExpireOptions::default();
    options.keep_last = Some(keep_last);
    lake.expire(&options).map(|report| report.expired)
}

/// Expires only the tensor or the group `name`.
pub fn thin(lake: &Lake, name: &str, keep_last: u64) -> ndlake_core::Result<Vec<u64>> {
    let mut options = ExpireOptions::default();
    options.name = Some(name.to_owned());
    options.keep_last = Some(keep_last);
    lake.expire(&options).map(|report| report.expired)
}

/// With no grace period.
pub fn maintain(lake: &Lake) -> ndlake_core::Result<ndlake_core::MaintainReport> {
    let mut options = ndlake_core::MaintainOptions::default();
    options.grace = std::time::Duration::ZERO;
    lake.maintain(&options)
}

/// With no grace period.
pub fn vacuum(lake: &Lake) -> ndlake_core::Result<ndlake_core::VacuumReport> {
    let mut options = VacuumOptions::default();
    options.grace = std::time::Duration::ZERO;
    lake.vacuum(&options)
}

pub fn assert_sound(lake: &Lake) {
    assert_eq!(lake.verify().unwrap().damage, []);
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
struct Manual;
