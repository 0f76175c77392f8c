//! An HTTP client for object_store that waits for a store that is busy or far away.
//!
//! object_store retries every failure alike and gives every request the same time. A dead endpoint should fail soon,
//! but a throttling one deserves minutes, and so does a large upload on a slow network.
//!
//! The client also removes from each listing the *odd keys*, which object_store cannot parse as paths.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::{Certificate, ClientConfigKey, ClientOptions};
use parking_lot::Mutex;

use super::listings::{is_listing, without_odd_keys};
use crate::random::random_bits;

/// How long a request is repeated while the store asks it to wait.
const THROTTLED_FOR: Duration = Duration::from_secs(150);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// The timeout of a request with more than `LARGE_BYTES`, since many of those may share the bandwidth.
const UPLOAD_TIME: Duration = Duration::from_secs(900);
const LARGE_BYTES: usize = 256 << 10;

/// Makes the waiting HTTP clients for object_store.
#[derive(Debug, Clone, Default)]
pub(crate) struct Patient {
    newest: Arc<Mutex<Option<HttpClient>>>,
    /// Certificate authorities that are trusted beside those of the system.
    authorities: Vec<Certificate>,
}

/// An extension that marks a request to be given up when the store asks it to wait. It records whether that happened.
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

    /// The last client that this connector has made. Once a store is built, that is the client for its requests.
    pub fn newest(&self) -> Option<HttpClient> {
        self.newest.lock().clone()
    }
}

impl HttpConnector for Patient {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let options = &self.authorities.iter().cloned().fold(options.clone(), ClientOptions::with_root_certificate);
        let timeout = |options: &ClientOptions| options.get_config_value(&ClientConfigKey::Timeout);
        let has_default_timeout = timeout(options) == timeout(&ClientOptions::default());
        let upload_options =
            if has_default_timeout { options.clone().with_timeout(UPLOAD_TIME) } else { options.clone() };

        let usual = ReqwestConnector::default().connect(options)?;
        let client = HttpClient::new(Client { usual, upload_options, uploads: Default::default() });
        *self.newest.lock() = Some(client.clone());
        Ok(client)
    }
}

#[derive(Debug)]
struct Client {
    usual: HttpClient,
    upload_options: ClientOptions,
    /// The client for large requests. It is made when it is first needed, since loading certificates takes
    /// milliseconds.
    uploads: std::sync::OnceLock<Option<HttpClient>>,
}

impl Client {
    fn client_for(&self, request: &HttpRequest) -> &HttpClient {
        if request.body().content_length() <= LARGE_BYTES {
            return &self.usual;
        }
        let uploads = self.uploads.get_or_init(|| ReqwestConnector::default().connect(&self.upload_options).ok());
        uploads.as_ref().unwrap_or(&self.usual)
    }
}

/// The code in the XML body of a store's refusal, such as `NoSuchBucket`.
pub(super) fn error_code(body: &[u8]) -> Option<String> {
    #[derive(serde::Deserialize)]
    struct Refusal {
        #[serde(rename = "Code")]
        code: String,
    }
    quick_xml::de::from_reader(body).ok().map(|refusal: Refusal| refusal.code)
}

/// Hands the response back, and says whether it asks for the same request again later.
async fn asks_to_wait(response: HttpResponse) -> Result<(HttpResponse, bool), HttpError> {
    let passing_code = match response.status().as_u16() {
        429 | 503 => return Ok((response, true)),
        400 => "RequestTimeout",
        409 => "ConditionalRequestConflict",
        _ => return Ok((response, false)),
    };
    let (head, body) = response.into_parts();
    let body = body.bytes().await?;
    let must_wait = error_code(&body).as_deref() == Some(passing_code);
    Ok((HttpResponse::from_parts(head, body.into()), must_wait))
}

/// Sends a request once, and logs it. The log gets no query and no header but the range, since those can hold keys.
async fn send(client: &HttpClient, request: &HttpRequest) -> Result<HttpResponse, HttpError> {
    let start = Instant::now();
    let response = client.execute(request.clone()).await;
    tracing::debug!(
        range = request.headers().get("range").and_then(|range| range.to_str().ok()),
        status = response.as_ref().ok().map(|response| response.status().as_u16()),
        failure = response.as_ref().err().map(|error| tracing::field::debug(error.kind())),
        ms = start.elapsed().as_millis(),
        "{} {}",
        if is_listing(request) { "LIST" } else { request.method().as_str() },
        request.uri().path(),
    );
    response
}

#[async_trait::async_trait]
impl HttpService for Client {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let client = self.client_for(&request);
        let start = Instant::now();
        let mut pause = Duration::from_millis(100);
        loop {
            let response = send(client, &request).await?;
            let (response, must_wait) = asks_to_wait(response).await?;
            if must_wait && let Some(impatient) = request.extensions().get::<Impatient>() {
                impatient.0.store(true, Relaxed);
                // object_store would retry after the response itself, but does not after an error of this kind.
                return Err(HttpError::new(HttpErrorKind::Unknown, std::io::Error::other("throttled")));
            }
            if !must_wait || start.elapsed() > THROTTLED_FOR {
                return if is_listing(&request) { without_odd_keys(response).await } else { Ok(response) };
            }

            drop(response);
            let jitter = 0.5 + (random_bits() % 1000) as f64 / 2000.0;
            let wait = pause.mul_f64(jitter);
            tracing::info!("the store is busy; retrying {} in {} ms", request.uri().path(), wait.as_millis());
            tokio::time::sleep(wait).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }
}
