//! One record for each departure, kept for 30 days.

use aws_sdk_dynamodb::types::AttributeValue::{N, S};
use jiff::SignedDuration;
use offramp_model::{
    drain::{
        Previous, Record,
        stored::{self, Unreadable},
    },
    ids::InstanceId,
    text::clip,
};

use super::{
    Items,
    items::{Item, number, open, text},
};
use crate::{Error, aws::AwsError};

const LIFE: SignedDuration = SignedDuration::from_hours(30 * 24);
/// A running drain stores its record every few seconds, so a change from outside can lose a race or two.
const AMEND_ATTEMPTS: usize = 5;

#[derive(Clone, Copy)]
pub struct Records<'a>(pub(super) Items<'a>);

impl Records<'_> {
    pub async fn latest(self, instance: &InstanceId) -> Result<Previous, AwsError> {
        let items =
            self.0.query(instance.as_str(), Some(1), &format!("read the record of {instance}")).await?;
        Ok(items.first().map_or(Previous::None, previous))
    }

    pub async fn one(self, instance: &InstanceId, id: &str) -> Result<Previous, AwsError> {
        let is_it = |it: &Previous| matches!(it, Previous::Record { record, .. } if record.id == id);
        Ok(self.of(instance).await?.into_iter().find(is_it).unwrap_or(Previous::None))
    }

    /// Newest first.
    pub async fn of(self, instance: &InstanceId) -> Result<Vec<Previous>, AwsError> {
        let items = self.0.query(instance.as_str(), None, &format!("read the records of {instance}")).await?;
        Ok(items.iter().map(previous).collect())
    }

    /// What `keep` makes of every record. It is a scan, which only the command makes.
    pub async fn scan<T>(self, keep: impl Fn(InstanceId, Previous) -> Option<T>) -> Result<Vec<T>, AwsError> {
        self.0.scan("read the records", |item| keep(text(item, "pk").parse().ok()?, previous(item))).await
    }

    /// Stores the record as revision `loaded + version`, unless another writer has stored it since revision
    /// `loaded`. Says whether it did.
    pub async fn save(
        self,
        record: &Record,
        writer: &str,
        loaded: u64,
        version: u32,
    ) -> Result<bool, AwsError> {
        let revision = N(loaded.saturating_add(version.into()).to_string());
        let body = (stored::FORMAT, stored::encode_record(record));
        let put = (self.0.put_body(record.instance.as_str(), &record.id, body, LIFE))
            .item("revision", revision.clone())
            .item("writer", S(writer.into()))
            .condition_expression("attribute_not_exists(pk) OR #revision = :loaded OR (#writer = :writer AND #revision <= :revision)")
            .expression_attribute_names("#revision", "revision")
            .expression_attribute_names("#writer", "writer")
            .expression_attribute_values(":loaded", N(loaded.to_string()))
            .expression_attribute_values(":writer", S(writer.into()))
            .expression_attribute_values(":revision", revision);
        self.0.write(put, &format!("store the record of {}", record.instance)).await
    }

    /// Replaces the instance's latest record with what `change` makes of it, if anything. A drain that is running
    /// finds that out at its next store, and goes on from the new record. Gives the record as it now stands.
    pub async fn amend(
        self,
        instance: &InstanceId,
        change: impl Fn(&Record) -> Result<Option<Record>, Error>,
    ) -> Result<Option<Record>, Error> {
        self.amend_one(instance, None, change).await
    }

    /// The same for the record with that id, if one is given.
    pub async fn amend_one(
        self,
        instance: &InstanceId,
        id: Option<&str>,
        change: impl Fn(&Record) -> Result<Option<Record>, Error>,
    ) -> Result<Option<Record>, Error> {
        let writer = format!("amend-{:016x}", fastrand::u64(..));
        for _ in 0..AMEND_ATTEMPTS {
            let stored = match id {
                Some(id) => self.one(instance, id).await?,
                None => self.latest(instance).await?,
            };
            let Previous::Record { record, revision } = stored else { return Ok(None) };
            let Some(changed) = change(&record)? else { return Ok(Some(*record)) };
            if self.save(&changed, &writer, revision, 1).await? {
                return Ok(Some(changed));
            }
        }
        Err(Error::Refused(format!("the record of {instance} keeps changing: try again")))
    }
}

fn previous(item: &Item) -> Previous {
    let whole = open(item, stored::decode_record).and_then(|record| {
        if (record.instance.as_str(), record.id.as_str()) != (text(item, "pk"), text(item, "sk")) {
            return Err(Unreadable::Damaged("it is stored under another's key".into()));
        }
        Ok(Previous::Record { record: Box::new(record), revision: number(item, "revision")? })
    });
    whole.unwrap_or_else(|why| Previous::Unreadable {
        id: text(item, "sk").to_owned(),
        why: clip(&why.to_string()),
    })
}
