//! Offramp judged by the requests that are lost. `make storm ONLY="story 17"` tells what happened in a seed.

use offramp_tests::{
    gate::{LiveCluster, Party},
    kubernetes::paused::Keeps,
    sim::Kind,
    sleep,
    storms::{
        App, Plot, Route, Way,
        traffic::{
            Count, Departure, MOST_EXTRA_DARK, Scores, Trial,
            ratchet::{self, SUITES_SEEDS},
        },
    },
    traffic::{Serves, Traffic},
    until,
};
use serde_json::json;

fn endings(trial: &Trial) -> Vec<&str> {
    trial.with.departures.iter().map(Departure::ending).collect()
}

fn is_well_behaved(trial: &Trial) -> bool {
    let faults = [Count::WronglyClean, Count::DarkForLonger, Count::OutOfTurn];
    trial.breaches().is_empty() && faults.iter().all(|count| count.of(trial) == 0)
}

#[test]
fn a_tied_pod_loses_no_request_however_its_node_leaves() {
    let app = App { budget: Some(Keeps::MaxUnavailable(1)), ..App::new("web", Route::Local, &[0, 1, 2]) };
    for way in Way::ALL.into_iter().filter(|way| *way != Way::Spot) {
        let trial = Trial::told(Plot::new(4, std::slice::from_ref(&app), &[(0, way, 0)]));
        assert!(trial.with.requests.lost() == 0.0 && is_well_behaved(&trial), "{trial}");
    }
}

/// The first node's pod is out of service while Kubernetes still counts it as Ready.
#[test]
fn two_local_replicas_whose_nodes_leave_close_together_are_never_both_out() {
    for (budget, gap) in [(Some(Keeps::MinAvailable(1)), 10), (None, 10), (None, 60)] {
        let app = App { budget, delay: 90, starts_in: 20, ..App::new("ingress", Route::Local, &[0, 1]) };
        let trial = Trial::told(Plot::new(4, &[app], &[(0, Way::Hook, 0), (1, Way::Hook, gap)]));
        assert!(trial.with.requests.lost() == 0.0 && is_well_behaved(&trial), "{trial}");
    }
}

/// The controller has taken the node out for the taint, so a hold has nothing left to protect.
#[test]
fn the_gate_does_not_prolong_the_outage_of_a_lone_replica_on_a_tainted_node() {
    for way in [Way::Autoscaler, Way::Drift] {
        let trial = Trial::told(Plot {
            boots_in: 5,
            ..Plot::new(4, &[App::new("ingress", Route::Local, &[0])], &[(0, way, 0)])
        });
        assert!(is_well_behaved(&trial), "{trial}");
    }
}

/// It is not yet Ready, or its target not yet healthy, when its own node begins to leave.
#[test]
fn a_replacement_that_lands_on_the_next_node_to_leave_does_not_wait_out_that_nodes_delay() {
    for (first, second, gap) in
        [(Way::ByHand, Way::ByHand, 1), (Way::Expiry, Way::Kubectl, 10), (Way::Hook, Way::Hook, 18)]
    {
        let app = App { starts_in: 13, ..App::new("web", Route::Local, &[0]) };
        let trial = Trial::told(Plot::new(3, &[app], &[(0, first, 0), (1, second, gap)]));
        assert!(is_well_behaved(&trial), "{trial}");
    }
}

#[test]
fn a_zone_that_loses_its_only_pod_or_lost_it_to_a_taint_is_not_clean() {
    for (route, way) in [(Route::Ip, Way::Hook), (Route::Ip, Way::Kubectl), (Route::Local, Way::Drift)] {
        let app = App {
            kind: Kind::Nlb,
            crosses_zones: false,
            delay: 10,
            pre_stop: 40,
            starts_in: 60,
            ..App::new("web", route, &[0, 1])
        };
        let trial = Trial::told(Plot { zones: 2, ..Plot::new(4, &[app], &[(0, way, 0)]) });
        assert!(trial.with.requests.lost() > 0.0, "{trial}");
        let [departure] = &trial.with.departures[..] else { panic!("{trial}") };
        assert!(!departure.is_clean() && departure.record["noted"][0]["last_in_zone"].is_object(), "{trial}");
    }
}

#[test]
fn a_hold_that_gives_way_for_half_of_the_cluster_still_judges_its_ip_targets() {
    let app = App::new("web", Route::Ip, &[0, 1, 2]);
    let leavers = [(0, Way::Kubectl, 0), (1, Way::Upgrade, 10)];
    let trial = Trial::told(Plot { boots_in: 200, ..Plot::new(3, &[app], &leavers) });
    assert_eq!(endings(&trial), ["traffic_at_risk"; 2], "{trial}");
}

#[test]
fn the_storms_counts_are_those_of_the_ratchet() {
    let scores = Scores::of(SUITES_SEEDS);
    assert!(scores.breaches.is_empty(), "{:#?}", scores.breaches);

    let kept = ratchet::read(&SUITES_SEEDS).expect("a section for the suite's seeds");
    let changes = ratchet::changes(&kept, &scores.totals());
    let told = Vec::from_iter(changes.iter().map(ToString::to_string)).join("\n");
    assert!(
        !changes.iter().any(ratchet::Change::is_a_rise),
        "{told}\n`make storm ONLY=\"list 300\"` names the seeds behind each count"
    );
    assert!(
        changes.is_empty(),
        "{told}\nKeep the gain: run `make storm ONLY=\"ratchet 300\"`, and commit the file"
    );

    // Counts are easy to keep low by recording nothing.
    let endings = scores.endings();
    for ending in ["clean", "traffic_at_risk"] {
        assert!(endings.get(ending).is_some_and(|count| *count >= 50), "{endings:?}");
    }
    assert!(scores.deserving() >= 50, "only {} departures deserved `clean`", scores.deserving());
}

/// Four nodes, and an app behind a `Local` Service whose pods take 3 s to start.
async fn live_ingress(replicas: usize, delay: i64) -> (LiveCluster, Serves) {
    let it = LiveCluster::start(4, delay).await;
    let port = 30_080;
    it.stack.world().add_balancer("web", Kind::Alb, delay).tagged();
    it.nodes.iter().for_each(|(instance, _)| _ = it.stack.world().balancer("web").register(instance, port));
    let ports = json!([{"port": 80, "nodePort": port}]);
    it.cluster
        .add_service("web", json!({"type": "NodePort", "externalTrafficPolicy": "Local", "ports": ports}))
        .await;
    it.cluster.start_controller_manager();
    let probe = json!({"tcpSocket": {"port": 80}, "initialDelaySeconds": 3});
    let spec = json!({"containers": [{"name": "web", "image": "none", "readinessProbe": probe}]});
    it.cluster.add_workload("replicasets", "web", replicas, spec).await;
    let serves = it.cluster.serves_locally("web");
    until("its pods serve", async || serving(&it, &serves).len() == replicas).await;
    (it, serves)
}

fn serving(it: &LiveCluster, serves: &Serves) -> Vec<usize> {
    (0..it.nodes.len()).filter(|node| serves(&it.nodes[*node].0)).collect()
}

#[tokio::test]
async fn under_live_traffic_two_local_replicas_are_never_both_out() {
    let (it, serves) = live_ingress(2, 8).await;
    it.cluster.add_budget("web", "web", 1).await;
    let leaving = Vec::from_iter(serving(&it, &serves).into_iter().map(|node| &it.nodes[node].0));
    let traffic = Traffic::start(&it.stack.sim, 1.0, serves.clone()).await;
    for instance in &leaving {
        it.stack.world().scale_in(instance);
        let is_draining =
            || it.stack.world().balancer("web").of(leaving[0]).all(|it| it.deregistered.is_some());
        until("the first is draining", async || is_draining()).await;
    }
    for instance in leaving {
        it.stack.departed(instance).await;
    }
    let tally = traffic.stop().await;
    assert!(tally.failed == 0 && tally.sent > 100, "{tally:?}");
}

#[tokio::test]
async fn under_live_traffic_the_gate_does_not_prolong_the_outage_of_a_lone_replica() {
    let (it, serves) = live_ingress(1, 60).await;
    it.stack.world().workers().hooks.clear();
    let outage = async || {
        let node = serving(&it, &serves)[0];
        let traffic = Traffic::start(&it.stack.sim, 0.0, serves.clone()).await;
        it.drainer(Party::Autoscaler, node).run().await;
        until("another node serves", async || serving(&it, &serves).iter().any(|other| *other != node)).await;
        sleep(2.0).await;
        traffic.stop().await.dark
    };
    let without = outage().await;
    it.install_webhook().await;
    let with = outage().await;
    println!("dark for {without:.0} s without the gate, and for {with:.0} s with it");
    assert!(without > 0.0 && with < without + MOST_EXTRA_DARK);
}
