//! One play of a plot, and what it came to.

use std::{cell::Cell, sync::Arc};

use super::{
    cast::{Cast, Player},
    conduct::Conduct,
    departure::Departure,
    requests::Requests,
    story::Story,
};
use crate::storms::{Plot, seeded, stage::Stage};

/// For a run of drain's schedule after the last party is done.
const AFTERMATH: f64 = 70.0;
/// Longer than a hold and then a hook can take. Requests that fail for good are counted until then.
const LONGEST_RUN: f64 = 4000.0;

pub struct Run {
    pub requests: Requests,
    /// Offramp's, in the order of the plot's leavers. A node can have none, or several.
    pub departures: Vec<Departure>,
    /// Each time that a node was taken out of its load balancers before its turn.
    pub out_of_turn: Vec<String>,
    /// What must never happen, whatever it costs in requests. Each begins with the name of its check.
    pub breaches: Vec<String>,
    /// Empty unless it was asked for.
    pub story: String,
}

impl Run {
    pub fn of(plot: &Plot, player: Player) -> Self {
        seeded(plot.seed, Self::play(plot, player, None))
    }

    /// Slower, as it keeps the story.
    pub fn told(plot: &Plot, player: Player) -> Self {
        seeded(plot.seed, Self::play(plot, player, Some(Story::default())))
    }

    async fn play(plot: &Plot, player: Player, mut story: Option<Story>) -> Self {
        let stage = Arc::new(match player {
            Player::Ideal(powers) => Stage::build(&powers.prepare(plot)),
            Player::Nobody | Player::Offramp => Stage::build(plot),
        });
        let cast = Cast::new(&stage, player);
        let mut requests = Requests::new(plot.health_checks);
        let mut conduct = matches!(player, Player::Offramp).then(|| Conduct::watch(&stage));

        let may_end = Cell::new(None);
        let parties = async {
            cast.play().await;
            may_end.set(Some(stage.cluster.state().now() + AFTERMATH));
            stage.stack.world().note_change();
            std::future::pending().await
        };
        let clients = async {
            loop {
                let next_look = requests.look(&stage.cluster.state(), &mut stage.stack.world());
                if let Some(conduct) = &mut conduct {
                    conduct.look(&stage);
                }
                if let Some(story) = &mut story {
                    story.look(&stage);
                }
                let (now, end) = (stage.cluster.state().now(), may_end.get().unwrap_or(LONGEST_RUN));
                let is_settled = next_look.is_none() && !requests.are_failing();
                if now >= LONGEST_RUN || (now >= end && is_settled) {
                    break;
                }
                let latest = if now < end { end } else { LONGEST_RUN };
                stage.cluster.next_change(Some(next_look.unwrap_or(latest).min(latest))).await;
            }
        };
        tokio::select! {
            biased;
            () = clients => {}
            () = parties => {}
        }

        let (out_of_turn, mut breaches) = conduct.map(Conduct::findings).unwrap_or_default();
        for complaint in &stage.stack.world().complaints {
            breaches.push(format!("[complaints] {complaint}"));
        }
        if may_end.get().is_none() {
            breaches.push("[it-ends] a party was still at work when the run ended".into());
        }
        let departures = Departure::all(&stage, &requests);
        let story = story.map(|story| story.tell(&stage, &requests, &departures)).unwrap_or_default();
        Self { requests, departures, out_of_turn, breaches, story }
    }
}
