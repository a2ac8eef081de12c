//! What protects each node: our hook, the gate, or nothing.
//!
//! Wherever a `gate` is an `Option<Caps>`, it is `None` unless the gate really holds evictions.

use std::collections::BTreeSet;

use jiff::SignedDuration;
use offramp_model::{
    caps::Caps,
    drain::{Balancer, TargetType},
    ec2,
    finding::{Finding, some_of},
    ids::InstanceId,
    node::{Node, Pod, Sign},
    protection::{Autoscaler, Estate, Tool},
    routes::Entry,
    scaling::{Group, HOOK_TAG},
    seconds,
    settings::Settings,
};

use super::INSTALL;

/// EKS puts it on every managed node group, whether or not Cluster Autoscaler runs.
const AUTOSCALER_TAG: &str = "k8s.io/cluster-autoscaler/enabled";
/// For drain to find a node's load balancers, and for a tool that drains to try again.
const SLACK: SignedDuration = seconds(60);

/// For the Nodes that nothing holds. `told` are the instances that have our hook, or a finding that they lack it.
/// Karpenter's and EKS Auto Mode's need no hook: their workloads say whether they need the gate.
pub fn nodes(nodes: &[Node], told: &BTreeSet<&InstanceId>) -> Vec<Finding> {
    let (mut uncovered, mut elsewhere) = (Vec::new(), Vec::new());
    for node in nodes.iter().filter(|node| Tool::owning(node).is_none()) {
        match &node.instance {
            None => elsewhere.push(node.name.as_str()),
            Some(instance) if !told.contains(instance) => uncovered.push(node.name.as_str()),
            Some(_) => {}
        }
    }
    let mut findings = Vec::new();
    if !uncovered.is_empty() {
        let detail = "no hook of ours holds these nodes, so they leave undrained".to_owned();
        let fix =
            format!("if they are in an Auto Scaling group, {INSTALL}; if not, drain each before it ends");
        findings.push(Finding::problem("node-uncovered", some_of(&uncovered), detail, fix));
    }
    let what = "Nodes that are no EC2 instance, which Offramp does not drain";
    findings.extend(left_out(&elsewhere, what, "give their pods a preStop delay"));
    findings
}

/// `hooked` have our hook. `others` are in the VPC, and neither have it nor are meant to.
pub fn groups(
    hooked: &[&Group],
    others: &[&str],
    nodes: &[Node],
    gate: Option<Caps>,
    settings: &Settings,
) -> Vec<Finding> {
    let needs_no_hook = nodes.iter().any(|node| Tool::owning(node).is_some());
    let tag = format!("tag one {HOOK_TAG}={}, then {INSTALL}", settings.hook);
    let ecs = Vec::from_iter(hooked.iter().filter(|it| ec2::is_of_ecs(&it.tags)).map(|it| it.name.as_str()));
    let unprotected = (hooked.is_empty() && gate.is_none() && !needs_no_hook).then(|| {
        let detail = format!(
            "nothing is protected: no Auto Scaling group has the hook {}, and the gate holds nothing",
            settings.hook
        );
        let fix = format!("{INSTALL}; for a stack that only sweeps, pass --ignore unprotected");
        match settings.table() {
            Ok(stack) => Finding::problem("unprotected", stack, detail, fix),
            Err(_) => Finding::not_checked(
                "the gate",
                format!("no Auto Scaling group has the hook {}, and no stack was named", settings.hook),
                "pass --stack",
            ),
        }
    });
    let notes = [
        left_out(others, "Auto Scaling groups with no hook of ours, whose instances leave undrained", &tag),
        left_out(
            &ecs,
            "the tasks of ECS's Auto Scaling groups, which are ECS's to move",
            "turn on managed draining in their capacity providers",
        ),
    ];
    notes.into_iter().chain([unprotected]).flatten().collect()
}

fn left_out(names: &[&str], what: &str, fix: &str) -> Option<Finding> {
    let detail = format!("doctor did not look at {what}");
    (!names.is_empty()).then(|| Finding::not_checked(&some_of(names), detail, fix))
}

pub fn by_tags(groups: &[&Group]) -> Autoscaler {
    let is_tagged = groups.iter().any(|group| group.tags.contains_key(AUTOSCALER_TAG));
    if is_tagged { Autoscaler::Tagged } else { Autoscaler::Absent }
}

pub fn is_autoscaler(pod: &Pod) -> bool {
    pod.id.name.contains("cluster-autoscaler")
}

/// The load balancers that the cluster's nodes take longer to leave than the gate holds them.
pub fn caps(estate: &Estate<'_>) -> Vec<Finding> {
    let Some(caps) = estate.guards.gate else { return Vec::new() };
    let ours = BTreeSet::from_iter(estate.nodes.iter().filter_map(|node| node.instance.as_ref()));
    let forwarding = estate.services.all().iter().filter(|service| service.forwards);
    let forwarded = BTreeSet::from_iter(forwarding.flat_map(|service| &service.node_ports));
    let mut findings = Vec::new();
    for reading in estate.balancers.iter().filter(|reading| reading.balancer.targets == TargetType::Instance)
    {
        let mut entries = Vec::new();
        for sighting in &reading.targets {
            if sighting.instance.as_ref().is_some_and(|instance| ours.contains(instance)) {
                entries.extend(Entry::of(&sighting.target, &reading.balancer.ports));
            }
        }
        if !entries.is_empty() {
            let tied = entries.iter().filter_map(|entry| entry.port).any(|port| !forwarded.contains(&port));
            findings.extend(cap(
                &reading.balancer,
                reading.wait(estate.settings),
                tied,
                estate.autoscaler,
                caps,
            ));
        }
    }
    findings
}

/// For a load balancer that the cluster's nodes are in. `tied`: a node's targets may be the only way to its pods.
/// Any other pod is still reached through the other nodes, and our hook waits for the node itself.
fn cap(
    balancer: &Balancer,
    wait: SignedDuration,
    tied: bool,
    autoscaler: Autoscaler,
    caps: Caps,
) -> Vec<Finding> {
    let [any, autoscalers] = [Sign::Cordon, Sign::Autoscaler].map(|it| caps.of(it).as_secs());
    let (hold, wait, mut findings) = ((wait + SLACK).as_secs(), wait.as_secs(), Vec::new());
    if wait >= any {
        let detail = format!("leaving it takes {wait} s, and the gate lets any node go after {any} s");
        let fix = format!("lower its delay, or raise GateMaxHoldSeconds to {hold}");
        findings.push(Finding::problem("gate-cap", &balancer.id, detail, fix));
    }
    if wait >= autoscalers && tied && autoscaler != Autoscaler::Absent {
        let is_sure = autoscaler == Autoscaler::Running;
        let detail = format!(
            "{}leaving it takes {wait} s, and the gate holds Cluster Autoscaler for {autoscalers} s, so the pods \
             behind it are evicted while they have traffic",
            if is_sure { "" } else { "if Cluster Autoscaler runs here: " }
        );
        let fix = format!(
            "raise GateAutoscalerHoldSeconds to {hold}, and Cluster Autoscaler's --max-pod-eviction-time to {}s; \
             or lower its delay",
            hold + SLACK.as_secs()
        );
        let finding = Finding::problem("autoscaler-cap", &balancer.id, detail, fix);
        findings.push(if is_sure { finding } else { finding.note() });
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings() -> Settings {
        Settings::read(|_| None).unwrap()
    }

    fn checks(findings: &[Finding]) -> String {
        Vec::from_iter(findings.iter().map(|it| format!("{:?} {}", it.severity, it.check))).join(", ")
    }

    #[test]
    fn nodes_that_nothing_holds_share_one_finding_and_karpenters_have_none() {
        let node = |label: &str| Node {
            instance: "i-00000001".parse().ok(),
            labels: [(label.into(), "default".into())].into(),
            ..Node::default()
        };
        let found = |all: &[Node]| checks(&nodes(all, &BTreeSet::new()));
        assert_eq!(found(&vec![node("team"); 500]), "Problem node-uncovered");
        assert_eq!(found(&[node("karpenter.sh/nodepool")]), "");
        assert_eq!(found(&[Node::default()]), "Note not-checked");
    }

    #[test]
    fn a_cap_is_named_only_where_it_would_cut_a_wait_that_matters() {
        use Autoscaler::*;
        let caps = settings().gate_caps();
        for (wait, settles, tied, autoscaler, expected) in [
            (300, false, true, Running, "Problem autoscaler-cap"),
            (120, true, true, Running, "Problem autoscaler-cap"),
            (300, false, true, Tagged, "Note autoscaler-cap"),
            (300, false, true, Absent, ""),
            (300, false, false, Running, ""),
            (60, false, true, Running, ""),
            (600, false, false, Absent, "Problem gate-cap"),
        ] {
            let balancer = Balancer {
                id: "web".to_owned().into(),
                targets: TargetType::Instance,
                settles,
                ports: Vec::new(),
                attached: true,
                in_other_vpc: false,
            };
            let found = cap(&balancer, seconds(wait), tied, autoscaler, caps);
            assert_eq!(checks(&found), expected, "{wait} {tied} {autoscaler:?}");
        }
    }
}
