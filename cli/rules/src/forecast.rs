//! What the gate would do for a node, for `offramp plan`.

use offramp_model::{
    drain::Plan,
    node::Sign,
    settings::{Mode, Settings},
};

/// `None` with the gate off, or for an instance that is no Node.
pub fn forecast(plan: &Plan, mode: Option<Mode>, settings: &Settings) -> Option<String> {
    let (mode, _) = mode.zip(plan.node.as_ref())?;
    let [cap, autoscalers] = [Sign::Cordon, Sign::Autoscaler].map(|it| settings.gate_caps().of(it).as_secs());
    let last = plan.balancers.iter().find(|it| it.last_healthy);
    let does = match (last, plan.balancers.iter().map(|it| it.wait_seconds).max()) {
        _ if mode == Mode::Observe => "only observes, so it would hold nothing".to_owned(),
        // It is asked only about evictions.
        (_, Some(_)) if !plan.pods.iter().any(|it| it.action.starts_with("evict")) => {
            "could not make `kubectl drain` wait, as it has no pod to evict here; use `offramp drain`"
                .to_owned()
        }
        (Some(last), _) => {
            let name = &last.name;
            format!(
                "would let go at once, as this is the last healthy target of {name}, unless a replacement is on its way"
            )
        }
        (_, None) => "would let go once it has found the node in no load balancer".to_owned(),
        (_, Some(wait)) if wait >= cap => {
            format!("would let go after {cap} s (GateMaxHoldSeconds), before the {wait} s that traffic needs")
        }
        (_, Some(wait)) if wait >= autoscalers => format!(
            "would have it wait about {wait} s, but Cluster Autoscaler only {autoscalers} s (GateAutoscalerHoldSeconds)"
        ),
        (_, Some(wait)) => format!("would have it wait about {wait} s"),
    };
    Some(format!("If another tool drains this node, the gate {does}."))
}

#[cfg(test)]
mod tests {
    use offramp_model::{
        cases::{instance, settings},
        drain::{PlannedBalancer, PlannedPod, Stage},
    };

    use super::*;

    fn plan(balancers: &[(i64, bool)]) -> Plan {
        let planned = |&(wait_seconds, last_healthy): &(i64, bool)| PlannedBalancer {
            name: "web".into(),
            id: "web".into(),
            targets: Vec::new(),
            stage: Stage::Registered,
            wait_seconds,
            last_healthy,
        };
        Plan {
            instance: instance(1),
            node: Some("a".into()),
            balancers: balancers.iter().map(planned).collect(),
            pods: vec![PlannedPod {
                name: "web".into(),
                action: "evict",
                grace_seconds: 0,
                blocking_budgets: Vec::new(),
            }],
            estimated_seconds: 0,
            cautions: Vec::new(),
            pod_targets: Vec::new(),
            deadline_seconds: 0,
            warnings: Vec::new(),
            risks: Vec::new(),
            failures: Vec::new(),
        }
    }

    #[test]
    fn says_how_long_it_would_hold_and_which_setting_cuts_that_short() {
        for (balancers, mode, ending) in [
            (&[(5, false), (30, false)][..], Mode::Act, "wait about 30 s."),
            (
                &[(120, false)],
                Mode::Act,
                "about 120 s, but Cluster Autoscaler only 90 s (GateAutoscalerHoldSeconds).",
            ),
            (
                &[(600, false)],
                Mode::Act,
                "after 420 s (GateMaxHoldSeconds), before the 600 s that traffic needs.",
            ),
            (
                &[(600, false), (5, true)],
                Mode::Act,
                "last healthy target of web, unless a replacement is on its way.",
            ),
            (&[], Mode::Act, "in no load balancer."),
            (&[(5, true)], Mode::Observe, "would hold nothing."),
        ] {
            let line = forecast(&plan(balancers), Some(mode), &settings()).unwrap();
            assert!(line.ends_with(ending), "{line}");
        }
        let only_daemons = Plan { pods: Vec::new(), ..plan(&[(30, false)]) };
        assert!(
            forecast(&only_daemons, Some(Mode::Act), &settings()).unwrap().ends_with("use `offramp drain`.")
        );
        assert_eq!(forecast(&plan(&[]), None, &settings()), None);
        assert_eq!(forecast(&Plan { node: None, ..plan(&[]) }, Some(Mode::Act), &settings()), None);
    }
}
