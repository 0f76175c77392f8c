//! Writing a file to an object store, front to back.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use ndlake_array::Result;
use object_store::{MultipartUpload, ObjectStore, ObjectStoreExt, PutPayload};

use super::object::Put;
use super::remote::Remote;
use crate::meter::Meter;
use ndlake_runtime::parallel::Pending;

const PART_BYTES: usize = 8 << 20;
const PARTS_IN_FLIGHT: usize = 6;

/// An upload: one PUT for a small file, or parallel parts for a large one.
pub(crate) struct RemoteUpload {
    remote: Remote,
    path: String,
    /// The bytes that have been written and not yet sent.
    buffered: Vec<Bytes>,
    multipart: Option<Box<dyn MultipartUpload>>,
    /// The parts in flight, oldest first.
    parts: VecDeque<Pending<()>>,
    meter: Arc<Meter>,
}

impl RemoteUpload {
    pub fn new(remote: Remote, path: &str, meter: Arc<Meter>) -> Self {
        RemoteUpload {
            remote,
            path: path.to_owned(),
            buffered: Vec::new(),
            multipart: None,
            parts: VecDeque::new(),
            meter,
        }
    }

    pub fn write(&mut self, pieces: Vec<Bytes>) -> Result<()> {
        self.buffered.extend(pieces);
        // Parts are of one size, as some stores demand, and the last is never empty.
        while self.buffered.iter().map(Bytes::len).sum::<usize>() > PART_BYTES {
            let part = self.take_part();
            self.send(part)?;
        }
        Ok(())
    }

    /// Takes the first `PART_BYTES` out of the buffer.
    fn take_part(&mut self) -> Vec<Bytes> {
        let mut room = PART_BYTES;
        let mut part = Vec::new();
        for piece in &mut self.buffered {
            if room == 0 {
                break;
            }
            let taken = piece.split_to(room.min(piece.len()));
            room -= taken.len();
            part.push(taken);
        }
        self.buffered.retain(|piece| !piece.is_empty());
        part
    }

    /// Starts to send a part. Waits for the oldest parts if too many are in flight.
    fn send(&mut self, part: Vec<Bytes>) -> Result<()> {
        let multipart = match &mut self.multipart {
            Some(multipart) => multipart,
            None => {
                let begun = self.remote.request(&self.path, async |store, path| store.put_multipart(&path).await);
                self.multipart.insert(begun.wait()?)
            }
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
            // If the reply to a completion is lost, the store refuses the retry. The name is fresh, so a file under it
            // shows that the completion has succeeded.
            let complete = async move |store: Arc<dyn ObjectStore>, path| match multipart.complete().await {
                Err(error) => store.head(&path).await.map(drop).or(Err(error)),
                Ok(_) => Ok(()),
            };
            self.remote.request(&self.path, complete).wait()
        })
    }
}

impl Drop for RemoteUpload {
    /// Aborts an unfinished multipart upload in the background. If that fails, vacuum aborts it later.
    fn drop(&mut self) {
        if let Some(mut multipart) = self.multipart.take() {
            self.remote.request(&self.path, async move |_, _| multipart.abort().await);
        }
    }
}
