//! When a replacement is started first, and when never.

use offramp_model::{drain::Outcome, surge::Surged};
use offramp_tests::{
    gate::{Drainer, Party},
    kubernetes::paused::{Budget, Keeps, Pod, ReplicaSet},
    sim::Fault,
    sleep,
    storms::{
        App, Plot, Route, Way,
        traffic::{Player, Run, requests::REQUESTS_A_SECOND},
    },
};
use serde_json::json;

use super::{OLD, STARTS_IN, Scene, surged};
use crate::{assert_has, assert_within};

fn lone(name: &'static str, route: Route) -> App {
    App { starts_in: 30, ..App::new(name, route, &[0]) }
}

fn lost(plot: &Plot, asks_for_surges: bool) -> (f64, String) {
    let run = Run::told(&Plot { asks_for_surges, ..plot.clone().with_both_labels() }, Player::Offramp);
    assert_eq!(run.breaches, [""; 0], "{}", run.story);
    (run.requests.lost(), format!("{plot:?}\n{}", run.story))
}

#[test]
fn a_lone_replica_loses_requests_only_without_the_label() {
    for route in [Route::Ip, Route::Cluster, Route::Local, Route::HostPort] {
        let is_covered = |way: &Way| {
            *way != Way::Spot && !(route.is_tied() && matches!(way, Way::Autoscaler | Way::Drift))
        };
        for way in Way::ALL.into_iter().filter(is_covered) {
            let plot = Plot::new(3, &[lone("web", route)], &[(0, way, 0)]);
            let ((without, _), (with, story)) = (lost(&plot, false), lost(&plot, true));
            assert!(without > 0.0 && with == 0.0, "{without} and {with}: {story}");
        }
    }
}

#[test]
fn two_replicas_whose_nodes_leave_together_lose_nothing() {
    for route in [Route::Ip, Route::Cluster, Route::Local] {
        for (way, gap) in [(Way::Hook, 0), (Way::Kubectl, 0), (Way::Expiry, 3), (Way::Hook, 20)] {
            let app = App { on: vec![0, 1], ..lone("web", route) };
            let (with, story) = lost(&Plot::new(5, &[app], &[(0, way, 0), (1, way, gap)]), true);
            assert!(with == 0.0, "{story}");
        }
    }
}

#[test]
fn a_replacement_that_must_wait_for_a_node_is_waited_for() {
    for way in [Way::Hook, Way::Expiry] {
        let plot = Plot { has_room: false, ..Plot::new(3, &[lone("web", Route::Ip)], &[(0, way, 0)]) };
        let (with, story) = lost(&plot, true);
        assert!(with == 0.0, "{story}");
    }
}

/// The controller has taken the node out for its taint, so only a new pod can end the outage of `ingress`.
#[test]
fn one_apps_surge_does_not_prolong_the_outage_of_another() {
    let ingress = lone("ingress", Route::Local);
    let (alone, _) = lost(&Plot::new(3, std::slice::from_ref(&ingress), &[(0, Way::Autoscaler, 0)]), false);
    let (both, story) =
        lost(&Plot::new(3, &[ingress, lone("web", Route::Ip)], &[(0, Way::Autoscaler, 0)]), true);
    assert!(both <= alone + 100.0, "{both} against {alone}: {story}");
}

#[tokio::test(start_paused = true)]
async fn a_surge_gives_way_to_a_dark_load_balancer_whose_pod_it_cannot_release() {
    let scene = Scene::new(Route::Ip);
    scene.cluster.add_pod(&scene.nodes[0], Pod::new("ingress"));
    scene.cluster.state().add_service("ingress", 30_080);
    scene
        .stack
        .world()
        .add_balancer("ingress", offramp_tests::sim::Kind::Alb, 300)
        .tagged()
        .register(&scene.nodes[0], 30_080);
    sleep(2.0).await;
    scene.drainer(Party::Autoscaler).run().await;
    assert_within(scene.cluster.pod("ingress").stop.unwrap().at, 0.0..20.0);
}

#[tokio::test(start_paused = true)]
async fn the_pod_goes_once_its_replacement_serves_and_the_record_and_the_events_say_so() {
    let scene = Scene::new(Route::Ip);
    // With one replica, this budget allows an eviction only during a surge.
    scene.cluster.state().budgets.push(Budget::keeping("web", Keeps::MinAvailable(1)));
    let waiting = async {
        sleep(30.0).await;
        assert_has(&scene.record()["blockers"], "default/web-0 is the last that serves");
    };
    let (record, ()) = tokio::join!(scene.scale_in(), waiting);
    assert_eq!(
        (record.outcome, surged(&record)),
        (Some(Outcome::Clean), vec![Surged::Replaced]),
        "{record:#?}"
    );
    assert_within(scene.cluster.pod(OLD).stop.unwrap().at, STARTS_IN + 10.0..STARTS_IN + 30.0);
    assert_eq!((scene.rest().await, scene.patches(), scene.live_pods().len()), (0.0, 1, 1));
    assert_eq!(scene.events(), ["SurgeStarted", "SurgeReplaced"]);
}

#[tokio::test(start_paused = true)]
async fn a_plan_foresees_the_surge_or_says_why_not_and_changes_nothing() {
    for route in [Route::Ip, Route::Cluster, Route::Local] {
        let scene = Scene::new(route);
        sleep(2.0).await;
        let plan = async || crate::drain::plans::plan(&scene.stack, &scene.nodes[0]).await;
        let surged = plan().await;
        assert_has(
            &surged.cautions,
            "default/web-0 is the last that serves, and its replacement would be started first",
        );
        assert_eq!(surged.risks, [""; 0], "{route:?}");

        scene.change_deployment(|deployment| deployment.strategy = json!({"type": "Recreate"}));
        let refused = plan().await;
        assert_has(
            &refused.cautions,
            "would not be started first, since its Deployment has the strategy Recreate",
        );
        assert!(!refused.risks.is_empty() && scene.patches() == 0, "{route:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_surges_new_pod_is_no_sign_that_an_eviction_got_past_the_gate() {
    let scene = Scene::new(Route::Ip);
    let next = &scene.nodes[2];
    scene.cluster.add_pod(next, Pod::new("db"));
    let kubectl = Drainer::new(Party::Kubectl, scene.gate.client(), &scene.stack.sim, next);
    kubectl.give_sign().await;
    scene.hold().await;
    sleep(3.0).await;
    kubectl.run().await;
    scene.rest().await;
    let record = scene.stack.stored_record(next);
    assert_eq!(record["outcome"], "clean", "{record:#}");
}

#[tokio::test(start_paused = true)]
async fn one_surge_serves_all_of_a_nodes_replicas() {
    let scene = Scene::with(Route::Cluster, |set| set.replicas = 3);
    scene.scale_in().await;
    assert_eq!((scene.rest().await, scene.patches(), scene.live_pods().len()), (0.0, 1, 3));
}

#[tokio::test(start_paused = true)]
async fn no_pod_is_released_without_the_label_or_for_a_spot_warning_or_beside_a_replica_that_stays() {
    let unlabelled = Scene::new(Route::Ip);
    unlabelled.cluster.state().asks_for_surges = false;
    unlabelled.scale_in().await;

    let spot = Scene::new(Route::Ip);
    spot.stack.world().warn_of_spot_interruption(&spot.nodes[0]);
    sleep(120.0).await;

    let two = Scene::new(Route::Ip);
    two.cluster.state().change_app("web", |set| set.replicas = 2);
    sleep(STARTS_IN + 15.0).await;
    two.scale_in().await;
    for scene in [unlabelled, spot, two] {
        assert!(scene.patches() == 0 && scene.cluster.pod(OLD).stop.is_some(), "{:#}", scene.record());
    }
}

#[tokio::test(start_paused = true)]
async fn each_never_leaves_the_pod_as_it_is_and_gives_its_reason() {
    type Case = (fn(&mut ReplicaSet), fn(&Scene), &'static str);
    let cases: [Case; 9] = [
        (|set| (set.deployment, set.template.revision) = (None, None), |_| {}, "no Deployment's pod"),
        (|set| set.deployment.as_mut().unwrap().strategy = json!({"type": "Recreate"}), |_| {}, "Recreate"),
        (
            |set| set.deployment.as_mut().unwrap().strategy = json!({"rollingUpdate": {"maxSurge": "0%"}}),
            |_| {},
            "maxSurge",
        ),
        (|set| set.template.detaches_in = Some(1.0), |_| {}, "ReadWriteOnce"),
        (|set| set.template.do_not_disrupt = Some("true"), |_| {}, "not to be disrupted"),
        (
            |_| {},
            |scene| scene.cluster.state().budgets.push(Budget::keeping("web", Keeps::MaxUnavailable(0))),
            "default/web-budget allows no eviction",
        ),
        (
            |_| {},
            |scene| {
                // Its new pod has no room, or that would be waited for.
                scene.cluster.state().full.extend(scene.nodes.clone());
                scene.change_deployment(|deployment| deployment.revision += 1);
            },
            "being rolled out",
        ),
        (
            |_| {},
            |scene| {
                scene
                    .cluster
                    .state()
                    .intercept(|_, request| (request.resource == "replicasets").then_some(Fault::Denied))
            },
            "manifests --surge",
        ),
        (
            |_| {},
            |scene| {
                scene
                    .cluster
                    .state()
                    .intercept(|_, request| request.patches_a_pod().then_some(Fault::Refused("a policy")))
            },
            "a policy",
        ),
    ];
    for (change, prepare, reason) in cases {
        let scene = Scene::with(Route::Cluster, change);
        prepare(&scene);
        let record = scene.scale_in().await;
        assert_has(&record.warnings, reason);
        assert_eq!(
            (surged(&record), scene.cluster.pod(OLD).released),
            (vec![Surged::Refused], false),
            "{reason}"
        );
        assert!(scene.patches() <= usize::from(reason == "a policy"), "{reason}");
    }
}

#[tokio::test(start_paused = true)]
async fn out_of_time_the_pod_goes_still_released_and_its_replacement_goes_on_starting() {
    let scene = Scene::with(Route::Ip, |set| set.starts_in = 400.0);
    let record = scene.scale_in().await;
    assert_eq!((surged(&record), scene.patches()), (vec![Surged::Unfinished], 1));
    assert_within(scene.cluster.pod(OLD).stop.unwrap().at, 300.0..315.0);
    assert_ne!(record.outcome, Some(Outcome::Clean));
    assert_within(scene.live_pods()[0].created, 2.0..10.0);
}

#[tokio::test(start_paused = true)]
async fn a_replacement_that_cannot_start_costs_no_more_than_with_no_label() {
    let obstacles: [fn(&Scene); 2] = [
        |scene| scene.change_deployment(|deployment| deployment.quota = Some(1)),
        |scene| scene.cluster.state().change_app("web", |set| set.starts_in = 500.0),
    ];
    for (route, obstacle) in [Route::Ip, Route::Cluster, Route::Local]
        .into_iter()
        .flat_map(|route| obstacles.map(|obstacle| (route, obstacle)))
    {
        let mut lost = Vec::new();
        for asks in [false, true] {
            let scene = Scene::new(route);
            scene.cluster.state().asks_for_surges = asks;
            obstacle(&scene);
            scene.scale_in().await;
            lost.push(scene.rest().await);
        }
        // A ReplicaSet's back-off doubles, and so does any difference in when it began. The ratchet allows as much.
        assert!(lost[0] > 0.0 && lost[1] <= lost[0] + REQUESTS_A_SECOND, "{route:?}: {lost:?}");
    }
}
