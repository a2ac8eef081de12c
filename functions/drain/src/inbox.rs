//! One look at the table for who is leaving.

use offramp_engine::action::Observation;
use offramp_model::{
    drain::{Leaving, Notice},
    ids::InstanceId,
};
use offramp_shared::{aws::AwsError, table::Store};

#[derive(Debug, Default)]
pub(super) struct Inbox {
    /// The stored ones, and one for each hold that drain has not released.
    notices: Vec<Notice>,
    turns: Vec<(InstanceId, u64)>,
    unreadable: Vec<String>,
}

impl Inbox {
    pub(super) async fn read(store: Store<'_>) -> Result<Self, AwsError> {
        let (notices, holds, turns) =
            tokio::try_join!(biased; store.notices().all(), store.holds().all(), store.turns().running())?;
        let held = holds.items.iter().filter_map(|(hold, _)| hold.notice());
        Ok(Self {
            notices: notices.items.into_iter().chain(held).collect(),
            turns,
            unreadable: [notices.failures, holds.failures].concat(),
        })
    }

    pub(super) fn unreadable(&self) -> &[String] {
        &self.unreadable
    }

    /// A hold on a node that is being drained by hand is that drain's to serve.
    pub(super) fn for_the_function(&self) -> Vec<Notice> {
        self.notices
            .iter()
            .filter(|notice| !(notice.is_hold() && self.is_by_hand(&notice.instance)))
            .cloned()
            .collect()
    }

    pub(super) fn is_by_hand(&self, instance: &InstanceId) -> bool {
        self.turns.iter().any(|(other, _)| other == instance)
    }

    pub(super) fn is_leaving(&self, instance: &InstanceId) -> bool {
        self.is_by_hand(instance) || self.notices.iter().any(|notice| notice.instance == *instance)
    }

    pub(super) fn holds_on(&self, instance: &InstanceId) -> impl Iterator<Item = Notice> {
        self.notices.iter().filter(move |notice| notice.is_hold() && notice.instance == *instance).cloned()
    }

    pub(super) fn all(&self) -> &[Notice] {
        &self.notices
    }

    /// For a board that is to work on `notices`.
    pub(super) fn observation(&self, notices: Vec<Notice>) -> Observation {
        Observation::Inbox(notices, self.leaving())
    }

    pub(super) fn leaving(&self) -> Leaving {
        let mut leaving: Leaving =
            self.turns.iter().map(|(instance, turn)| (instance.clone(), Some(*turn))).collect();
        for notice in &self.notices {
            let turn = leaving.entry(notice.instance.clone()).or_default();
            // An instance that is being terminated waits for nobody's turn.
            if !notice.is_hold() {
                *turn = None;
            }
        }
        leaving
    }
}
