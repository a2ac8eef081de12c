//! Are its volumes still worth waiting for? A pod's replacement cannot start until they have detached.

#[derive(Debug, Clone, Copy)]
pub(crate) struct Facts {
    /// Whether any but the staying pods' is attached, as listed since the pods went. `None` until then.
    pub attached: Option<bool>,
    pub listing_failed: bool,
    /// Some pod that we saw go had one.
    pub expected: bool,
    pub node_not_ready: bool,
    pub out_of_time: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Done,
    Wait,
    /// With a warning.
    GiveUp,
}

pub(crate) fn verdict(facts: Facts) -> Verdict {
    match facts {
        Facts { attached: Some(false), .. } | Facts { node_not_ready: true, .. } => Verdict::Done,
        Facts { attached: None, expected: false, .. } if facts.listing_failed || facts.out_of_time => {
            Verdict::Done
        }
        Facts { out_of_time: true, .. } => Verdict::GiveUp,
        _ => Verdict::Wait,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warns_only_of_volumes_that_there_is_reason_to_believe_in() {
        use Verdict::*;
        for (attached, listing_failed, expected, node_not_ready, out_of_time, verdict) in [
            (Some(false), false, true, false, false, Done),
            (Some(true), false, false, false, false, Wait),
            (Some(true), false, false, false, true, GiveUp),
            (Some(true), false, true, true, false, Done),
            (None, false, false, false, false, Wait),
            (None, false, false, false, true, Done),
            (None, true, false, false, false, Done),
            (None, true, true, false, false, Wait),
            (None, true, true, false, true, GiveUp),
        ] {
            let facts = Facts { attached, listing_failed, expected, node_not_ready, out_of_time };
            assert_eq!(super::verdict(facts), verdict, "{facts:?}");
        }
    }
}
