//! All that `offramp status` shows.

use std::{cell::RefCell, collections::BTreeMap};

use offramp_cli_rules::{
    history::{Filter, Listing, Stalled, Summary, Trace},
    names::NodeName,
};
use offramp_model::{
    deployment::Deployment,
    drain::{ByHand, Hold, HoldState, Previous},
    ids::InstanceId,
    scaling::Member,
};
use offramp_shared::{Error, Offramp, error::note, hooks};

use crate::nodes::resolve;

#[derive(Debug)]
pub(crate) struct Status {
    pub drains: Listing,
    /// How many records the node has, or the table, whether or not they pass the filter.
    pub on_record: usize,
    pub stalled: Vec<Stalled>,
    /// The gate's holds that drain has yet to take on.
    pub new_holds: Vec<Hold>,
    /// Records that could not be read.
    pub failures: Vec<String>,
    /// What else could not be. The records need no right but to read them, and are whole without these.
    pub unchecked: Vec<String>,
}

impl Status {
    /// Of one node or of all. It keeps the newest `most_past` of the drains that have ended.
    pub(crate) async fn read(
        offramp: &Offramp,
        deployment: Option<&Deployment>,
        node: Option<&NodeName>,
        filter: &Filter,
        most_past: usize,
    ) -> Result<Self, Error> {
        let (store, now, mut unchecked) = (offramp.store()?, offramp.clock.now(), Vec::new());
        // A node that has left is in its records alone.
        let live = match resolve(offramp, node.cloned().as_slice()).await {
            Err(Error::Refused(_)) => None,
            found => note(&mut unchecked, found).and_then(|mut found| found.pop()),
        };
        let is_asked_for = |instance: &InstanceId, its_node: Option<&str>| {
            node.is_none_or(|name| {
                live.as_ref() == Some(instance) || its_node.is_some_and(|it| name.fits(it))
            })
        };
        // Before the records, so that a drain which begins meanwhile is not taken for missing.
        let (waiting, turns, holds) = tokio::join!(
            hooks::waiting_anywhere(offramp, &mut unchecked),
            store.turns().running(),
            store.holds().all()
        );
        let by_hand = note(&mut unchecked, turns).map_or_else(ByHand::default, |turns| {
            ByHand::seen(turns.into_iter().map(|(instance, _)| instance), now)
        });
        let mut new_holds: Vec<Hold> =
            note(&mut unchecked, holds).into_iter().flat_map(|all| all.items).map(|(hold, _)| hold).collect();
        new_holds.retain(|it| {
            it.state() == HoldState::New
                && it.is_in_force(now)
                && is_asked_for(it.instance(), Some(it.node()))
        });

        let traces = BTreeMap::from_iter(waiting.iter().map(|it| (it.instance.clone(), Trace::None)));
        let (drains, stalled, failures) = (Listing::new(most_past), Vec::new(), Vec::new());
        let gathered =
            RefCell::new((Self { drains, on_record: 0, stalled, new_holds, failures, unchecked }, traces));
        let take = |instance: InstanceId, stored: Previous| {
            let (status, traces) = &mut *gathered.borrow_mut();
            match stored {
                Previous::Record { record, .. } if is_asked_for(&instance, record.node.as_deref()) => {
                    let drain = Summary::new(*record, &by_hand, now);
                    traces.entry(instance).and_modify(|trace| *trace = Trace::of(&drain).max(*trace));
                    status.on_record += 1;
                    if filter.admits(&drain, now) {
                        status.drains.add(drain);
                    }
                }
                Previous::Unreadable { id, why } if is_asked_for(&instance, None) => {
                    status.failures.push(format!("cannot read the record {id} of {instance}: {why}"));
                }
                _ => {}
            }
            None::<()>
        };
        match node.and_then(NodeName::instance) {
            Some(id) => {
                store.records().of(id).await?.into_iter().for_each(|stored| _ = take(id.clone(), stored))
            }
            None => _ = store.records().scan(take).await?,
        }

        let ((mut status, traces), stack) = (gathered.into_inner(), offramp.settings.table()?);
        let judge = |it: Member| {
            let trace = traces[&it.instance];
            Stalled::judge(it, trace, deployment, stack, now)
        };
        status
            .stalled
            .extend(waiting.into_iter().filter(|it| is_asked_for(&it.instance, None)).filter_map(judge));
        Ok(status)
    }
}
