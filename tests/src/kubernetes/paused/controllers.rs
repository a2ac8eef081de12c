//! Stand-ins for the load balancer controller.

use std::ops::Bound::{Excluded, Unbounded};

use super::ApiServer;
use crate::{sim::Sim, sleep};

/// The AWS Load Balancer Controller reconciles three groups at a time, and paces its own calls.
const GAP: f64 = 0.5;
/// How long it takes to notice that an `ip` group and its endpoints differ.
const RESYNC: f64 = 2.0;

/// Goes round the groups that it manages: a read and a deregistration for each that has a labelled Node.
pub(super) async fn exclude_nodes(server: ApiServer, sim: Sim) {
    let mut last = String::new();
    loop {
        sleep(GAP).await;
        let (state, mut world) = (server.state(), sim.world());
        let onward = world.balancers.range::<str, _>((Excluded(last.as_str()), Unbounded));
        let next = onward.chain(&world.balancers).find(|(_, balancer)| state.manages(balancer));
        let Some((name, _)) = next else { continue };
        last = name.clone();
        let mut leaving = state.excluded();
        leaving.retain(|node| world.balancer(&last).of(node).any(|it| it.deregistered.is_none()));
        if !leaving.is_empty()
            && world.rival_call("DescribeTargetHealth")
            && world.rival_call("DeregisterTargets")
        {
            let now = world.now;
            leaving.iter().for_each(|node| world.balancer(&last).deregister(node, now));
        }
    }
}

/// Registers each live pod, whatever its Node's labels, and deregisters each that was asked to stop.
pub(super) async fn follow_pods(server: ApiServer, sim: Sim, group: String, app: String) {
    loop {
        {
            let (state, mut world) = (server.state(), sim.world());
            let its = || state.pods().iter().filter(|pod| pod.app == app);
            for pod in its() {
                let (now, runs) = (world.now, world.instance(&pod.instance).state == "running");
                let Some(group) = world.balancers.get_mut(&group) else { return };
                if !its().any(|it| it.address == pod.address && it.is_live()) {
                    group.deregister(&pod.address, now);
                } else if runs {
                    group.register(&pod.address, 8080);
                }
            }
        }
        sleep(RESYNC).await;
    }
}
