//! The drains by hand that are running, so that they and the function share one guard.
//!
//! A turn is one more than the last that its taker could see. So whoever has a later turn knows of every earlier
//! one, and counts those instances as gone.

use aws_sdk_dynamodb::{operation::put_item::builders::PutItemFluentBuilder, types::AttributeValue::S};
use jiff::SignedDuration;
use offramp_model::{ids::InstanceId, seconds};

use super::{
    Items,
    items::{millis, text, time},
};
use crate::aws::AwsError;

const PK: &str = "by-hand";
const LIFE: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone, Copy)]
pub struct Turns<'a>(pub(super) Items<'a>);

impl Turns<'_> {
    /// A turn that is not renewed, because its command was killed, lapses after this.
    pub const TERM: SignedDuration = seconds(20);

    /// Those that have not lapsed.
    pub async fn running(self) -> Result<Vec<(InstanceId, u64)>, AwsError> {
        let (items, now) = (self.0.query(PK, None, "read the drains by hand").await?, self.0.now());
        let live = items
            .iter()
            .filter(|item| time(item, "ends").is_some_and(|ends| now < ends && ends < now + LIFE));
        Ok(live
            .filter_map(|item| Some((text(item, "instance").parse().ok()?, text(item, "sk").parse().ok()?)))
            .collect())
    }

    pub async fn take(self, instance: &InstanceId) -> Result<u64, AwsError> {
        let last = self.0.query(PK, Some(1), "read the drains by hand").await?;
        let mut turn =
            last.first().and_then(|item| text(item, "sk").parse::<u32>().ok()).map_or(0, u64::from);
        // Each turn that is lost has been taken by another, and so shows in our next look.
        loop {
            turn += 1;
            let put = self
                .put(instance, turn)
                .condition_expression("attribute_not_exists(pk) OR #instance = :instance");
            let put = put
                .expression_attribute_names("#instance", "instance")
                .expression_attribute_values(":instance", S(instance.to_string()));
            if self.0.write(put, &format!("announce the drain of {instance}")).await? {
                return Ok(turn);
            }
        }
    }

    pub async fn renew(self, instance: &InstanceId, turn: u64) -> Result<(), AwsError> {
        let put = self.put(instance, turn).condition_expression("attribute_exists(pk)");
        self.0.write(put, &format!("announce the drain of {instance}")).await.map(drop)
    }

    pub async fn end(self, turn: u64) -> Result<(), AwsError> {
        self.0.delete(self.0.deletion(PK, &key(turn)), "end a drain by hand").await
    }

    fn put(self, instance: &InstanceId, turn: u64) -> PutItemFluentBuilder {
        self.0
            .put_for(PK, &key(turn), LIFE)
            .item("instance", S(instance.to_string()))
            .item("ends", millis(self.0.now() + Self::TERM))
    }
}

/// Sorts as the number does.
fn key(turn: u64) -> String {
    format!("{turn:010}")
}
