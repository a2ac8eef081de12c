//! One DynamoDB table with string keys, its conditions and its size limits.

use std::{cmp::Ordering, iter::Peekable, vec};

use serde_json::{Value, json};

use super::{
    Request, STACK, World,
    wire::{Answer, refuse},
};
use crate::template;

/// As it is on the wire: `{"pk": {"S": "..."}}`.
pub(super) type Item = Value;

const LARGEST_ITEM: usize = 400 * 1024;
const LARGEST_PAGE: usize = 1024 * 1024;

fn key(item: &Value) -> (String, String) {
    let part = |name: &str| item[name]["S"].as_str().unwrap_or_default().to_owned();
    (part("pk"), part("sk"))
}

fn size(item: &Item) -> usize {
    let value = |it: &Value| match it["B"].as_str() {
        Some(base64) => base64.len() / 4 * 3,
        None => it["S"].as_str().or(it["N"].as_str()).map_or(0, str::len),
    };
    item.as_object().into_iter().flatten().map(|(name, it)| name.len() + value(it)).sum()
}

impl World {
    pub(super) fn dynamodb(&mut self, request: &Request) -> Answer {
        let body = &request.json;
        if body["TableName"] != STACK || self.has_no_stack {
            return refuse("ResourceNotFoundException", "Requested resource not found");
        }
        let written = key(body.get("Item").unwrap_or(&body["Key"]));
        if let Some(expression) = body["ConditionExpression"].as_str()
            && !Condition::new(expression, body, self.table.get(&written)).any()
        {
            return refuse("ConditionalCheckFailedException", "The conditional request failed");
        }
        match request.operation.as_str() {
            "PutItem" => {
                self.largest_item = self.largest_item.max(size(&body["Item"]));
                if size(&body["Item"]) > LARGEST_ITEM {
                    return refuse("ValidationException", "Item size has exceeded the maximum allowed size");
                }
                let earlier = self.table.insert(written, body["Item"].clone());
                self.tell_stream(earlier.as_ref(), &body["Item"]);
                if let Some(earlier) = earlier.filter(|_| body["ReturnValues"] == "ALL_OLD") {
                    return Ok(json!({"Attributes": earlier}).to_string());
                }
            }
            "GetItem" => {
                return Ok(self
                    .table
                    .get(&written)
                    .map_or(json!({}), |item| json!({"Item": item}))
                    .to_string());
            }
            "DeleteItem" => _ = self.table.remove(&written),
            "Scan" => return Ok(page(self.table.values(), body)),
            "Query" if body["ScanIndexForward"] == false => {
                let value =
                    |name: &str| body["ExpressionAttributeValues"][name]["S"].as_str().unwrap_or_default();
                let (pk, prefix) = match body["KeyConditionExpression"].as_str() {
                    Some("pk = :pk") => (value(":pk"), ""),
                    Some("pk = :pk AND begins_with(sk, :prefix)") => (value(":pk"), value(":prefix")),
                    _ => return request.unknown(),
                };
                let keys =
                    (pk.to_owned(), prefix.to_owned())..(pk.to_owned(), format!("{prefix}{}", char::MAX));
                return Ok(page(self.table.range(keys).rev().map(|(_, item)| item), body));
            }
            _ => return request.unknown(),
        }
        Ok("{}".into())
    }

    /// A write that changes nothing makes no record. A deletion's has no new image for a filter to match.
    fn tell_stream(&self, earlier: Option<&Item>, item: &Item) {
        let Some(stream) = self.stream.as_ref().filter(|_| earlier != Some(item)) else { return };
        let keys = json!({"pk": item["pk"], "sk": item["sk"]});
        let record = json!({
            "eventSource": "aws:dynamodb", "eventName": if earlier.is_some() { "MODIFY" } else { "INSERT" },
            "dynamodb": {"ApproximateCreationDateTime": self.now.as_second(), "Keys": keys, "NewImage": item},
        });
        if template::wakes_drain(&record) {
            stream.send(record).ok();
        }
    }
}

fn page<'a>(items: impl Iterator<Item = &'a Item>, body: &Value) -> String {
    let start = body.get("ExclusiveStartKey").map(key);
    let onward = if body["ScanIndexForward"] == false { Ordering::Less } else { Ordering::Greater };
    let (mut found, mut bytes) = (Vec::new(), 0);
    for item in items.filter(|item| start.as_ref().is_none_or(|start| key(item).cmp(start) == onward)) {
        found.push(item);
        bytes += size(item);
        if bytes >= LARGEST_PAGE || body["Limit"] == found.len() {
            return json!({"Items": found, "LastEvaluatedKey": {"pk": item["pk"], "sk": item["sk"]}})
                .to_string();
        }
    }
    json!({"Items": found}).to_string()
}

/// A condition expression, evaluated as it is parsed.
struct Condition<'a> {
    words: Peekable<vec::IntoIter<String>>,
    body: &'a Value,
    item: Option<&'a Item>,
}

impl<'a> Condition<'a> {
    fn new(expression: &str, body: &'a Value, item: Option<&'a Item>) -> Self {
        let words: Vec<String> = expression
            .replace('(', " ( ")
            .replace(')', " ) ")
            .split_whitespace()
            .map(str::to_owned)
            .collect();
        Self { words: words.into_iter().peekable(), body, item }
    }

    fn any(&mut self) -> bool {
        let mut holds = self.all();
        while self.words.next_if_eq("OR").is_some() {
            holds |= self.all();
        }
        holds
    }

    fn all(&mut self) -> bool {
        let mut holds = self.term();
        while self.words.next_if_eq("AND").is_some() {
            holds &= self.term();
        }
        holds
    }

    fn term(&mut self) -> bool {
        if self.words.next_if_eq("(").is_some() {
            return (self.any(), self.word()).0;
        }
        if let Some(function) = self.words.next_if(|word| word.starts_with("attribute_")) {
            let (_, exists, _) = (self.word(), self.operand().is_some(), self.word());
            return exists == (function == "attribute_exists");
        }
        let (left, comparison, right) = (self.operand(), self.word(), self.operand());
        let number = |value: Option<&Value>| value?["N"].as_str()?.parse::<i128>().ok();
        match comparison.as_str() {
            "=" => left.is_some() && left == right,
            "<=" => number(left).zip(number(right)).is_some_and(|(left, right)| left <= right),
            "<" => number(left).zip(number(right)).is_some_and(|(left, right)| left < right),
            ">" => number(left).zip(number(right)).is_some_and(|(left, right)| left > right),
            ">=" => number(left).zip(number(right)).is_some_and(|(left, right)| left >= right),
            other => panic!("the comparison {other} is not simulated"),
        }
    }

    fn operand(&mut self) -> Option<&'a Value> {
        let word = self.word();
        match word.chars().next() {
            Some(':') => Some(self.body["ExpressionAttributeValues"].get(&word).expect("a defined value")),
            Some('#') => {
                self.item?.get(self.body["ExpressionAttributeNames"][&word].as_str().expect("a defined name"))
            }
            _ => self.item?.get(&word),
        }
    }

    fn word(&mut self) -> String {
        self.words.next().expect("a whole expression")
    }
}
