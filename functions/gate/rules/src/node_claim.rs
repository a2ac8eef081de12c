//! When does Karpenter stop waiting for a Node's pods?

use jiff::{SignedDuration, Timestamp};

/// What a Node's NodeClaim says of its end, as it is written there.
#[derive(Debug, Clone, Copy)]
pub struct NodeClaim<'a> {
    /// The annotation `karpenter.sh/nodeclaim-termination-timestamp`.
    pub terminates: Option<&'a str>,
    /// `spec.terminationGracePeriod`.
    pub grace: Option<&'a str>,
    /// Its own deletion timestamp, or else the Node's.
    pub deleted: Timestamp,
}

impl NodeClaim<'_> {
    /// When Karpenter stops waiting for pods. Its first request can come before it has written the annotation.
    pub fn deadline(&self) -> Option<Timestamp> {
        let planned = || self.deleted.checked_add(self.grace?.parse::<SignedDuration>().ok()?).ok();
        self.terminates.and_then(|time| time.parse().ok()).or_else(planned)
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::cases::at;

    use super::*;

    #[test]
    fn karpenters_deadline_is_its_annotation_or_will_be() {
        for (terminates, grace, expected) in [
            (Some("1970-01-01T00:02:00Z"), Some("1h"), Some(120)),
            (None, Some("1h0m30s"), Some(3640)),
            (Some("soon"), Some("5m"), Some(310)),
            (None, Some("99999999999h"), None),
            (None, None, None),
        ] {
            assert_eq!(
                NodeClaim { terminates, grace, deleted: at(10) }.deadline(),
                expected.map(at),
                "{grace:?}"
            );
        }
    }
}
