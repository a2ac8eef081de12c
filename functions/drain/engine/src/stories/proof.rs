//! `clean` is proved: each way in which a drain once lost requests, or could not tell, and still said `clean`.

use offramp_model::{
    drain::Record,
    node::{KARPENTERS_TAINT, PodState, Toleration},
    routes::{Referrer, TargetPort},
    verdict::{self, Evidence, Lags, Verdict},
};
use proptest::{
    prelude::Rng,
    test_runner::{RngAlgorithm, TestRng},
};
use serde_json::Value;

use super::*;
use crate::{
    cases::by_hand,
    world::{START, cluster::ZONE},
};

const WAYS: [fn(&mut World) -> &mut World; 4] = [
    |world| world.scale_in("a"),
    |world| world.drain_by_hand("a", false),
    |world| world.kubectl_drain("a"),
    |world| world.delete_node("a"),
];

/// Two pods behind a `Cluster` Service.
fn behind_cluster_service(each: impl Fn(&mut Pod)) -> World {
    let mut world = forwarding(World::web(10));
    world.cluster.pods.iter_mut().for_each(each);
    world
}

/// The same behind a Service that only an Ingress names.
fn behind_ingress(each: impl Fn(&mut Pod)) -> World {
    let mut world = behind_cluster_service(each);
    world.groups.clear();
    let service = &mut world.cluster.services[0];
    service.node_ports.clear();
    service.named_by.push(Referrer { name: "ingress/shop".into(), port: TargetPort::Number(80) });
    world
}

#[test]
fn a_pod_whose_sleep_fails_is_at_risk_and_named() {
    let dies = delayed(StopDelay::Known(seconds(20)), 1);
    for leave in WAYS {
        let mut target = api(&["a", "b"], dies);
        assert!(
            leave(&mut target).rest().reason("a") == AT_RISK && target.warns("a", &["api-a", "gone before"])
        );
        let mut forwarded = behind_cluster_service(dies);
        assert_eq!(leave(&mut forwarded).rest().reason("a"), AT_RISK);
        assert!(forwarded.warns("a", &["web-a", "gone before"]));
    }
}

#[test]
fn a_pod_that_others_forward_to_needs_five_seconds_and_the_plan_foretells_it() {
    for (delay, expected) in [(0, AT_RISK), (4, AT_RISK), (5, CLEAN)] {
        for leave in WAYS {
            for mut world in [behind_cluster_service(sleeps(delay)), behind_ingress(sleeps(delay))] {
                let foretold = world.plan(by_hand(START)).risks;
                assert_eq!(leave(&mut world).rest().reason("a"), expected, "{delay} s");
                assert_eq!(foretold, Vec::from_iter(world.record("a").warnings.clone()));
            }
        }
    }
}

#[test]
fn a_node_that_another_tool_emptied_before_the_hook_is_unproved_and_its_timeline_dates_nothing() {
    let mut world = World::web(30);
    world.cordon("a").delete_pod("web-a").wait(10).scale_in("a").rest();
    assert!(world.reason("a") == UNPROVED && world.warns("a", &["another tool", "the gate"]));
    assert!(!world.record("a").reached(Step::Evicted));
}

#[test]
fn a_pod_on_a_host_port_that_got_past_the_gate_shows_by_its_replacement() {
    let proxy = |pod: &mut Pod| pod.host_ports = vec![30_000];
    let world = World::new(&["a", "b", "c"])
        .target_group("web", 5, &["a", "b", "c"])
        .with_group("web", |it| it.managed = true);
    let mut world = world.pod_that("proxy", "a", proxy).pod_that("proxy", "b", proxy).pod("db", "a");
    world.cordon("a").wait(1).delete_pod("proxy-a").wait(10).kubectl_drain("a").rest();
    assert!(world.reason("a") == UNPROVED && world.warns("a", &["the host port 30000"]));
}

#[test]
fn a_pod_that_got_past_the_gate_shows_even_if_its_replacement_is_replaced_before_we_can_look() {
    let mut world = behind_cluster_service(sleeps(5)).pod("db", "a");
    world.fail(|it| matches!(it, Action::Look(Query::Pods(_))));
    world.cordon("a").wait(1).delete_pod("web-a").wait(10).kubectl_drain("a").wait(5);
    let replacement = world.cluster.pods.iter().max_by_key(|pod| pod.created).unwrap().id.name.clone();
    world.delete_pod(&replacement).wait(1).heal().rest();
    assert!(world.reason("a") == UNPROVED && world.warns("a", &["the Service"]));
}

#[test]
fn a_hook_does_not_make_up_for_a_hold_that_let_a_pod_go_behind_a_registered_target() {
    let mut world = World::web(5).with_group("web", |it| it.is_neglected = true);
    assert!(world.scale_down("a", 120).rest().released("a").is_some());
    assert!(world.cut() == ["web-a"] && world.reason("a") != CLEAN);
}

#[test]
fn a_hold_needs_no_label_for_a_node_that_is_no_target() {
    let mut world = api(&["a", "c"], sleeps(15)).pod("db", "b");
    world.kubectl_drain("b").rest().kubectl_drain("a").rest();
    assert!(world.reason("a") == CLEAN && !world.node("a").has(Mark::Exclude));
}

#[test]
fn a_drain_by_hand_answers_only_for_what_happens_after_it_begins() {
    let mut world = World::web(30);
    world.cordon("a").delete_pod("web-a").wait(60).drain_by_hand("a", false).rest();
    assert_eq!(world.reason("a"), CLEAN);
}

#[test]
fn an_upgrade_that_cordons_every_node_first_is_clean_since_each_new_pod_is_explained() {
    let mut world = World::web(10);
    world.cordon("a").cordon("b").kubectl_drain("a").rest().wait(120).kubectl_drain("b").rest();
    assert_eq!([world.reason("a"), world.reason("b")], [CLEAN; 2]);
}

#[test]
fn a_services_only_replica_is_at_risk_whatever_its_delay() {
    for leave in WAYS {
        let mut world = forwarding(lone(10));
        assert_eq!(world.plan(by_hand(START)).risks.len(), 1);
        assert!(leave(&mut world).rest().reason("a") == AT_RISK && world.warns("a", &["no other Ready pod"]));
    }
}

#[test]
fn a_pod_that_stops_within_anothers_delay_was_no_cover_for_it() {
    let mut world = behind_cluster_service(sleeps(5));
    world.scale_in("a").until(|it| it.stopped("web-a").is_some()).wait(2).delete_pod("web-b");
    assert_ne!(world.rest().reason("a"), CLEAN);
}

#[test]
fn a_pod_is_judged_by_every_load_balancer_that_nothing_explains() {
    for delays in [[5, 300], [300, 5]] {
        let world = World::new(&["a", "b"]).pod("db", "a");
        let mut world =
            world.target_group("one", delays[0], &["a", "b"]).target_group("two", delays[1], &["a", "b"]);
        world.scale_in("a").wait(30).delete_pod("db-a");
        assert_eq!(world.rest().reason("a"), AT_RISK, "{delays:?}");
    }
}

#[test]
fn an_instance_that_is_terminated_during_its_delay_is_not_clean() {
    let mut world = World::new(&["a", "b"]).target_group("web", 20, &["a", "b"]).set(|it| it.cluster = None);
    world.drain_by_hand("a", false).wait(2).cluster.host("a").ends_at = Some(world.now);
    assert!(world.rest().reason("a") == UNPROVED && world.warns("a", &["terminated"]));
}

#[test]
fn a_stopping_pod_that_is_registered_again_is_taken_out_again_or_is_not_clean() {
    for second in 1..14 {
        let mut world = api(&["a", "b"], sleeps(15));
        let now = world.scale_in("a").until(|it| it.stopped("api-a").is_some()).wait(second).now;
        world.groups.get_mut("api").unwrap().register("10.0.1.1", now);
        let is_clean = world.rest().reason("a") == CLEAN;
        assert!(!is_clean || !world.groups["api"].has("10.0.1.1"), "after {second} s");
    }
}

#[test]
fn a_target_that_karpenter_will_not_evict_is_taken_out_before_the_instance_ends() {
    let tolerant = |pod: &mut Pod| {
        pod.tolerations = vec![Toleration { operator: "Exists".into(), ..Toleration::default() }]
    };
    let mut world = api(&["a", "b"], tolerant).with_group("api", |it| it.delay = 30);
    world.delete_node("a").wait(25);
    assert!(!world.groups["api"].has("10.0.1.1") && world.cluster.hosts["a"].ends_at.is_none());
    assert_eq!((world.rest().reason("a"), world.stopped("api-a")), (CLEAN, None));
}

#[test]
fn a_service_that_is_newer_than_our_listing_is_listed_before_its_lone_pod_is_held() {
    let mut world = World::new(&["a", "b", "c"]).target_group("slow", 300, &["b", "c"]);
    world.scale_in("c").wait(20);
    let mut world = world.service("web", 300).pod("web", "a");
    world.wait(15).taint("a", KARPENTERS_TAINT).wait(2).delete_node("a").rest();
    assert_between(world.stopped("web-a"), 37..50);
    assert!(world.reason("a") != CLEAN && world.warns("a", &["web was left"]));
}

#[test]
fn a_node_that_was_taken_out_before_we_heard_is_clean_only_if_an_old_pod_stood_in_for_its_own() {
    for (is_replaced, expected) in [(false, CLEAN), (true, UNPROVED)] {
        let mut world = World::web(10);
        world.taint("a", KARPENTERS_TAINT).wait(5);
        if is_replaced {
            world.delete_pod("web-b");
        }
        assert_eq!(world.wait(100).delete_node("a").rest().reason("a"), expected, "{is_replaced}");
    }
}

#[test]
fn a_target_under_a_zonal_shift_does_not_stand_in_for_the_last_one() {
    let world = World::new(&["a", "b"]).target_group("web", 5, &["a", "b"]);
    let mut world = world.with_group("web", |it| it.shifted = Some("b"));
    assert!(world.scale_in("a").wait(200).groups["web"].has("a"));
    assert!(world.rest().reason("a") == AT_RISK && world.warns("a", &["web was left"]));
}

#[test]
fn an_instance_of_a_cluster_that_the_stack_does_not_name_is_unproved() {
    for (tag, expected) in [("kubernetes.io/cluster/prod", UNPROVED), ("team", CLEAN)] {
        let mut world =
            World::new(&["a", "b"]).target_group("web", 5, &["a", "b"]).set(|it| it.cluster = None);
        world.instance_tags.insert(tag.into(), "owned".into());
        assert_eq!(world.scale_in("a").rest().reason("a"), expected, "{tag}");
    }
}

#[test]
fn a_pod_that_was_evicted_with_the_table_down_is_not_forgotten_in_a_crash() {
    let mut world = api(&["a", "b"], sleeps(0)).with_group("api", |it| it.delay = 5);
    world.fail(|it| matches!(it, Action::Save { .. })).scale_in("a");
    world.until(|it| it.stopped("api-a").is_some()).crash().heal();
    assert_eq!(world.rest().reason("a"), UNPROVED);
}

#[test]
fn a_drain_that_an_earlier_release_began_with_a_warning_does_not_end_clean() {
    let mut world = World::web(30);
    world.scale_in("a").wait(5).crash();
    let warnings = ["web was left with no other healthy target".to_owned()].into();
    world.table.amend(&world.instance("a"), |record| {
        Some(Record { warnings: Clone::clone(&warnings), ..record.clone() })
    });
    assert_eq!(world.rest().reason("a"), UNPROVED);
}

#[test]
fn a_live_pod_is_never_deregistered_for_a_stuck_one_that_still_shows_its_address() {
    let world = World::new(&["a", "b"]).pod_that("stuck", "a", |pod| pod.state = PodState::Terminating);
    let address = world.cluster.pods[0].addresses.clone();
    let mut world = world.pod_that("api", "b", |pod| pod.addresses = address).ip_group("api", 30);
    world.cluster.pods[0].due = Some(world.now - seconds(600));
    world.scale_in("a").rest();
    assert!(world.groups["api"].has("10.0.1.1") && world.released("a").is_some());
}

/// A node with a route of each kind, in a cluster with zones.
fn every_route(random: &mut TestRng) -> World {
    let mut delay = || 5 + random.next_u32() % 90;
    let mut world = World::web(delay()).service("shop", delay());
    for node in ["a", "b"] {
        world = world.pod_that("shop", node, sleeps(5)).pod_that("api", node, sleeps(15));
        world.cluster.host(node).node.labels.insert(ZONE.into(), node.into());
    }
    world.cluster.services[1].forwards = true;
    world.ip_group("api", delay())
}

/// Each sighting that the verdict needs, as the places in the stored record that hold it.
fn sightings(record: &Value) -> Vec<Vec<String>> {
    let mut all = Vec::from(["listing", "left_at", "alive_at"].map(|name| vec![format!("/seen/{name}")]));
    let either = |place: String| vec![format!("{place}/cover/before"), format!("{place}/cover/after")];
    for (id, membership) in record["balancers"].as_object().unwrap() {
        if membership["role"] != "idle" {
            all.push(either(format!("/balancers/{}", id.replace('/', "~1"))));
        }
    }
    for (uid, pod) in record["pods"].as_object().unwrap() {
        let place = |name: &str| format!("/pods/{uid}/{name}");
        all.extend(["tied_to", "searched_at"].map(|name| vec![place(name)]));
        if pod["stopped_at"].is_null() {
            all.push(vec!["/seen/viewed_at".into()]);
            continue;
        }
        all.push(vec![place("running_at")]);
        if !pod["targets"].is_null() {
            all.extend(
                ["present_at", "targets/0/out_at", "targets/0/still_out_at"].map(|name| vec![place(name)]),
            );
            all.push(either(place("targets/0")));
        }
        if !pod["services"].is_null() {
            all.extend([vec![place("present_at")], either(place("services/0"))]);
        }
    }
    all
}

#[test]
fn without_any_one_of_its_sightings_a_clean_departure_is_not_clean() {
    let mut random = TestRng::from_seed(RngAlgorithm::XorShift, b"seeds for proofs");
    for round in 0..24 {
        let mut world = every_route(&mut random);
        assert_eq!(WAYS[round % WAYS.len()](&mut world).rest().reason("a"), CLEAN, "round {round}");
        let judge = |record: &Value| {
            let record: Record = serde_json::from_value(record.clone()).unwrap();
            let ended = record.at(Step::Completed).unwrap();
            verdict::judge(&Evidence::new(&record, Reason::Finished, Lags::of(&world.settings), ended))
        };
        let whole = serde_json::to_value(world.record("a")).unwrap();
        assert_eq!(judge(&whole), Verdict::Clean);
        for places in sightings(&whole) {
            let mut record = whole.clone();
            for place in &places {
                if let Some(sighting) = record.pointer_mut(place) {
                    *sighting = Value::Null;
                }
            }
            assert_ne!(judge(&record), Verdict::Clean, "round {round}, without {places:?}");
        }
    }
}
