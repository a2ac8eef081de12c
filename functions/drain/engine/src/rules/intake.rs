//! Which notices are live, and which departure do they belong to?

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Cause, HookAction, Notice, Previous, Reason, Record, Step, Warning},
    ids::InstanceId,
    scaling::{Lifecycle, Member},
    seconds,
};

use super::deadline::sooner_than;
use crate::{
    action::Proof,
    resume::{Beginning, carry},
};

/// From a spot warning to the reclaim.
const SPOT_NOTICE: SignedDuration = seconds(120);
/// How long after its deadline a finished spot drain or hold still takes in what follows it.
const SEQUEL: SignedDuration = seconds(3600);
/// How long after a hook's drain a hold or a spot warning can only be that departure's tail. Later, a warm
/// pool may have sent the instance back.
const TAIL: SignedDuration = seconds(300);

/// When EC2 takes the instance. `None` if that is past.
pub fn reclaim_at(warned: Option<Timestamp>, now: Timestamp) -> Option<Timestamp> {
    let reclaim_at = warned.unwrap_or(now).min(now) + SPOT_NOTICE;
    (reclaim_at > now).then_some(reclaim_at)
}

/// Who is responsible for an instance that has had a spot warning.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SpotOwner {
    /// This Auto Scaling group, which has our hook.
    Hooked(String),
    /// Ours to take out of its load balancers, if it is a Node and the gate acts.
    Unhooked,
    Left,
}

/// `hooked`: the member's Auto Scaling group has our hook.
pub fn spot_owner(member: Option<Member>, hooked: bool) -> SpotOwner {
    match member {
        Some(Member { state: Lifecycle::Released, .. }) => SpotOwner::Left,
        Some(Member { group, .. }) if hooked => SpotOwner::Hooked(group),
        _ => SpotOwner::Unhooked,
    }
}

/// Events are best effort. These are the actions, of instances that wait in a hook, that no notice tells of.
pub fn unnoticed(waiting: Vec<Member>, notices: &[Notice]) -> Vec<(InstanceId, HookAction)> {
    let noticed =
        |id: &InstanceId| notices.iter().any(|notice| notice.instance == *id && notice.action().is_some());
    let unnoticed = waiting.into_iter().filter(|member| !noticed(&member.instance));
    unnoticed.map(|Member { instance, group, .. }| (instance, HookAction { group, token: None })).collect()
}

/// An instance's notices, by what Auto Scaling says of them.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Sorted {
    /// Oldest first.
    pub live: Vec<Notice>,
    pub ended: Vec<Notice>,
    /// To be checked again.
    pub unproved: Vec<Notice>,
    /// Refused by AWS until their deadline.
    pub dropped: Vec<Notice>,
    pub failure: Option<String>,
}

/// `allowed` is a drain's time.
pub(crate) fn sort(proofs: Vec<(Notice, Proof)>, allowed: SignedDuration, now: Timestamp) -> Sorted {
    let mut sorted = Sorted::default();
    for (notice, proof) in proofs {
        let pile = match &proof {
            Proof::NotNeeded | Proof::Beats(Err(_) | Ok(Some(Lifecycle::Waiting | Lifecycle::Leaving))) => {
                &mut sorted.live
            }
            // That a heartbeat fails for an action that has ended is not documented, so the state must agree.
            Proof::Beats(Ok(_)) | Proof::Ended => &mut sorted.ended,
            Proof::Refused(_) if now >= notice.at + allowed => &mut sorted.dropped,
            Proof::Refused(_) | Proof::Unanswered(_) => &mut sorted.unproved,
        };
        pile.push(notice);
        if let Proof::Refused(failure) | Proof::Unanswered(failure) = proof {
            sorted.failure = Some(failure);
        }
    }
    sorted.live.sort_by_key(|notice| notice.at);
    sorted
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Relation {
    /// The record is unfinished, and these are its notices. Or it is a finished spot drain's, whose hook is only
    /// to be completed.
    Resumes,
    /// They tell of what is over, and start nothing.
    Repeats,
    /// The record is a hold's, and they came after it. They get all their steps.
    Continues,
    Unrelated,
}

/// Whether the notice tells only of a departure that is over.
pub(crate) fn repeats(last: &Record, notice: &Notice) -> bool {
    let Some(completed) = last.at(Step::Completed) else { return false };
    if notice.action().is_some() {
        return false;
    }
    let is_news_of_others = notice.is_hold() || notice.reclaim_at().is_some();
    let is_tail = is_news_of_others && last.action().is_some() && notice.at <= completed + TAIL;
    last.holds(notice) || is_tail
}

/// How the notices relate to the instance's latest record.
pub(crate) fn relation(last: &Record, notices: &Sorted) -> Relation {
    let Sorted { live, ended, unproved, dropped, .. } = notices;
    let news = Vec::from_iter(live.iter().filter(|notice| !repeats(last, notice)));
    let is_sequel = |notice: &Notice| notice.at <= last.deadline + SEQUEL;
    let follows = |notice: &Notice| {
        !last.holds(notice) && is_sequel(notice) && !matches!(notice.cause, Cause::Manual { .. })
    };
    if last.is_hold_only() && last.reason != Some(Reason::CalledOff) && news.iter().copied().any(follows) {
        return Relation::Continues;
    }
    if !last.reached(Step::Completed) {
        // Notices are deleted only once their record is closed, so an open record is ours if they remain. A drain
        // by hand's own is in no table, and only its command has it.
        let is_of_record = |notice: &Notice| last.by_hand().map_or(last.holds(notice), |own| own == notice);
        let ours = [live, ended, unproved, dropped].into_iter().flatten().any(is_of_record);
        return if ours { Relation::Resumes } else { Relation::Unrelated };
    }
    let Some(first) = news.first() else { return Relation::Repeats };
    let is_hook_after_spot =
        last.reclaim_at().is_some() && news.iter().any(|notice| notice.action().is_some());
    if is_hook_after_spot && is_sequel(first) { Relation::Resumes } else { Relation::Unrelated }
}

/// Whether the notice is to be added to the record. An outcome never answers for a notice that came after it, unless
/// EC2 is taking the instance anyway.
pub(crate) fn joins(record: &Record, notice: &Notice) -> bool {
    !record.holds(notice) && (record.outcome.is_none() || record.reclaim_at().is_some())
}

/// The record that the notices go on from or begin, and its revision in the table. `deadline` is a new one's.
pub(crate) fn open(
    previous: Previous,
    notices: &Sorted,
    deadline: impl Fn(&Notice) -> Timestamp,
    now: Timestamp,
) -> Option<(Record, u64)> {
    let begin = |after: Option<&str>, first: Option<&Notice>| {
        first.map(|notice| Record {
            terms_pending: notice.group().is_some(),
            ..Record::new(notice.clone(), after, deadline(notice))
        })
    };
    let (last, revision) = match previous {
        Previous::None => return Some((begin(None, notices.live.first())?, 0)),
        Previous::Unreadable { id, why } => {
            let mut record = begin(Some(&id), notices.live.first())?;
            record.blind_since = Some(now);
            record
                .warn(Warning::Other(format!("drained afresh, as its earlier record cannot be read: {why}")));
            return Some((record, 0));
        }
        Previous::Record { record, revision } => (*record, revision),
    };
    let Sorted { live, ended, dropped, .. } = notices;
    match relation(&last, notices) {
        Relation::Repeats => None,
        Relation::Resumes if live.is_empty() && ended.is_empty() && dropped.is_empty() => None,
        Relation::Resumes => Some((last, revision)),
        Relation::Continues => {
            let record = begin(None, last.notices.first())?;
            Some((carry(last, record, Beginning::AfterHold), revision))
        }
        Relation::Unrelated => {
            let mut record =
                begin(Some(&last.id), notices.live.iter().find(|notice| !repeats(&last, notice)))?;
            if record.noticed() <= last.deadline + SEQUEL {
                record = sooner_than(&last, record);
            }
            if last.is_restorable() {
                record = carry(last, record, Beginning::AfterDrainByHand);
            }
            Some((record, 0))
        }
    }
}

/// Whether the notices show that the record's lifecycle action is over, or can never be completed.
pub(crate) fn ends(record: &Record, notices: &Sorted) -> bool {
    let token = |action: Option<&HookAction>| action?.token.clone();
    let is_later =
        |notice: &Notice| token(record.action()).zip(token(notice.action())).is_some_and(|(a, b)| a != b);
    notices.ended.iter().chain(&notices.dropped).any(|notice| record.holds(notice))
        || notices.live.iter().any(is_later)
}

#[cfg(test)]
mod tests {
    use offramp_model::node::Sign;

    use super::*;
    use crate::cases::{at, by_hand, hold, hook, instance, record, spot};

    fn live(live: Vec<Notice>) -> Sorted {
        Sorted { live, ..Sorted::default() }
    }

    fn closed(notice: Notice, reason: Reason) -> Record {
        let mut record = record(notice);
        record.close(reason, at(60));
        record
    }

    #[test]
    fn a_notice_is_live_only_if_the_heartbeat_and_the_state_agree() {
        let failed = || "no".to_owned();
        for (proof, second, piles) in [
            (Proof::NotNeeded, 0, [1, 0, 0, 0]),
            (Proof::Beats(Ok(Some(Lifecycle::Waiting))), 0, [1, 0, 0, 0]),
            (Proof::Beats(Err(failed())), 0, [1, 0, 0, 0]),
            (Proof::Beats(Ok(Some(Lifecycle::InService))), 0, [0, 1, 0, 0]),
            (Proof::Beats(Ok(None)), 0, [0, 1, 0, 0]),
            (Proof::Ended, 0, [0, 1, 0, 0]),
            (Proof::Unanswered(failed()), 9999, [0, 0, 1, 0]),
            (Proof::Refused(failed()), 1799, [0, 0, 1, 0]),
            (Proof::Refused(failed()), 1800, [0, 0, 0, 1]),
        ] {
            let it = sort(vec![(hook("a", 0), proof.clone())], seconds(1800), at(second));
            assert_eq!(
                [it.live, it.ended, it.unproved, it.dropped].map(|pile| pile.len()),
                piles,
                "{proof:?}"
            );
        }
    }

    #[test]
    fn one_departure_has_one_record() {
        use Reason::{CalledOff, Finished, HoldCapped};
        use Relation::*;
        let cordon = || hold(Sign::Cordon, 0);
        let joined = Record { notices: vec![by_hand(0), cordon()], ..record(by_hand(0)) };
        let unproved = Sorted { unproved: vec![hook("a", 0)], ..live(vec![spot(9)]) };
        for (last, notices, expected) in [
            (record(hook("a", 0)), live(vec![hook("a", 0)]), Resumes),
            (record(hook("a", 0)), unproved, Resumes),
            (record(hook("a", 0)), live(vec![hook("b", 900)]), Unrelated),
            (record(by_hand(0)), live(vec![hook("a", 9)]), Unrelated),
            (record(cordon()), live(vec![cordon()]), Resumes),
            (record(cordon()), live(vec![hook("a", 500)]), Continues),
            (joined, live(vec![cordon()]), Unrelated),
            (closed(hook("a", 0), Finished), live(vec![hook("b", 900)]), Unrelated),
            (closed(hook("a", 0), Finished), live(vec![hold(Sign::Cordon, 70)]), Repeats),
            (closed(hook("a", 0), Finished), live(vec![hold(Sign::Cordon, 900)]), Unrelated),
            (closed(hook("a", 0), Finished), live(vec![spot(70)]), Repeats),
            (closed(spot(0), Finished), live(vec![spot(0)]), Repeats),
            (closed(spot(0), Finished), live(vec![spot(0), hook("a", 900)]), Resumes),
            (closed(cordon(), Finished), live(vec![hook("a", 100)]), Continues),
            (closed(cordon(), HoldCapped), live(vec![hold(Sign::Deletion, 500)]), Continues),
            (closed(cordon(), Finished), live(vec![hook("a", 9000)]), Unrelated),
            (closed(cordon(), Finished), live(vec![by_hand(100)]), Unrelated),
            (closed(cordon(), CalledOff), live(vec![hook("a", 100)]), Unrelated),
        ] {
            assert_eq!(relation(&last, &notices), expected, "{:?} then {notices:?}", last.notices);
        }
    }

    #[test]
    fn a_hook_decides_a_holds_outcome_anew_and_never_a_spot_drains() {
        for (first, outcome_stands) in [(spot(0), true), (hold(Sign::Cordon, 0), false)] {
            let previous =
                Previous::Record { record: Box::new(closed(first, Reason::Finished)), revision: 7 };
            let (record, revision) = open(previous, &live(vec![hook("a", 200)]), |_| at(1), at(200)).unwrap();
            assert_eq!((record.outcome.is_some(), revision), (outcome_stands, 7));
        }
    }

    #[test]
    fn an_action_ends_when_aws_says_so_or_a_later_one_is_live() {
        let ended = |notice| Sorted { ended: vec![notice], ..Sorted::default() };
        for (notices, expected) in [
            (ended(hook("a", 0)), true),
            (ended(hook("older", 0)), false),
            (live(vec![hook("b", 9)]), true),
            (live(vec![hook("", 9), spot(9)]), false),
        ] {
            assert_eq!(ends(&record(hook("a", 0)), &notices), expected, "{notices:?}");
        }
    }

    #[test]
    fn a_spot_warning_counts_from_when_it_was_sent_and_never_from_the_future() {
        let cases = [(Some(70), Some(190)), (None, Some(320)), (Some(900), Some(320)), (Some(80), Some(200))];
        for (warned, expected) in cases {
            assert_eq!(reclaim_at(warned.map(at), at(200)), expected.map(at).filter(|it| *it > at(200)));
        }
    }

    #[test]
    fn only_a_hooks_notice_spares_an_instance_adoption() {
        let waiting =
            || vec![Member { instance: instance(1), group: "workers".into(), state: Lifecycle::Waiting }];
        assert_eq!([spot(0), hook("a", 0)].map(|notice| unnoticed(waiting(), &[notice]).len()), [1, 0]);
    }
}
