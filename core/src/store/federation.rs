//! Google's `external_account` credentials (workload identity federation), which object_store lacks.
//!
//! Another identity provider issues a *subject token*, which Google exchanges for an access token. If the account names
//! a service account to impersonate, a second call exchanges that token for the service account's.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ndlake_array::Result;
use object_store::client::{HttpClient, HttpConnector, HttpRequest};
use object_store::gcp::GcpCredential;
use object_store::{ClientOptions, CredentialProvider};
use serde::Deserialize;
use serde_json::{Value, json};

use super::patience::Patient;
use super::settings::bad_option;

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
/// The age at which an access token is replaced, well within the hour that it lasts.
const RENEWED_AFTER: Duration = Duration::from_secs(600);

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The contents of a credentials file of the type `external_account`.
#[derive(Debug, Deserialize)]
struct Account {
    audience: String,
    subject_token_type: String,
    token_url: String,
    service_account_impersonation_url: Option<String>,
    credential_source: TokenSource,
}

/// Where the subject token comes from.
#[derive(Debug, Deserialize)]
struct TokenSource {
    file: Option<String>,
    url: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    #[serde(default)]
    format: BTreeMap<String, String>,
    /// Set if the token comes from AWS, which is not supported.
    environment_id: Option<String>,
}

#[derive(Debug)]
pub(super) struct Federated {
    account: Account,
    client: HttpClient,
    /// The latest access token, and when it was fetched.
    current: tokio::sync::Mutex<Option<(Instant, Arc<GcpCredential>)>>,
}

/// The text under `name` in a JSON object.
fn json_field(json: &[u8], name: &str) -> Result<String, Failure> {
    let object: Value = serde_json::from_slice(json)?;
    let text = object[name].as_str().ok_or(format!("a reply has no {name}"))?;
    Ok(text.to_owned())
}

impl Federated {
    /// Reads a credentials file. Returns `None` unless it is an `external_account`: object_store reads or refuses the
    /// others.
    pub fn from_file(path: &str) -> Result<Option<Self>> {
        let json = std::fs::read(path).unwrap_or_default();
        if !json_field(&json, "type").is_ok_and(|kind| kind == "external_account") {
            return Ok(None);
        }
        let account: Account = serde_json::from_slice(&json).map_err(bad_option)?;
        let source = &account.credential_source;
        if source.environment_id.is_some() || source.file.is_none() && source.url.is_none() {
            return Err(bad_option(
                "an external_account must take its token from a file or a URL, not from AWS or a program",
            ));
        }
        let client = Patient::default().connect(&ClientOptions::new().with_allow_http(true)).map_err(bad_option)?;
        Ok(Some(Federated { account, client, current: Default::default() }))
    }

    /// Sends a GET, or a POST if there is a body, and returns the body of the reply.
    async fn call(&self, url: &str, headers: &[(&str, &str)], body: String) -> Result<Vec<u8>, Failure> {
        let method = if body.is_empty() { "GET" } else { "POST" };
        let mut request = HttpRequest::new(body.into());
        *request.method_mut() = method.parse()?;
        *request.uri_mut() = url.parse()?;
        for (name, value) in headers {
            request.headers_mut().try_entry(*name)?.or_insert(value.parse()?);
        }
        let (head, body) = self.client.execute(request).await?.into_parts();
        if head.status.is_success() {
            Ok(body.bytes().await?.into())
        } else {
            Err(format!("{url} answers {}", head.status).into())
        }
    }

    /// Fetches a new access token.
    async fn exchange(&self) -> Result<String, Failure> {
        let Account { audience, subject_token_type, token_url, credential_source: source, .. } = &self.account;
        let headers = Vec::from_iter(source.headers.iter().map(|(name, value)| (&**name, &**value)));
        let subject = match &source.file {
            Some(path) => std::fs::read(path)?,
            None => self.call(source.url.as_deref().unwrap_or_default(), &headers, String::new()).await?,
        };
        let subject = match source.format.get("subject_token_field_name") {
            Some(name) => json_field(&subject, name)?,
            None => String::from_utf8(subject)?,
        };

        let form = [
            ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
            ("requested_token_type", "urn:ietf:params:oauth:token-type:access_token"),
            ("scope", SCOPE),
            ("audience", audience),
            ("subject_token_type", subject_token_type),
            ("subject_token", subject.trim()),
        ];
        let form = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        let reply = self.call(token_url, &[("content-type", "application/x-www-form-urlencoded")], form).await?;
        let token = json_field(&reply, "access_token")?;

        let Some(url) = &self.account.service_account_impersonation_url else { return Ok(token) };
        let headers = [("content-type", "application/json"), ("authorization", &format!("Bearer {token}"))];
        let reply = self.call(url, &headers, json!({"scope": [SCOPE]}).to_string()).await?;
        json_field(&reply, "accessToken")
    }
}

#[async_trait::async_trait]
impl CredentialProvider for Federated {
    type Credential = GcpCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<GcpCredential>> {
        let mut current = self.current.lock().await;
        if let Some((_, token)) = current.as_ref().filter(|(made, _)| made.elapsed() < RENEWED_AFTER) {
            return Ok(token.clone());
        }
        let refused = |source| object_store::Error::Unauthenticated { path: String::new(), source };
        let bearer = self.exchange().await.map_err(refused)?;
        let token = Arc::new(GcpCredential { bearer });
        *current = Some((Instant::now(), token.clone()));
        Ok(token)
    }
}
