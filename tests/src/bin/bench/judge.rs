//! The traffic's storm over many seeds, against the ratchet.

use std::{collections::BTreeMap, ops::Range};

use offramp_tests::storms::{
    Plot, Way,
    traffic::{
        Count, Lost, Score, Scores, Trial, losses_with_every_power,
        ratchet::{self, Change},
        requests::{Cause, REQUESTS_A_SECOND},
    },
};

use crate::{grouped, header, verdict};

pub(crate) fn judge(seeds: Range<u64>) -> bool {
    report(&Scores::of(seeds))
}

pub(crate) fn list(seeds: Range<u64>) -> bool {
    let scores = Scores::of(seeds);
    print_lists(&scores);
    report(&scores)
}

/// Writes the counts even if one rose: the diff is where that is argued.
pub(crate) fn rewrite(seeds: Range<u64>) -> bool {
    let scores = Scores::of(seeds);
    print_lists(&scores);
    report(&scores);
    if !scores.breaches.is_empty() {
        println!("The ratchet is left as it was, since a seed broke a check");
        return false;
    }
    ratchet::write(&scores.seeds, scores.totals());
    println!("The ratchet now has these counts");
    true
}

/// The same seeds, with a stop delay on every pod and the label `offramp/surge=true`.
pub(crate) fn both_labels(seeds: Range<u64>) -> bool {
    const MOST_ABOVE_LEAST_PERCENT: f64 = 25.0;
    const MOST_WORSE_PERCENT: f64 = 3.0;
    let scores = Scores::of_plots(seeds, |seed| Plot::of_seed(seed).with_both_labels());
    println!("\n## With both labels");
    print_losses(&scores);
    print_counts(&scores);

    let mut lost = Lost::default();
    scores.all.iter().for_each(|score| lost.add(score.lost));

    let above = 100.0 * (lost.with / lost.least - 1.0);
    let calm = scores.all.iter().filter(|score| score.plot.trouble.is_none()).count();
    let worse = 100.0 * scores.totals()[&Count::Worse].no_fault as f64 / calm as f64;
    let (is_near, is_seldom_worse) = (above <= MOST_ABOVE_LEAST_PERCENT, worse <= MOST_WORSE_PERCENT);
    println!(
        "\n{above:.1}% more than the least loss, of at most {MOST_ABOVE_LEAST_PERCENT}%: {}",
        verdict(is_near)
    );
    println!(
        "Worse than no Offramp in {worse:.1}% of the seeds with no fault, of at most {MOST_WORSE_PERCENT}%: {}",
        verdict(is_seldom_worse)
    );
    for breach in &scores.breaches {
        println!("{breach}");
    }
    println!("No seed broke a check: {}", verdict(scores.breaches.is_empty()));
    is_near && is_seldom_worse && scores.breaches.is_empty()
}

pub(crate) fn list_with_both_labels(seeds: Range<u64>) -> bool {
    let scores = Scores::of_plots(seeds, |seed| Plot::of_seed(seed).with_both_labels());
    print_lists(&scores);
    print_losses(&scores);
    print_counts(&scores);
    scores.breaches.is_empty()
}

pub(crate) fn story(plot: Plot) -> bool {
    let trial = Trial::told(plot);
    print!("{trial}");
    trial.breaches().is_empty()
}

pub(crate) fn ideal(seeds: Range<u64>) -> bool {
    let losses = losses_with_every_power(seeds);
    for loss in &losses {
        println!("{loss}");
    }
    println!(
        "With every power and no fault, the ideal drainer loses nothing: {}",
        verdict(losses.is_empty())
    );
    losses.is_empty()
}

fn print_lists(scores: &Scores) {
    for count in Count::all() {
        print_seeds(&count.to_string(), scores, |score| score.counts[&count]);
    }
    print_seeds("doubted", scores, |score| score.doubted.len() as u64);
}

/// The largest first.
fn print_seeds(title: &str, scores: &Scores, amount: impl Fn(&Score) -> u64) {
    let mut behind = Vec::from_iter(scores.all.iter().filter(|score| amount(score) > 0));
    behind.sort_by_key(|score| std::cmp::Reverse(amount(score)));
    println!("\n{title}: {} seeds", behind.len());
    for score in behind {
        println!("  seed {}: {} ({})", score.plot.seed, amount(score), sketch(&score.plot));
    }
}

fn sketch(plot: &Plot) -> String {
    let mut parts = Vec::from_iter(plot.leavers.iter().map(|leaver| format!("{:?}", leaver.way)));
    parts.extend(plot.apps.iter().map(|app| format!("{} x {:?} {:?}", app.on.len(), app.route, app.kind)));
    let traits = [
        (plot.has_aws_defaults(), "AWS's defaults"),
        (!plot.has_gate, "no gate"),
        (!plot.has_room, "no room"),
    ];
    parts.extend(traits.iter().filter(|(holds, _)| *holds).map(|(_, name)| (*name).to_owned()));
    parts.extend(plot.trouble.map(|trouble| format!("{trouble:?}")));
    parts.join(", ")
}

fn report(scores: &Scores) -> bool {
    print_losses(scores);
    print_counts(scores);
    print_worse(scores);
    print_doubted(scores);

    println!();
    for breach in &scores.breaches {
        println!("{breach}");
    }
    let mut met = scores.breaches.is_empty();
    println!("No seed broke a check: {}", verdict(met));
    match ratchet::read(&scores.seeds) {
        Some(kept) => {
            let changes = ratchet::changes(&kept, &scores.totals());
            for change in &changes {
                println!("{change}");
            }
            let none_rose = !changes.iter().any(Change::is_a_rise);
            println!("No count is above the ratchet's: {}", verdict(none_rose));
            met &= none_rose;
        }
        None => {
            println!("The ratchet has no counts for the seeds {:?}, so none was compared", scores.seeds);
            met &= ![ratchet::SUITES_SEEDS, ratchet::BENCHMARKS_SEEDS].contains(&scores.seeds);
        }
    }
    met
}

fn print_losses(scores: &Scores) {
    let print_row = |title: &str, lost: Lost| {
        println!("| {title} | {} |", [lost.without, lost.with, lost.least].map(grouped).join(" | "));
    };
    let print_kind = |title: &str, is_of_kind: fn(&Plot) -> bool| {
        let mut lost = Lost::default();
        for score in scores.all.iter().filter(|score| is_of_kind(&score.plot)) {
            lost.add(score.lost);
        }
        print_row(title, lost);
    };
    let title = format!("The traffic's storm, seeds {:?}", scores.seeds);
    header(&title, &["Requests lost", "Without Offramp", "With it", "The least loss"]);
    print_kind("In all seeds", |_| true);
    print_kind("In those with no fault", |plot| plot.trouble.is_none());
    print_kind("In those with faults", |plot| plot.trouble.is_some());
    print_kind("In those with AWS's default timings", Plot::has_aws_defaults);
    print_kind("In those with no gate", |plot| !plot.has_gate);
    print_kind("In those with no room until a node comes", |plot| !plot.has_room);

    let mut by_cause = BTreeMap::<Cause, Lost>::new();
    for (cause, lost) in scores.all.iter().flat_map(|score| &score.lost_by_cause) {
        by_cause.entry(*cause).or_default().add(*lost);
    }
    for (cause, lost) in by_cause {
        print_row(describe(cause), lost);
    }

    let seeds =
        |holds: fn(Lost) -> bool| grouped(scores.all.iter().filter(|score| holds(score.lost)).count() as f64);
    println!(
        "\nBy over a second's requests, Offramp lost fewer than were lost without it in {} seeds, and fewer than the least loss in {}.",
        seeds(|lost| lost.with + REQUESTS_A_SECOND < lost.without),
        seeds(|lost| lost.with + REQUESTS_A_SECOND < lost.least),
    );
}

fn describe(cause: Cause) -> &'static str {
    match cause {
        Cause::InstanceEnded => "At an instance that had ended",
        Cause::Cut => "In flight when their target stopped draining",
        Cause::TiedPod => "At a tied pod that had stopped",
        Cause::TargetPod => "At an `ip` target that had stopped",
        Cause::ForwardedPod => "Behind a `Cluster` Service, at a pod that had stopped or for want of one",
        Cause::NoHealthyTarget => "Because a load balancer had no healthy target",
        Cause::EmptyZone => "Because a zone had none",
    }
}

fn print_counts(scores: &Scores) {
    header("The ratchet's counts", &["Count", "What it counts", "With no fault", "With faults"]);
    for (count, total) in scores.totals() {
        let (no_fault, faults) = (grouped(total.no_fault as f64), grouped(total.faults as f64));
        println!("| `{count}` | {} | {no_fault} | {faults} |", count.meaning());
    }

    let endings = scores.endings();
    let endings = Vec::from_iter(
        endings.iter().map(|(ending, count)| format!("{} `{ending}`", grouped(*count as f64))),
    );
    println!("\nThe departures ended: {}.", endings.join(", "));
}

/// Each such seed counts under the kind of loss that grew most.
fn print_worse(scores: &Scores) {
    let mut by_cause = BTreeMap::<Cause, Vec<&Score>>::new();
    for score in scores.all.iter().filter(|score| score.counts[&Count::Worse] > 0) {
        let grown = score.lost_by_cause.iter().map(|(cause, lost)| (*cause, lost.with - lost.without));
        if let Some((cause, _)) = grown.max_by(|one, other| one.1.total_cmp(&other.1)) {
            by_cause.entry(cause).or_default().push(score);
        }
    }
    let columns = [
        "More were lost",
        "Seeds with no fault",
        "With faults",
        "The ideal drainer is worse too",
        "Extra requests lost",
    ];
    header("Where Offramp is worse", &columns);
    for (cause, seeds) in by_cause {
        let count = |holds: fn(&Score) -> bool| seeds.iter().filter(|score| holds(score)).count() as f64;
        let cells = [
            count(|score| score.plot.trouble.is_none()),
            count(|score| score.plot.trouble.is_some()),
            count(|score| score.is_ideal_worse),
            seeds.iter().map(|score| score.lost.with - score.lost.without).sum(),
        ];
        println!("| {} | {} |", describe(cause), cells.map(grouped).join(" | "));
    }
}

/// `wrongly_clean` could be kept at 0 by doubting everything, which this would show.
fn print_doubted(scores: &Scores) {
    let (deserving, doubted) = (scores.deserving(), scores.doubted());
    if deserving == 0 {
        println!("\nNo departure deserved `clean`.");
        return;
    }
    println!(
        "\nWith no fault, {} departures lost nothing, had long enough stop delays, and had their pods listed before any was evicted. {:.1}% of those are `clean`.",
        grouped(deserving as f64),
        100.0 * (deserving - doubted) as f64 / deserving as f64,
    );
    let mut kinds = BTreeMap::<String, usize>::new();
    for score in &scores.all {
        for (way, ending) in &score.doubted {
            let kind = match way {
                Way::Spot => "a spot reclaim".to_owned(),
                _ if ending == "unproved" && !score.plot.has_gate => "`unproved` with no gate".to_owned(),
                _ => format!("`{ending}`"),
            };
            *kinds.entry(kind).or_default() += 1;
        }
    }
    let kinds = Vec::from_iter(kinds.iter().map(|(kind, count)| format!("{count} are {kind}")));
    println!("Of the other {doubted}, {}.", kinds.join(", "));
}
