//! Finding and aborting unfinished multipart uploads on S3, for vacuum.
//!
//! object_store cannot list them, so this signs the request itself, and sends it through the store's own HTTP client.

use std::sync::Arc;
use std::time::Duration;

use ndlake_array::{Error, Fault, Result};
use object_store::aws::AwsAuthorizer;
use object_store::client::{HttpRequest, HttpRequestBody};
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::signer::Signer;
use serde::Deserialize;

use super::s3::S3;
use ndlake_runtime::parallel::Pending;

/// One page of the reply to `ListMultipartUploads`.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Page {
    upload: Vec<Upload>,
    is_truncated: bool,
    next_key_marker: String,
    next_upload_id_marker: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Upload {
    key: String,
    upload_id: String,
}

impl S3 {
    /// The error for a step that has failed. It leaves the cause out, since that may echo the signed request.
    fn failed(&self, step: &str) -> Error {
        Error::storage(
            Fault::Other,
            format!("s3://{}", self.bucket),
            format!("cannot list or abort multipart uploads: {step}"),
        )
    }

    /// Fetches the page that follows `last`.
    async fn page_after(&self, last: &Page, prefix: &str) -> Result<Page> {
        let mut request = HttpRequest::new(HttpRequestBody::empty());
        let root = Path::default();
        // Signing a URL is the way to learn the bucket's address. Its query is replaced below.
        let signed = self.store.signed_url(request.method().clone(), &root, Duration::ZERO).await;
        let keys = self.store.credentials().get_credential().await;
        let (Ok(mut url), Ok(keys), Some(client)) = (signed, keys, self.connector.newest()) else {
            return Err(self.failed("no credentials"));
        };

        // MinIO takes the prefix of this call as a whole key, so custom endpoints list the bucket.
        let query = [
            ("prefix", if self.has_endpoint { "" } else { prefix }),
            ("key-marker", &last.next_key_marker),
            ("upload-id-marker", &last.next_upload_id_marker),
        ];
        url.query_pairs_mut()
            .clear()
            .append_pair("uploads", "")
            .extend_pairs(query.iter().filter(|(_, value)| !value.is_empty()));
        *request.uri_mut() = url.as_str().parse().map_err(|_| self.failed("the endpoint is no URL"))?;
        AwsAuthorizer::new(&keys, "s3", &self.region)
            .with_request_payer(self.requester_pays)
            .authorize(&mut request, None);

        let (head, body) = client.execute(request).await.map_err(|_| self.failed("no answer"))?.into_parts();
        let body = body.bytes().await.ok().filter(|_| head.status.is_success());
        body.and_then(|body| quick_xml::de::from_reader(&*body).ok())
            .ok_or_else(|| self.failed(&head.status.to_string()))
    }

    /// Counts, and unless `dry_run` aborts, the lake's multipart uploads whose path `is_stale`.
    pub fn abort_uploads(
        self: Arc<Self>,
        is_stale: impl Fn(&str) -> bool + Send + Sync + 'static,
        dry_run: bool,
    ) -> Pending<u64> {
        Pending::spawn(async move {
            let prefix = if self.prefix.as_ref().is_empty() { String::new() } else { format!("{}/", self.prefix) };
            let mut count = 0;
            // An anonymous client lists nothing, since asking it for keys would go to the instance metadata service.
            let mut page = Page { is_truncated: !self.is_anonymous, ..Page::default() };
            while page.is_truncated {
                page = self.page_after(&page, &prefix).await?;
                for upload in &page.upload {
                    if !upload.key.strip_prefix(&prefix).is_some_and(&is_stale) {
                        continue;
                    }
                    count += 1;
                    if !dry_run && let Ok(path) = Path::parse(&upload.key) {
                        let aborted = self.store.abort_multipart(&path, &upload.upload_id).await;
                        aborted.map_err(|_| self.failed("one was refused"))?;
                    }
                }
            }
            Ok(count)
        })
    }
}
