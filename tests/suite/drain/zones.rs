//! Load balancers that do not cross zones.

use offramp_model::drain::Outcome;
use offramp_tests::sim::{Kind, ZONES};

use super::{drains_clean, scene::assert_ended, two_nodes};
use crate::assert_has;

#[tokio::test(start_paused = true)]
async fn a_zones_only_target_is_at_risk_unless_the_target_group_or_its_load_balancer_crosses_zones() {
    for (kind, own, balancers, at_risk) in [
        (Kind::Nlb, None, false, true),
        (Kind::Nlb, None, true, false),
        (Kind::Nlb, Some(true), false, false),
        (Kind::Alb, Some(false), true, true),
        (Kind::Alb, None, true, false),
        (Kind::Classic, None, false, true),
    ] {
        let (stack, node, _) = two_nodes();
        let other = stack.world().launch_in(ZONES[1]);
        {
            let mut world = stack.world();
            let group = world.add_balancer("web", kind, 5).with(&[&node, &other]);
            (group.cross_zone, group.balancer_cross_zone) = (own, balancers);
            world.scale_in(&node);
        }
        let (_, record) = stack.departed(&node).await;
        if at_risk {
            assert_ended(&stack, &node, Outcome::Interrupted, "traffic_at_risk");
            assert_has(&record.warnings, ZONES[0]);
        } else {
            assert_ended(&stack, &node, Outcome::Clean, "finished");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn zones_cost_no_load_balancer_call_unless_the_node_is_its_zones_last_target() {
    for (zone, calls) in [(ZONES[0], 0), (ZONES[1], 1)] {
        let (stack, node, _) = two_nodes();
        let [near, far] = [zone, ZONES[2]].map(|zone| stack.world().launch_in(zone));
        stack.world().add_balancer("web", Kind::Nlb, 5).with(&[&node, &near, &far]).balancer_cross_zone =
            true;
        drains_clean(&stack, &node).await;
        assert_eq!(stack.world().count("DescribeLoadBalancerAttributes"), calls, "{zone}");
    }
}
