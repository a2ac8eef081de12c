//! The terminations that CloudTrail remembers.

use jiff::Timestamp;
use offramp_model::text::clip;
use serde_json::Value;

use super::{Departure, Source};

const RECLAIM: &str = "BidEvictedEvent";
/// The names of the events that end an instance.
pub const TRAIL_EVENTS: [&str; 2] = ["TerminateInstances", RECLAIM];

/// The departures in one of CloudTrail's events. A refused call or a dry run has none, and Auto Scaling's
/// are left to its activities, which say in which VPC they were. `None` if the event cannot be read.
pub fn departures_in(event: &str) -> Option<Vec<Departure>> {
    let event: Value = serde_json::from_str(event).ok()?;
    let identity = &event["userIdentity"];
    if !event["errorCode"].is_null() || identity["invokedBy"] == "autoscaling.amazonaws.com" {
        return Some(Vec::new());
    }
    let (source, instances) = if event["eventName"] == RECLAIM {
        (Source::Spot, &event["serviceEventDetails"]["instanceIdSet"])
    } else {
        let names = ["/sessionContext/sessionIssuer/userName", "/userName", "/invokedBy", "/type"];
        let name = names.iter().find_map(|path| identity.pointer(path)?.as_str()).unwrap_or("unknown");
        (Source::Caller(clip(name)), &event["requestParameters"]["instancesSet"]["items"])
    };
    let at: Timestamp = event["eventTime"].as_str()?.parse().ok()?;
    let departure = |it: &Value| {
        let id = it.get("instanceId").unwrap_or(it).as_str()?;
        Some(Departure::new(source.clone(), id.parse().ok()?, at))
    };
    instances.as_array()?.iter().map(departure).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::cases::at, *};

    #[test]
    fn names_the_role_and_not_its_session_and_skips_what_ended_nothing() {
        let role =
            json!({"type": "AssumedRole", "sessionContext": {"sessionIssuer": {"userName": "karpenter"}}});
        let caller = |name: &str| Some(vec![Source::Caller(name.into())]);
        let reclaim = json!({"eventName": RECLAIM, "serviceEventDetails": {"instanceIdSet": ["i-0123abcd"]}});
        for (fields, expected) in [
            (json!({"userIdentity": role}), caller("karpenter")),
            (json!({"userIdentity": {"type": "IAMUser", "userName": "a\nb"}}), caller(r"a\nb")),
            (json!({"userIdentity": {"type": "Root"}}), caller("Root")),
            (reclaim, Some(vec![Source::Spot])),
            (json!({"userIdentity": {"invokedBy": "autoscaling.amazonaws.com"}}), Some(vec![])),
            (json!({"errorCode": "Client.DryRunOperation"}), Some(vec![])),
            (json!({"requestParameters": null}), None),
            (json!({"eventTime": 7}), None),
        ] {
            let instances = json!({"instancesSet": {"items": [{"instanceId": "i-0123abcd"}]}});
            let mut event = json!({"eventTime": at(3), "requestParameters": instances});
            event.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            let departure = |source| Departure::new(source, "i-0123abcd".parse().unwrap(), at(3));
            let expected = expected.map(|sources| Vec::from_iter(sources.into_iter().map(departure)));
            assert_eq!(departures_in(&event.to_string()), expected, "{fields}");
        }
    }
}
