//! Which drains were asked for?

use jiff::Timestamp;
use offramp_model::{
    drain::{BalancerId, State},
    observed::Observed,
};

use super::Summary;
use crate::times::Window;

/// By default, all of them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Filter {
    window: Window,
    balancer: Option<String>,
    states: Vec<State>,
}

impl Filter {
    pub fn admits_observed(&self, observed: &Observed) -> bool {
        let of_pods = observed.pods.iter().flat_map(|pod| &pod.target_groups);
        let mut names = observed.balancers.iter().map(|balancer| &balancer.name).chain(of_pods);
        let has = |wanted: &str| names.any(|name| name.eq_ignore_ascii_case(wanted));
        self.window().overlaps(observed.at, observed.at) && self.balancer().is_none_or(has)
    }

    /// `balancer` is a name or an ARN. With no `states`, any will do.
    pub fn new(window: Window, balancer: Option<&str>, states: Vec<State>) -> Self {
        let balancer = balancer.map(|text| BalancerId::from(text.trim().to_owned()).name().to_owned());
        Self { window, balancer, states }
    }

    pub fn window(&self) -> Window {
        self.window
    }

    pub fn balancer(&self) -> Option<&str> {
        self.balancer.as_deref()
    }

    /// A drain is in the window if it was under way at any moment of it.
    pub fn admits(&self, drain: &Summary, now: Timestamp) -> bool {
        let has = |wanted: &String| drain.balancers.iter().any(|name| name.eq_ignore_ascii_case(wanted));
        self.window.overlaps(drain.started, drain.last_active(now))
            && self.balancer.as_ref().is_none_or(has)
            && (self.states.is_empty() || self.states.contains(&drain.state))
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::drain::{ByHand, Membership, Reason, Record};

    use super::*;
    use crate::{cases::*, times::When};

    const WEB: &str = "arn:aws:elasticloadbalancing:us-east-1:1:targetgroup/web/73e2";

    fn admits(filter: &Filter, mut record: Record) -> bool {
        record.balancers.insert(WEB.to_owned().into(), Membership::new(false, None, at(0)));
        filter.admits(&Summary::new(record, &ByHand::default(), at(25)), at(25))
    }

    #[test]
    fn admits_a_drain_that_was_under_way_at_any_moment_of_the_window() {
        let window = Window::new(Some(When::At(at(10))), Some(When::At(at(20))), at(25)).unwrap();
        let filter = Filter::new(window, None, Vec::new());
        for (from, to, expected) in
            [(0, 9, false), (0, 10, true), (12, 13, true), (5, 24, true), (20, 22, true), (21, 22, false)]
        {
            assert_eq!(admits(&filter, ended(from, to, Reason::Finished)), expected, "{from} to {to}");
        }
        assert_eq!([0, -60].map(|from| admits(&filter, running(hook(), from))), [true, false]);
    }

    #[test]
    fn admits_by_load_balancer_and_outcome() {
        for (balancer, states, expected) in [
            (Some(" WEB"), &[][..], true),
            (Some(WEB), &["Forced", "gone"], true),
            (Some("we"), &[], false),
            (None, &["clean", "running"], false),
        ] {
            let filter = Filter::new(
                Window::default(),
                balancer,
                states.iter().map(|it| it.parse().unwrap()).collect(),
            );
            assert_eq!(admits(&filter, ended(0, 1, Reason::Deadline)), expected, "{filter:?}");
        }
    }

    #[test]
    fn admits_what_was_observed_by_its_time_and_its_load_balancers() {
        let observed: Observed = serde_json::from_value(serde_json::json!({"instance": "i-0123abcd", "trigger": "hook", "at": at(0), "balancers": [{"name": "web", "wait_seconds": 60, "last_healthy": false}], "pods": [], "estimated_seconds": 60, "warnings": [], "failures": []})).unwrap();
        for (since, balancer, expected) in [(0, Some("WEB"), true), (1, None, false), (0, Some("api"), false)]
        {
            let window = Window::new(Some(When::At(at(since))), None, at(60)).unwrap();
            assert_eq!(Filter::new(window, balancer, Vec::new()).admits_observed(&observed), expected);
        }
    }
}
