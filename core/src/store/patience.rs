//! Waiting for a store that is busy or far away.
//!
//! object_store retries every failure alike and gives every request the same time. A dead endpoint should fail
//! soon, but a throttling one deserves minutes, and so does a large upload on a slow link.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::{Certificate, ClientConfigKey, ClientOptions};

use crate::random::random_bits;

use super::listings::{is_listing, without_odd_keys};
use parking_lot::Mutex;

const THROTTLED_FOR: Duration = Duration::from_secs(150);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// For a request with more than `LARGE_BYTES`, of which many may share the link.
const UPLOAD_TIME: Duration = Duration::from_secs(900);
const LARGE_BYTES: usize = 256 << 10;

#[derive(Debug, Clone, Default)]
pub(crate) struct Patient {
    newest: Arc<Mutex<Option<HttpClient>>>,
    /// Trusted beside those of the system.
    authorities: Vec<Certificate>,
}

/// Marks a request that is given up when the store asks it to wait, and tells whether it was.
#[derive(Debug, Clone, Default)]
pub(super) struct Impatient(Arc<AtomicBool>);

impl Impatient {
    pub fn has_given_up(&self) -> bool {
        self.0.load(Relaxed)
    }
}

impl Patient {
    pub fn trusting(authorities: Vec<Certificate>) -> Self {
        Patient { authorities, ..Patient::default() }
    }

    /// The last client that it made. Once a store is built, that is the one for its requests.
    pub fn newest(&self) -> Option<HttpClient> {
        self.newest.lock().clone()
    }
}

impl HttpConnector for Patient {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let options = &self.authorities.iter().cloned().fold(options.clone(), ClientOptions::with_root_certificate);
        let timeout = |options: &ClientOptions| options.get_config_value(&ClientConfigKey::Timeout);
        let for_uploads = match timeout(options) == timeout(&ClientOptions::default()) {
            true => options.clone().with_timeout(UPLOAD_TIME),
            false => options.clone(),
        };
        let usual = ReqwestConnector::default().connect(options)?;
        Ok(self
            .newest
            .lock()
            .insert(HttpClient::new(Client { usual, for_uploads, uploads: Default::default() }))
            .clone())
    }
}

#[derive(Debug)]
struct Client {
    usual: HttpClient,
    for_uploads: ClientOptions,
    /// Made when it is first needed, since loading certificates takes milliseconds.
    uploads: std::sync::OnceLock<Option<HttpClient>>,
}

/// The response, and whether it asks for the same request again later.
async fn asks_to_wait(response: HttpResponse) -> Result<(HttpResponse, bool), HttpError> {
    let code: &[u8] = match response.status().as_u16() {
        429 | 503 => return Ok((response, true)),
        400 => b"<Code>RequestTimeout</Code>",
        409 => b"<Code>ConditionalRequestConflict</Code>",
        _ => return Ok((response, false)),
    };
    let (head, body) = response.into_parts();
    let body = body.bytes().await?;
    let has_code = body.windows(code.len()).any(|part| part == code);
    Ok((HttpResponse::from_parts(head, body.into()), has_code))
}

#[async_trait::async_trait]
impl HttpService for Client {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let is_large = request.body().content_length() > LARGE_BYTES;
        let uploads =
            || self.uploads.get_or_init(|| ReqwestConnector::default().connect(&self.for_uploads).ok()).as_ref();
        let client = is_large.then(uploads).flatten().unwrap_or(&self.usual);
        let start = Instant::now();
        let mut pause = Duration::from_millis(100);
        loop {
            let (response, waits) = asks_to_wait(client.execute(request.clone()).await?).await?;
            if waits && let Some(impatient) = request.extensions().get::<Impatient>() {
                impatient.0.store(true, Relaxed);
                // object_store would repeat a refusal, but not an error of this kind.
                return Err(HttpError::new(HttpErrorKind::Unknown, std::io::Error::other("throttled")));
            }
            if !waits || start.elapsed() > THROTTLED_FOR {
                return if is_listing(&request) { without_odd_keys(response).await } else { Ok(response) };
            }
            drop(response);
            tokio::time::sleep(pause.mul_f64(0.5 + (random_bits() % 1000) as f64 / 2000.0)).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }
}
