//! The traffic's storm itself: a judge is worth only as much as its model, its replay and its ideal drainer.

use offramp_tests::{
    kubernetes::paused::{Keeps, PreStop},
    sim::Kind,
    storms::{
        App, HealthChecks, Plot, Route, Trouble, Way,
        traffic::{
            Count, Player, Powers, Run, Score, Split, Trial, losses_with_every_power,
            ratchet::{self, Totals},
            requests::Cause,
        },
    },
};

use crate::assert_within;

fn app(route: Route, pre_stop: u32) -> App {
    App { pre_stop, ..App::new("web", route, &[0, 1]) }
}

/// The first of four nodes leaves.
fn one_leaves(app: App, way: Way) -> Plot {
    Plot::new(4, &[app], &[(0, way, 0)])
}

fn causes(run: &Run) -> Vec<Cause> {
    let mut causes = Vec::from_iter(run.requests.losses().iter().map(|loss| loss.blame.cause));
    causes.sort();
    causes.dedup();
    causes
}

#[test]
fn the_model_loses_what_a_plain_drain_loses_and_no_more() {
    let zonal = App { kind: Kind::Nlb, crosses_zones: false, starts_in: 60, ..app(Route::Ip, 40) };
    let stopping = |pre_stop_kind| App { pre_stop_kind, ..app(Route::Ip, 15) };
    let not_draining = App { kind: Kind::Classic, delay: 0, ..app(Route::Cluster, 15) };
    for (app, way, expected) in [
        (app(Route::Local, 0), Way::Kubectl, &[Cause::TiedPod][..]),
        (app(Route::HostPort, 0), Way::Kubectl, &[Cause::TiedPod]),
        (app(Route::Local, 15), Way::Kubectl, &[]),
        (app(Route::Cluster, 0), Way::Kubectl, &[Cause::ForwardedPod]),
        (app(Route::Cluster, 5), Way::Kubectl, &[]),
        (app(Route::Cluster, 15), Way::Hook, &[Cause::InstanceEnded]),
        (app(Route::Ip, 0), Way::Kubectl, &[Cause::TargetPod]),
        (app(Route::Ip, 15), Way::Hook, &[]),
        (stopping(PreStop::ExecSleep), Way::Kubectl, &[]),
        (stopping(PreStop::MissingSleep), Way::Kubectl, &[Cause::TargetPod]),
        (stopping(PreStop::WaitShutdown), Way::Kubectl, &[Cause::TargetPod]),
        (not_draining, Way::Autoscaler, &[Cause::Cut]),
        (zonal, Way::Kubectl, &[Cause::EmptyZone]),
    ] {
        let plot = Plot { zones: 2, ..one_leaves(app, way) };
        let run = Run::told(&plot, Player::Nobody);
        assert_eq!(causes(&run), expected, "{plot:?}\n{}", run.story);
    }
}

/// The pod has half of the requests. They fail for the controller's 0.3 s and the ALB's 3 s, which is 165. When it
/// ends after 2 s, the slow tenth of the 3 s before its eviction is still under way, which is 15.
#[test]
fn a_loss_does_not_depend_on_when_it_begins_or_on_who_evicts() {
    for way in [Way::Kubectl, Way::Hook, Way::Autoscaler] {
        for (player, at) in [(Player::Nobody, 5), (Player::Offramp, 5), (Player::Offramp, 18)] {
            let run = Run::of(&Plot::new(4, &[app(Route::Ip, 0)], &[(0, way, at)]), player);
            assert_within(run.requests.lost(), 179.5..180.5);
        }
    }
}

#[test]
fn an_outage_lasts_until_a_node_has_room_and_the_health_checks_have_passed() {
    let plot = one_leaves(App { kind: Kind::Classic, ..App::new("web", Route::Local, &[0]) }, Way::Kubectl);
    let dark = |plot: Plot| Run::of(&plot, Player::Nobody).requests.dark("web");
    // The replacement starts in 5 s.
    assert_within(dark(plot.clone()), 14.9..15.1);
    assert_within(dark(Plot { health_checks: HealthChecks::AWS_DEFAULTS, ..plot.clone() }), 154.9..155.1);
    // The node boots in 45 s, and its target is `initial` for 10 s.
    assert_within(dark(Plot { has_room: false, ..plot }), 55.0..56.0);
}

#[test]
fn a_seed_that_is_played_twice_tells_the_same_story() {
    let plots = (0..).map(Plot::of_seed);
    let failing = plots.clone().filter(|plot| matches!(plot.trouble, Some(Trouble::Faults(_))));
    for plot in failing.take(12).chain(plots.take(4)) {
        let first = Trial::told(plot.clone()).to_string();
        // Another thread has other hash keys and random numbers.
        let second = std::thread::spawn(|| Trial::told(plot).to_string()).join().unwrap();
        for (line, again) in first.lines().zip(second.lines()) {
            assert_eq!(line, again, "{}", first.lines().next().unwrap());
        }
        assert_eq!(first.len(), second.len());
    }
}

#[test]
fn given_every_power_the_ideal_drainer_loses_nothing() {
    assert_eq!(losses_with_every_power(ratchet::SUITES_SEEDS), [""; 0]);
}

#[test]
fn with_offramps_powers_the_ideal_drainer_saves_tied_pods_however_their_nodes_leave() {
    let app = App { budget: Some(Keeps::MaxUnavailable(1)), ..App::new("web", Route::Local, &[0, 1, 2]) };
    for way in Way::ALL {
        let plot = Plot::new(4, std::slice::from_ref(&app), &[(0, way, 0), (1, way, 1)]);
        let run = Run::told(&plot, Player::Ideal(Powers::default()));
        assert!(run.requests.lost() == 0.0 && run.breaches.is_empty(), "{way:?}\n{}", run.story);
    }
}

#[test]
fn the_ideal_drainer_has_no_power_that_offramp_lacks() {
    let lone = App { pre_stop: 15, starts_in: 30, ..App::new("web", Route::Ip, &[0]) };
    for (what, plot) in [
        ("a gate", Plot { has_gate: false, ..one_leaves(app(Route::Local, 0), Way::Kubectl) }),
        ("a stop delay", one_leaves(app(Route::Ip, 0), Way::Hook)),
        ("a surge", one_leaves(lone, Way::Hook)),
        ("a taint that waits", one_leaves(App::new("web", Route::Local, &[0]), Way::Drift)),
    ] {
        let lost = |powers| Run::of(&plot, Player::Ideal(powers)).requests.lost();
        assert!(lost(Powers::default()) > 100.0 && lost(Powers::ALL) == 0.0, "{what}");
    }
}

#[test]
fn a_loss_counts_against_the_node_that_it_went_through_even_before_offramp_heard_of_it() {
    // With no gate, the first node's pod is evicted before its hook fires. The second node has no pod.
    let plot =
        Plot::new(4, &[App::new("web", Route::Local, &[0, 3])], &[(0, Way::Upgrade, 0), (1, Way::Hook, 0)]);
    let mut trial = Trial::told(Plot { has_gate: false, ..plot });
    let [evicted, other] = &trial.with.departures[..] else { panic!("{trial}") };
    assert!(evicted.lost > 0.0 && !evicted.was_provable, "{trial}");
    assert!(other.lost == 0.0 && other.was_provable, "{trial}");

    for (outcome, reason, counts, doubted) in [
        ("clean", "finished", [1, 0, 0], 0),
        ("interrupted", "traffic_at_risk", [0, 1, 0], 1),
        ("interrupted", "unproved", [0, 0, 2], 1),
    ] {
        for departure in &mut trial.with.departures {
            departure.record = serde_json::json!({"outcome": outcome, "reason": reason});
        }
        let score = Score::of(&trial);
        let counted =
            [Count::WronglyClean, Count::AtRiskWithNoLoss, Count::Unproved].map(|count| score.counts[&count]);
        assert_eq!((counted, score.deserving, score.doubted.len()), (counts, 1, doubted), "{reason}");
    }
}

#[test]
fn a_fall_in_one_count_does_not_hide_a_rise_in_another() {
    let totals = |no_fault, faults| Totals::from([(Count::Worse, Split { no_fault, faults })]);
    assert_eq!(ratchet::changes(&totals(3, 9), &totals(3, 9)), []);
    let changes = ratchet::changes(&totals(3, 9), &totals(4, 2));
    assert_eq!(
        Vec::from_iter(changes.iter().map(ToString::to_string)),
        [
            "worse ROSE from 3 to 4, in the seeds with no fault",
            "worse fell from 9 to 2, in the seeds with faults"
        ]
    );
}
