//! The requests that are lost as two nodes leave: without Offramp, with its defaults, and with both labels.

use offramp_tests::{
    kubernetes::paused::Keeps,
    storms::{
        App, Plot, Route, Way,
        traffic::{Count, Trial},
    },
};

use crate::{grouped, header, verdict};

/// Two of six nodes leave 20 s apart, under `maxUnavailable: 1`. Each has one of an app's four replicas, or the first has its only one.
pub(crate) fn ways() -> bool {
    let app = |route, on: &[usize]| App {
        budget: Some(Keeps::MaxUnavailable(1)),
        readiness_gate: route == Route::Ip,
        ..App::new("web", route, on)
    };
    let routes = [Route::Local, Route::Cluster, Route::Ip];
    let apps = [routes.map(|route| app(route, &[0, 1, 2, 3])), routes.map(|route| app(route, &[0]))].concat();
    header(
        "Requests lost",
        &[
            "How the nodes leave",
            "`Local`",
            "`Cluster`",
            "`ip`",
            "Lone `Local`",
            "Lone `Cluster`",
            "Lone `ip`",
        ],
    );
    let cell = |lost: [f64; 3]| lost.map(grouped).join(" / ");
    let (mut met, mut totals) = (true, [[0.0; 3]; 6]);
    for way in Way::ALL {
        let mut cells = Vec::new();
        for (app, total) in apps.iter().zip(&mut totals) {
            let plot = Plot::new(6, std::slice::from_ref(app), &[(0, way, 0), (1, way, 20)]);
            let (defaults, labelled) = (Trial::of(plot.clone()), Trial::of(plot.with_both_labels()));
            for trial in [&defaults, &labelled] {
                let faults = [Count::WronglyClean, Count::DarkForLonger, Count::OutOfTurn, Count::Unforetold];
                met &= trial.breaches().is_empty() && faults.iter().all(|count| count.of(trial) == 0);
                met &= app.on.len() == 1 || Count::Worse.of(trial) == 0;
            }
            let lost = [&defaults.without, &defaults.with, &labelled.with].map(|run| run.requests.lost());
            for (total, lost) in total.iter_mut().zip(lost) {
                *total += lost;
            }
            cells.push(cell(lost));
        }
        println!("| {} | {} |", name(way), cells.join(" | "));
    }
    println!("| **All** | **{}** |", totals.map(cell).join("** | **"));
    println!("\nNone breaks a check, and none with four replicas is worse with Offramp: {}", verdict(met));
    met
}

fn name(way: Way) -> &'static str {
    match way {
        Way::Hook => "Auto Scaling scales in",
        Way::Spot => "A spot interruption",
        Way::ByHand => "A drain by hand, then termination",
        Way::Kubectl => "`kubectl drain`",
        Way::Upgrade => "A managed node group's upgrade",
        Way::Autoscaler => "Cluster Autoscaler",
        Way::Expiry => "Karpenter: expiry",
        Way::Drift => "Karpenter: drift",
    }
}
