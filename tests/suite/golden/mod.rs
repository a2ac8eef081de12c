//! What users see and what is stored, pinned as the files in `snapshots/`.
//!
//! A difference is a change to Offramp's interface. If it is meant, run the test with `INSTA_UPDATE=always` and
//! read the diff: a field may be added, and none may go or change its meaning.

mod command;
mod released;
mod stored;

use std::sync::LazyLock;

use base64::{Engine, engine::general_purpose::STANDARD};
use flate2::read::GzDecoder;
use regex_lite::Regex;
use serde_json::{Value, json};

/// The fields whose values depend on the clock, on chance or on the release.
const UNSTEADY: [&str; 6] = ["ends", "expires", "holder", "revision", "version", "writer"];

static TIME: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\d{4}-\d\d-\d\dT[\d:.]+Z").unwrap());

fn assert_golden(name: &str, mut value: Value) {
    scrub(&mut value);
    let pretty = serde_json::to_string_pretty(&value).unwrap();
    insta::with_settings!({prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(name, TIME.replace_all(&pretty, "<time>"));
    });
}

fn scrub(value: &mut Value) {
    match value {
        Value::Array(entries) => entries.iter_mut().for_each(scrub),
        Value::Object(fields) => {
            for (name, field) in fields {
                if UNSTEADY.contains(&name.as_str()) {
                    *field = json!(format!("<{name}>"));
                } else {
                    scrub(field);
                }
                // In real time, steps that run side by side end in either order.
                if let ("timeline", Value::Array(moments)) = (name.as_str(), field) {
                    moments.sort_by_key(|moment| moment["step"].to_string());
                }
            }
        }
        _ => {}
    }
}

/// A table item as plain JSON, with its body decoded.
fn opened(item: &Value) -> Value {
    let mut plain = json!({});
    for (name, attribute) in item.as_object().unwrap() {
        plain[name] = match (attribute["B"].as_str(), attribute["S"].as_str()) {
            (Some(body), _) => {
                let gzipped = STANDARD.decode(body).unwrap();
                serde_json::from_reader(GzDecoder::new(&gzipped[..])).unwrap()
            }
            (None, Some(text)) if name == "json" => serde_json::from_str(text).unwrap(),
            (None, Some(text)) => json!(text),
            (None, None) => serde_json::from_str(attribute["N"].as_str().unwrap()).unwrap(),
        };
    }
    plain
}
