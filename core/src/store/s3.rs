//! Connecting to S3: the AWS credential chain.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_config::Region;
use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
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
    pub connector: Patient,
    pub bucket: String,
    pub prefix: Path,
    pub region: String,
    pub has_endpoint: bool,
    pub is_anonymous: bool,
    pub requester_pays: bool,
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
        let connector = Patient::default();
        let mut builder = AmazonS3Builder::new()
            .with_http_connector(connector.clone())
            .with_bucket_name(bucket)
            .with_retry(retries());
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
        let [is_anonymous, requester_pays] = [Key::SkipSignature, Key::RequestPayer].map(|key| {
            builder
                .get_config_value(&key)
                .is_some_and(|value| ["true", "1", "yes", "y", "on"].contains(&&*value.to_lowercase()))
        });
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
            // Only here, since object_store asks AWS for the session whatever the endpoint is.
            None if bucket.ends_with("--x-s3") => builder = builder.with_s3_express(true),
            None => {}
        }
        let region = builder.get_config_value(&Key::Region).unwrap_or(DEFAULT_REGION.to_owned());
        Ok(S3 {
            store: builder.build().map_err(bad_option)?,
            bucket: bucket.to_owned(),
            prefix: prefix.clone(),
            connector,
            region,
            has_endpoint: endpoint.is_some(),
            is_anonymous,
            requester_pays,
        })
    }
}

#[test]
fn a_directory_bucket_is_addressed_in_its_zone() {
    use object_store::signer::Signer;
    let keys = [("access_key_id", "a"), ("secret_access_key", "b"), ("region", "us-east-1")];
    let options = keys.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    let s3 = S3::connect("fast--use1-az4--x-s3", &Path::default(), &options).unwrap();
    // Signing sends nothing.
    let url = futures::executor::block_on(s3.store.signed_url(Default::default(), &"a".into(), Duration::ZERO));
    let is_zonal = url.unwrap().host_str() == Some("fast--use1-az4--x-s3.s3express-use1-az4.us-east-1.amazonaws.com");
    assert_eq!(is_zonal, !s3.has_endpoint);
}
