//! AWS credentials that are renewed shortly before they expire.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;

/// Renewal begins when this much of the keys' life is left.
const MARGIN: Duration = Duration::from_secs(120);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Debug)]
struct Keys {
    credentials: Credentials,
    /// A provider may be a program or a remote service, and may give the same keys again, so tries are spaced.
    next_try: Instant,
}

impl Keys {
    /// Just after a try at renewing them.
    fn new(credentials: Credentials) -> Self {
        let pause = LONGEST_PAUSE.min(time_left(&credentials) / 2);
        Keys { credentials, next_try: Instant::now() + pause }
    }

    fn is_due(&self) -> bool {
        let left = time_left(&self.credentials);
        // The monotonic clock stands still while a machine sleeps.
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
            *current = Keys::new(match self.chain.provide_credentials().await {
                Ok(renewed) => renewed,
                Err(_) if !time_left(&current.credentials).is_zero() => current.credentials.clone(),
                Err(error) => {
                    return Err(object_store::Error::Unauthenticated { path: String::new(), source: error.into() });
                }
            });
        }
        Ok(Arc::new(AwsCredential {
            key_id: current.credentials.access_key_id().to_owned(),
            secret_key: current.credentials.secret_access_key().to_owned(),
            token: current.credentials.session_token().map(str::to_owned),
        }))
    }
}
