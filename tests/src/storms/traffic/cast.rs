//! Those who act in a play: the tools that take the nodes away, their replacements, and the trouble.

use std::sync::Arc;

use fastrand::Rng;
use futures::future::join_all;

use super::ideal::{Ideal, Powers, Refused};
use crate::{
    gate::{Drainer, Gate, Party, ungated_client},
    kubernetes::{KARPENTERS_TAINT, has_taint},
    sleep,
    storms::{Leaver, Trouble, Way, stage::Stage},
};

/// The first leaver's time counts from here, so that every load balancer has been seen well.
pub(super) const START: f64 = 2.0;
const SPOT_NOTICE: f64 = 120.0;
const SLOW_CONTROLLERS_LAG: f64 = 8.0;
/// In each second of the faults, the chance that every invocation is killed.
const KILLS: f64 = 0.01;

/// Who looks after the requests.
#[derive(Debug, Clone, Copy)]
pub enum Player {
    Nobody,
    Offramp,
    Ideal(Powers),
}

enum Keeper {
    Nobody,
    Offramp(Option<Gate>),
    Ideal(Arc<Ideal>),
}

pub(super) struct Cast {
    stage: Arc<Stage>,
    keeper: Keeper,
}

impl Cast {
    pub(super) fn new(stage: &Arc<Stage>, player: Player) -> Self {
        let keeper = match player {
            Player::Nobody => {
                stage.stack.world().workers().hooks.clear();
                Keeper::Nobody
            }
            Player::Offramp => {
                stage.stack.route_events("drain");
                stage.start_schedule();
                Keeper::Offramp(stage.deploy_offramp())
            }
            Player::Ideal(powers) => {
                // It sends no heartbeats.
                for hook in stage.stack.world().workers().hooks.values_mut() {
                    hook.heartbeat_seconds = 7200;
                }
                Keeper::Ideal(Ideal::new(stage, powers))
            }
        };
        Self { stage: stage.clone(), keeper }
    }

    /// Until every leaver has gone and been replaced, and the trouble is over.
    pub(super) async fn play(&self) {
        sleep(START).await;
        let leave = async |leaver: &Leaver| {
            sleep(leaver.at.into()).await;
            let instance = self.stage.instance(leaver);
            tokio::join!(biased; self.replace(instance, leaver.way), self.take_away(instance, leaver.way));
        };
        tokio::join!(biased; join_all(self.stage.plot.leavers.iter().map(leave)), self.make_trouble());
    }

    fn ideal(&self) -> Option<&Ideal> {
        match &self.keeper {
            Keeper::Ideal(ideal) => Some(ideal),
            Keeper::Nobody | Keeper::Offramp(_) => None,
        }
    }

    fn others_wait(&self) -> bool {
        self.ideal().is_some_and(|ideal| ideal.powers.others_wait)
    }

    fn max_drain(&self) -> f64 {
        self.stage.plot.settings.max_drain.into()
    }

    async fn take_away(&self, instance: &str, way: Way) {
        let stack = &self.stage.stack;
        if let Some(ideal) = self.ideal()
            && ideal.powers.others_wait
        {
            ideal.drain(instance, f64::INFINITY, Refused::Leave).await;
        }
        match way {
            Way::Hook => {
                if let Keeper::Nobody = self.keeper {
                    self.drain_plainly(instance, self.max_drain()).await;
                }
                stack.world().scale_in(instance);
            }
            Way::Spot => {
                stack.world().warn_of_spot_interruption(instance);
                tokio::join!(biased; sleep(SPOT_NOTICE), self.heed_spot_warning(instance));
                stack.world().terminate(instance);
            }
            Way::ByHand => {
                if self.drain_by_hand(instance).await {
                    stack.world().terminate(instance);
                }
            }
            Way::Kubectl => _ = self.drainer(Party::Kubectl, instance, way).run().await,
            Way::Upgrade => {
                self.drainer(Party::Kubectl, instance, way).run().await;
                stack.world().scale_in(instance);
            }
            Way::Autoscaler => _ = self.drainer(Party::Autoscaler, instance, way).run().await,
            Way::Expiry => _ = self.drainer(Party::Karpenter, instance, way).run().await,
            Way::Drift => {
                let karpenter = self.drainer(Party::Karpenter, instance, way);
                karpenter.disrupt().await;
                sleep(f64::from(self.stage.plot.boots_in) + 1.0).await;
                karpenter.run().await;
            }
        }
        self.wait_for_hook(instance).await;
    }

    fn drainer(&self, party: Party, instance: &str, way: Way) -> Drainer {
        let client = match &self.keeper {
            Keeper::Offramp(Some(gate)) => gate.client(),
            Keeper::Ideal(ideal) if self.stage.plot.has_gate => ideal.gate(instance, way),
            _ => ungated_client(&self.stage.stack),
        };
        Drainer::new(party, client, &self.stage.stack.sim, instance)
    }

    /// Says whether the pods went within `limit` seconds.
    async fn drain_plainly(&self, instance: &str, limit: f64) -> bool {
        let stack = &self.stage.stack;
        let kubectl = Drainer::new(Party::Kubectl, ungated_client(stack), &stack.sim, instance);
        tokio::select! {
            biased;
            _ = kubectl.run() => true,
            () = sleep(limit) => false,
        }
    }

    async fn heed_spot_warning(&self, instance: &str) {
        match &self.keeper {
            Keeper::Nobody => _ = self.drain_plainly(instance, SPOT_NOTICE).await,
            Keeper::Offramp(_) => {}
            Keeper::Ideal(ideal) => _ = ideal.drain(instance, SPOT_NOTICE, Refused::DeleteInTheEnd).await,
        }
    }

    /// Says whether every step finished, so that the operator goes on to terminate the instance.
    async fn drain_by_hand(&self, instance: &str) -> bool {
        match &self.keeper {
            Keeper::Nobody => self.drain_plainly(instance, self.max_drain()).await,
            Keeper::Offramp(_) => {
                let ended = self.stage.stack.drain_by_hand(instance).await.expect("no panic").is_ok();
                let record = self.stage.stack.stored_record(instance);
                ended
                    && ["finished", "traffic_at_risk", "unproved"]
                        .iter()
                        .any(|reason| record["reason"] == *reason)
            }
            Keeper::Ideal(ideal) => ideal.drain(instance, self.max_drain(), Refused::Leave).await,
        }
    }

    async fn wait_for_hook(&self, instance: &str) {
        let is_held = || self.stage.stack.world().is_held(instance);
        if let Some(ideal) = self.ideal()
            && is_held()
        {
            ideal.drain(instance, self.max_drain(), Refused::DeleteInTheEnd).await;
            self.stage.stack.world().complete_by_hand(instance);
        }
        while is_held() {
            sleep(1.0).await;
        }
    }

    /// Karpenter launches a replacement when it sees its taint, or a pod that has no room. The others do it at once.
    async fn replace(&self, instance: &str, way: Way) {
        let Stage { plot, stack, cluster, .. } = &*self.stage;
        let is_untainted = || {
            let state = cluster.state();
            let lacks_room =
                !plot.has_room && state.pods().iter().any(|pod| pod.instance == instance && pod.released);
            !state.node(instance).is_null()
                && !has_taint(state.node(instance), KARPENTERS_TAINT)
                && !lacks_room
        };
        while way.is_karpenters() && !self.others_wait() && is_untainted() {
            cluster.next_change(None).await;
        }
        let zone = stack.world().zone_of(instance);
        if let Some(ideal) = self.ideal() {
            ideal.note_launch(zone);
        }
        sleep(plot.boots_in.into()).await;
        let mut world = stack.world();
        let id = world.launch_in(zone);
        cluster.state().join(&world.instances[&id]);
        if let Some(ideal) = self.ideal() {
            ideal.note_join(zone);
        }
    }

    async fn make_trouble(&self) {
        let Stage { plot, stack, cluster, .. } = &*self.stage;
        match plot.trouble {
            None => {}
            Some(Trouble::Faults(length)) => {
                let mut rng = Rng::with_seed(!plot.seed);
                self.stage.disturb(&mut rng, length);
                for _ in 0..length {
                    if rng.f64() < KILLS {
                        stack.kill_all();
                    }
                    sleep(1.0).await;
                }
            }
            Some(Trouble::SlowController(length)) => {
                let usual = std::mem::replace(&mut cluster.controller().lag, SLOW_CONTROLLERS_LAG);
                sleep(length.into()).await;
                cluster.controller().lag = usual;
            }
            Some(Trouble::ControllerDown(length)) => {
                cluster.controller().down = true;
                sleep(length.into()).await;
                cluster.controller().down = false;
            }
        }
    }
}
