//! A lake on an object store.

use std::collections::{BTreeMap, VecDeque};
use std::future::Future;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use ndlake_array::{Error, Fault, Result, Stamp, fail};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{GetOptions, MultipartUpload, ObjectStore, ObjectStoreExt, PutMode, PutOptions, PutPayload};
use tokio::sync::Semaphore;

use super::listings::with_odd_keys;
use super::location::split_scheme;
use super::object::{Object, Put, stamp_of_object};
use super::patience::Impatient;
use super::s3::S3;
use super::{azure, google};
use crate::meter::Meter;
use crate::parallel::Pending;

const REQUESTS_IN_FLIGHT: usize = 64;
const PART_BYTES: usize = 8 << 20;
const PARTS_IN_FLIGHT: usize = 6;
const PROBE: &str = "_ndlake/conditional-put-probe";

#[derive(Clone)]
pub(crate) struct Remote {
    pub store: Arc<dyn ObjectStore>,
    pub s3: Option<Arc<S3>>,
    /// Where in its bucket the store is rooted.
    prefix: Path,
    permits: Arc<Semaphore>,
    /// Option values that must not appear in a message.
    secrets: Arc<[String]>,
}

pub(crate) struct Listed {
    pub objects: Vec<Object>,
    /// The paths of the objects that cannot be read, since object_store cannot name them.
    pub unreachable: Vec<String>,
}

fn object_path(path: &str) -> Result<Path> {
    Path::parse(path).map_err(|error| Error::Invalid(error.to_string()))
}

impl Remote {
    pub fn over(store: Arc<dyn ObjectStore>) -> Self {
        let permits = Arc::new(Semaphore::new(REQUESTS_IN_FLIGHT));
        Remote { store, s3: None, prefix: Path::default(), permits, secrets: Arc::new([]) }
    }

    pub fn connect(url: &str, options: &BTreeMap<String, String>) -> Result<Self> {
        let (scheme, rest) = split_scheme(url).unwrap_or_default();
        let rest = rest.strip_prefix('/').unwrap_or(rest);
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_azure = ["az", "abfs", "abfss"].contains(&&*scheme);
        if !is_azure && !["s3", "s3a", "gs"].contains(&&*scheme) {
            let advice = if scheme.starts_with("http") { "download the file, or use" } else { "use" };
            fail!(
                Invalid,
                "ndlake does not read the URL scheme {scheme:?}; {advice} a path, s3://, gs://, az:// or abfss://"
            );
        }
        if bucket.is_empty()
            || !bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c) || is_azure && c == '@')
            || prefix.contains('?')
        {
            fail!(
                Invalid,
                "write the URL as {scheme}://BUCKET/PATH; keys go in the environment or in storage options, never in the URL"
            );
        }
        let prefix = object_path(prefix)?;
        let mut s3 = None;
        let store: Box<dyn ObjectStore> = match scheme.as_str() {
            "s3" | "s3a" => Box::new(s3.insert(Arc::new(S3::connect(bucket, &prefix, options)?)).store.clone()),
            "gs" => Box::new(google::connect(bucket, options)?),
            _ => Box::new(azure::connect(&scheme, bucket, options)?),
        };
        let is_secret =
            |name: &str| ["KEY", "TOKEN", "SECRET", "SAS"].iter().any(|word| name.to_uppercase().contains(word));
        let environment =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        let cloud =
            environment.filter(|(name, _)| ["AWS_", "AZURE_", "GOOGLE_"].iter().any(|prefix| name.starts_with(prefix)));
        let secrets = cloud
            .chain(options.clone())
            .filter(|(name, value)| is_secret(name) && value.len() >= 8)
            .map(|pair| pair.1)
            .collect();
        Ok(Remote { s3, secrets, prefix: prefix.clone(), ..Remote::over(Arc::new(PrefixStore::new(store, prefix))) })
    }

    fn failure(&self, path: &str, error: &object_store::Error) -> Error {
        use object_store::Error as Cause;
        let mut text = error.to_string();
        // "error sending request" alone does not say that a certificate was refused, or a host not found.
        let causes = std::iter::successors(std::error::Error::source(error), |cause| cause.source());
        if let Some(first_cause) = causes.last().map(ToString::to_string).filter(|cause| !text.contains(cause)) {
            text = format!("{text}: {first_cause}");
        }
        let has = |codes: &[&str]| codes.iter().any(|code| text.contains(code));
        let fault = match error {
            _ if has(&["NoSuchBucket", "ContainerNotFound"]) => Fault::NoBucket,
            _ if has(&["StorageFull", "507 Insufficient", "QuotaExceeded"]) => Fault::Full,
            Cause::NotFound { .. } => Fault::NotFound,
            Cause::AlreadyExists { .. } | Cause::Precondition { .. } => Fault::AlreadyExists,
            Cause::PermissionDenied { .. } | Cause::Unauthenticated { .. } => Fault::Denied,
            _ if has(&["403 Forbidden", "401 Unauthorized", "ExpiredToken", "InvalidToken"]) => Fault::Denied,
            Cause::NotImplemented { .. } | Cause::NotSupported { .. } => {
                return Error::Unsupported(format!("the store cannot hold a lake: {text}"));
            }
            _ => Fault::Other,
        };
        // The body of a refusal can echo the signed request, token and all. Only its code is kept.
        let (head, body) = text.split_once('<').unwrap_or((&text, ""));
        let code = body.split_once("Code>").and_then(|(_, rest)| rest.split('<').next()).unwrap_or_default();
        let without_query =
            head.split(' ').map(|word| word.split('?').next().unwrap_or_default()).collect::<Vec<_>>().join(" ");
        let detail = self.secrets.iter().fold(without_query + code, |detail, secret| detail.replace(secret, "***"));
        Error::storage(fault, path, detail)
    }

    fn request<T: Send + 'static, F>(
        &self,
        path: &str,
        call: impl FnOnce(Arc<dyn ObjectStore>, Path) -> F + Send + 'static,
    ) -> Pending<T>
    where
        F: Future<Output = object_store::Result<T>> + Send,
    {
        let remote = self.clone();
        let path = path.to_owned();
        Pending::spawn(async move {
            let _permit = remote.permits.acquire().await;
            call(remote.store.clone(), object_path(&path)?).await.map_err(|error| remote.failure(&path, &error))
        })
    }

    pub fn read(&self, path: &str, range: Option<Range<u64>>, meter: Arc<Meter>) -> Pending<Bytes> {
        self.request(path, async move |store, path| {
            let bytes = store.get_opts(&path, GetOptions::new().with_range(range.clone())).await?.bytes().await?;
            meter.bytes_fetched.add(bytes.len() as u64);
            match range {
                Some(range) if range.end - range.start != bytes.len() as u64 => {
                    Err(object_store::Error::Generic { store: "range", source: "the file is truncated".into() })
                }
                _ => Ok(bytes),
            }
        })
    }

    /// As much of a range as the file has, with the stamp of the file that it is from.
    pub fn read_stamped(&self, path: &str, range: Range<u64>) -> Pending<(Bytes, Stamp)> {
        self.request(path, async move |store, path| {
            let found = store.get_opts(&path, GetOptions::new().with_range(Some(range))).await?;
            let stamp = stamp_of_object(&found.meta);
            Ok((found.bytes().await?, stamp))
        })
    }

    pub fn stamp(&self, path: &str) -> Pending<Stamp> {
        self.request(path, async |store, path| Ok(stamp_of_object(&store.head(&path).await?)))
    }

    pub fn list(&self, folder: &str, after: &str) -> Pending<Listed> {
        let after = Some(Path::from(after)).filter(|_| !after.is_empty());
        let top = if self.prefix.as_ref().is_empty() { String::new() } else { format!("{}/", self.prefix) };
        self.request(folder, async move |store, folder| {
            let found =
                after.map_or_else(|| store.list(Some(&folder)), |after| store.list_with_offset(Some(&folder), &after));
            let found = found.map_ok(|meta| Object { path: meta.location.to_string(), stamp: stamp_of_object(&meta) });
            let (objects, odd_keys) = with_odd_keys(found.try_collect::<Vec<_>>()).await;
            let unreachable = odd_keys.iter().filter_map(|key| key.strip_prefix(&top)).map(str::to_owned).collect();
            Ok(Listed { objects: objects?, unreachable })
        })
    }

    pub fn put(&self, path: &str, bytes: impl Into<PutPayload>, mode: Put) -> Pending<()> {
        let payload = bytes.into();
        let mut options = PutOptions::from(if mode == Put::Create { PutMode::Create } else { PutMode::Overwrite });
        let impatient = Impatient::default();
        if mode == Put::Hint {
            options.extensions.insert(impatient.clone());
        }
        self.request(path, async move |store, path| match store.put_opts(&path, payload, options).await {
            Err(_) if impatient.has_given_up() => Ok(()),
            result => result.map(drop),
        })
    }

    /// Whether the store refuses a conditional PUT on an object that exists.
    pub fn honours_conditions(&self) -> Pending<bool> {
        self.request(PROBE, async |store, path| {
            for _ in 0..2 {
                match store.put_opts(&path, PutPayload::from_static(b"ndlake"), PutMode::Create.into()).await {
                    Err(object_store::Error::AlreadyExists { .. } | object_store::Error::Precondition { .. }) => {
                        return Ok(true);
                    }
                    result => result?,
                };
            }
            Ok(false)
        })
    }

    pub fn delete(&self, paths: Vec<String>) -> Pending<()> {
        self.request("", async move |store, _| {
            let mut results =
                store.delete_stream(futures::stream::iter(paths).map(|path| Ok(Path::parse(path)?)).boxed());
            while let Some(result) = results.next().await {
                if !matches!(result, Err(object_store::Error::NotFound { .. })) {
                    result?;
                }
            }
            Ok(())
        })
    }

    pub fn upload(&self, path: &str, meter: Arc<Meter>) -> RemoteUpload {
        RemoteUpload {
            remote: self.clone(),
            path: path.to_owned(),
            buffered: Vec::new(),
            multipart: None,
            parts: VecDeque::new(),
            meter,
        }
    }
}

/// One PUT for a small file, parallel parts for a large one.
pub(crate) struct RemoteUpload {
    remote: Remote,
    path: String,
    buffered: Vec<Bytes>,
    multipart: Option<Box<dyn MultipartUpload>>,
    parts: VecDeque<Pending<()>>,
    meter: Arc<Meter>,
}

impl RemoteUpload {
    pub fn write(&mut self, pieces: Vec<Bytes>) -> Result<()> {
        self.buffered.extend(pieces);
        // Parts are of one size, as some stores demand, and the last is never empty.
        while self.buffered.iter().map(Bytes::len).sum::<usize>() > PART_BYTES {
            let mut room = PART_BYTES;
            let mut part = Vec::new();
            self.buffered.retain_mut(|piece| {
                part.extend(
                    (room > 0).then(|| piece.split_to(room.min(piece.len()))).inspect(|taken| room -= taken.len()),
                );
                !piece.is_empty()
            });
            self.send(part)?;
        }
        Ok(())
    }

    fn send(&mut self, part: Vec<Bytes>) -> Result<()> {
        let multipart = match &mut self.multipart {
            Some(multipart) => multipart,
            None => self
                .multipart
                .insert(self.remote.request(&self.path, async |store, path| store.put_multipart(&path).await).wait()?),
        };
        let sending = multipart.put_part(part.into_iter().collect());
        self.meter.requests.add(1);
        self.parts.push_back(self.remote.request(&self.path, move |_, _| sending));
        let excess = self.parts.len().saturating_sub(PARTS_IN_FLIGHT);
        self.parts.drain(..excess).try_for_each(Pending::wait)
    }

    pub fn finish(mut self) -> Pending<()> {
        let last = std::mem::take(&mut self.buffered);
        if self.multipart.is_none() {
            return self.remote.put(&self.path, last.into_iter().collect::<PutPayload>(), Put::Fresh);
        }
        Pending::blocking(move || {
            self.send(last)?;
            self.parts.drain(..).try_for_each(Pending::wait)?;
            self.meter.requests.add(1);
            let Some(mut multipart) = self.multipart.take() else { return Ok(()) };
            // A completion that has landed is refused when it is repeated. Only it can have made a file of this name.
            let complete = async move |store: Arc<dyn ObjectStore>, path| match multipart.complete().await {
                Err(error) => store.head(&path).await.map(drop).or(Err(error)),
                Ok(_) => Ok(()),
            };
            self.remote.request(&self.path, complete).wait()
        })
    }
}

impl Drop for RemoteUpload {
    /// An upload that this fails to abort is left to vacuum.
    fn drop(&mut self) {
        if let Some(mut multipart) = self.multipart.take() {
            self.remote.request(&self.path, async move |_, _| multipart.abort().await);
        }
    }
}
