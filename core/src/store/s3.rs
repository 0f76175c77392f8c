//! Connecting to S3: the AWS credential chain, and the multipart calls that object_store lacks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_runtime::env_config::property::PropertiesKey;
use ndlake_array::{Error, Fault, Result};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use object_store::path::Path;
use object_store::{ClientConfigKey, CredentialProvider};

use super::patience::Patient;
use super::settings::{bad_option, retries};
use crate::parallel::Pending;

const DEFAULT_REGION: &str = "us-east-1";

pub(crate) struct S3 {
    pub store: AmazonS3,
    bucket: String,
    prefix: Path,
    region: String,
    endpoint: Option<String>,
    is_anonymous: bool,
}

/// Credentials from the SDK's chain, renewed shortly before they expire.
#[derive(Debug)]
struct Renewing {
    chain: SharedCredentialsProvider,
    current: tokio::sync::Mutex<Credentials>,
}

#[async_trait::async_trait]
impl CredentialProvider for Renewing {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        if current.expiry().is_some_and(|expiry| expiry < SystemTime::now() + Duration::from_secs(120)) {
            let renewed = self.chain.provide_credentials().await;
            *current = renewed
                .map_err(|error| object_store::Error::Unauthenticated { path: String::new(), source: error.into() })?;
        }
        let (key_id, secret_key) = (current.access_key_id().to_owned(), current.secret_access_key().to_owned());
        Ok(Arc::new(AwsCredential { key_id, secret_key, token: current.session_token().map(str::to_owned) }))
    }
}

/// Adds the region and the endpoint of a profile, where they are missing.
async fn complete_from_profile(mut builder: AmazonS3Builder, profile: Option<String>) -> Result<AmazonS3Builder> {
    let (disk, environment, paths) = Default::default();
    let Ok(files) = aws_config::profile::load(&disk, &environment, &paths, profile.map(Into::into)).await else {
        return Ok(builder);
    };
    if let (None, Some(region)) = (builder.get_config_value(&Key::Region), files.get("region")) {
        builder = builder.with_region(region);
    }
    let own = files.get("services").and_then(|services| {
        let key = PropertiesKey::builder().section_key("services").section_name(services).property_name("s3");
        files.other_sections().get(&key.sub_property_name("endpoint_url").build().ok()?)
    });
    if let (None, Some(endpoint)) = (endpoint_of(&builder), own.map(String::as_str).or(files.get("endpoint_url"))) {
        builder = builder.with_endpoint(endpoint);
    }
    Ok(builder)
}

/// Adds credentials from the standard chain. The instance metadata service is asked only when talking to
/// AWS itself, and only if that is not switched off.
async fn complete_from_chain(
    builder: AmazonS3Builder,
    profile: Option<String>,
    bucket: String,
) -> Result<AmazonS3Builder> {
    let mut profiles = ProfileFileCredentialsProvider::builder();
    if let Some(name) = &profile {
        profiles = profiles.profile_name(name);
    }
    let region = Region::new(builder.get_config_value(&Key::Region).unwrap_or(DEFAULT_REGION.to_owned()));
    let config = ProviderConfig::without_region().with_region(Some(region.clone()));
    let profiles = CredentialsProviderChain::first_try("Profile", profiles.configure(&config).build());
    let no_metadata = std::env::var("AWS_EC2_METADATA_DISABLED").is_ok_and(|value| value.eq_ignore_ascii_case("true"));
    let chain = if profile.is_some() {
        SharedCredentialsProvider::new(profiles)
    } else if no_metadata || endpoint_of(&builder).is_some() {
        let web =
            aws_config::web_identity_token::WebIdentityTokenCredentialsProvider::builder().configure(&config).build();
        let container = aws_config::ecs::EcsCredentialsProvider::builder().configure(&config).build();
        SharedCredentialsProvider::new(profiles.or_else("WebIdentity", web).or_else("Container", container))
    } else {
        SharedCredentialsProvider::new(DefaultCredentialsChain::builder().region(region).build().await)
    };
    let current = chain.provide_credentials().await.map_err(|error| Error::storage(Fault::NoCredentials, format!("s3://{bucket}"), format!("{error}; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or AWS_SKIP_SIGNATURE=true for a public bucket")))?;
    Ok(builder.with_credentials(Arc::new(Renewing { chain, current: current.into() })))
}

fn endpoint_of(builder: &AmazonS3Builder) -> Option<String> {
    builder.get_config_value(&Key::S3Endpoint).or_else(|| builder.get_config_value(&Key::Endpoint))
}

impl S3 {
    pub fn connect(bucket: &str, prefix: &Path, options: &BTreeMap<String, String>) -> Result<Self> {
        let mut builder =
            AmazonS3Builder::new().with_http_connector(Patient).with_bucket_name(bucket).with_retry(retries());
        // A token belongs to the keys that it came with.
        let has_own_keys =
            options.keys().any(|name| name.to_lowercase().parse().is_ok_and(|key: Key| key == Key::AccessKeyId));
        for (name, value) in std::env::vars_os() {
            let key =
                name.to_str().filter(|name| name.starts_with("AWS_")).and_then(|name| name.to_lowercase().parse().ok());
            if let (Some(key), Some(value)) = (key.filter(|key| !(has_own_keys && *key == Key::Token)), value.to_str())
            {
                builder = builder.with_config(key, value);
            }
        }
        let mut profile = None;
        for (name, value) in options {
            match name.to_lowercase().as_str() {
                "profile" | "aws_profile" => profile = Some(value.clone()),
                name => {
                    let key = name.parse().map_err(bad_option)?;
                    // The S3-specific endpoint wins over the general one, so an option must set it.
                    builder = builder.with_config(if key == Key::Endpoint { Key::S3Endpoint } else { key }, value);
                }
            }
        }
        let has_keys = [Key::AccessKeyId, Key::SecretAccessKey]
            .iter()
            .all(|key| builder.get_config_value(key).is_some_and(|value| !value.is_empty()));
        let is_anonymous = builder
            .get_config_value(&Key::SkipSignature)
            .is_some_and(|value| ["true", "1", "yes", "on"].contains(&&*value.to_lowercase()));
        if builder.get_config_value(&Key::Region).is_none() || endpoint_of(&builder).is_none() {
            builder = Pending::spawn(complete_from_profile(builder, profile.clone())).wait()?;
        }
        if profile.is_some() || !(has_keys || is_anonymous) {
            builder = Pending::spawn(complete_from_chain(builder, profile, bucket.to_owned())).wait()?;
        }
        let endpoint = endpoint_of(&builder);
        match endpoint.as_deref().map(url::Url::parse) {
            Some(Ok(url)) if url.password().is_some() => {
                return Err(bad_option("the endpoint must not hold a password"));
            }
            Some(Ok(url)) if url.scheme() == "http" => {
                builder = builder.with_config(Key::Client(ClientConfigKey::AllowHttp), "true")
            }
            Some(Ok(url)) if url.scheme() == "https" => {}
            Some(_) => return Err(bad_option("the endpoint must be a URL that begins with http:// or https://")),
            None => {}
        }
        let region = builder.get_config_value(&Key::Region).unwrap_or(DEFAULT_REGION.to_owned());
        Ok(S3 {
            store: builder.build().map_err(bad_option)?,
            bucket: bucket.to_owned(),
            prefix: prefix.clone(),
            region,
            endpoint,
            is_anonymous,
        })
    }

    /// Counts, and unless `dry_run` aborts, the lake's multipart uploads whose path `is_stale`.
    pub fn abort_uploads(
        self: Arc<Self>,
        is_stale: impl Fn(&str) -> bool + Send + 'static,
        dry_run: bool,
    ) -> Pending<u64> {
        Pending::spawn(async move {
            let failed = |detail: Option<&str>| {
                Error::storage(
                    Fault::Other,
                    format!("s3://{}", self.bucket),
                    format!("cannot list or abort multipart uploads: {}", detail.unwrap_or("no answer")),
                )
            };
            // Asking for credentials would then go to the metadata service.
            if self.is_anonymous {
                return Ok(0);
            }
            let keys = self.store.credentials().get_credential().await.map_err(|_| failed(Some("no credentials")))?;
            let mut config = aws_sdk_s3::Config::builder()
                .behavior_version(BehaviorVersion::latest())
                .region(Region::new(self.region.clone()));
            config.set_endpoint_url(self.endpoint.clone()).set_force_path_style(Some(self.endpoint.is_some()));
            let keys = Credentials::new(&keys.key_id, &keys.secret_key, keys.token.clone(), None, "ndlake");
            let client = aws_sdk_s3::Client::from_conf(config.credentials_provider(keys).build());
            let prefix = if self.prefix.as_ref().is_empty() { String::new() } else { format!("{}/", self.prefix) };
            // MinIO takes the prefix of this call as a whole key, so custom endpoints list the bucket.
            let filter = self.endpoint.is_none().then(|| prefix.clone());
            let (mut count, mut markers) = (0, (None, None));
            loop {
                use aws_sdk_s3::error::ProvideErrorMetadata;
                let listing = client.list_multipart_uploads().bucket(&self.bucket).set_prefix(filter.clone());
                let page = listing
                    .set_key_marker(markers.0)
                    .set_upload_id_marker(markers.1)
                    .send()
                    .await
                    .map_err(|error| failed(error.code()))?;
                for upload in page.uploads() {
                    let (Some(key), Some(id)) = (upload.key(), upload.upload_id()) else { continue };
                    if key.strip_prefix(&prefix).is_some_and(&is_stale) {
                        count += 1;
                        if !dry_run {
                            client
                                .abort_multipart_upload()
                                .bucket(&self.bucket)
                                .key(key)
                                .upload_id(id)
                                .send()
                                .await
                                .map_err(|error| failed(error.code()))?;
                        }
                    }
                }
                if page.is_truncated() != Some(true) {
                    return Ok(count);
                }
                markers = (page.next_key_marker, page.next_upload_id_marker);
            }
        })
    }
}
