//! The requests that are lost as two nodes leave, without Offramp and with it, on the paused clock.

use offramp_tests::{
    kubernetes::paused::Keeps,
    storms::{
        App, Plot, Route, Way,
        traffic::{Count, Lost, Trial},
    },
};

use crate::{grouped, header, verdict};

/// The stop delay that Offramp asks of an `ip` target.
const STOP_DELAY: u32 = 15;

/// Two of six nodes leave 20 s apart. Each has one of an app's four replicas, under `maxUnavailable: 1`.
pub(crate) fn ways() -> bool {
    let app = |route, pre_stop| App {
        budget: Some(Keeps::MaxUnavailable(1)),
        pre_stop,
        readiness_gate: route == Route::Ip,
        ..App::new("web", route, &[0, 1, 2, 3])
    };
    let apps = [app(Route::Local, 0), app(Route::Cluster, 0), app(Route::Ip, 0), app(Route::Ip, STOP_DELAY)];
    header(
        "Requests lost",
        &["How the nodes leave", "`Local`", "`Cluster`", "`ip`, no stop delay", "`ip`, with one"],
    );
    let cell = |lost: Lost| format!("{}, {}", grouped(lost.without), grouped(lost.with));
    let (mut met, mut wrongly_clean, mut totals) = (true, 0, [Lost::default(); 4]);
    for way in Way::ALL {
        let mut cells = Vec::new();
        for (app, total) in apps.iter().zip(&mut totals) {
            let trial = Trial::of(Plot::new(6, std::slice::from_ref(app), &[(0, way, 0), (1, way, 20)]));
            let faults = [Count::Worse, Count::DarkForLonger, Count::OutOfTurn];
            met &= trial.breaches().is_empty() && faults.iter().all(|count| count.of(&trial) == 0);
            // The record does not yet judge a pod that other nodes forward to. The ratchet counts those too.
            if app.route == Route::Cluster {
                wrongly_clean += Count::WronglyClean.of(&trial);
            } else {
                met &= Count::WronglyClean.of(&trial) == 0;
            }
            total.add(Lost::of(&trial));
            cells.push(cell(Lost::of(&trial)));
        }
        println!("| {} | {} |", name(way), cells.join(" | "));
    }
    println!("| **All** | **{}** |", totals.map(cell).join("** | **"));
    println!("\n{wrongly_clean} of the departures under `Cluster` are wrongly `clean`.");
    println!("None is worse with Offramp by a second's requests, or breaks another check: {}", verdict(met));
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
