//! What happens to each workload's requests when one of its nodes leaves: the answer that `doctor` leads with.
//!
//! It applies [`routes`](crate::routes) to every node, and then asks who drains that node.

mod concern;
mod estate;
mod exit;
mod lone;
mod rules;
mod shortfall;
mod survey;
#[cfg(test)]
mod tests;
mod workload;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
};

use jiff::SignedDuration;
use serde::{Serialize, Serializer};

use self::{
    concern::{Concern, Safeguard, Scope},
    estate::Layout,
    lone::NoSurge,
    survey::{Row, Survey},
};
pub use self::{
    estate::{Estate, Guards, Reading},
    exit::{Autoscaler, Tool},
    lone::Asking,
    shortfall::{Mend, POLICIES, Shortfall},
    workload::{Replica, Workload},
};
use crate::{
    finding::{Finding, some_of},
    seconds,
    text::clip,
};

/// The checks whose findings say no more than the workloads' rows do.
pub const CHECKS: &[&str] = &[
    "no-prestop-delay",
    "unknown-prestop-delay",
    "lone-replica",
    "alone-in-zone",
    "budget-never-allows",
    "never-evicted",
    "needs-gate",
    "unmanaged-target-group",
];

/// From the worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    AtRisk,
    Unknown,
    Protected,
}

/// One ground for a verdict.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ground {
    pub why: String,
    /// The check that it fails, and the fix. `None` for what protects the workload.
    pub remedy: Option<(&'static str, String)>,
}

/// One workload that a load balancer leads to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Assessment {
    pub workload: Workload,
    pub balancers: Vec<String>,
    /// The Ingresses and HTTPRoutes that name its Services.
    pub referrers: Vec<String>,
    pub verdict: Verdict,
    pub grounds: Vec<Ground>,
    /// Only the gate can protect it, whether or not the gate is on.
    pub needs_gate: bool,
    /// Its serving pods all go with one node, and its namespace has only to ask for a surge.
    pub could_surge: bool,
    pub shortfall: Option<Shortfall>,
}

impl Serialize for Assessment {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let whys = Vec::from_iter(self.grounds.iter().map(|ground| ground.why.as_str()));
        let remedies = self.grounds.iter().filter_map(|ground| ground.remedy.as_ref());
        let fixes = Vec::from_iter(remedies.map(|(_, fix)| fix.as_str()));
        let row = serde_json::json!({
            "workload": self.workload.to_string(),
            "balancers": self.balancers,
            "verdict": self.verdict,
            "why": whys.join(". Also, "),
            "fix": if fixes.is_empty() { None } else { Some(fixes.join(". Also, ")) },
        });
        row.serialize(serializer)
    }
}

#[derive(Debug, Clone, Default)]
pub struct Protection {
    /// The worst first, and those with the same grounds together.
    pub workloads: Vec<Assessment>,
    /// One for each cause.
    pub findings: Vec<Finding>,
    /// A workload needs it, or Karpenter's nodes are targets for something that we cannot name.
    pub needs_gate: bool,
}

pub fn assess(estate: &Estate<'_>) -> Protection {
    let layout = Layout::of(estate);
    let survey = Survey::take(estate, &layout);
    let mut rows = Vec::from_iter(survey.rows);
    conclude(&mut rows, estate.is_whole);

    // Where a check has many findings, only the first are shown.
    rows.sort_by_key(|(_, row)| Reverse(row.pods));
    let mut findings = findings(&rows, &survey.of_nodes);
    findings.extend(left_out(&survey.unexplained, estate));
    findings.extend(lone::missing_rights(estate.asking));

    rows.sort_by(|(a, a_row), (b, b_row)| {
        (verdict(a_row), &a_row.concerns, &a_row.safeguards, a).cmp(&(
            verdict(b_row),
            &b_row.concerns,
            &b_row.safeguards,
            b,
        ))
    });
    let workloads = Vec::from_iter(rows.into_iter().map(|(workload, row)| assessment(workload, row)));
    let needs_gate = workloads.iter().any(|workload| workload.needs_gate)
        || survey.of_nodes.keys().any(Concern::is_for_the_gate);
    Protection { workloads, findings, needs_gate }
}

/// Adds the concerns that take all the rows to work out.
fn conclude(rows: &mut [(&Workload, Row<'_>)], is_whole: bool) {
    let mut by_namespace: HashMap<&str, SignedDuration> = HashMap::new();
    for (workload, row) in rows.iter() {
        let most = by_namespace.entry(&workload.namespace).or_default();
        *most = row.needs.max(*most);
    }
    for (workload, row) in rows {
        if let Some(shortfall) = &row.shortfall {
            row.concerns.insert(Concern::ShortDelay {
                is_target: shortfall.is_target,
                has: shortfall.has,
                needs: seconds(shortfall.needs_seconds),
                fix: shortfall.fix(workload, by_namespace[workload.namespace.as_str()]),
            });
        }
        if row.has_unknown_delay {
            row.concerns.insert(Concern::UnknownDelay { needs: row.needs });
        }
        if row.concerns.is_empty() && !is_whole {
            row.concerns.insert(Concern::PartlyRead);
        }
    }
}

fn verdict(row: &Row<'_>) -> Verdict {
    row.concerns.iter().map(Concern::verdict).min().unwrap_or(Verdict::Protected)
}

fn assessment(workload: &Workload, row: Row<'_>) -> Assessment {
    let of_concern =
        |concern: &Concern| Ground { why: concern.why(), remedy: Some((concern.check().0, concern.fix())) };
    let mut grounds = Vec::from_iter(row.concerns.iter().map(of_concern));
    if grounds.is_empty() {
        let whys = Vec::from_iter(row.safeguards.iter().map(|safeguard| safeguard.why()));
        grounds.push(Ground { why: whys.join(", and "), remedy: None });
    }
    Assessment {
        workload: workload.clone(),
        balancers: row.balancers.iter().map(|name| clip(name)).collect(),
        referrers: row.referrers.iter().map(|name| clip(name)).collect(),
        verdict: verdict(&row),
        grounds,
        needs_gate: row.concerns.iter().any(Concern::is_for_the_gate)
            || row
                .safeguards
                .iter()
                .any(|safeguard| matches!(safeguard, Safeguard::Gate(_) | Safeguard::Surge(Some(_)))),
        could_surge: row
            .concerns
            .iter()
            .any(|concern| matches!(concern.no_surge(), Some(NoSurge::NotAsked(_)))),
        shortfall: row.shortfall,
    }
}

fn findings(rows: &[(&Workload, Row<'_>)], of_nodes: &BTreeMap<Concern, BTreeSet<&str>>) -> Vec<Finding> {
    let (mut findings, mut shared) = (Vec::new(), BTreeMap::<&Concern, Vec<String>>::new());
    for (workload, row) in rows {
        for concern in &row.concerns {
            match concern.check().1 {
                Scope::Workload => findings.push(finding(concern, workload.to_string())),
                Scope::Shared => shared.entry(concern).or_default().push(workload.to_string()),
                Scope::Elsewhere => {}
            }
        }
        if let Some((balancer, is_auto_mode)) = row.ungated {
            findings.push(no_readiness_gate(workload, balancer.name(), is_auto_mode));
        }
    }
    for (concern, balancers) in of_nodes.iter().filter(|(concern, _)| concern.check().1 == Scope::Shared) {
        shared.entry(concern).or_insert_with(|| balancers.iter().map(|name| clip(name)).collect());
    }
    findings.extend(shared.into_iter().map(|(concern, names)| finding(concern, some_of(&names))));
    findings
}

fn finding(concern: &Concern, subject: String) -> Finding {
    let finding = Finding::problem(concern.check().0, subject, concern.why(), concern.fix());
    if concern.verdict() == Verdict::AtRisk { finding } else { finding.note() }
}

fn no_readiness_gate(workload: &Workload, balancer: &str, is_auto_mode: bool) -> Finding {
    let detail = format!(
        "it is an ip target of {} with no readiness gate, so a PodDisruptionBudget or a rollout counts its replacement before that gets traffic",
        clip(balancer)
    );
    let fix = format!(
        "run `kubectl label namespace {} {}/pod-readiness-gate-inject=enabled`, and restart its pods",
        workload.namespace,
        if is_auto_mode { "eks.amazonaws.com" } else { "elbv2.k8s.aws" }
    );
    Finding::problem("no-readiness-gate", workload, detail, fix).note()
}

/// Where there may be workloads that have no row.
fn left_out(unexplained: &BTreeSet<&str>, estate: &Estate<'_>) -> Vec<Finding> {
    let mut notes = Vec::new();
    if !unexplained.is_empty() {
        notes.push(Finding::not_checked(
            &some_of(&Vec::from_iter(unexplained.iter().map(|name| clip(name)))),
            "no Service or pod has the port that it sends to, so doctor cannot say what is behind it".into(),
            "if a pod on the host's network serves that port, declare the port in its container",
        ));
    }
    if estate.services.ingresses_unknown {
        notes.push(Finding::not_checked(
            "Ingresses and HTTPRoutes",
            "doctor may not list them, so it cannot say which workloads they lead to".into(),
            "allow `list` on ingresses and httproutes, as `offramp manifests` does for drain",
        ));
    }
    notes
}
