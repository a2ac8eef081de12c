//! Which instances wait in our hook with no drain, and what should the operator look for?

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    deployment::{Deployment, logs},
    drain::State,
    ids::InstanceId,
    scaling::Member,
};

use super::Summary;

/// Auto Scaling does not say whose hook an instance waits in. EKS's own holds one for up to half an hour.
const IN_ANOTHER_HOOK: SignedDuration = SignedDuration::from_hours(1);

/// What the table shows of a waiting instance. Of several, the greatest counts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trace {
    #[default]
    None,
    Ended(Timestamp),
    Running,
}

impl Trace {
    /// A drain by hand or a hold completes no hook.
    pub fn of(drain: &Summary) -> Self {
        match drain.ended {
            _ if !drain.has_hook => Self::None,
            Some(at) => Self::Ended(at),
            None if drain.state == State::Running => Self::Running,
            None => Self::None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stalled {
    pub instance: InstanceId,
    pub group: String,
    /// The likely cause, and where to look.
    pub cause: String,
}

impl Stalled {
    /// For an instance that waits in some hook of an Auto Scaling group that has ours.
    pub fn judge(
        waiting: Member,
        trace: Trace,
        deployment: Option<&Deployment>,
        stack: &str,
        now: Timestamp,
    ) -> Option<Self> {
        let logs = logs(stack);
        let cause = match (trace, deployment) {
            (Trace::Running, _) => return None,
            (Trace::Ended(at), _) if now.duration_since(at) < IN_ANOTHER_HOOK => return None,
            (_, None) => format!(
                "drain is off, failing or an earlier release, as it has stored no settings: check DrainMode, and {logs}"
            ),
            (_, Some(it)) if it.is_silent(now) => {
                format!(
                    "drain should run every minute, and last did at {:.0}: check DrainMode, and {logs}",
                    it.stored_at()
                )
            }
            (Trace::Ended(at), _) => {
                format!("its last drain ended at {at:.0}, so another hook may be holding it")
            }
            (Trace::None, _) => format!(
                "drain should take it on within a minute; if not, another hook holds it or drain is failing: {logs}"
            ),
        };
        Some(Self { instance: waiting.instance, group: waiting.group, cause })
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::{
        drain::{ByHand, Cause, Reason},
        scaling::Lifecycle,
        settings::Settings,
    };

    use super::*;
    use crate::cases::*;

    #[test]
    fn names_the_likely_cause_unless_a_drain_runs_or_has_just_ended() {
        let settings = Settings::read(|_| None).unwrap();
        for (record, last_run, expected) in [
            (running(hook(), 90), None, None),
            (ended(30, 41, Reason::Finished), None, None),
            (ended(30, 40, Reason::Finished), Some(100), Some("another hook may be")),
            (running(hook(), 0), None, Some("stored no settings")),
            (running(hook(), 0), Some(90), Some("last did at 2026-12-01T15:30:00Z")),
            (running(Cause::Manual { group: None }, 90), Some(99), Some("/aws/lambda/prod-drain")),
        ] {
            let trace = Trace::of(&Summary::new(record, &ByHand::default(), at(100)));
            let deployment = last_run.map(|minute| Deployment::new(&settings, |_| None, "1", at(minute)));
            let waiting =
                Member { instance: instance(1), group: "workers".into(), state: Lifecycle::Waiting };
            let cause =
                Stalled::judge(waiting, trace, deployment.as_ref(), "prod", at(100)).map(|it| it.cause);
            assert_eq!(cause.is_some(), expected.is_some(), "{trace:?}: {cause:?}");
            assert!(cause.unwrap_or_default().contains(expected.unwrap_or_default()), "{expected:?}");
        }
    }
}
