//! What protects each node: our hook, the gate, or nothing.
//!
//! Wherever a `gate` is an `Option<Caps>`, it is `None` unless the gate really holds evictions.

use std::collections::BTreeSet;

use jiff::SignedDuration;
use offramp_model::{
    caps::Caps,
    drain::Balancer,
    ec2,
    finding::Finding,
    ids::InstanceId,
    node::{Node, Pod, Sign},
    scaling::{Group, HOOK_TAG},
    seconds,
    settings::Settings,
};

use super::INSTALL;

const KARPENTER_LABEL: &str = "karpenter.sh/nodepool";
const COMPUTE_TYPE_LABEL: &str = "eks.amazonaws.com/compute-type";
/// EKS puts it on every managed node group, whether or not Cluster Autoscaler runs.
const AUTOSCALER_TAG: &str = "k8s.io/cluster-autoscaler/enabled";
/// For drain to find a node's load balancers, and for a tool that drains to try again.
const SLACK: SignedDuration = seconds(60);
const MOST_NAMED: usize = 5;

/// `hooked` are the instances of Auto Scaling groups that have our hook.
pub fn nodes(nodes: &[Node], hooked: &BTreeSet<InstanceId>, gate: Option<Caps>) -> Vec<Finding> {
    let (mut findings, mut elsewhere, mut auto_mode) = (Vec::new(), Vec::new(), Vec::new());
    for node in nodes {
        let is_auto = node.labels.get(COMPUTE_TYPE_LABEL).is_some_and(|it| it == "auto");
        match (super::node(node, hooked), node.labels.contains_key(KARPENTER_LABEL), gate) {
            _ if node.instance.is_none() => elsewhere.push(node.name.as_str()),
            (None, ..) => {}
            (Some(_), _, Some(_)) if is_auto => auto_mode.push(node.name.as_str()),
            (Some(_), true, Some(_)) => {}
            (Some(finding), true, None) => findings.push(Finding {
                detail: "Karpenter ends it with no lifecycle hook, and the gate holds nothing, so it leaves undrained".into(),
                fix: "turn the gate on, with GateMode=act and DrainMode=act; or give its pods a preStop delay".into(),
                ..finding
            }),
            (Some(finding), false, _) => findings.push(finding),
        }
    }
    let delay = "give their pods a preStop delay";
    findings.extend(left_out(
        &elsewhere,
        "Nodes that are no EC2 instance, which Offramp does not drain",
        delay,
    ));
    findings.extend(left_out(&auto_mode, "EKS Auto Mode's Nodes, for which the gate is unconfirmed", delay));
    findings
}

/// `hooked` have our hook. `others` are in the VPC, and neither have it nor are meant to.
pub fn groups(hooked: &[&Group], others: &[&str], gate: Option<Caps>, settings: &Settings) -> Vec<Finding> {
    let tag = format!("tag one {HOOK_TAG}={}, then {INSTALL}", settings.hook);
    let ecs = Vec::from_iter(hooked.iter().filter(|it| ec2::is_of_ecs(&it.tags)).map(|it| it.name.as_str()));
    let unprotected = (hooked.is_empty() && gate.is_none()).then(|| {
        let detail = format!(
            "nothing is protected: no Auto Scaling group has the hook {}, and the gate holds nothing",
            settings.hook
        );
        let fix = format!(
            "{INSTALL}, or deploy with GateMode=act; for a stack that only sweeps, pass --ignore unprotected"
        );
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
    let (named, rest) = names.split_at(names.len().min(MOST_NAMED));
    let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    let subject = format!("{}{more}", named.join(", "));
    (!names.is_empty()).then(|| Finding::not_checked(&subject, format!("doctor did not look at {what}"), fix))
}

/// What shows that Cluster Autoscaler removes this cluster's nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Autoscaler {
    Absent,
    /// It may run outside the cluster, or not at all.
    Tagged,
    Running,
}

impl Autoscaler {
    pub fn by_tags(groups: &[&Group]) -> Self {
        if groups.iter().any(|it| it.tags.contains_key(AUTOSCALER_TAG)) { Self::Tagged } else { Self::Absent }
    }

    pub fn by_pod(pod: &Pod) -> Self {
        if pod.id.name.contains("cluster-autoscaler") { Self::Running } else { Self::Absent }
    }
}

/// How long a node needs to leave the load balancer, if some hold of the gate's would end first.
pub fn wait_past_a_cap(
    balancer: &Balancer,
    delay: u32,
    caps: Caps,
    settings: &Settings,
) -> Option<SignedDuration> {
    let wait = if balancer.settles { seconds(delay).max(settings.nlb_settle) } else { seconds(delay) };
    (wait >= caps.of(Sign::Autoscaler)).then_some(wait)
}

/// For a load balancer that the cluster's nodes are in. `tied`: a node's targets may be the only way to its pods.
/// Any other pod is still reached through the other nodes, and our hook waits for the node itself.
pub fn cap(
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
    use offramp_model::drain::TargetType;

    use super::*;

    fn settings() -> Settings {
        Settings::read(|_| None).unwrap()
    }

    fn checks(findings: &[Finding]) -> String {
        Vec::from_iter(findings.iter().map(|it| format!("{:?} {}", it.severity, it.check))).join(", ")
    }

    #[test]
    fn the_gate_covers_karpenters_nodes_and_no_other() {
        let (karpenter, acts) = ((KARPENTER_LABEL, "default"), Some(settings().gate_caps()));
        for (labels, gate, expected) in [
            (&[karpenter][..], acts, ""),
            (&[karpenter], None, "Problem node-uncovered"),
            (&[], acts, "Problem node-uncovered"),
            (&[karpenter, (COMPUTE_TYPE_LABEL, "auto")], acts, "Note not-checked"),
        ] {
            let labels = labels.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect();
            let node = Node { instance: "i-00000001".parse().ok(), labels, ..Node::default() };
            assert_eq!(checks(&nodes(&[node], &BTreeSet::new(), gate)), expected);
        }
        assert_eq!(checks(&nodes(&[Node::default()], &BTreeSet::new(), acts)), "Note not-checked");
    }

    #[test]
    fn a_cap_is_named_only_where_it_would_cut_a_wait_that_matters() {
        use Autoscaler::*;
        let (settings, caps) = (settings(), settings().gate_caps());
        for (delay, settles, tied, autoscaler, expected) in [
            (300, false, true, Running, "Problem autoscaler-cap"),
            (5, true, true, Running, "Problem autoscaler-cap"),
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
            let found = wait_past_a_cap(&balancer, delay, caps, &settings)
                .map(|wait| cap(&balancer, wait, tied, autoscaler, caps));
            assert_eq!(checks(&found.unwrap_or_default()), expected, "{delay} {tied} {autoscaler:?}");
        }
    }
}
