//! Which load balancers would a controller take a labelled Node out of, and how soon?

use jiff::SignedDuration;
use offramp_model::{drain::TargetType, seconds};

/// A controller that has taken no target out for this long has finished, or is not there.
pub(crate) const CONTROLLER_QUIET: SignedDuration = seconds(30);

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

#[cfg(test)]
mod tests {
    use offramp_model::routes::is_tagged_for;

    use super::*;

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
