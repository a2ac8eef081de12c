//! EKS's bearer token: a presigned STS `GetCallerIdentity` URL, which the cluster calls to learn who we are.

use std::{error::Error, time::Duration};

use aws_config::SdkConfig;
use aws_credential_types::provider::ProvideCredentials;
use aws_sdk_sts::config::endpoint::{DefaultResolver, Params, ResolveEndpoint};
use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign},
    sign::v4::SigningParams,
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::Timestamp;

pub(super) async fn presign(
    sdk: &SdkConfig,
    cluster: &str,
    now: Timestamp,
) -> Result<String, Box<dyn Error + Send + Sync>> {
    let region = sdk.region().ok_or("no AWS region is set")?.as_ref();
    let identity =
        sdk.credentials_provider().ok_or("no AWS credentials are set")?.provide_credentials().await?.into();
    let mut settings = SigningSettings::default();
    settings.signature_location = SignatureLocation::QueryParams;
    // EKS requires the parameter, but goes by its own 15 minutes.
    settings.expires_in = Some(Duration::from_secs(60));
    let params = SigningParams::builder()
        .identity(&identity)
        .region(region)
        .name("sts")
        .time(now.into())
        .settings(settings);

    let url = format!("{}/?Action=GetCallerIdentity&Version=2011-06-15", sts_endpoint(region).await?);
    let request =
        SignableRequest::new("GET", &url, [("x-k8s-aws-id", cluster)].into_iter(), SignableBody::Bytes(&[]))?;
    let (instructions, _) = sign(request, &params.build()?.into())?.into_parts();
    let mut signed = http::Request::get(&url).body(())?;
    instructions.apply_to_request_http1x(&mut signed);
    Ok(format!("k8s-aws-v1.{}", URL_SAFE_NO_PAD.encode(signed.uri().to_string())))
}

/// The region's public one, whatever endpoint we call ourselves: it is the cluster that calls this.
async fn sts_endpoint(region: &str) -> Result<String, Box<dyn Error + Send + Sync>> {
    let (resolver, params) = (DefaultResolver::new(), Params::builder().region(region).build()?);
    Ok(ResolveEndpoint::resolve_endpoint(&resolver, &params).await?.url().to_owned())
}

#[cfg(test)]
mod tests {
    #[tokio::test]
    async fn each_partition_has_its_own_sts_host() {
        for (region, domain) in [
            ("us-east-1", "amazonaws.com"),
            ("cn-north-1", "amazonaws.com.cn"),
            ("eusc-de-east-1", "amazonaws.eu"),
            ("us-iso-east-1", "c2s.ic.gov"),
        ] {
            assert_eq!(super::sts_endpoint(region).await.unwrap(), format!("https://sts.{region}.{domain}"));
        }
    }
}
