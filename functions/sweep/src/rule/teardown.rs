//! What stands between a VPC and its deletion.

use jiff::Timestamp;
use offramp_model::{
    ec2::{Eni, EniStatus, InstanceState, SecurityGroup},
    ids::EniId,
    settings::Settings,
};
use serde::Serialize;

use super::{Evidence, Lookups, Verdict, judge};

/// The AWS Load Balancer Controller's, on the security groups that it makes.
const CONTROLLERS_TAG: &str = "elbv2.k8s.aws/cluster";
/// How Kubernetes' own provider names the security group of a Classic ELB.
const IN_TREE_PREFIX: &str = "k8s-elb-";

/// An ENI or a security group that no sweep will delete.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Blocker {
    pub eni: Option<EniId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub security_group: Option<String>,
    pub description: String,
    pub reason: String,
}

/// A controller deletes its security groups only while its cluster runs, and no template of the user's knows them.
pub fn security_group_blocker(group: SecurityGroup) -> Option<Blocker> {
    let is_a_controllers = group.tags.contains_key(CONTROLLERS_TAG) || group.name.starts_with(IN_TREE_PREFIX);
    is_a_controllers.then(|| Blocker {
        eni: None,
        security_group: Some(group.id),
        description: group.name,
        reason: "it is a security group that a load balancer controller made".to_owned(),
    })
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Outlook {
    /// Those that a sweep can delete, now or once their owners have shut down.
    pub deletable: Vec<EniId>,
    pub blockers: Vec<Blocker>,
    /// Those of the blockers that have leaked, or will.
    pub leaked_but_kept: Vec<EniId>,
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
            if judgement.is_leaked_but_kept() {
                outlook.leaked_but_kept.push(eni.id.clone());
            }
            outlook.blockers.push(Blocker {
                eni: Some(eni.id.clone()),
                security_group: None,
                description: eni.description.clone(),
                reason,
            });
        } else {
            outlook.deletable.push(eni.id.clone());
        }
    }
    outlook
}
