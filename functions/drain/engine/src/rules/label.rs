//! May the exclusion label go on?
//!
//! A controller deregisters a labelled Node from all the groups that it manages at once. So the label waits
//! until we know that none of them needs the guard, and have seen each target that could vanish with no trace
//! of its wait. Reading those groups shows that, at the price of a second pass over them. On a busy board, reads
//! that were made for others often do.

use jiff::{SignedDuration, Timestamp};
pub(crate) use offramp_model::routes::is_tagged_for;
use offramp_model::{
    drain::{Reason, TargetType},
    seconds,
};

use super::deadline::{Timetable, patience};
use crate::policy::Label;

/// A read vouches for about as long as a pass takes: the first read of a pass is that old at its end.
const PASS_PER_GROUP: SignedDuration = SignedDuration::from_millis(600);
pub(crate) const LONGEST_PASS: SignedDuration = seconds(180);

pub(crate) fn pass(groups: usize) -> SignedDuration {
    (PASS_PER_GROUP * i32::try_from(groups).unwrap_or(i32::MAX)).min(LONGEST_PASS)
}

/// The most ARNs in one `DescribeTags`.
pub(crate) const MOST_TAGGED: usize = 20;

/// How many target groups' tags were asked for, how many were read, and how many of those are not the cluster's.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct TagSample {
    pub asked: usize,
    pub read: usize,
    pub unmanaged: usize,
}

/// How many more target groups' tags would bring the label sooner. Each call must spare it the read of some
/// unmanaged group, and a few calls show whether they do.
pub(crate) fn tags_worth_reading(TagSample { asked, read, unmanaged }: TagSample) -> usize {
    const SAMPLE: usize = 2 * MOST_TAGGED;
    if unmanaged > 0 && unmanaged * MOST_TAGGED >= read { usize::MAX } else { SAMPLE.saturating_sub(asked) }
}

/// Whether the label could take a Node out of the group. What could not be read might be true.
pub(crate) fn acts_on(targets: Option<TargetType>, tagged: Option<bool>, bound: Option<bool>) -> bool {
    targets != Some(TargetType::Ip) && (tagged != Some(false) || bound != Some(false))
}

/// Of a listing or a group that has not been read for this departure, and that no other read vouches for.
pub(crate) fn is_waited_for(failing_since: Option<Timestamp>, times: &Timetable, now: Timestamp) -> bool {
    failing_since.is_none_or(|since| now < since + times.patience(patience::SEARCH))
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Facts {
    /// Something that is unread [is waited for](is_waited_for).
    pub searching: bool,
    pub guarded: bool,
    /// How many Nodes would be excluded with this one, of how many. `None` until they have been listed.
    pub census: Option<(usize, usize)>,
}

pub(crate) fn is_due(facts: Facts, label: Label, times: &Timetable, now: Timestamp) -> Result<bool, Reason> {
    Ok(match (label, facts.census) {
        (Label::AtOnce, _) => true,
        (Label::AfterSearchIfRoom, None) => false,
        // The rest of the cluster could not carry the traffic.
        (Label::AfterSearchIfRoom, Some((out, all))) if out * 2 > all => return Err(Reason::HalfExcluded),
        // A hold has a way to end that harms nobody, so it never labels on a guess.
        (Label::AfterSearchIfRoom, _) => !facts.guarded && !facts.searching,
        (Label::AfterSearch, _) => !facts.guarded && (!facts.searching || now >= times.search_until()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cases::{at, until};

    #[test]
    fn waits_for_the_search_the_guard_and_room_in_the_cluster() {
        use Label::*;
        for (label, searching, guarded, census, now, expected) in [
            (AtOnce, true, true, None, 0, Ok(true)),
            (AfterSearch, true, false, None, 599, Ok(false)),
            (AfterSearch, true, false, None, 600, Ok(true)),
            (AfterSearch, false, true, None, 600, Ok(false)),
            (AfterSearch, false, false, Some((9, 9)), 0, Ok(true)),
            (AfterSearchIfRoom, false, false, None, 0, Ok(false)),
            (AfterSearchIfRoom, true, false, Some((1, 4)), 600, Ok(false)),
            (AfterSearchIfRoom, false, false, Some((2, 4)), 0, Ok(true)),
            (AfterSearchIfRoom, false, false, Some((3, 5)), 0, Err(Reason::HalfExcluded)),
        ] {
            let facts = Facts { searching, guarded, census };
            assert_eq!(is_due(facts, label, &until(1800), at(now)), expected, "{label:?} {facts:?}");
        }
    }

    #[test]
    fn a_read_that_fails_is_waited_for_a_minute_and_less_in_a_short_drain() {
        for (failing_since, deadline, now, expected) in [
            (None, 1800, 500, true),
            (Some(10), 1800, 69, true),
            (Some(10), 1800, 70, false),
            (Some(10), 100, 20, false),
        ] {
            assert_eq!(is_waited_for(failing_since.map(at), &until(deadline), at(now)), expected, "at {now}");
        }
    }

    #[test]
    fn tags_are_read_first_only_while_they_turn_up_unmanaged_groups() {
        for (asked, read, unmanaged, expected) in
            [(0, 0, 0, 40), (40, 0, 0, 0), (40, 40, 2, usize::MAX), (40, 40, 1, 0)]
        {
            assert_eq!(
                tags_worth_reading(TagSample { asked, read, unmanaged }),
                expected,
                "{unmanaged} of {read}"
            );
        }
    }

    #[test]
    fn only_a_group_that_is_known_to_be_unmanaged_is_beyond_the_label() {
        let instances = Some(TargetType::Instance);
        for (targets, tagged, bound, expected) in [
            (instances, Some(false), Some(false), false),
            (instances, Some(true), Some(false), true),
            (instances, Some(false), Some(true), true),
            (instances, None, Some(false), true),
            (instances, Some(false), None, true),
            (None, Some(true), None, true),
            (Some(TargetType::Ip), Some(true), Some(true), false),
        ] {
            assert_eq!(acts_on(targets, tagged, bound), expected, "{targets:?} {tagged:?} {bound:?}");
        }
        for (key, value, expected) in [
            ("elbv2.k8s.aws/cluster", "prod", true),
            ("elbv2.k8s.aws/cluster", "staging", false),
            ("kubernetes.io/cluster/prod", "owned", true),
        ] {
            assert_eq!(is_tagged_for("prod", &[(key.into(), value.into())].into()), expected);
        }
    }
}
