//! The item that says which invocation works.
//!
//! Between two holders it may carry what the first handed over. Taking it erases that, so that nobody goes on from
//! what was known before another invocation's work.

use aws_sdk_dynamodb::{
    operation::put_item::builders::PutItemFluentBuilder,
    types::{AttributeValue::S, ReturnValue},
};
use jiff::{SignedDuration, Timestamp};
use offramp_model::drain::{Reserves, stored};
use tracing::warn;

use super::{
    Items,
    items::{millis, open, time},
};
use crate::aws::AwsError;

const KEY: &str = "lease";
const HANDOVERS_LIFE: SignedDuration = SignedDuration::from_hours(1);

/// No holder's clock is this far ahead of ours.
const LONGEST_LEASE: SignedDuration = SignedDuration::from_secs(120);

#[derive(Clone, Copy)]
pub struct Lease<'a>(pub(super) Items<'a>);

impl Lease<'_> {
    /// Takes or renews it, even from a lease that no invocation could have written. `None`: another holder has it.
    pub async fn take(self, holder: &str, term: SignedDuration) -> Result<Option<Reserves>, AwsError> {
        if let Some(handed_over) = self.take_if_free(holder, term).await? {
            return Ok(Some(handed_over));
        }
        let held = self.0.query(KEY, Some(1), "read the lease").await?;
        let Some(ends) = held
            .first()
            .map(|item| time(item, "ends"))
            .filter(|ends| is_implausible_lease(*ends, self.0.now()))
        else {
            return Ok(None);
        };
        warn!(ends = ends.map(|it| it.to_string()), "taking over a lease that no holder could have written");
        Ok(self.0.write(self.put(holder, term), "take the lease over").await?.then(Reserves::default))
    }

    /// Takes or renews it, unless another holder's term is running, however long that is.
    async fn take_if_free(self, holder: &str, term: SignedDuration) -> Result<Option<Reserves>, AwsError> {
        let put = (self.put(holder, term))
            .condition_expression("attribute_not_exists(#ends) OR #ends <= :now OR #holder = :holder")
            .expression_attribute_names("#ends", "ends")
            .expression_attribute_names("#holder", "holder")
            .expression_attribute_values(":now", millis(self.0.now()))
            .expression_attribute_values(":holder", S(holder.into()));
        let earlier = self.0.replace(put.return_values(ReturnValue::AllOld), "take the lease").await?;
        Ok(earlier.map(|it| open(&it, stored::decode_reserves).unwrap_or_default()))
    }

    /// Frees it, with something for the next holder. Does nothing if another holder has it.
    pub async fn hand_over(self, holder: &str, reserves: &Reserves) -> Result<(), AwsError> {
        let body = (stored::FORMAT, stored::encode_reserves(reserves));
        let put = (self.0.put_body(KEY, KEY, body, HANDOVERS_LIFE))
            .condition_expression("#holder = :holder")
            .expression_attribute_names("#holder", "holder")
            .expression_attribute_values(":holder", S(holder.into()));
        self.0.write(put, "hand the lease over").await.map(drop)
    }

    /// Does nothing if another holder has it.
    pub async fn release(self, holder: &str) -> Result<(), AwsError> {
        let deletion = (self.0.deletion(KEY, KEY))
            .condition_expression("#holder = :holder")
            .expression_attribute_names("#holder", "holder")
            .expression_attribute_values(":holder", S(holder.into()));
        self.0.delete(deletion, "release the lease").await
    }

    /// A write whose condition cannot hold. It shows whether we may write.
    pub async fn probe(self) -> Result<(), AwsError> {
        let put =
            self.0.put(KEY, KEY).condition_expression("attribute_exists(pk) AND attribute_not_exists(pk)");
        self.0.write(put, "write").await.map(drop)
    }

    fn put(self, holder: &str, term: SignedDuration) -> PutItemFluentBuilder {
        self.0.put(KEY, KEY).item("holder", S(holder.into())).item("ends", millis(self.0.now() + term))
    }
}

/// Whether a lease's end is one that no holder could have written. It would stop every drain.
fn is_implausible_lease(ends: Option<Timestamp>, now: Timestamp) -> bool {
    ends.is_none_or(|ends| ends > now + LONGEST_LEASE)
}

#[cfg(test)]
mod tests {
    use offramp_model::cases::at;

    use super::*;

    #[test]
    fn a_lease_that_ends_far_ahead_or_at_no_time_is_nobodys() {
        let judged =
            [Some(20), Some(120), Some(121), None].map(|ends| is_implausible_lease(ends.map(at), at(0)));
        assert_eq!(judged, [false, false, true, true]);
    }
}
