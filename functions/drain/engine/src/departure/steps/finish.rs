//! Sees that nothing is left under way, and names the outcome.

use jiff::SignedDuration;
use offramp_model::{
    drain::{Reason, Step},
    node::PodKind,
    seconds,
};

use super::{hand_back, streak::Streak};
use crate::{
    blocker::Blocker,
    departure::{Backstop, Context, Leaver, Phase, Setup, proof, stop_pods},
    policy::Policy,
    wait::{Progress, Wait, together, wait_on_any},
};

/// No tool that drains asks again less often than every 10 s.
const EVICTS_WITHIN: SignedDuration = seconds(15);

#[derive(Debug, Default)]
pub(super) struct Finish {
    /// Since when nothing has been left to do.
    done: Streak,
}

impl Finish {
    pub(super) fn advance(&mut self, leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
        if !leaver.node.is_absent() {
            wait_on_any(Backstop::new(leaver.record(), cx).blockers())?;
        }
        leaver.phase = Phase::Ending;
        together([
            wait_for_setup(leaver, cx),
            // Those that came back are asked to stop now.
            stop_pods::wait_for(PodKind::Workload, leaver, cx),
            wait_for_marks(leaver, cx),
            proof::progress(leaver, cx),
        ])?;

        // An instance that died early has left its load balancers too. Only a heartbeat tells the two apart.
        let done_since = self.done.extend(leaver.decision(), cx.now);
        leaver.hook.want_heartbeat(done_since);
        if leaver.hook.was_live_at(done_since, &leaver.journal) {
            return Ok(());
        }
        Wait::on(Blocker::Heartbeat(leaver.hook.heartbeat_failure().cloned())).pause()
    }
}

fn wait_for_setup(leaver: &Leaver, cx: &Context<'_>) -> Progress {
    if Setup::of(leaver, cx).is_unknown() {
        return Wait::on(Blocker::Unplaced(cx.inventory.instances.call().failure().cloned())).pause();
    }
    Ok(())
}

fn wait_for_marks(leaver: &Leaver, cx: &Context<'_>) -> Progress {
    if leaver.node.is_marked_as_far_as_it_can_be(&leaver.journal, cx.now) {
        return Ok(());
    }
    wait_on_any(leaver.node.blockers(&cx.inventory.nodes))
}

/// The other tool evicts as soon as a hold has reached its cap, so the departure stays a little longer to see that.
pub(crate) fn is_out_of_time(leaver: &Leaver, cx: &Context<'_>) -> bool {
    let record = leaver.record();
    if cx.now < record.deadline {
        return false;
    }
    if !record.is_hold_only() || !record.reached(Step::Found) {
        return true;
    }
    let awaits_evictions = cx.now < record.deadline + EVICTS_WITHIN && hand_back::watch(leaver, cx).is_err();
    let is_stopping = record.pods.values().any(|pod| pod.has_stopped() && pod.needs_a_stop_delay());
    !(awaits_evictions || (is_stopping && proof::progress(leaver, cx).is_err()))
}

pub(crate) fn reason_when_done(leaver: &Leaver, cx: &Context<'_>) -> Reason {
    let otherwise = if leaver.node.lacks_a_mark() { Reason::NodeRefused } else { Reason::Finished };
    trouble(leaver, cx).reason(leaver.policy()).unwrap_or(otherwise)
}

pub(crate) fn reason_at_deadline(leaver: &Leaver, cx: &Context<'_>) -> Reason {
    // A hold that has let go has done all its steps, and the judge names the pods that it did not see out.
    let has_handed_back =
        leaver.record().is_hold_only() && leaver.gate.is_letting_go() && leaver.pods.has_traffic_moved();
    let otherwise = if has_handed_back { Reason::Finished } else { leaver.policy().out_of_time };
    trouble(leaver, cx).reason(leaver.policy()).unwrap_or(otherwise)
}

/// What matters more than whether the steps finished.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Trouble {
    None,
    WrongSetup,
    Overridden,
}

fn trouble(leaver: &Leaver, cx: &Context<'_>) -> Trouble {
    if Setup::of(leaver, cx).why_wrong().next().is_some() {
        Trouble::WrongSetup
    } else if leaver.record().overridden.is_empty() {
        Trouble::None
    } else {
        Trouble::Overridden
    }
}

impl Trouble {
    fn reason(self, policy: &Policy) -> Option<Reason> {
        match self {
            Self::None => None,
            Self::WrongSetup => Some(Reason::WrongSetup),
            // Nobody is alarmed by what a reclaim forces.
            Self::Overridden if policy.out_of_time == Reason::SpotReclaim => Some(Reason::SpotReclaim),
            Self::Overridden => Some(Reason::Overridden),
        }
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::{
        marks::Mark,
        node::{Node, Sign},
    };

    use super::*;
    use crate::{
        cases::{at, by_hand, hold, hook, spot},
        departure::fixture::Scene,
    };

    #[test]
    fn is_finished_only_if_nothing_at_all_went_wrong() {
        use Reason::*;
        let scene = Scene::new(&[]);
        for (notice, overrides, lacks_cordon, when_done, at_deadline) in [
            (hook("a", 0), false, false, Finished, Deadline),
            (hook("a", 0), true, false, Overridden, Overridden),
            (hook("a", 0), false, true, NodeRefused, Deadline),
            (spot(0), true, false, SpotReclaim, SpotReclaim),
            (spot(0), false, false, Finished, SpotReclaim),
            (by_hand(0), false, false, Finished, Unfinished),
            (hold(Sign::Cordon, 0), false, false, Finished, HoldCapped),
        ] {
            let mut leaver = scene.leaver(notice);
            scene.view(&mut leaver, Node { cordoned: !lacks_cordon, ..Node::default() }, Vec::new(), 0);
            leaver.node.want(Mark::Cordon, at(0));
            if overrides {
                leaver.journal.intend_override("pod db was deleted");
            }
            let cx = scene.at(1);
            assert_eq!(
                (reason_when_done(&leaver, &cx), reason_at_deadline(&leaver, &cx)),
                (when_done, at_deadline)
            );
        }
    }

    #[test]
    fn a_wrong_setup_is_named_even_before_a_reclaim() {
        assert_eq!(Trouble::WrongSetup.reason(&crate::cases::spot_policy()), Some(Reason::WrongSetup));
    }
}
