//! Drain's DynamoDB table.
//!
//! | `pk` | `sk` | Holds |
//! |---|---|---|
//! | `lease` | `lease` | Who works, and until when |
//! | `notice` | The notice's key | A notice whose departure has not ended |
//! | The instance id | The record's id | A departure's record |
//!
//! Notices are apart from records so that storing one never races with the lease's holder, and so that the
//! holder's frequent look for them reads little.

use std::collections::HashMap;

use aws_sdk_dynamodb::{
    Client,
    operation::put_item::builders::PutItemFluentBuilder,
    primitives::Blob,
    types::AttributeValue::{self, B, N, S},
};
use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    drain::{
        Notice, Previous, Record,
        stored::{self, Unreadable},
    },
    ids::InstanceId,
};

use super::{AwsError, Fault, Request, unless};
use crate::Clock;

type Item = HashMap<String, AttributeValue>;

const LEASE: &str = "lease";
const NOTICE: &str = "notice";
const RECORD_LIFE: SignedDuration = SignedDuration::from_hours(30 * 24);
/// Longer than any hook can hold an instance.
const NOTICE_LIFE: SignedDuration = SignedDuration::from_hours(72);

#[derive(Clone, Copy)]
pub struct Table<'a> {
    client: &'a Client,
    name: &'a str,
    clock: &'a Clock,
}

impl<'a> Table<'a> {
    pub(crate) fn new(client: &'a Client, name: &'a str, clock: &'a Clock) -> Self {
        Self { client, name, clock }
    }

    /// A repeat changes nothing, so the deadline counts from the first delivery.
    pub async fn store_notice(&self, notice: &Notice) -> Result<(), AwsError> {
        let put = self.put_body(NOTICE, notice.key(), stored::encode_notice(notice), NOTICE_LIFE);
        let put = put.condition_expression("attribute_not_exists(pk)");
        self.put_if(put, &format!("store the notice for {}", notice.instance)).await.map(drop)
    }

    /// An unreadable notice is passed over, so its instance is adopted like one whose event was lost.
    pub async fn notices(&self) -> Result<Vec<Notice>, AwsError> {
        let items = self.query(NOTICE, None, "read the notices").await?;
        Ok(items.iter().filter_map(|item| open(item, stored::decode_notice).ok()).collect())
    }

    pub async fn discard(&self, notice: &Notice) -> Result<(), AwsError> {
        let call = self
            .client
            .delete_item()
            .table_name(self.name)
            .key("pk", S(NOTICE.into()))
            .key("sk", S(notice.key()));
        let request =
            self.request("dynamodb:DeleteItem", &format!("delete the notice for {}", notice.instance));
        request.send(|| call.clone().send()).await.map(drop)
    }

    pub async fn latest(&self, instance: &InstanceId) -> Result<Previous, AwsError> {
        let items = self.query(instance.as_str(), Some(1), &format!("read the record of {instance}")).await?;
        Ok(items.first().map_or(Previous::None, previous))
    }

    /// Stores the record as revision `loaded + version`, unless another writer has stored it since revision
    /// `loaded`. Says whether it did.
    pub async fn save(
        &self,
        record: &Record,
        writer: &str,
        loaded: u64,
        version: u32,
    ) -> Result<bool, AwsError> {
        let revision = N(loaded.saturating_add(version.into()).to_string());
        let put = (self.put_body(record.instance.as_str(), record.id.clone(), stored::encode_record(record), RECORD_LIFE))
            .item("revision", revision.clone())
            .item("writer", S(writer.into()))
            .condition_expression("attribute_not_exists(pk) OR #revision = :loaded OR (#writer = :writer AND #revision <= :revision)")
            .expression_attribute_names("#revision", "revision")
            .expression_attribute_names("#writer", "writer")
            .expression_attribute_values(":loaded", N(loaded.to_string()))
            .expression_attribute_values(":writer", S(writer.into()))
            .expression_attribute_values(":revision", revision);
        self.put_if(put, &format!("store the record of {}", record.instance)).await
    }

    /// Every record, or one instance's. The first is a scan, which only the command makes.
    pub async fn history(
        &self,
        instance: Option<&InstanceId>,
    ) -> Result<Vec<(InstanceId, Previous)>, AwsError> {
        let entry = |item: &Item| Some((item.get("pk")?.as_s().ok()?.parse().ok()?, previous(item)));
        if let Some(instance) = instance {
            let items =
                self.query(instance.as_str(), None, &format!("read the records of {instance}")).await?;
            return Ok(items.iter().filter_map(entry).collect());
        }
        let request = self.request("dynamodb:Scan", "read the records");
        let send = |start| self.client.scan().table_name(self.name).set_exclusive_start_key(start).send();
        request
            .pages_by(
                send,
                |page| page.last_evaluated_key.clone(),
                |page| page.items().iter().filter_map(entry).collect(),
            )
            .await
    }

    /// Takes or renews the lease. Says whether `holder` has it.
    pub async fn take_lease(&self, holder: &str, term: SignedDuration) -> Result<bool, AwsError> {
        let millis = |time: Timestamp| N(time.as_millisecond().to_string());
        let now = self.clock.now();
        let put = (self.put(LEASE, LEASE.into()))
            .item("holder", S(holder.into()))
            .item("ends", millis(now + term))
            .condition_expression("attribute_not_exists(#ends) OR #ends <= :now OR #holder = :holder")
            .expression_attribute_names("#ends", "ends")
            .expression_attribute_names("#holder", "holder")
            .expression_attribute_values(":now", millis(now))
            .expression_attribute_values(":holder", S(holder.into()));
        self.put_if(put, "take the lease").await
    }

    /// Does nothing if another holder has it.
    pub async fn release_lease(&self, holder: &str) -> Result<(), AwsError> {
        let call = (self
            .client
            .delete_item()
            .table_name(self.name)
            .key("pk", S(LEASE.into()))
            .key("sk", S(LEASE.into())))
        .condition_expression("#holder = :holder")
        .expression_attribute_names("#holder", "holder")
        .expression_attribute_values(":holder", S(holder.into()));
        let request = self.request("dynamodb:DeleteItem", "release the lease");
        unless(Fault::Conflict, request.send(|| call.clone().send()).await).map(drop)
    }

    /// A write whose condition cannot hold. It shows whether we may write.
    pub async fn probe(&self) -> Result<(), AwsError> {
        let put = self
            .put(LEASE, LEASE.into())
            .condition_expression("attribute_exists(pk) AND attribute_not_exists(pk)");
        self.put_if(put, "write").await.map(drop)
    }

    fn request(&self, action: &'static str, attempt: &str) -> Request<'static> {
        Request::new(action, format!("{attempt} in the table {}", self.name))
    }

    fn put(&self, pk: &str, sk: String) -> PutItemFluentBuilder {
        self.client.put_item().table_name(self.name).item("pk", S(pk.into())).item("sk", S(sk))
    }

    fn put_body(&self, pk: &str, sk: String, body: Vec<u8>, life: SignedDuration) -> PutItemFluentBuilder {
        (self.put(pk, sk))
            .item("format", N(stored::FORMAT.to_string()))
            .item("body", B(Blob::new(body)))
            .item("expires", N((self.clock.now() + life).as_second().to_string()))
    }

    async fn put_if(&self, put: PutItemFluentBuilder, attempt: &str) -> Result<bool, AwsError> {
        let sent = self.request("dynamodb:PutItem", attempt).send(|| put.clone().send()).await;
        Ok(unless(Fault::Conflict, sent)?.is_some())
    }

    /// Newest first.
    async fn query(&self, pk: &str, limit: Option<i32>, attempt: &str) -> Result<Vec<Item>, AwsError> {
        let call =
            (self.client.query().table_name(self.name).consistent_read(true).scan_index_forward(false))
                .key_condition_expression("pk = :pk")
                .expression_attribute_values(":pk", S(pk.into()))
                .set_limit(limit);
        let request = self.request("dynamodb:Query", attempt);
        request
            .pages_by(
                |start| call.clone().set_exclusive_start_key(start).send(),
                |page| page.last_evaluated_key.clone().filter(|_| limit.is_none() || page.items().is_empty()),
                |page| page.items.unwrap_or_default(),
            )
            .await
    }
}

fn number<T: std::str::FromStr>(item: &Item, name: &str) -> Result<T, Unreadable> {
    let number = item.get(name).and_then(|value| value.as_n().ok()?.parse().ok());
    number.ok_or_else(|| Unreadable::Damaged(format!("it has no {name}")))
}

fn open<T>(item: &Item, decode: fn(u32, &[u8]) -> Result<T, Unreadable>) -> Result<T, Unreadable> {
    let body = item.get("body").and_then(|body| body.as_b().ok());
    decode(number(item, "format")?, body.map_or(&[], Blob::as_ref))
}

fn previous(item: &Item) -> Previous {
    let text = |name| item.get(name).and_then(|value| value.as_s().ok()).map_or("", String::as_str);
    let whole = open(item, stored::decode_record).and_then(|record| {
        if (record.instance.as_str(), record.id.as_str()) != (text("pk"), text("sk")) {
            return Err(Unreadable::Damaged("it is stored under another's key".into()));
        }
        Ok(Previous::Record { record: Box::new(record), revision: number(item, "revision")? })
    });
    whole.unwrap_or_else(|why| Previous::Unreadable { id: text("sk").to_owned(), why: why.to_string() })
}
