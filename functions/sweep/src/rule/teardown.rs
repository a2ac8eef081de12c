//! What stands between a VPC and its deletion.

use jiff::Timestamp;
use offramp_model::{
    ec2::{Eni, EniStatus, InstanceState},
    ids::EniId,
    settings::Settings,
};
use serde::Serialize;

use super::{Evidence, Lookups, Verdict, judge};

/// An ENI that no sweep will delete.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Blocker {
    pub eni: EniId,
    pub description: String,
    pub reason: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Outlook {
    /// Those that a sweep can delete, now or once their owners have shut down.
    pub deletable: Vec<EniId>,
    pub blockers: Vec<Blocker>,
}

/// Judges the VPC as it will be when every instance that is shutting down has gone. This is a forecast, and
/// justifies no deletion. `lookups` covers the instances that ENIs are attached to, as well as their owners.
pub fn outlook(
    account: &str,
    enis: &[Eni],
    lookups: &Lookups,
    settings: &Settings,
    now: Timestamp,
) -> Outlook {
    let ended = |state| if state == InstanceState::Alive { state } else { InstanceState::Terminated };
    let lookups: Lookups = lookups.iter().map(|(id, state)| (id.clone(), state.map(ended))).collect();
    let afterwards = |eni: &Eni| match (eni.instance().and_then(|id| *lookups.get(id)?), &eni.attachment) {
        (Some(InstanceState::Terminated), Some(attachment)) => (!attachment.delete_on_termination)
            .then(|| Eni { status: EniStatus::Available, attachment: None, ..eni.clone() }),
        _ => Some(eni.clone()),
    };
    let enis = Vec::from_iter(enis.iter().filter_map(afterwards));
    let (evidence, mut outlook) = (Evidence::new(account, &enis, &lookups), Outlook::default());
    for eni in &enis {
        let judgement = judge(eni, &evidence, settings, now);
        if matches!(judgement.verdict, Verdict::Keep | Verdict::Unmark) {
            let reason = eni
                .instance()
                .map_or_else(|| judgement.reason.to_string(), |id| format!("it is attached to {id}"));
            outlook.blockers.push(Blocker {
                eni: eni.id.clone(),
                description: eni.description.clone(),
                reason,
            });
        } else {
            outlook.deletable.push(eni.id.clone());
        }
    }
    outlook
}
