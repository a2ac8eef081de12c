//! The checks of `offramp doctor` that judge a set-up, each with its fix.

use std::collections::BTreeSet;

use jiff::SignedDuration;

use crate::{
    audit::Finding,
    drain::{Api, Balancer},
    ids::InstanceId,
    node::{Node, Pod},
    scaling::{Group, HOOK_TAG, Hook, MAX_DRAIN_TAG, SHORTEST_SAFE_TIMEOUT},
    seconds,
    settings::{Settings, whole_number},
};

const INSTALL: &str = "run `offramp hooks install`";

/// `hook` is the one with our name on a group that should have it, or has it.
pub fn group(group: &Group, hook: Option<Hook>, settings: &Settings) -> Vec<Finding> {
    let name = &settings.hook;
    let finding = |check, detail: String, fix: &str| Finding::problem(check, &group.name, detail, fix);
    let Some(hook) = hook else {
        let detail = format!("it has no hook named {name}, so its instances leave undrained");
        return vec![finding(
            "hook-missing",
            detail,
            &format!("{INSTALL}, or deploy with InstallHooks=true"),
        )];
    };
    if !hook.on_terminate {
        let detail = format!("its hook {name} is a launch hook");
        return vec![finding(
            "hook-missing",
            detail,
            &format!("give that hook another name, then {INSTALL}"),
        )];
    }
    let install = match group.wants_hook(settings) {
        true => INSTALL.to_owned(),
        false => format!("tag the group {HOOK_TAG}={name}, then {INSTALL}"),
    };
    let mut findings = Vec::new();
    if hook.is_short() {
        let (has, least) = (hook.heartbeat_seconds, SHORTEST_SAFE_TIMEOUT.as_secs());
        let detail =
            format!("its hook times out after {has} s; under {least} s it can lapse between invocations");
        findings.push(finding("hook-short", detail, &install));
    }
    if hook.abandons {
        let detail = "its hook's default result is ABANDON, which cancels other hooks".to_owned();
        findings.push(finding("hook-abandons", detail, &install));
    }
    if let Some(tag) = group.tags.get(MAX_DRAIN_TAG).filter(|tag| whole_number(tag, 1).is_none()) {
        let detail = format!("its tag {MAX_DRAIN_TAG} is {tag:?}, and is ignored");
        findings.push(finding("bad-deadline-tag", detail, "set it to a whole number of seconds from 1"));
    }
    findings
}

pub fn deadline(group: &Group, settings: &Settings) -> SignedDuration {
    group.tags.get(MAX_DRAIN_TAG).and_then(|tag| whole_number(tag, 1)).map_or(settings.max_drain, seconds)
}

/// `covered` are the instances of groups that have our hook.
pub fn node(node: &Node, covered: &BTreeSet<InstanceId>) -> Option<Finding> {
    let instance = node.instance.as_ref().filter(|instance| !covered.contains(instance))?;
    let detail = format!("no hook of ours holds {instance}, so it leaves undrained");
    let fix = format!("if it is in an Auto Scaling group, {INSTALL}; if not, give its pods a preStop delay");
    Some(Finding::problem("node-uncovered", &node.name, detail, fix))
}

/// `deadline` is the shortest that any of its instances would get.
pub fn balancer(
    balancer: &Balancer,
    delay: u32,
    deadline: SignedDuration,
    settings: &Settings,
) -> Option<Finding> {
    let id = &balancer.id;
    if id.api() == Api::Classic && delay == 0 {
        let detail = "connection draining is off, so deregistering cuts the requests in flight".to_owned();
        let fix = "turn it on; for a Service, set the annotation \
                   service.beta.kubernetes.io/aws-load-balancer-connection-draining-enabled: \"true\"";
        return Some(Finding::problem("classic-draining-off", id, detail, fix));
    }
    let wait = if balancer.settles { seconds(delay).max(settings.nlb_settle) } else { seconds(delay) };
    let detail =
        format!("leaving it takes {} s, and the deadline is {} s", wait.as_secs(), deadline.as_secs());
    let fix = format!("lower its delay, or raise MaxDrainSeconds or the group's {MAX_DRAIN_TAG} tag");
    (wait >= deadline).then(|| Finding::problem("delay-above-deadline", id, detail, fix))
}

/// For a pod that a load balancer sends traffic to.
pub fn balanced_pod(pod: &Pod) -> Option<Finding> {
    let detail =
        "it is load-balanced and has no preStop delay, so it stops while traffic still comes".to_owned();
    let fix = "add `lifecycle: {preStop: {sleep: {seconds: 20}}}`, and a grace period longer than that";
    (!pod.has_pre_stop).then(|| Finding::problem("no-prestop-delay", &pod.id, detail, fix))
}
