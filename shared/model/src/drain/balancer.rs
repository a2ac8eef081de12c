//! Target groups and Classic ELBs, which drain treats alike.

use std::{
    collections::HashMap,
    fmt,
    hash::{Hash, Hasher},
    net::IpAddr,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use crate::{ids::InstanceId, rate::Budget};

/// The two load balancer APIs, each with a rate limit of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Api {
    V2,
    Classic,
}

impl Api {
    pub const BOTH: [Self; 2] = [Self::V2, Self::Classic];
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::V2 { "target groups" } else { "Classic ELBs" })
    }
}

/// A target group's ARN, or a Classic ELB's name.
///
/// One word wide, and compared by fingerprint first: a large drain holds over a million of these, and
/// ARNs differ only near their end.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(from = "String")]
pub struct BalancerId(Arc<(u64, String)>);

impl BalancerId {
    pub fn as_str(&self) -> &str {
        &self.0.1
    }

    pub fn api(&self) -> Api {
        if self.as_str().starts_with("arn:") { Api::V2 } else { Api::Classic }
    }

    /// What the console calls it.
    pub fn name(&self) -> &str {
        self.as_str().split('/').nth(1).unwrap_or(self.as_str())
    }

    pub fn fingerprint(&self) -> u64 {
        self.0.0
    }
}

impl From<String> for BalancerId {
    fn from(text: String) -> Self {
        // FNV-1a. Records store fingerprints, so this must never change.
        let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
        Self(Arc::new((text.bytes().fold(0xcbf2_9ce4_8422_2325, mix), text)))
    }
}

impl Hash for BalancerId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.fingerprint());
    }
}

/// Takes an id's fingerprint as its hash. Hashing it again was a third of a large drain's CPU time.
pub type ByBalancer<T> = HashMap<BalancerId, T, nohash_hasher::BuildNoHashHasher<u64>>;

impl Serialize for BalancerId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl fmt::Display for BalancerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TargetType {
    Instance,
    Ip,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Balancer {
    pub id: BalancerId,
    pub targets: TargetType,
    /// A target group that is neither HTTP nor HTTPS. An NLB can send new connections to a target for
    /// minutes after it left, whatever the delay.
    pub settles: bool,
    /// The instance ports of a Classic ELB's listeners, since its targets name none.
    pub ports: Vec<u16>,
    /// A load balancer uses it. A target group that none does gets no requests.
    pub attached: bool,
    /// It is in another VPC, and can hold our pods by their addresses. Only a TargetGroupBinding says that it does.
    pub in_other_vpc: bool,
}

/// One instance's targets in one load balancer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Removal {
    pub instance: InstanceId,
    pub targets: Vec<Target>,
}

/// One registration of an instance, with every field that deregistering must send back.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    /// `None` where the instance is registered by its id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placement: Option<Box<Placement>>,
}

/// The fields that few targets have.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub zone: Option<String>,
    pub quic_server_id: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Health {
    Healthy,
    /// Registered, in any other state.
    Registered,
    Draining,
}

/// A target as one read shows it. A target that has left is not sighted.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sighting {
    /// `None` for an address.
    pub instance: Option<InstanceId>,
    pub target: Target,
    pub health: Health,
    /// It has yet to pass or fail its first health checks.
    pub starting: bool,
    /// A zonal shift has moved traffic away from it, whatever its health.
    pub shifted: bool,
}

/// What is left of our share of the two load balancer APIs, indexed by [`Api`].
pub type RateLimits = [Budget; 2];
