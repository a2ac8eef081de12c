//! EKS: `DescribeCluster`, and the check of a bearer token that a real API server asks us for.
//!
//! The signature is worked out here from the Signature Version 4 specification, not by the library that made it.

use std::collections::{BTreeMap, BTreeSet};

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use hmac::{Hmac, KeyInit, Mac};
use jiff::{SignedDuration, civil::DateTime, tz::Offset};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{
    CLUSTER, REGION, Request, SECRET, VPC, World,
    wire::{Answer, Refusal},
};

const TOKEN_LIFE: SignedDuration = SignedDuration::from_mins(15);

#[derive(Debug, Clone, Default)]
pub struct EksCluster {
    pub endpoint: String,
    /// In PEM.
    pub authority: String,
    /// Each role's Kubernetes groups.
    pub access_entries: BTreeMap<String, Vec<String>>,
    pub egress_mode: Option<&'static str>,
    /// The addresses that may reach its public endpoint. `None` is all of them, and an empty list turns it off.
    pub public_access: Option<Vec<&'static str>>,
    /// Its endpoint can be reached from inside the VPC.
    pub private_access: bool,
    /// Its authentication mode is `CONFIG_MAP`.
    pub only_aws_auth: bool,
    pub tokens_accepted: BTreeSet<String>,
}

impl World {
    pub(super) fn describe_cluster(&self, request: &Request) -> Answer {
        let missing =
            || Refusal { status: 404, code: "ResourceNotFoundException", message: "No cluster found".into() };
        let cluster =
            self.cluster.as_ref().filter(|_| request.get("name") == Some(CLUSTER)).ok_or_else(missing)?;
        let authority = json!({"data": STANDARD.encode(&cluster.authority)});
        let allowed = cluster.public_access.clone().unwrap_or(vec!["0.0.0.0/0"]);
        let network = json!({
            "vpcId": VPC, "subnetIds": Vec::from_iter(self.subnets.keys()), "clusterSecurityGroupId": "sg-0c1a57e2",
            "endpointPublicAccess": !allowed.is_empty(), "publicAccessCidrs": allowed,
            "endpointPrivateAccess": cluster.private_access,
            "controlPlaneEgressMode": cluster.egress_mode.unwrap_or("AWS_MANAGED"),
        });
        let described = json!({
            "name": CLUSTER, "status": "ACTIVE", "version": "1.34", "endpoint": cluster.endpoint,
            "certificateAuthority": authority, "resourcesVpcConfig": network,
            "accessConfig": {"authenticationMode": if cluster.only_aws_auth { "CONFIG_MAP" } else { "API" }},
        });
        Ok(json!({"cluster": described}).to_string())
    }

    pub fn review_token(&mut self, review: &Value) -> Value {
        let token = review["spec"]["token"].as_str().unwrap_or_default();
        let user = self.signer(token).and_then(|role| {
            let cluster = self.cluster.as_mut()?;
            let groups = cluster.access_entries.get(&role)?;
            cluster.tokens_accepted.insert(token.to_owned());
            Some(json!({"username": role, "groups": groups}))
        });
        let status = json!({"authenticated": user.is_some(), "user": user.unwrap_or(json!({}))});
        json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "status": status})
    }

    /// The role that signed the token, if it is for our cluster and still good.
    fn signer(&self, token: &str) -> Option<String> {
        let url = String::from_utf8(URL_SAFE_NO_PAD.decode(token.strip_prefix("k8s-aws-v1.")?).ok()?).ok()?;
        let host = format!("sts.{REGION}.amazonaws.com");
        let query = url.strip_prefix(&format!("https://{host}/?"))?;
        let params: BTreeMap<_, _> = form_urlencoded::parse(query.as_bytes()).collect();
        let (time, (role, scope)) =
            (params.get("X-Amz-Date")?, params.get("X-Amz-Credential")?.split_once('/')?);
        let signed_at =
            Offset::UTC.to_timestamp(DateTime::strptime("%Y%m%dT%H%M%SZ", time.as_ref()).ok()?).ok()?;

        let mut signed: Vec<&str> =
            query.split('&').filter(|pair| !pair.starts_with("X-Amz-Signature=")).collect();
        signed.sort_unstable();
        let hash = |text: &str| hex::encode(Sha256::digest(text));
        let canonical = format!(
            "GET\n/\n{}\nhost:{host}\nx-k8s-aws-id:{CLUSTER}\n\nhost;x-k8s-aws-id\n{}",
            signed.join("&"),
            hash("")
        );
        let to_sign = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", hash(&canonical));
        let signature = [time.get(..8)?, REGION, "sts", "aws4_request", &to_sign].iter().fold(
            format!("AWS4{SECRET}").into_bytes(),
            |key, part| {
                Hmac::<Sha256>::new_from_slice(&key)
                    .expect("any key length")
                    .chain_update(part)
                    .finalize()
                    .into_bytes()
                    .to_vec()
            },
        );
        let good = *params.get("X-Amz-Signature")? == hex::encode(signature)
            && params.get("Action")? == "GetCallerIdentity"
            && self.now < signed_at + TOKEN_LIFE;
        good.then(|| role.to_owned())
    }
}
