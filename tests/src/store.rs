//! An object store that counts, delays and fails the calls to another.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::*;

#[derive(Debug, Clone, Copy, Default)]
pub struct Trouble {
    /// The call that fails, counting from 1.
    pub call: u64,
    /// Whether it takes effect first.
    pub after_effect: bool,
    /// Whether every later call fails too, as when the process is killed.
    pub for_good: bool,
}

#[derive(Debug, Default)]
pub struct Record {
    pub calls: u64,
    /// The longest sequence of calls of which each began after the one before had ended.
    pub round_trips: u64,
    pub puts: Vec<String>,
    pub latency: Duration,
    pub trouble: Trouble,
    pub ignores_conditions: bool,
    /// Just before the next PUT of a path that ends so, all objects are replaced by those of this store.
    pub replacement: Option<(&'static str, Arc<InMemory>)>,
}

#[derive(Debug, Clone)]
pub struct TestStore {
    pub inner: Arc<InMemory>,
    pub record: Arc<Mutex<Record>>,
}

impl Default for TestStore {
    fn default() -> Self {
        TestStore { inner: Arc::new(InMemory::new()), record: Arc::default() }
    }
}

async fn replace_objects(store: &InMemory, other: &InMemory) -> Result<()> {
    for object in store.list(None).try_collect::<Vec<_>>().await? {
        store.delete(&object.location).await?;
    }
    for object in other.list(None).try_collect::<Vec<_>>().await? {
        store.put(&object.location, other.get(&object.location).await?.bytes().await?.into()).await?;
    }
    Ok(())
}

impl TestStore {
    /// A store with a copy of the objects.
    pub fn fork(&self) -> Self {
        TestStore { inner: Arc::new(self.inner.fork()), record: Arc::default() }
    }

    /// The same objects with a record of its own, which no call that is still under way can reach.
    pub fn watched_anew(&self) -> Self {
        TestStore { inner: self.inner.clone(), record: Arc::default() }
    }

    pub fn get(&self, path: &str) -> Vec<u8> {
        let read = async { self.inner.get_opts(&path.into(), Default::default()).await?.bytes().await };
        futures::executor::block_on(read).unwrap().into()
    }

    pub fn put(&self, path: &str, bytes: &[u8]) {
        futures::executor::block_on(self.inner.put_opts(&path.into(), bytes.to_vec().into(), Default::default()))
            .unwrap();
    }

    /// Deletes the objects below `prefix`, and returns their paths and contents.
    pub fn take_all(&self, prefix: &str) -> Vec<(String, Vec<u8>)> {
        let listed = futures::executor::block_on(self.inner.list(Some(&prefix.into())).try_collect::<Vec<_>>());
        let take = |object: ObjectMeta| {
            let bytes = self.get(object.location.as_ref());
            futures::executor::block_on(self.inner.delete(&object.location)).unwrap();
            (object.location.to_string(), bytes)
        };
        listed.unwrap().into_iter().map(take).collect()
    }

    /// Deletes all objects, and copies those of `other` in.
    pub fn replace_by(&self, other: &TestStore) {
        futures::executor::block_on(replace_objects(&self.inner, &other.inner)).unwrap();
    }

    pub fn place(&self) -> crate::TestLake {
        crate::TestLake::memory(Arc::new(self.clone()))
    }

    /// Runs `work` under these conditions, and returns what it called.
    pub fn observe<T>(&self, conditions: Record, work: impl FnOnce() -> T) -> (T, Record) {
        *self.record.lock().unwrap() = conditions;
        let result = work();
        (result, std::mem::take(&mut self.record.lock().unwrap()))
    }

    async fn call<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let (number, depth, latency, trouble) = {
            let mut record = self.record.lock().unwrap();
            record.calls += 1;
            (record.calls, record.round_trips + 1, record.latency, record.trouble)
        };
        let broken = || Error::Generic { store: "test", source: "connection reset".into() };
        if number == trouble.call && !trouble.after_effect || trouble.for_good && number > trouble.call {
            return Err(broken());
        }
        if !latency.is_zero() {
            tokio::time::sleep(latency).await;
        }
        let result = work.await;
        let mut record = self.record.lock().unwrap();
        record.round_trips = record.round_trips.max(depth);
        if number == trouble.call { Err(broken()) } else { result }
    }

    fn call_stream<T: Send + 'static>(
        &self,
        items: impl FnOnce(&InMemory) -> BoxStream<'static, Result<T>> + Send + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let store = self.clone();
        let all = async move { store.call(async { items(&store.inner).try_collect::<Vec<T>>().await }).await };
        stream::once(all).map_ok(|all| stream::iter(all).map(Ok)).try_flatten().boxed()
    }
}

impl fmt::Display for TestStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TestStore")
    }
}

#[async_trait::async_trait]
impl ObjectStore for TestStore {
    async fn put_opts(&self, path: &Path, payload: PutPayload, mut options: PutOptions) -> Result<PutResult> {
        self.record.lock().unwrap().puts.push(path.to_string());
        let replacement =
            self.record.lock().unwrap().replacement.take_if(|(ending, _)| path.as_ref().ends_with(*ending));
        if let Some((_, other)) = replacement {
            replace_objects(&self.inner, &other).await?;
        }
        if self.record.lock().unwrap().ignores_conditions {
            options.mode = PutMode::Overwrite;
        }
        self.call(self.inner.put_opts(path, payload, options)).await
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.call(self.inner.put_multipart_opts(path, options)).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.call(self.inner.get_opts(path, options)).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let delete = move |path: Path| {
            let store = store.clone();
            async move { store.call(store.inner.delete(&path)).await.map(|()| path) }
        };
        paths.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let prefix = prefix.cloned();
        self.call_stream(move |inner| inner.list(prefix.as_ref()))
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.call(self.inner.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.call(self.inner.copy_opts(from, to, options)).await
    }
}
