//! What a step says when it is not done.
//!
//! A departure's blockers, the lookups that are made for it and the time that it wakes all follow from this. So no wait
//! is silent, and none forgets to ask for what would end it.

use jiff::Timestamp;
use offramp_model::drain::Reason;

use crate::{blocker::Blocker, inventory::Query};

/// For a need that any answer meets, however old.
pub(crate) const ANY_AGE: Timestamp = Timestamp::MIN;

/// `Ok` once the step is done, so that `?` leads to the next one.
pub(crate) type Progress = Result<(), Pause>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Pause {
    Wait(Wait),
    /// The whole departure ends here.
    Stop(Reason, Vec<Blocker>),
}

impl Pause {
    pub(crate) fn stop(reason: Reason) -> Self {
        Self::Stop(reason, Vec::new())
    }
}

/// A fact to ask for, with the oldest answer that will do.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Need {
    /// One of the lookups that all departures share.
    Lookup(Query, Timestamp),
    /// A listing of the load balancers.
    Balancers(Timestamp),
    /// A view of its Node and pods.
    View(Timestamp),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Wait {
    why: Vec<Blocker>,
    needs: Vec<Need>,
    until: Option<Timestamp>,
}

impl Wait {
    pub(crate) fn on(why: Blocker) -> Self {
        Self { why: vec![why], needs: Vec::new(), until: None }
    }

    /// `None` if there is nothing to wait for.
    pub(crate) fn on_any(why: Vec<Blocker>) -> Option<Self> {
        if why.is_empty() { None } else { Some(Self { why, needs: Vec::new(), until: None }) }
    }

    pub(crate) fn needing(mut self, needs: impl IntoIterator<Item = Need>) -> Self {
        self.needs.extend(needs);
        self
    }

    pub(crate) fn for_lookup(self, query: Query, newer_than: Timestamp) -> Self {
        self.needing([Need::Lookup(query, newer_than)])
    }

    /// For a wait that the clock ends.
    pub(crate) fn until(self, time: Timestamp) -> Self {
        Self { until: Some(time), ..self }
    }

    pub(crate) fn pause(self) -> Progress {
        Err(Pause::Wait(self))
    }

    pub(crate) fn why(&self) -> &[Blocker] {
        &self.why
    }

    pub(crate) fn needs(&self) -> &[Need] {
        &self.needs
    }

    pub(crate) fn ends(&self) -> Option<Timestamp> {
        self.until
    }

    fn and(mut self, other: Self) -> Self {
        self.why.extend(other.why);
        self.needs.extend(other.needs);
        self.until = self.until.into_iter().chain(other.until).min();
        self
    }
}

/// Done if nothing blocks.
pub(crate) fn wait_on_any(why: Vec<Blocker>) -> Progress {
    Wait::on_any(why).map_or(Ok(()), Wait::pause)
}

/// Of waits that run side by side: done when all are, and stopped by the first that stops.
pub(crate) fn together(all: impl IntoIterator<Item = Progress>) -> Progress {
    let mut joined: Option<Wait> = None;
    for progress in all {
        match (progress, joined) {
            (Ok(()), before) => joined = before,
            (Err(Pause::Wait(wait)), None) => joined = Some(wait),
            (Err(Pause::Wait(wait)), Some(before)) => joined = Some(before.and(wait)),
            (Err(stop @ Pause::Stop(..)), _) => return Err(stop),
        }
    }
    joined.map_or(Ok(()), Wait::pause)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cases::at;

    #[test]
    fn waits_side_by_side_ask_for_all_that_either_needs_and_wake_for_the_sooner() {
        let volumes = Wait::on(Blocker::Volumes).for_lookup(Query::Attachments, at(1)).until(at(60));
        let cluster = Wait::on(Blocker::Cluster(None)).needing([Need::View(at(2))]).until(at(15));
        let Err(Pause::Wait(both)) = together([volumes.clone().pause(), Ok(()), cluster.pause()]) else {
            panic!("it should wait");
        };
        assert_eq!((both.why().len(), both.needs().len(), both.ends()), (2, 2, Some(at(15))));

        let stop = Err(Pause::stop(Reason::CalledOff));
        assert_eq!(together([volumes.pause(), stop.clone()]), stop);
        assert_eq!(together([Ok(()), Ok(())]), Ok(()));
    }
}
