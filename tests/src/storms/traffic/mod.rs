//! The storm whose judge is the traffic. Each [`Plot`] is played three times: with Offramp, without it, and with
//! an ideal drainer. The [requests] that the plays lose are compared, and the [ratchet] keeps the counts from rising.

mod cast;
mod conduct;
mod counts;
mod departure;
mod foresight;
mod ideal;
pub mod ratchet;
pub mod requests;
mod run;
mod story;

use std::{fmt, ops::Range};

pub use self::{
    cast::Player,
    counts::{Count, Lost, Score, Scores, Split},
    departure::Departure,
    ideal::Powers,
    run::Run,
};
use super::{Plot, on_every_core};

/// How much longer a load balancer may be dark with Offramp than without.
pub const MOST_EXTRA_DARK: f64 = 25.0;

pub struct Trial {
    pub plot: Plot,
    pub with: Run,
    pub without: Run,
    /// With no more powers than Offramp has.
    pub ideal: Run,
    /// The risks that a record found, that could be known beforehand, and that `plan` or `doctor` missed.
    pub unforetold: Vec<String>,
}

impl Trial {
    pub fn of(plot: Plot) -> Self {
        Self::play(plot, Run::of)
    }

    /// Slower, as it keeps each run's story.
    pub fn told(plot: Plot) -> Self {
        Self::play(plot, Run::told)
    }

    fn play(plot: Plot, run: fn(&Plot, Player) -> Run) -> Self {
        let with = run(&plot, Player::Offramp);
        Self {
            // With a surge, whether a last pod is at risk depends on its replacement.
            unforetold: if plot.asks_for_surges {
                Vec::new()
            } else {
                foresight::unforetold(&plot, &with.departures)
            },
            with,
            without: run(&plot, Player::Nobody),
            ideal: run(&plot, Player::Ideal(Powers::default())),
            plot,
        }
    }

    /// What a drainer with Offramp's powers could have kept the loss to.
    pub fn least_loss(&self) -> f64 {
        self.ideal.requests.lost().min(self.without.requests.lost())
    }

    /// What must never happen, in any of the plays.
    pub fn breaches(&self) -> Vec<String> {
        let mut breaches = self.with.breaches.clone();
        breaches.extend(self.without.breaches.iter().map(|breach| format!("{breach}, without Offramp")));
        breaches.extend(self.ideal.breaches.iter().map(|breach| format!("{breach}, with the ideal drainer")));
        breaches
    }
}

/// Plays each seed without its trouble, by the ideal drainer with every power. Gives what it lost or broke. That must
/// be nothing, or the model loses requests that nobody could save.
pub fn losses_with_every_power(seeds: Range<u64>) -> Vec<String> {
    let play = |seed| Run::of(&Plot { trouble: None, ..Plot::of_seed(seed) }, Player::Ideal(Powers::ALL));
    let mut losses = Vec::new();
    for (seed, run) in on_every_core(seeds, play) {
        let Some(run) = run else {
            losses.push(format!("seed {seed}: [panic]"));
            continue;
        };
        losses.extend(run.breaches.iter().map(|breach| format!("seed {seed}: {breach}")));
        losses.extend(run.requests.losses().iter().map(|loss| format!("seed {seed}: {loss:?}")));
    }
    losses
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:?}", self.plot)?;
        let runs = [
            ("Without Offramp", &self.without),
            ("With the ideal drainer", &self.ideal),
            ("With Offramp", &self.with),
        ];
        for (title, run) in runs {
            write!(f, "\n{title}: {:.0} requests lost", run.requests.lost())?;
            for app in &self.plot.apps {
                write!(f, ", {} dark for {:.1} s", app.name, run.requests.dark(app.name))?;
            }
            write!(f, "\n{}", run.story)?;
        }
        writeln!(f)?;
        for line in self.with.out_of_turn.iter().chain(&self.unforetold).chain(&self.breaches()) {
            writeln!(f, "{line}")?;
        }
        for count in Count::all().filter(|count| count.of(self) > 0) {
            writeln!(f, "{count}: {}", count.of(self))?;
        }
        Ok(())
    }
}
