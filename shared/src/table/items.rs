//! What every kind of item shares: its keys, its gzipped body, and the calls that read and write it.

use std::{collections::HashMap, str::FromStr};

use aws_sdk_dynamodb::{
    Client,
    operation::{
        delete_item::builders::DeleteItemFluentBuilder, put_item::builders::PutItemFluentBuilder,
        query::builders::QueryFluentBuilder,
    },
    primitives::Blob,
    types::AttributeValue::{self, B, N, S},
};
use jiff::{SignedDuration, Timestamp};
use offramp_model::{drain::stored::Unreadable, text::clip};

use crate::{
    Clock,
    aws::{AwsError, Fault, Request, unless},
};

pub(super) type Item = HashMap<String, AttributeValue>;

/// What a listing could be made sense of, and why the rest could not.
#[derive(Debug)]
pub struct Readable<T> {
    pub items: Vec<T>,
    pub failures: Vec<String>,
}

#[derive(Clone, Copy)]
pub(super) struct Items<'a> {
    client: &'a Client,
    name: &'a str,
    clock: &'a Clock,
}

impl<'a> Items<'a> {
    pub(super) fn new(client: &'a Client, name: &'a str, clock: &'a Clock) -> Self {
        Self { client, name, clock }
    }

    pub(super) fn now(&self) -> Timestamp {
        self.clock.now()
    }

    fn request(&self, action: &'static str, attempt: &str) -> Request<'static> {
        Request::new(action, format!("{attempt} in the table {}", self.name))
    }

    pub(super) fn put(&self, pk: &str, sk: &str) -> PutItemFluentBuilder {
        self.client.put_item().table_name(self.name).item("pk", S(pk.into())).item("sk", S(sk.into()))
    }

    /// DynamoDB deletes the item some time after `life`.
    pub(super) fn put_for(&self, pk: &str, sk: &str, life: SignedDuration) -> PutItemFluentBuilder {
        self.put(pk, sk).item("expires", N((self.now() + life).as_second().to_string()))
    }

    pub(super) fn put_body(
        &self,
        pk: &str,
        sk: &str,
        (format, body): (u32, Vec<u8>),
        life: SignedDuration,
    ) -> PutItemFluentBuilder {
        self.put_for(pk, sk, life).item("format", N(format.to_string())).item("body", B(Blob::new(body)))
    }

    /// Says whether its condition held.
    pub(super) async fn write(&self, put: PutItemFluentBuilder, attempt: &str) -> Result<bool, AwsError> {
        Ok(self.replace(put, attempt).await?.is_some())
    }

    /// `None` if its condition did not hold. Otherwise, as much of the earlier item as `put` asks for.
    pub(super) async fn replace(
        &self,
        put: PutItemFluentBuilder,
        attempt: &str,
    ) -> Result<Option<Item>, AwsError> {
        let sent = self.request("dynamodb:PutItem", attempt).send(|| put.clone().send()).await;
        Ok(unless(Fault::Conflict, sent)?.map(|it| it.attributes.unwrap_or_default()))
    }

    pub(super) fn deletion(&self, pk: &str, sk: &str) -> DeleteItemFluentBuilder {
        self.client.delete_item().table_name(self.name).key("pk", S(pk.into())).key("sk", S(sk.into()))
    }

    /// Does nothing if its condition does not hold.
    pub(super) async fn delete(
        &self,
        deletion: DeleteItemFluentBuilder,
        attempt: &str,
    ) -> Result<(), AwsError> {
        let sent = self.request("dynamodb:DeleteItem", attempt).send(|| deletion.clone().send()).await;
        unless(Fault::Conflict, sent).map(drop)
    }

    pub(super) async fn get(&self, pk: &str, sk: &str, attempt: &str) -> Result<Option<Item>, AwsError> {
        let call = self.client.get_item().table_name(self.name).consistent_read(true);
        let call = call.key("pk", S(pk.into())).key("sk", S(sk.into()));
        Ok(self.request("dynamodb:GetItem", attempt).send(|| call.clone().send()).await?.item)
    }

    /// By `sk`, the last first.
    pub(super) async fn query(
        &self,
        pk: &str,
        limit: Option<i32>,
        attempt: &str,
    ) -> Result<Vec<Item>, AwsError> {
        self.pages(self.partition(pk).set_limit(limit), attempt).await
    }

    /// The same for those whose `sk` starts so.
    pub(super) async fn query_prefix(
        &self,
        pk: &str,
        prefix: &str,
        attempt: &str,
    ) -> Result<Vec<Item>, AwsError> {
        let call = (self.partition(pk).key_condition_expression("pk = :pk AND begins_with(sk, :prefix)"))
            .expression_attribute_values(":prefix", S(prefix.into()));
        self.pages(call, attempt).await
    }

    fn partition(&self, pk: &str) -> QueryFluentBuilder {
        (self.client.query().table_name(self.name).consistent_read(true).scan_index_forward(false))
            .key_condition_expression("pk = :pk")
            .expression_attribute_values(":pk", S(pk.into()))
    }

    async fn pages(&self, call: QueryFluentBuilder, attempt: &str) -> Result<Vec<Item>, AwsError> {
        let limit = *call.get_limit();
        let request = self.request("dynamodb:Query", attempt);
        request
            .pages_by(
                |start| call.clone().set_exclusive_start_key(start).send(),
                |page| page.last_evaluated_key.clone().filter(|_| limit.is_none() || page.items().is_empty()),
                |page| page.items.unwrap_or_default(),
            )
            .await
    }

    /// Keeps only what `keep` makes of each item, so that memory need not follow the table's size.
    pub(super) async fn scan<T>(
        &self,
        attempt: &str,
        keep: impl Fn(&Item) -> Option<T>,
    ) -> Result<Vec<T>, AwsError> {
        let request = self.request("dynamodb:Scan", attempt);
        let send = |start| self.client.scan().table_name(self.name).set_exclusive_start_key(start).send();
        request
            .pages_by(
                send,
                |page| page.last_evaluated_key.clone(),
                |page| page.items().iter().filter_map(&keep).collect(),
            )
            .await
    }

    /// A whole partition. `what` is one of its items, such as "notice".
    pub(super) async fn read_all<T>(
        &self,
        what: &str,
        open: impl Fn(&Item) -> Result<T, Unreadable>,
    ) -> Result<Readable<T>, AwsError> {
        let mut all = Readable { items: Vec::new(), failures: Vec::new() };
        for item in self.query(what, None, &format!("read the {what}s")).await? {
            match open(&item) {
                Ok(it) => all.items.push(it),
                Err(why) => all.failures.push(clip(&format!(
                    "cannot read the {what} {} in the table {}: {why}",
                    text(&item, "sk"),
                    self.name
                ))),
            }
        }
        Ok(all)
    }
}

pub(super) fn millis(time: Timestamp) -> AttributeValue {
    N(time.as_millisecond().to_string())
}

pub(super) fn time(item: &Item, name: &str) -> Option<Timestamp> {
    Timestamp::from_millisecond(number(item, name).ok()?).ok()
}

pub(super) fn text<'a>(item: &'a Item, name: &str) -> &'a str {
    item.get(name).and_then(|value| value.as_s().ok()).map_or("", String::as_str)
}

pub(super) fn number<T: FromStr>(item: &Item, name: &str) -> Result<T, Unreadable> {
    let number = item.get(name).and_then(|value| value.as_n().ok()?.parse().ok());
    number.ok_or_else(|| Unreadable::Damaged(format!("it has no {name}")))
}

pub(super) fn open<T>(item: &Item, decode: fn(u32, &[u8]) -> Result<T, Unreadable>) -> Result<T, Unreadable> {
    let body = item.get("body").and_then(|body| body.as_b().ok());
    decode(number(item, "format")?, body.map_or(&[], Blob::as_ref))
}
