//! The checks on a pod that is an `ip` target: it must serve on until its traffic has moved, and should not count
//! as Ready before its target does.

use jiff::SignedDuration;
use offramp_model::{
    finding::Finding,
    node::{Pod, PodState},
    stop_delay::{ANNOTATION, StopDelay, StopDelays},
    text::clip,
};
use serde_json::json;

use super::Workload;

/// The minor versions of Kubernetes from which a native `sleep`, and a MutatingAdmissionPolicy, are on.
const NATIVE_SLEEP: u32 = 30;
const POLICIES: u32 = 36;
/// The most that the policy takes from a namespace's label.
const LONGEST_BY_POLICY: u32 = 3600;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct IpTarget {
    pub group: String,
    pub port: u16,
    /// The stop delay that its kind of load balancer needs.
    pub needs: SignedDuration,
}

/// What these checks ask of a pod's spec.
#[derive(Debug, Clone, Default)]
pub struct PodSpec {
    pub containers: Vec<String>,
    pub stop_delays: StopDelays,
    /// The load balancer controller's.
    pub has_readiness_gate: bool,
    pub always_restarts: bool,
}

/// `targets` are the pod's. `minor` is the cluster's version, as in 1.`minor`, if it could be read.
pub fn ip_target(
    pod: &Pod,
    spec: &PodSpec,
    workload: &Workload,
    targets: &[IpTarget],
    minor: Option<u32>,
) -> Vec<Finding> {
    let (mut findings, delay) = (Vec::new(), |it: &IpTarget| spec.stop_delays.on(it.port));
    let Some(first) = targets.first().filter(|_| pod.state == PodState::Live) else { return findings };
    let short = targets.iter().filter_map(|it| match delay(it) {
        StopDelay::Known(has) if has < it.needs => Some((it, has)),
        _ => None,
    });
    if let Some((target, has)) = short.max_by_key(|(it, _)| it.needs) {
        let (group, has, needs) = (clip(&target.group), has.as_secs(), target.needs.as_secs());
        let detail = format!(
            "it is an ip target of {group}, and its preStop delay is {has} s where {needs} s are needed, so it stops while traffic still comes"
        );
        findings.push(Finding::problem(
            "no-prestop-delay",
            &pod.id,
            detail,
            fix(pod, spec, workload, target, minor),
        ));
    } else if let Some(target) =
        targets.iter().find(|it| delay(it) == StopDelay::Unknown && it.needs.is_positive())
    {
        let (group, needs) = (clip(&target.group), target.needs.as_secs());
        let detail =
            format!("it is an ip target of {group}, and its preStop does not show how long it serves on");
        let fix = format!("if that is {needs} s or more, say how long in the pod's annotation {ANNOTATION}");
        findings.push(Finding::problem("unknown-prestop-delay", &pod.id, detail, fix).note());
    }
    if !spec.has_readiness_gate {
        let detail = format!(
            "it is an ip target of {} with no readiness gate, so a PodDisruptionBudget or a rollout counts its replacement before that gets traffic",
            clip(&first.group)
        );
        let fix = format!(
            "run `kubectl label namespace {} elbv2.k8s.aws/pod-readiness-gate-inject=enabled`, and restart its pods",
            pod.id.namespace
        );
        findings.push(Finding::problem("no-readiness-gate", &pod.id, detail, fix).note());
    }
    findings
}

fn fix(pod: &Pod, spec: &PodSpec, workload: &Workload, target: &IpTarget, minor: Option<u32>) -> String {
    let needs = u32::try_from(target.needs.as_secs()).unwrap_or(u32::MAX);
    let serving = || spec.stop_delays.passed(Some(target.port)).map(|(container, _)| container);
    let names = Vec::from_iter(serving().map(|it| it.name.clone()));
    let by_hand = format!(
        "give the container {} a preStop that sleeps for {needs} s first, and the pod a grace period longer than that",
        names.join(" and ")
    );
    // Neither the policy nor a patch may replace a hook that someone wrote.
    if serving().any(|it| it.pre_stop.is_some() || it.sidecar) {
        return by_hand;
    }
    if minor >= Some(POLICIES) && spec.always_restarts && needs <= LONGEST_BY_POLICY {
        return format!(
            "run `offramp manifests --stop-delay-policy | kubectl apply -f -` and `kubectl label --overwrite namespace {} offramp/stop-delay={needs}`, and restart its pods",
            pod.id.namespace
        );
    }
    let hook = match minor {
        Some(..NATIVE_SLEEP) => json!({"exec": {"command": ["sleep", needs.to_string()]}}),
        _ => json!({"sleep": {"seconds": needs}}),
    };
    workload.pre_stop_patch(pod, &names, &hook, needs).unwrap_or(by_hand)
}

#[cfg(test)]
mod tests {
    use offramp_model::{
        node::PodId,
        seconds,
        stop_delay::{self, ContainerSpec, Hook},
    };

    use super::*;

    /// The checks and fixes for a Deployment's pod whose container `app` serves the port, beside a `proxy`.
    fn found(app: Option<Hook<'static>>, needs: u32, minor: Option<u32>, gated: bool) -> String {
        let container =
            |name, ports, pre_stop| ContainerSpec { name, ports, pre_stop, ..ContainerSpec::default() };
        let containers =
            vec![container("app", vec![(80, "")], app), container("proxy", vec![], Some(Hook::Sleep(30)))];
        let stop_delays =
            StopDelays::of(&stop_delay::PodSpec { containers, annotations: vec![], grace: seconds(30) });
        let spec =
            PodSpec { stop_delays, has_readiness_gate: gated, always_restarts: true, ..PodSpec::default() };
        let id = PodId { namespace: "shop".into(), ..PodId::default() };
        let pod = Pod { id, grace_seconds: 30, ..Pod::default() };
        let targets = [0, needs].map(|it| IpTarget { group: "web".into(), port: 80, needs: seconds(it) });
        let findings =
            ip_target(&pod, &spec, &Workload::of(&pod, Some(("Deployment", "web"))), &targets, minor);
        findings.iter().map(|it| format!("{:?} {}: {}\n", it.severity, it.check, it.fix)).collect()
    }

    #[test]
    fn names_a_delay_that_is_too_short_with_the_fix_for_the_clusters_version() {
        let sleep = |count| Some(Hook::Sleep(count));
        for (app, needs, minor, expected) in [
            (None, 15, Some(36), "Problem no-prestop-delay: run `offramp manifests --stop-delay-policy"),
            (None, 120, Some(40), "namespace shop offramp/stop-delay=120`"),
            (None, 15, Some(35), r#"{"sleep":{"seconds":15}}"#),
            (None, 120, None, r#""terminationGracePeriodSeconds":150"#),
            (None, 15, Some(29), r#"{"exec":{"command":["sleep","15"]}}"#),
            (sleep(1), 15, Some(36), "Problem no-prestop-delay: give the container app a preStop"),
            (Some(Hook::Exec(vec!["/bin/true"])), 15, Some(34), "give the container app a preStop"),
            (sleep(120), 120, Some(34), "a grace period longer"),
            (Some(Hook::Other), 15, Some(34), "Note unknown-prestop-delay"),
        ] {
            let found = found(app, needs, minor, true);
            assert!(
                found.contains(expected) && found.lines().count() == 1 && !found.contains("proxy"),
                "{found}"
            );
        }
        assert_eq!(found(sleep(15), 15, None, true), "");
    }

    #[test]
    fn notes_a_missing_readiness_gate() {
        assert!(
            found(None, 0, None, false)
                .starts_with("Note no-readiness-gate: run `kubectl label namespace shop ")
        );
    }
}
