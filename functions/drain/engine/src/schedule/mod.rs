//! Who gets the next call that a rate limit allows.

mod balancers;
mod demand;
mod deregister;
mod lookups;
mod reads;

use offramp_model::{
    drain::{RateLimits, Step},
    rate::{Budget, Quota},
    settings::Settings,
};

pub(crate) use self::demand::Demand;
use crate::{action::Action, departure::Context, rules::reach::CONTROLLER_QUIET};

/// Of our share, while a controller is taking out the Nodes that we labelled. Its calls are made on our behalf,
/// and it makes about as many as we would.
const BESIDE_A_CONTROLLER_PERCENT: u32 = 56;

#[derive(Debug)]
pub(super) struct Schedule {
    beside_controller: Budget,
}

impl Schedule {
    pub(super) fn new(settings: &Settings) -> Self {
        let share = (settings.api_share_percent.saturating_mul(BESIDE_A_CONTROLLER_PERCENT) / 100).max(1);
        Self { beside_controller: Budget::new(Quota::ELB_CALLS, share) }
    }

    /// The shared calls to make for these departures, which come the most pressing first.
    pub(super) fn calls(
        &mut self,
        demands: &[Demand<'_>],
        limits: RateLimits,
        cx: &Context<'_>,
    ) -> Vec<Action> {
        if demands.is_empty() {
            return Vec::new();
        }
        let balancers = &cx.inventory.balancers;
        let mut calls = lookups::due(demands.iter().flat_map(|demand| demand.needs), cx);

        let acting = || demands.iter().filter(|demand| !demand.leaver.dry_run).map(Demand::record);
        if acting().any(|record| record.is_hold_only()) {
            calls.extend(undo_stale_labels(cx));
        }
        if acting().any(|record| record.reached(Step::Found)) {
            calls.extend(balancers.new_hints().map(Action::SaveHints));
        }

        let was_seen_lately =
            balancers.controller_seen().is_some_and(|seen| cx.now < seen + CONTROLLER_QUIET);
        let is_controller_at_work = was_seen_lately || demands.iter().any(Demand::awaits_controller);
        let slower = is_controller_at_work.then_some(&mut self.beside_controller);
        calls.extend(balancers::Round::new(limits, slower, cx).plan(demands));
        calls
    }
}

/// Labels whose cordon has gone would count against the half of the cluster that may be labelled.
fn undo_stale_labels(cx: &Context<'_>) -> Vec<Action> {
    let mut calls = Vec::new();
    for (instance, node) in cx.inventory.nodes.stale() {
        if !cx.inventory.balancers.leaving().contains_key(instance) {
            calls.push(Action::Unmark { instance: instance.clone(), node: node.clone() });
        }
    }
    calls
}

#[cfg(test)]
mod tests {
    use crate::{action::Action, world::World};

    fn fleet() -> World {
        let nodes = ["a", "b", "c", "d"];
        ["one", "two", "three"].iter().fold(World::new(&nodes), |it, name| it.target_group(name, 30, &nodes))
    }

    #[test]
    fn nodes_that_leave_together_share_each_read_and_each_deregistration() {
        let calls = |nodes: &[&str]| {
            let mut world = fleet();
            nodes.iter().for_each(|node| _ = world.scale_in(node));
            world.rest();
            [
                |it: &Action| matches!(it, Action::Read { .. }),
                |it: &Action| matches!(it, Action::Deregister { .. }),
            ]
            .map(|picks| world.count(picks))
        };
        assert_eq!([calls(&["a"]), calls(&["a", "b", "c"])], [[6, 3]; 2]);
    }

    #[test]
    fn a_controller_that_has_been_seen_at_work_is_given_time_after_each_label_and_no_more() {
        let mut world = World::web(300).pod("web", "c");
        world.kubectl_drain("a").wait(60);
        let mut world = world.with_group("web", |it| it.is_neglected = true);
        let calls = |world: &World| world.count(|it| matches!(it, Action::Deregister { .. }));
        assert_eq!([calls(world.scale_in("b").wait(25)), calls(world.wait(10))], [0, 1]);
    }

    #[test]
    fn a_spot_warning_is_searched_for_first_and_zones_cost_no_call_while_each_is_covered() {
        let mut world = fleet();
        world.scale_in("a").spot_warning("b").rest();
        let is_urgent =
            |it: &Action| matches!(it, Action::Read { urgency: offramp_model::rate::Urgency::Urgent, .. });
        assert!(
            world.count(is_urgent) >= 3 && world.count(|it| matches!(it, Action::ReadCrossing { .. })) == 0
        );
    }
}
