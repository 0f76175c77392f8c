//! AWS credentials that are renewed shortly before they expire.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;

/// Renewal begins when this much of the keys' life is left.
const MARGIN: Duration = Duration::from_secs(120);
/// The longest time between two tries at renewal.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Debug)]
struct Keys {
    credentials: Credentials,
    /// The earliest time for the next renewal. Tries are spaced, since a provider may be a program or a remote service,
    /// and may give the same keys again.
    next_try: Instant,
}

impl Keys {
    /// Wraps the keys that are in use just after a try at renewal, and schedules the next try.
    fn new(credentials: Credentials) -> Self {
        let pause = LONGEST_PAUSE.min(time_left(&credentials) / 2);
        Keys { credentials, next_try: Instant::now() + pause }
    }

    /// Whether to try a renewal now.
    fn is_due(&self) -> bool {
        let left = time_left(&self.credentials);
        // Expired keys do not wait for `next_try`, since the monotonic clock stands still while a machine sleeps.
        left.is_zero() || left < MARGIN && Instant::now() >= self.next_try
    }
}

fn time_left(credentials: &Credentials) -> Duration {
    credentials.expiry().map_or(Duration::MAX, |expiry| expiry.duration_since(SystemTime::now()).unwrap_or_default())
}

#[derive(Debug)]
pub(super) struct Renewing {
    chain: SharedCredentialsProvider,
    current: tokio::sync::Mutex<Keys>,
}

impl Renewing {
    pub fn new(chain: SharedCredentialsProvider, current: Credentials) -> Self {
        Renewing { chain, current: Keys::new(current).into() }
    }
}

#[async_trait::async_trait]
impl CredentialProvider for Renewing {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        if current.is_due() {
            let credentials = match self.chain.provide_credentials().await {
                Ok(renewed) => renewed,
                // The old keys serve until they expire.
                Err(_) if !time_left(&current.credentials).is_zero() => current.credentials.clone(),
                Err(error) => {
                    return Err(object_store::Error::Unauthenticated { path: String::new(), source: error.into() });
                }
            };
            *current = Keys::new(credentials);
        }
        Ok(Arc::new(AwsCredential {
            key_id: current.credentials.access_key_id().to_owned(),
            secret_key: current.credentials.secret_access_key().to_owned(),
            token: current.credentials.session_token().map(str::to_owned),
        }))
    }
}
