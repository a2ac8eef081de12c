//! The list of our marks, as the Node's annotation spells it.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Mark, Marks, Why};
use crate::{ids::InstanceId, node::Sign};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Annotation {
    format: u32,
    instance: Option<InstanceId>,
    why: StoredWhy,
    marks: BTreeSet<Mark>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    label_was: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sign: Option<Sign>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    evicting: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StoredWhy {
    Leaving,
    SpotUntil(Timestamp),
    Manual,
    Cordoned,
}

pub(super) fn read(text: &str) -> Option<Marks> {
    let stored: Annotation = serde_json::from_str(text).ok()?;
    if stored.format != FORMAT {
        return None;
    }
    let why = match stored.why {
        StoredWhy::Leaving => Why::Leaving,
        StoredWhy::SpotUntil(time) => Why::SpotUntil(time),
        StoredWhy::Manual if stored.evicting => Why::ManualEvicting,
        StoredWhy::Manual => Why::Manual,
        StoredWhy::Cordoned => stored.sign.map_or(Why::Cordoned, Why::Held),
    };
    Some(Marks { instance: stored.instance, why, marks: stored.marks, label_was: stored.label_was })
}

pub(super) fn write(marks: Marks) -> String {
    let why = match marks.why {
        Why::Leaving => StoredWhy::Leaving,
        Why::SpotUntil(time) => StoredWhy::SpotUntil(time),
        Why::Manual | Why::ManualEvicting => StoredWhy::Manual,
        Why::Cordoned | Why::Held(_) => StoredWhy::Cordoned,
    };
    let stored = Annotation {
        format: FORMAT,
        instance: marks.instance,
        why,
        marks: marks.marks,
        label_was: marks.label_was,
        sign: marks.why.sign(),
        evicting: marks.why == Why::ManualEvicting,
    };
    serde_json::json!(stored).to_string()
}
