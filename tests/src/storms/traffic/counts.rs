//! What is counted of each seed, and what many seeds come to.

use std::{collections::BTreeMap, ops::Range};

use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::{
    Departure, MOST_EXTRA_DARK, Trial,
    requests::{Cause, REQUESTS_A_SECOND},
};
use crate::storms::{App, Plot, Tally, Way, on_every_core};

/// What the ratchet keeps from rising. The truth is the simulated world's: a record only says what was claimed.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumIter,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Count {
    WronglyClean,
    AtRiskWithNoLoss,
    Unproved,
    Worse,
    LostAboveLeast,
    DarkForLonger,
    OutOfTurn,
    Unforetold,
}

impl Count {
    pub fn all() -> impl Iterator<Item = Self> {
        Self::iter()
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::WronglyClean => "Departures that are `clean`, though a request was lost through them",
            Self::AtRiskWithNoLoss => "Departures that are `traffic_at_risk`, and lost nothing",
            Self::Unproved => "Departures that are `unproved`",
            Self::Worse => "Seeds that lost over a second's requests more with Offramp than without",
            Self::LostAboveLeast => "Requests that were lost above each seed's least loss",
            Self::DarkForLonger => {
                "Load balancers that answered nothing for over 25 s longer than without Offramp"
            }
            Self::Unforetold => "Risks that could be known beforehand, and that `plan` or `doctor` missed",
            Self::OutOfTurn => {
                "Times that Offramp took tied pods out of service while their budget had no room"
            }
        }
    }

    pub fn of(self, trial: &Trial) -> u64 {
        let (with, without) = (&trial.with.requests, &trial.without.requests);
        let departures =
            |counts: fn(&&Departure) -> bool| trial.with.departures.iter().filter(counts).count() as u64;
        match self {
            Self::WronglyClean => departures(|departure| departure.is_clean() && departure.lost > 0.0),
            Self::AtRiskWithNoLoss => {
                departures(|departure| departure.ending() == "traffic_at_risk" && departure.lost == 0.0)
            }
            Self::Unproved => departures(|departure| departure.ending() == "unproved"),
            Self::Worse => u64::from(with.lost() > without.lost() + REQUESTS_A_SECOND),
            Self::LostAboveLeast => (with.lost() - trial.least_loss()).max(0.0).round() as u64,
            Self::DarkForLonger => {
                let is_darker = |app: &&App| with.dark(app.name) > without.dark(app.name) + MOST_EXTRA_DARK;
                trial.plot.apps.iter().filter(is_darker).count() as u64
            }
            Self::OutOfTurn => trial.with.out_of_turn.len() as u64,
            Self::Unforetold => trial.unforetold.len() as u64,
        }
    }
}

/// A count, kept apart for the two kinds of seed so that the noise of the faults hides no change in the others.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Split {
    pub no_fault: u64,
    pub faults: u64,
}

/// Requests that were lost.
#[derive(Debug, Clone, Copy, Default)]
pub struct Lost {
    pub without: f64,
    pub with: f64,
    pub least: f64,
}

impl Lost {
    pub fn of(trial: &Trial) -> Self {
        Self {
            without: trial.without.requests.lost(),
            with: trial.with.requests.lost(),
            least: trial.least_loss(),
        }
    }

    pub fn add(&mut self, other: Self) {
        self.without += other.without;
        self.with += other.with;
        self.least += other.least;
    }
}

/// All that is kept of one seed's trial.
#[derive(Debug)]
pub struct Score {
    pub plot: Plot,
    pub counts: BTreeMap<Count, u64>,
    pub lost: Lost,
    pub lost_by_cause: BTreeMap<Cause, Lost>,
    /// The ideal drainer too lost over a second's requests more than were lost without it.
    pub is_ideal_worse: bool,
    pub endings: Vec<String>,
    /// The departures that deserve `clean`: there was no fault, Offramp could see them whole, and they lost nothing.
    pub deserving: usize,
    /// Those of them that did not get it, each with how it left and what it got.
    pub doubted: Vec<(Way, String)>,
    pub breaches: Vec<String>,
}

impl Score {
    pub fn of(trial: &Trial) -> Self {
        let mut score = Self {
            plot: trial.plot.clone(),
            counts: Count::all().map(|count| (count, count.of(trial))).collect(),
            lost: Lost::of(trial),
            lost_by_cause: BTreeMap::new(),
            is_ideal_worse: trial.ideal.requests.lost() > trial.without.requests.lost() + REQUESTS_A_SECOND,
            endings: Vec::new(),
            deserving: 0,
            doubted: Vec::new(),
            breaches: trial.breaches(),
        };
        for departure in &trial.with.departures {
            score.endings.push(departure.ending().into());
            if trial.plot.trouble.is_none() && departure.was_provable && departure.lost == 0.0 {
                score.deserving += 1;
                if !departure.is_clean() {
                    let way = trial
                        .plot
                        .leavers
                        .iter()
                        .find(|leaver| leaver.node == departure.node)
                        .map(|leaver| leaver.way);
                    score.doubted.extend(way.map(|way| (way, departure.ending().to_owned())));
                }
            }
        }
        for loss in trial.without.requests.losses() {
            score.lost_by_cause.entry(loss.blame.cause).or_default().without += loss.requests;
        }
        for loss in trial.with.requests.losses() {
            score.lost_by_cause.entry(loss.blame.cause).or_default().with += loss.requests;
        }
        let ideal_is_best = trial.ideal.requests.lost() <= trial.without.requests.lost();
        let best = if ideal_is_best { &trial.ideal } else { &trial.without };
        for loss in best.requests.losses() {
            score.lost_by_cause.entry(loss.blame.cause).or_default().least += loss.requests;
        }
        score
    }
}

/// What a range of seeds came to.
pub struct Scores {
    pub seeds: Range<u64>,
    /// In the order of their seeds. One that panicked has none.
    pub all: Vec<Score>,
    /// What must never happen, each after its seed.
    pub breaches: Vec<String>,
}

impl Scores {
    pub fn of(seeds: Range<u64>) -> Self {
        Self::of_plots(seeds, Plot::of_seed)
    }

    pub fn of_plots(seeds: Range<u64>, plot: fn(u64) -> Plot) -> Self {
        let mut scores = Self { seeds: seeds.clone(), all: Vec::new(), breaches: Vec::new() };
        for (seed, score) in on_every_core(seeds, |seed| Score::of(&Trial::of(plot(seed)))) {
            let Some(score) = score else {
                scores.breaches.push(format!("seed {seed}: [panic]"));
                continue;
            };
            scores.breaches.extend(score.breaches.iter().map(|breach| format!("seed {seed}: {breach}")));
            scores.all.push(score);
        }
        scores
    }

    pub fn totals(&self) -> BTreeMap<Count, Split> {
        let mut totals = BTreeMap::<Count, Split>::new();
        for score in &self.all {
            for (count, amount) in &score.counts {
                let total = totals.entry(*count).or_default();
                if score.plot.trouble.is_some() {
                    total.faults += amount;
                } else {
                    total.no_fault += amount;
                }
            }
        }
        totals
    }

    pub fn deserving(&self) -> usize {
        self.all.iter().map(|score| score.deserving).sum()
    }

    pub fn doubted(&self) -> usize {
        self.all.iter().map(|score| score.doubted.len()).sum()
    }

    pub fn endings(&self) -> Tally {
        let mut endings = Tally::new();
        for ending in self.all.iter().flat_map(|score| &score.endings) {
            *endings.entry(ending.clone()).or_default() += 1;
        }
        endings
    }
}
