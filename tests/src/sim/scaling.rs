//! Auto Scaling, with its lifecycle hooks.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{
    Request, STACK, World,
    wire::{Answer, each, maybe, node, page, refuse, text},
};

const TERMINATING: &str = "autoscaling:EC2_INSTANCE_TERMINATING";

#[derive(Debug, Clone, Default)]
pub struct Group {
    pub name: String,
    pub tags: BTreeMap<String, String>,
    pub hooks: BTreeMap<String, Hook>,
    /// Scaling in returns an instance to the warm pool.
    pub reuses_instances: bool,
    /// The service that alone may change the group.
    pub operator: Option<&'static str>,
    /// The ARNs of the target groups that it registers and drains its instances in.
    pub attached: Vec<String>,
    /// Its sizes are all 0, as when it is being deleted.
    pub is_closed: bool,
}

impl Group {
    fn matches(&self, filter: &str, values: &[&str]) -> bool {
        self.tags.iter().any(|(key, value)| match filter {
            "tag-key" => values.contains(&key.as_str()),
            "tag-value" => values.contains(&value.as_str()),
            _ => filter.strip_prefix("tag:") == Some(key) && values.contains(&value.as_str()),
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hook {
    pub on_terminate: bool,
    pub heartbeat_seconds: i64,
    pub abandons: bool,
}

impl Hook {
    pub const SOUND: Self = Self { on_terminate: true, heartbeat_seconds: 300, abandons: false };

    fn global_seconds(&self) -> i64 {
        (self.heartbeat_seconds * 100).min(48 * 3600)
    }
}

/// An instance held by one hook.
#[derive(Debug, Clone)]
pub(super) struct Wait {
    pub instance: String,
    group: String,
    name: String,
    hook: Hook,
    token: String,
    began: Timestamp,
    heartbeat: Timestamp,
}

/// How a wait ended.
#[derive(Debug, Clone)]
pub struct Release {
    pub instance: String,
    pub hook: String,
    pub at: Timestamp,
    pub seconds: f64,
    /// By a call, and not by a timeout or the hook's deletion.
    pub completed: bool,
    pub still_serving: Vec<String>,
}

impl World {
    /// With our hook on it.
    pub fn add_group(&mut self, name: &str) -> &mut Group {
        let group =
            Group { name: name.into(), hooks: [(STACK.into(), Hook::SOUND)].into(), ..Group::default() };
        self.groups.entry(name.into()).or_insert(group)
    }

    pub fn workers(&mut self) -> &mut Group {
        self.groups.get_mut("workers").expect("the first group")
    }

    /// Gives the event of each hook that now holds the instance.
    pub fn scale_in(&mut self, instance: &str) -> Vec<Value> {
        let group = self.instance(instance).group.clone().expect("it is in a group").0;
        let Group { hooks, reuses_instances, .. } = self.groups[&group].clone();
        self.set_lifecycle(
            instance,
            if reuses_instances { "Warmed:Pending:Wait" } else { "Terminating:Wait" },
        );
        let mut events = Vec::new();
        for (name, hook) in hooks.into_iter().filter(|(_, hook)| hook.on_terminate) {
            let token =
                format!("00000000-0000-4000-8000-{:012x}", self.waits.len() + self.releases.len() + 1);
            let detail = json!({
                "LifecycleActionToken": token,
                "AutoScalingGroupName": group,
                "LifecycleHookName": name,
                "EC2InstanceId": instance,
                "LifecycleTransition": TERMINATING,
            });
            events.push(self.emit("aws.autoscaling", "EC2 Instance-terminate Lifecycle Action", detail));
            let (instance, group) = (instance.to_owned(), group.clone());
            self.waits.push(Wait {
                instance,
                group,
                name,
                hook,
                token,
                began: self.now,
                heartbeat: self.now,
            });
        }
        self.proceed_if_free(instance);
        events
    }

    pub fn return_from_warm_pool(&mut self, instance: &str) {
        self.set_lifecycle(instance, "InService");
        self.instance(instance).state = "running";
    }

    pub fn is_held(&self, instance: &str) -> bool {
        self.waits.iter().any(|wait| wait.instance == instance && wait.name == STACK)
    }

    fn set_lifecycle(&mut self, instance: &str, state: &'static str) {
        self.note_change();
        self.instance(instance).group.iter_mut().for_each(|(_, lifecycle)| *lifecycle = state);
    }

    fn proceed_if_free(&mut self, instance: &str) {
        match self.instances[instance].group {
            _ if self.waits.iter().any(|wait| wait.instance == instance) => {}
            Some((_, "Warmed:Pending:Wait")) => {
                self.set_lifecycle(instance, "Warmed:Stopped");
                self.set_state(instance, "stopped");
            }
            _ => {
                self.set_lifecycle(instance, "Terminating:Proceed");
                self.terminate(instance);
            }
        }
    }

    fn release(&mut self, completed: bool, ends: impl FnMut(&mut Wait) -> bool) {
        for Wait { instance, name, began, .. } in self.waits.extract_if(.., ends).collect::<Vec<_>>() {
            let (at, still_serving) = (self.now, self.still_serving(&instance));
            self.proceed_if_free(&instance);
            let seconds = at.duration_since(began).as_secs_f64();
            self.releases.push(Release { instance, hook: name, at, seconds, completed, still_serving });
        }
    }

    /// As an operator's own call would.
    pub fn complete_by_hand(&mut self, instance: &str) {
        self.release(false, |wait| wait.instance == instance);
    }

    pub(super) fn time_out_hooks(&mut self) {
        let now = self.now;
        let past = |since: Timestamp, seconds| now >= since + SignedDuration::from_secs(seconds);
        self.release(false, |it| {
            past(it.heartbeat, it.hook.heartbeat_seconds) || past(it.began, it.hook.global_seconds())
        });
    }

    pub(super) fn scaling(&mut self, request: &Request) -> Answer {
        match request.operation.as_str() {
            "DescribeAutoScalingInstances" => return self.describe_members(request),
            "CreateOrUpdateTags" => return self.tag_group(request),
            "DescribeAutoScalingGroups" => return self.describe_groups(request),
            _ => {}
        }
        let group = request.need("AutoScalingGroupName")?;
        let Some(Group { hooks, operator, .. }) = self.groups.get_mut(group) else {
            return refuse("ValidationError", format!("Group {group} not found"));
        };
        if request.operation == "DescribeLifecycleHooks" {
            return Ok(each("LifecycleHooks", "member", hooks.iter().map(|(name, it)| hook(name, it))));
        }
        if let Some(operator) = operator {
            return refuse("AccessDenied", format!("only {operator} may change {group}"));
        }
        let name = request.need("LifecycleHookName")?;
        if name != STACK {
            self.complaints.push(format!("{} touched the hook {name}", request.action));
        }
        let named = |wait: &Wait| {
            (wait.group == group && wait.name == name)
                && request.get("InstanceId").is_none_or(|instance| instance == wait.instance)
                && request.get("LifecycleActionToken").is_none_or(|token| token == wait.token)
        };
        match (request.operation.as_str(), self.waits.iter_mut().find(|wait| named(wait))) {
            ("PutLifecycleHook", _) => {
                let hook = Hook {
                    on_terminate: request.need("LifecycleTransition")? == TERMINATING,
                    heartbeat_seconds: request.page_size("HeartbeatTimeout", 30..=7200)?.unwrap_or(3600)
                        as i64,
                    abandons: request.get("DefaultResult") != Some("CONTINUE"),
                };
                hooks.insert(name.into(), hook);
            }
            ("DeleteLifecycleHook", _) => {
                hooks.remove(name);
                self.release(false, |wait| named(wait));
            }
            ("RecordLifecycleActionHeartbeat", Some(wait)) => wait.heartbeat = self.now,
            ("CompleteLifecycleAction", Some(_)) => {
                if request.need("LifecycleActionResult")? != "CONTINUE" {
                    self.complaints.push("a hook was abandoned".into());
                }
                self.release(true, |wait| named(wait));
            }
            ("RecordLifecycleActionHeartbeat" | "CompleteLifecycleAction", None) => {
                return refuse("ValidationError", "No active Lifecycle Action found");
            }
            _ => return request.unknown(),
        }
        Ok(String::new())
    }

    fn tag_group(&mut self, request: &Request) -> Answer {
        let field = |name: &str| request.need(&format!("Tags.member.1.{name}"));
        field("PropagateAtLaunch")?;
        let Some(group) = self.groups.get_mut(field("ResourceId")?) else {
            return refuse("ValidationError", "AutoScalingGroup name not found");
        };
        if field("ResourceType")? != "auto-scaling-group" {
            return refuse("ValidationError", "the only supported ResourceType is auto-scaling-group");
        }
        if let Some(operator) = group.operator {
            return refuse("AccessDenied", format!("only {operator} may change {}", group.name));
        }
        group.tags.insert(field("Key")?.into(), field("Value")?.into());
        Ok(String::new())
    }

    fn describe_members(&self, request: &Request) -> Answer {
        let (ids, size) =
            (request.list("InstanceIds.member", ""), request.page_size("MaxRecords", 1..=50)?.unwrap_or(50));
        if ids.len() > 50 {
            return refuse("ValidationError", "at most 50 instances");
        }
        let asked =
            |it: &super::Instance| it.group.is_some() && (ids.is_empty() || ids.contains(&it.id.as_str()));
        let (found, token) = page(&self.instances, request.get("NextToken"), size, asked);
        let items = found.into_iter().filter_map(|it| {
            let (group, state) = it.group.as_ref()?;
            Some(
                text("InstanceId", &it.id)
                    + &text("AutoScalingGroupName", group)
                    + &text("LifecycleState", state),
            )
        });
        Ok(each("AutoScalingInstances", "member", items) + &maybe("NextToken", token))
    }

    fn describe_groups(&self, request: &Request) -> Answer {
        let (names, size) = (
            request.list("AutoScalingGroupNames.member", ""),
            request.page_size("MaxRecords", 1..=100)?.unwrap_or(50),
        );
        let values = |index: usize| request.list(&format!("Filters.member.{index}.Values.member"), "");
        let filters =
            Vec::from_iter(request.list("Filters.member", ".Name").into_iter().zip((1..).map(values)));
        let (found, token) = page(&self.groups, request.get("NextToken"), size, |it| {
            (names.is_empty() || names.contains(&it.name.as_str()))
                && filters.iter().all(|(name, values)| it.matches(name, values))
        });
        let items = found.into_iter().map(|group| {
            // A warm pool's instances are not listed with the group's.
            let members = self.instances.values().filter_map(|it| {
                let (name, state) = it.group.as_ref()?;
                (*name == group.name && !state.starts_with("Warmed:"))
                    .then(|| text("InstanceId", &it.id) + &text("LifecycleState", state))
            });
            text("AutoScalingGroupName", &group.name)
                + &text("MaxSize", if group.is_closed { 0 } else { 1000 })
                + &text("VPCZoneIdentifier", Vec::from_iter(self.subnets.keys().cloned()).join(","))
                + &each(
                    "Tags",
                    "member",
                    group.tags.iter().map(|(key, value)| text("Key", key) + &text("Value", value)),
                )
                + &each("Instances", "member", members)
                + &each("TargetGroupARNs", "member", group.attached.iter().cloned())
                + &group.operator.map(|it| node("Operator", text("Principal", it))).unwrap_or_default()
        });
        Ok(each("AutoScalingGroups", "member", items) + &maybe("NextToken", token))
    }
}

fn hook(name: &str, it: &Hook) -> String {
    [
        text("LifecycleHookName", name),
        text(
            "LifecycleTransition",
            if it.on_terminate { TERMINATING } else { "autoscaling:EC2_INSTANCE_LAUNCHING" },
        ),
        text("HeartbeatTimeout", it.heartbeat_seconds),
        text("GlobalTimeout", it.global_seconds()),
        text("DefaultResult", if it.abandons { "ABANDON" } else { "CONTINUE" }),
    ]
    .concat()
}
