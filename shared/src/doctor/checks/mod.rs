//! The checks of `offramp doctor` that judge a set-up, each with its fix.

pub mod cover;
mod grace;

pub use grace::LongGraces;
use jiff::SignedDuration;
use offramp_model::{
    ec2,
    finding::Finding,
    protection::Reading,
    scaling::{Group, HOOK_TAG, Hook, MAX_DRAIN_TAG, SHORTEST_SAFE_TIMEOUT},
    seconds,
    settings::{Settings, whole_number},
    setup::WrongSetUp,
};

/// The name of every check.
pub const CHECKS: &[&str] = &[
    "iam",
    "network",
    "table",
    "cluster-access",
    "rbac",
    "wrong-vpc",
    "wrong-cluster",
    "hook-missing",
    "hook-short",
    "hook-abandons",
    "bad-deadline-tag",
    "group-operated",
    "node-uncovered",
    "unprotected",
    "gate-cap",
    "autoscaler-cap",
    Finding::NOT_CHECKED,
    "delay-above-deadline",
    "classic-draining-off",
    "no-prestop-delay",
    "unknown-prestop-delay",
    "lone-replica",
    "alone-in-zone",
    "surge-rights",
    "budget-never-allows",
    "never-evicted",
    "needs-gate",
    "unmanaged-target-group",
    "no-readiness-gate",
    "long-grace",
];
/// How many findings of one check are shown. The rest are counted.
const MOST_EXAMPLES: usize = 10;
/// These have one finding for each right, so their number does not grow with the account.
const ALWAYS_WHOLE: [&str; 3] = ["iam", "network", "rbac"];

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

/// In place of [`group`], for one that should have our hook but that only `operator` may change.
pub fn operated_group(group: &Group, operator: &str) -> Finding {
    let detail =
        format!("{operator} operates it and lets nobody else add a hook, so its instances leave undrained");
    Finding::problem("group-operated", &group.name, detail, "give its pods a preStop delay").note()
}

/// For a group that has our hook: its pods are evicted only if its cluster is the one that we were given.
pub fn group_cluster(group: &Group, settings: &Settings) -> Option<Finding> {
    let (tagged, ours) = (ec2::clusters(&group.tags).next()?, settings.cluster.as_deref());
    if ec2::clusters(&group.tags).any(|cluster| Some(cluster) == ours) {
        return None;
    }
    let detail = format!(
        "it has our hook and is tagged for the cluster {tagged}, but ClusterName is {}, so its pods would not be evicted",
        ours.unwrap_or("not set")
    );
    let fix = format!(
        "set ClusterName (OFFRAMP_CLUSTER_NAME, --cluster) to {tagged}, or take our hook off the group"
    );
    let finding = Finding::problem("wrong-cluster", &group.name, detail, fix);
    // Leaving Kubernetes out can be a choice.
    Some(if ours.is_some() { finding } else { finding.note() })
}

pub fn wrong_vpc(subject: &str, wrong: &WrongSetUp) -> Finding {
    let fix =
        "set VpcId (OFFRAMP_VPC_ID, --vpc) to the nodes' VPC; nodes in a second VPC need a second stack";
    Finding::problem("wrong-vpc", subject, wrong.to_string(), fix)
}

/// Sorts the findings by cause, and keeps the first few of each with a count of them all.
pub fn condense(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.sort_by_key(|it| (it.severity, it.check));
    let mut condensed = Vec::new();
    for alike in findings.chunk_by(|a, b| (a.severity, a.check) == (b.severity, b.check)) {
        // A count takes a line too.
        if alike.len() <= MOST_EXAMPLES + 1 || ALWAYS_WHOLE.contains(&alike[0].check) {
            condensed.extend_from_slice(alike);
        } else {
            condensed.extend(examples(alike, format!("{} in all have this finding", alike.len())));
        }
    }
    condensed
}

/// The first few, and then `total` in place of any others.
fn examples(alike: &[Finding], total: String) -> impl Iterator<Item = Finding> {
    let rest = alike.get(MOST_EXAMPLES).map(|next| Finding {
        subject: format!("and {} more", alike.len() - MOST_EXAMPLES),
        detail: total,
        fix: "mend those above, and run this again for the next".into(),
        ..next.clone()
    });
    alike.iter().take(MOST_EXAMPLES).cloned().chain(rest)
}

pub fn deadline(group: &Group, settings: &Settings) -> SignedDuration {
    group.tags.get(MAX_DRAIN_TAG).and_then(|tag| whole_number(tag, 1)).map_or(settings.max_drain, seconds)
}

pub fn shortest_deadline(groups: &[&Group], settings: &Settings) -> SignedDuration {
    groups.iter().map(|group| deadline(group, settings)).min().unwrap_or(settings.max_drain)
}

/// `deadline` is the shortest that any of its instances would get.
pub fn balancer(reading: &Reading, deadline: SignedDuration, settings: &Settings) -> Option<Finding> {
    let id = &reading.balancer.id;
    if reading.cuts_requests() {
        let detail = "connection draining is off, so deregistering cuts the requests in flight".to_owned();
        let fix = "turn it on; for a Service, set the annotation \
                   service.beta.kubernetes.io/aws-load-balancer-connection-draining-enabled: \"true\"";
        return Some(Finding::problem("classic-draining-off", id, detail, fix));
    }
    let wait = reading.wait(settings);
    let detail =
        format!("leaving it takes {} s, and the deadline is {} s", wait.as_secs(), deadline.as_secs());
    let fix = format!("lower its delay, or raise MaxDrainSeconds or the group's {MAX_DRAIN_TAG} tag");
    (wait >= deadline).then(|| Finding::problem("delay-above-deadline", id, detail, fix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_findings_of_one_cause_become_examples_and_a_count_but_every_right_is_named() {
        let many = |check| (0..5000).map(move |index| Finding::problem(check, index, String::new(), ""));
        let condensed = condense(many("node-uncovered").chain(many("iam").take(30)).collect());
        assert_eq!(condensed.len(), 30 + MOST_EXAMPLES + 1);
        assert_eq!(condensed.last().unwrap().subject, "and 4990 more");
    }
}
