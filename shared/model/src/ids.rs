//! EC2 ids, parsed once at the edge.
//!
//! A parsed id holds only a known prefix and hex digits, so it is safe in an EC2 filter, where `*`
//! and `?` are wildcards, and on a terminal.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {what} id: expected {prefix} and 8 or 17 lower-case hex digits")]
pub struct BadId {
    text: String,
    what: &'static str,
    prefix: &'static str,
}

fn is_id(text: &str, prefix: &str) -> bool {
    text.strip_prefix(prefix).is_some_and(|digits| {
        matches!(digits.len(), 8 | 17) && digits.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
    })
}

macro_rules! id {
    ($name:ident, $prefix:literal, $what:literal) => {
        #[doc = concat!("The id of ", $what, ".")]
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = BadId;

            fn from_str(text: &str) -> Result<Self, BadId> {
                if is_id(text, $prefix) {
                    Ok(Self(text.into()))
                } else {
                    Err(BadId { text: crate::text::clip(text), what: $what, prefix: $prefix })
                }
            }
        }

        impl TryFrom<String> for $name {
            type Error = BadId;

            fn try_from(text: String) -> Result<Self, BadId> {
                text.parse()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

id!(InstanceId, "i-", "an instance");
id!(EniId, "eni-", "a network interface");
id!(SubnetId, "subnet-", "a subnet");
id!(VpcId, "vpc-", "a VPC");

impl InstanceId {
    /// The instance in a Node's `aws:///<zone>/<instance id>`. Fargate and hybrid nodes have none.
    pub fn from_provider_id(provider_id: &str) -> Option<Self> {
        provider_id.strip_prefix("aws://")?.rsplit('/').next()?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_both_id_lengths_and_nothing_else() {
        assert!("i-0123abcd".parse::<InstanceId>().is_ok());
        assert!("i-0123456789abcdef0".parse::<InstanceId>().is_ok());
        for bad in ["", "i-", "i-*", "i-0123ABCD", "eni-0123abcd", "i-0123abcd ", "i-0123abc?"] {
            assert!(bad.parse::<InstanceId>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn finds_an_instance_only_in_an_ec2_provider_id() {
        let found = InstanceId::from_provider_id;
        assert_eq!(found("aws:///us-east-1a/i-0123abcd").unwrap().as_str(), "i-0123abcd");
        assert_eq!(found("aws:///us-east-1a/0f3e/fargate-ip-10-0-0-1.ec2.internal"), None);
        assert_eq!(found("eks-hybrid:///us-east-1/prod/i-0123abcd"), None);
    }
}
