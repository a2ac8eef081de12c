//! The pods that may be serving, and that some load balancer has yet to be searched for.

use std::collections::BTreeSet;

use offramp_model::drain::{PodProgress, Record, Warning};

use crate::{
    departure::{Context, Journal, Search},
    inventory::BalancerState,
};

#[derive(Debug, Default)]
pub(crate) struct Unsearched {
    uids: BTreeSet<String>,
    is_searching: bool,
}

impl Unsearched {
    pub(super) fn new(record: &Record) -> Self {
        let pods = record.pods.iter().filter(|(_, it)| it.progress != PodProgress::Gone && !it.is_on_host);
        Self { uids: pods.map(|(uid, _)| uid.clone()).collect(), is_searching: false }
    }

    pub(super) fn insert(&mut self, uid: &str) {
        self.uids.insert(uid.to_owned());
    }

    pub(super) fn remove(&mut self, uid: &str) {
        self.uids.remove(uid);
    }

    /// Names the pods that went before the search for them was over: their targets may have gone with them.
    /// `is_blind`: no view shows which pods outlived it, so it is not over until one does.
    pub(crate) fn report_unseen(
        &mut self,
        search: &Search,
        is_blind: bool,
        journal: &mut Journal,
        cx: &Context<'_>,
    ) {
        if self.uids.is_empty() {
            return;
        }
        let (balancers, was_searching) = (&cx.inventory.balancers, self.is_searching);
        let may_hide = |it: &BalancerState| it.is_by_address() || it.read().failure().is_some();
        self.is_searching = (was_searching && is_blind)
            || search.unread().iter().any(|id| balancers.get(id).is_some_and(may_hide));
        if !balancers.is_listed_since(journal.joined()) {
            return;
        }
        self.uids.retain(|uid| {
            let Some(entry) = journal.record().pods.get(uid) else { return false };
            let is_gone = entry.progress == PodProgress::Gone;
            if is_gone && entry.targets.is_empty() && (was_searching || self.is_searching) {
                journal.warn(Warning::Unwatched { pod: entry.name.clone() });
            }
            self.is_searching && !is_gone
        });
    }
}
