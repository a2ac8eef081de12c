//! The gate's holds, one for each node. The gate makes them, and drain renews, releases and deletes them.

use aws_sdk_dynamodb::types::AttributeValue::{N, S};
use jiff::SignedDuration;
use offramp_model::{
    drain::{
        Hold, HoldState, Notice,
        stored::{self, Unreadable},
    },
    ids::InstanceId,
};

use super::{
    Items, Readable,
    items::{Item, number, open},
};
use crate::{Error, aws::AwsError};

const PK: &str = "hold";
/// Drain deletes a hold once its Node has lost its sign. This is for when drain is not running.
const LIFE: SignedDuration = SignedDuration::from_hours(30 * 24);
/// The gate may replace a hold while drain is changing it.
const ATTEMPTS: usize = 3;

#[derive(Clone, Copy)]
pub struct Holds<'a>(pub(super) Items<'a>);

impl Holds<'_> {
    /// Each with its revision.
    pub async fn all(self) -> Result<Readable<(Hold, u64)>, AwsError> {
        self.0.read_all(PK, hold).await
    }

    pub async fn of(self, instance: &InstanceId) -> Result<Option<(Hold, u64)>, Error> {
        let item = self.0.get(PK, instance.as_str(), &format!("read the hold on {instance}")).await?;
        item.map(|item| hold(&item))
            .transpose()
            .map_err(|why| Error::Refused(format!("cannot read the hold on {instance}: {why}")))
    }

    /// For doctor: a read that finds nothing.
    pub async fn probe(self) -> Result<(), AwsError> {
        self.0.get(PK, "nobody", "read a hold").await.map(drop)
    }

    /// Stores it in place of revision `replaces`, or where there is none. Says whether nobody else was first.
    pub async fn save(self, hold: &Hold, replaces: Option<u64>) -> Result<bool, AwsError> {
        let put = (self.0.put_body(
            PK,
            hold.instance().as_str(),
            (stored::FORMAT, stored::encode_hold(hold)),
            LIFE,
        ))
        .item("revision", N(replaces.map_or(1, |it| it.saturating_add(1)).to_string()))
        // The table's stream wakes drain for this value alone.
        .item("state", S(if hold.state() == HoldState::New { "new" } else { "seen" }.into()));
        let put = match replaces {
            Some(revision) => (put.condition_expression("#revision = :revision"))
                .expression_attribute_names("#revision", "revision")
                .expression_attribute_values(":revision", N(revision.to_string())),
            None => put.condition_expression("attribute_not_exists(pk)"),
        };
        self.0.write(put, &format!("store the hold on {}", hold.instance())).await
    }

    /// Says whether it is still in force.
    pub async fn renew(self, instance: &InstanceId) -> Result<bool, Error> {
        self.change(instance, |hold| hold.renewed(self.0.now())).await
    }

    /// Leaves a later hold on the same node as it is.
    pub async fn release(self, notice: &Notice) -> Result<(), Error> {
        self.change(&notice.instance, |hold| hold.released_by(notice)).await.map(drop)
    }

    /// Whatever hold is in force on the instance. Says whether there was one.
    pub async fn end(self, instance: &InstanceId) -> Result<bool, Error> {
        self.change(instance, |hold| hold.is_in_force(self.0.now()).then(|| hold.released())).await
    }

    pub async fn forget(self, hold: &Hold, revision: u64) -> Result<(), AwsError> {
        let deletion = (self.0.deletion(PK, hold.instance().as_str()))
            .condition_expression("#revision = :revision")
            .expression_attribute_names("#revision", "revision")
            .expression_attribute_values(":revision", N(revision.to_string()));
        self.0.delete(deletion, &format!("delete the hold on {}", hold.instance())).await
    }

    /// Says whether there was a change to make.
    async fn change(
        self,
        instance: &InstanceId,
        change: impl Fn(&Hold) -> Option<Hold>,
    ) -> Result<bool, Error> {
        for _ in 0..ATTEMPTS {
            let changed =
                self.of(instance).await?.and_then(|(hold, revision)| Some((change(&hold)?, revision)));
            let Some((hold, revision)) = changed else { return Ok(false) };
            if self.save(&hold, Some(revision)).await? {
                return Ok(true);
            }
        }
        Err(Error::Refused(format!("the hold on {instance} keeps changing")))
    }
}

fn hold(item: &Item) -> Result<(Hold, u64), Unreadable> {
    Ok((open(item, stored::decode_hold)?, number(item, "revision")?))
}
