//! Waits until no load balancer can send the instance a request. The schedule makes the calls, for all at once.

use offramp_model::drain::{BalancerId, Step, Warning};

use super::{hand_back, streak::Streak};
use crate::{
    action::Failure,
    blocker::Blocker,
    departure::{Context, Leaver},
    wait::{Progress, Wait, together, wait_on_any},
};

#[derive(Debug, Default)]
pub(super) struct Leave {
    /// Since when no known load balancer has held it back.
    clear: Streak,
}

impl Leave {
    pub(super) fn advance(&mut self, leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
        hand_back::let_go_early(leaver, cx);
        together([
            wait_for_unseen_nlb(leaver, cx),
            leaver.search.progress(cx),
            wait_for_deregistrations(leaver, cx),
            wait_for_delays(leaver, cx),
        ])?;
        // A load balancer may have been made meanwhile.
        let clear_since = self.clear.extend(leaver.decision(), cx.now);
        cx.inventory.balancers.wait_for_listing(clear_since)?;

        let has_left_since =
            |left| leaver.memberships.end() <= left && leaver.record().blind_since <= Some(left);
        if !leaver.record().seen.left_at.is_some_and(has_left_since) {
            leaver.journal.seen().left_at = Some(clear_since);
        }
        for id in leaver.memberships.registered() {
            leaver.journal.warn(Warning::StillRegistered(id.clone()));
        }
        if !leaver.record().reached(Step::LeftBalancers) {
            leaver.journal.reach(Step::LeftBalancers, cx.now);
            // After a crash, nothing else would show that the pods stopped after this.
            leaver.journal.store_soon();
        }
        Ok(())
    }
}

fn wait_for_unseen_nlb(leaver: &Leaver, cx: &Context<'_>) -> Progress {
    let Some(blind_since) = leaver.record().blind_since else { return Ok(()) };
    let settled = blind_since + cx.settings.nlb_settle;
    // A reclaim leaves no time for it.
    if cx.now < settled && !leaver.policy().is_urgent() && cx.inventory.balancers.kinds().settling {
        return Wait::on(Blocker::Settling(settled)).pause();
    }
    Ok(())
}

fn wait_for_deregistrations(leaver: &Leaver, cx: &Context<'_>) -> Progress {
    if leaver.is_deregistered() {
        return Ok(());
    }
    let blocker = |id: &BalancerId| {
        if leaver.record().balancers[id].keeps_returning() {
            return Blocker::KeepsReturning(id.clone());
        }
        let failure = failure_of(id, cx).or_else(|| leaver.journal.saving().failure().cloned());
        Blocker::Registered { balancer: id.clone(), failure }
    };
    let registered = leaver.memberships.registered();
    wait_on_any(Blocker::first_of(registered.iter().map(blocker), registered.len()))
}

fn wait_for_delays(leaver: &Leaver, cx: &Context<'_>) -> Progress {
    let memberships = &leaver.memberships;
    if memberships.has_waited(leaver.record(), cx.now) {
        return Ok(());
    }
    let end = memberships.end();
    let blocker = |(due, id): (_, &BalancerId)| Blocker::Leaving {
        balancer: id.clone(),
        due,
        failure: failure_of(id, cx),
    };
    let leaving = memberships.leaving();
    let mut why = Blocker::first_of(leaving.clone().rev().map(blocker), leaving.len());
    if why.is_empty() {
        let unconfirmed = Vec::from_iter(memberships.left_long_ago(leaver.record()).map(|id| (end, id)));
        why = Blocker::first_of(unconfirmed.iter().copied().map(blocker), unconfirmed.len());
    }
    // An NLB's target group that has been deleted still gets its settle time.
    Wait::on_any(why).unwrap_or(Wait::on(Blocker::Settling(end))).until(end).pause()
}

fn failure_of(id: &BalancerId, cx: &Context<'_>) -> Option<Failure> {
    let balancer = cx.inventory.balancers.get(id)?;
    match balancer.failure() {
        None if balancer.is_by_address() => cx.inventory.addresses.failure().cloned(),
        failure => failure.cloned(),
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::drain::Health;

    use super::*;
    use crate::{
        cases::{at, hook},
        departure::fixture::Scene,
    };

    #[test]
    fn has_left_only_by_a_read_after_the_wait_and_a_listing_after_that() {
        let (mut scene, mut leave) = (Scene::new(&["web", "nlb"]), Leave::default());
        let mut leaver = scene.leaver(hook("a", 0));
        scene.read(&mut leaver, "nlb", None, true, 0);
        scene.read(&mut leaver, "web", Some(Health::Draining), true, 0);
        assert!(leave.advance(&mut leaver, &scene.at(400)).is_err());
        scene.read(&mut leaver, "web", None, true, 400);
        leaver.journal.note_blindness(&crate::departure::fixture::id("nlb"), at(400));
        scene.list(&[], 500);
        assert!([519, 520].iter().all(|second| leave.advance(&mut leaver, &scene.at(*second)).is_err()));
        scene.list(&[], 521);
        assert_eq!(leave.advance(&mut leaver, &scene.at(522)), Ok(()));
    }
}
