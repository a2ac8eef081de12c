//! The payloads that the functions take. `events/` has a sample of each.

use aws_lambda_events::eventbridge::EventBridgeEvent;
use jiff::Timestamp;
use offramp_model::{drain::HookAction, ec2::InstanceState, ids::InstanceId, text::clip};
use serde_json::Value;

#[derive(Debug, thiserror::Error)]
#[error("cannot use this payload: {0}")]
pub struct BadPayload(String);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    Terminating {
        instance: InstanceId,
        hook: String,
        action: HookAction,
    },
    Launching,
    SpotWarning {
        instance: InstanceId,
        time: Option<Timestamp>,
    },
    /// The state in the event is left out: only EC2's present answer counts.
    StateChange {
        instance: InstanceId,
    },
    Scheduled,
    Doctor,
}

impl Event {
    pub fn parse(payload: Value) -> Result<Self, BadPayload> {
        let Some(fields) = payload.as_object() else {
            return Err(BadPayload("expected a JSON object with source, detail-type and detail".into()));
        };
        // AWS writes the other payloads. This one is typed by people.
        let spells = |word: &str, typed: &str| typed.trim().eq_ignore_ascii_case(word);
        match fields.iter().find_map(|(name, value)| spells("action", name).then_some(value)) {
            Some(Value::String(action)) if spells("doctor", action) => return Ok(Self::Doctor),
            Some(action) => {
                return Err(BadPayload::new(format!("allowed: the action \"doctor\", not {action}")));
            }
            None => {}
        }
        let event: EventBridgeEvent<Value> = serde_json::from_value(payload)
            .map_err(|error| BadPayload::new(format!("it is not an EventBridge event: {error}")))?;
        let detail = Detail(&event.detail);
        match (event.source.as_str(), event.detail_type.as_str()) {
            ("aws.autoscaling", "EC2 Instance-terminate Lifecycle Action") => Ok(Self::Terminating {
                instance: detail.instance("EC2InstanceId")?,
                hook: detail.text("LifecycleHookName")?,
                action: HookAction {
                    group: detail.text("AutoScalingGroupName")?,
                    token: Some(detail.text("LifecycleActionToken")?),
                },
            }),
            ("aws.autoscaling", "EC2 Instance-launch Lifecycle Action") => Ok(Self::Launching),
            (
                "aws.ec2",
                "EC2 Spot Instance Interruption Warning"
                | "EC2 Capacity Reservation Instance Interruption Warning",
            ) => Ok(Self::SpotWarning {
                instance: detail.instance("instance-id")?,
                time: event.time.and_then(|time| Timestamp::from_millisecond(time.timestamp_millis()).ok()),
            }),
            ("aws.ec2", "EC2 Instance State-change Notification") => {
                Ok(Self::StateChange { instance: detail.instance("instance-id")? })
            }
            ("aws.events" | "aws.scheduler", "Scheduled Event") => Ok(Self::Scheduled),
            (source, kind) => {
                Err(BadPayload::new(format!("unknown detail-type {kind:?} from the source {source:?}")))
            }
        }
    }
}

/// For a job that runs on any other payload. One that looks meant for the doctor is refused, and is no order to run.
pub fn asks_for_the_doctor(payload: Value) -> Result<bool, BadPayload> {
    let mut names = payload.as_object().into_iter().flat_map(|fields| fields.keys());
    let looks_meant = names.any(|name| name.trim().eq_ignore_ascii_case("action"))
        || payload.to_string().to_lowercase().contains("doctor");
    match Event::parse(payload) {
        Ok(event) => Ok(event == Event::Doctor),
        Err(_) if looks_meant => {
            Err(BadPayload::expected(r#"{"action": "doctor"} for the doctor, or {} to run"#))
        }
        Err(_) => Ok(false),
    }
}

/// Whether a lifecycle action's instance goes to a warm pool or gets a new root volume, and so is not terminated.
pub fn keeps_instance(payload: &Value) -> bool {
    payload["detail"]["Destination"] == "WarmPool" || payload["detail"]["Action"] == "ReplaceRootVolume"
}

/// Whether it is a batch from the table's stream.
pub fn is_from_the_table(payload: &Value) -> bool {
    payload["Records"][0]["eventSource"] == "aws:dynamodb"
}

/// The state that a state change tells of. It is a reason to look again, and never a proof.
pub fn state_told(payload: &Value) -> InstanceState {
    match payload["detail"]["state"].as_str() {
        Some("terminated") => InstanceState::Terminated,
        Some("shutting-down") => InstanceState::ShuttingDown,
        _ => InstanceState::Alive,
    }
}

impl BadPayload {
    /// For a message that quotes the payload.
    fn new(message: String) -> Self {
        Self(clip(&message))
    }

    pub fn expected(what: &str) -> Self {
        Self(format!("this function takes {what}"))
    }
}

struct Detail<'a>(&'a Value);

impl Detail<'_> {
    /// AWS would refuse any other name or token, by which time it would be stored.
    fn text(&self, field: &str) -> Result<String, BadPayload> {
        let is_name =
            |text: &str| (1..=255).contains(&text.chars().count()) && !text.contains(char::is_control);
        match self.0.get(field) {
            Some(Value::String(text)) if is_name(text) => Ok(text.clone()),
            None | Some(Value::Null) => Err(BadPayload(format!("detail.{field} is missing"))),
            Some(_) => {
                Err(BadPayload(format!("detail.{field} must be a string of 1 to 255 printable characters")))
            }
        }
    }

    fn instance(&self, field: &str) -> Result<InstanceId, BadPayload> {
        self.text(field)?.parse().map_err(|error| BadPayload(format!("detail.{field}: {error}")))
    }
}
