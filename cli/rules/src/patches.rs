//! The Kustomize component of `doctor --patches`. It lists a component for each workload, in a folder of its own.
//!
//! Every value is written as JSON, which is YAML too, so that no name can be read as anything but text.

use std::collections::{BTreeSet, HashMap};

use offramp_model::{
    protection::{Assessment, Mend, Shortfall, Workload},
    stop_delay::Program,
};
use serde_json::{Value, json};

pub const FILE: &str = "kustomization.yaml";
const MARK: &str = "# Written by `offramp doctor --patches`.";
const KIND: &str = "apiVersion: kustomize.config.k8s.io/v1alpha1\nkind: Component";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Component {
    pub folder: String,
    pub text: String,
}

pub fn is_ours(text: &str) -> bool {
    text.starts_with(MARK)
}

pub fn index(folders: &BTreeSet<String>) -> String {
    let mut text = format!("{MARK}\n{KIND}\n");
    if folders.is_empty() {
        // Kustomize refuses a component that says nothing.
        text.push_str("resources: []\n");
    } else {
        text.push_str("components:\n");
        text.extend(folders.iter().map(|folder| format!("  - {}\n", json!(folder))));
    }
    text
}

/// Whether its stop delay is too short, and its patch, if it has one, does not mend all of that.
pub fn leaves_work(row: &Assessment) -> bool {
    let is_mended =
        |shortfall: &Shortfall| row.workload.can_be_patched() && shortfall.mends.iter().all(Mend::has_patch);
    row.shortfall.as_ref().is_some_and(|shortfall| !is_mended(shortfall))
}

pub fn components(workloads: &[Assessment]) -> Vec<Component> {
    let mut namesakes: HashMap<_, usize> = HashMap::new();
    for Assessment { workload, .. } in workloads {
        *namesakes.entry((&workload.kind, &workload.name)).or_default() += 1;
    }
    let mut components = Vec::new();
    for Assessment { workload, shortfall, .. } in workloads {
        if let Some(shortfall) = shortfall
            && workload.can_be_patched()
            && shortfall.mends.iter().any(Mend::has_patch)
        {
            components.push(component(
                workload,
                shortfall,
                namesakes[&(&workload.kind, &workload.name)] == 1,
            ));
        }
    }
    components
}

fn component(workload: &Workload, shortfall: &Shortfall, is_only_of_its_name: bool) -> Component {
    // A target's fields are regular expressions. A manifest that gets its namespace only later counts as `default`.
    let mut namespace = workload.namespace.clone();
    if is_only_of_its_name && namespace != "default" {
        namespace.push_str("|default");
    }
    let (kind, name) = (json!(workload.kind), json!(workload.name.replace('.', "[.]")));
    let target =
        format!("  - target: {{group: apps, kind: {kind}, namespace: {}, name: {name}}}\n", json!(namespace));
    let mut text = format!(
        "{MARK} It gives {workload} a stop delay of {} s.\n{KIND}\npatches:\n",
        shortfall.needs_seconds
    );
    for patch in [Some(sleeps_and_grace(workload, shortfall)), arguments(shortfall)].into_iter().flatten() {
        text.push_str(&target);
        text.push_str("    patch: |-\n");
        text.extend(patch.lines().map(|line| format!("      {line}\n")));
    }
    Component { folder: workload.to_string().replace('/', "_"), text }
}

/// A strategic merge, which finds each container by its name.
fn sleeps_and_grace(workload: &Workload, shortfall: &Shortfall) -> String {
    let seconds = shortfall.needs_seconds;
    let hook = if shortfall.by_command {
        json!({"exec": {"command": ["sleep", seconds.to_string()]}})
    } else {
        json!({"sleep": {"seconds": seconds}})
    };
    let mut containers = BTreeSet::new();
    for mend in &shortfall.mends {
        if let Mend::AddSleep { container } | Mend::LongerSleep { container } = mend {
            containers.insert(format!(
                "        - name: {}\n          lifecycle: {{preStop: {hook}}}\n",
                json!(container)
            ));
        }
    }
    let mut patch = format!(
        "apiVersion: apps/v1\nkind: {}\nmetadata: {{name: {}}}\nspec:\n  template:\n    spec:\n      \
         terminationGracePeriodSeconds: {}\n",
        json!(workload.kind),
        json!(workload.name),
        shortfall.grace_seconds
    );
    if !containers.is_empty() {
        patch.push_str("      containers:\n");
        patch.extend(containers);
    }
    patch
}

/// A JSON patch, since a merge would replace all of a container's arguments. The last of a flag wins.
fn arguments(shortfall: &Shortfall) -> Option<String> {
    let mut operations: Vec<Value> = Vec::new();
    for mend in &shortfall.mends {
        if let Mend::Setting { container, index, program: Program::IngressNginx } = mend {
            let path = format!("/spec/template/spec/containers/{index}");
            let argument = format!("--shutdown-grace-period={}", shortfall.needs_seconds);
            operations.push(json!({"op": "test", "path": format!("{path}/name"), "value": container}));
            operations.push(json!({"op": "add", "path": format!("{path}/args/-"), "value": argument}));
        }
    }
    (!operations.is_empty()).then(|| operations.iter().map(|operation| format!("- {operation}\n")).collect())
}

#[cfg(test)]
mod tests {
    use offramp_model::protection::Verdict;

    use super::*;

    fn row(namespace: &str, kind: &str, mends: &[Mend]) -> Assessment {
        let mut shortfall = Shortfall::default();
        (shortfall.needs_seconds, shortfall.mends) = (15, mends.iter().cloned().collect());
        Assessment {
            workload: Workload { namespace: namespace.into(), kind: Some(kind.into()), name: "web".into() },
            balancers: Vec::new(),
            referrers: Vec::new(),
            verdict: Verdict::AtRisk,
            grounds: Vec::new(),
            needs_gate: false,
            could_surge: false,
            shortfall: Some(shortfall),
        }
    }

    #[test]
    fn patches_only_what_kustomize_can_merge_and_says_what_is_left() {
        let (sleep, by_hand) =
            (Mend::AddSleep { container: "a".into() }, Mend::ByHand { container: "b".into() });
        for (kind, mends, is_patched, is_left) in [
            ("Deployment", vec![sleep.clone()], true, false),
            ("Deployment", vec![sleep.clone(), by_hand.clone()], true, true),
            ("Deployment", vec![by_hand], false, true),
            ("Rollout", vec![sleep], false, true),
        ] {
            let rows = [row("shop", kind, &mends)];
            assert_eq!(
                (!components(&rows).is_empty(), leaves_work(&rows[0])),
                (is_patched, is_left),
                "{mends:?}"
            );
        }
    }

    #[test]
    fn a_manifest_with_no_namespace_is_patched_only_if_it_can_be_no_other_workloads() {
        let rows = ["shop", "test"]
            .map(|namespace| row(namespace, "Deployment", &[Mend::AddSleep { container: "a".into() }]));
        assert!(components(&rows[..1])[0].text.contains(r#"namespace: "shop|default""#));
        assert!(components(&rows)[0].text.contains(r#"namespace: "shop","#));
    }
}
