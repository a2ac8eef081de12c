//! What the first release's [`super::Board`] asks its runner for, and what the runner brings back.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use jiff::Timestamp;

use super::{Notice, Previous, Record, Trigger};
use crate::{
    drain::model::{
        self, Addresses, Api, Balancer, BalancerId, Failure, HookAction, Outcome, Removal, Sighting, Step,
        Terms,
    },
    ids::InstanceId,
    marks::{Mark, Why},
    node::{Node, Pod, PodId},
    rate::Urgency,
};

#[derive(Debug)]
pub struct Decision {
    pub actions: Vec<Action>,
    /// When to decide again if nothing is observed first.
    pub wake: Timestamp,
}

/// Each is safe to repeat. All but a report are answered by one [`Observation`].
#[derive(Debug, Clone)]
pub enum Action {
    /// Check that the notices' lifecycle actions are live, and load the instance's latest record.
    Admit {
        instance: InstanceId,
        notices: Vec<Notice>,
    },
    /// Delete notices that start nothing.
    Discard {
        instance: InstanceId,
        notices: Vec<Notice>,
    },
    List {
        api: Api,
        urgency: Urgency,
    },
    /// `instances` are those that a Classic ELB must be asked for by id.
    Read {
        balancer: BalancerId,
        instances: Vec<InstanceId>,
        urgency: Urgency,
    },
    ReadDelay {
        balancer: BalancerId,
        urgency: Urgency,
    },
    Deregister {
        balancer: BalancerId,
        removals: Vec<Removal>,
        urgency: Urgency,
    },
    ReadAddresses {
        instances: Vec<InstanceId>,
    },
    ListNodes,
    Inspect {
        instance: InstanceId,
        node: String,
    },
    ListAttachments,
    Change {
        instance: InstanceId,
        node: Box<Node>,
        changes: Vec<Change>,
    },
    /// Must fail if another writer has stored the record since revision `loaded`.
    Save {
        record: Box<Record>,
        loaded: u64,
        version: u32,
    },
    Heartbeat {
        instance: InstanceId,
        action: HookAction,
    },
    Complete {
        instance: InstanceId,
        action: HookAction,
    },
    Report(Report),
}

#[derive(Debug, Clone)]
pub struct Arrival {
    pub live: Vec<Notice>,
    /// Notices of lifecycle actions that have ended.
    pub dead: Vec<Notice>,
    pub previous: Previous,
    pub terms: Terms,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Change {
    Mark(Vec<Mark>, Why),
    Evict(Box<Pod>),
    /// Gracefully.
    Delete(Box<Pod>),
}

/// For logs and metrics.
#[derive(Debug, Clone)]
pub enum Report {
    Step { instance: InstanceId, step: Step },
    PastHalfItsDeadline { instance: InstanceId, blockers: Vec<String> },
    Finished(Finished),
}

#[derive(Debug, Clone, serde::Serialize)]
pub struct Finished {
    pub instance: InstanceId,
    pub outcome: Outcome,
    pub trigger: Trigger,
    pub seconds: f64,
    pub balancers: usize,
    pub blockers: Vec<String>,
    pub warnings: BTreeSet<String>,
}

/// Why the API server would not evict a pod.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Refusal {
    Budgets(Vec<String>),
    NamespaceTerminating,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeView {
    pub node: Node,
    pub pods: Vec<Pod>,
    /// The volumes of the pods that stay, which will not detach.
    pub staying_volumes: BTreeSet<String>,
}

#[derive(Debug)]
pub enum Observation {
    Inbox(Vec<Notice>),
    Admitted(InstanceId, Result<Box<Arrival>, Failure>),
    Discarded(InstanceId),
    Listed(Api, Result<Vec<Balancer>, Failure>),
    /// `None`: the balancer no longer exists.
    Read(BalancerId, Result<Option<Vec<Sighting>>, Failure>),
    Delay(BalancerId, Result<u32, Failure>),
    /// The instances that were removed, and why any other was not.
    Deregistered(BalancerId, Vec<InstanceId>, Option<Failure>),
    Addresses(Result<BTreeMap<InstanceId, Addresses>, Failure>),
    /// Node names by instance. `None`: EKS says that the cluster is gone.
    Nodes(Result<Option<BTreeMap<InstanceId, String>>, Failure>),
    /// `None`: the Node, or the cluster, is gone.
    Inspected(InstanceId, Result<Option<Box<NodeView>>, Failure>),
    /// Attached volumes, by Node name.
    Attachments(Result<BTreeMap<String, BTreeSet<String>>, Failure>),
    Changed {
        instance: InstanceId,
        refused: Vec<(PodId, Refusal)>,
        deleted: Vec<PodId>,
        failure: Option<Failure>,
    },
    /// `false`: another writer got there first.
    Saved(InstanceId, u32, Result<bool, Failure>),
    /// Whether the action is still live.
    Heartbeat(InstanceId, Result<bool, Failure>),
    Completed(InstanceId, Result<(), Failure>),
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&match self {
            Self::Budgets(names) => model::Refusal::Budget.clause(names),
            Self::NamespaceTerminating => model::Refusal::NamespaceTerminating.clause(&[]),
        })
    }
}

impl Report {
    /// `None` for what the first release did not report.
    pub fn of(report: model::Report) -> Option<Self> {
        Some(match report {
            model::Report::Step { instance, step } => Self::Step { instance, step },
            model::Report::PastHalfItsDeadline { instance, blockers } => {
                Self::PastHalfItsDeadline { instance, blockers }
            }
            model::Report::Finished(model::Finished {
                instance,
                outcome,
                trigger,
                seconds,
                balancers,
                blockers,
                warnings,
                ..
            }) => Self::Finished(Finished {
                instance,
                outcome,
                trigger: trigger.into(),
                seconds,
                balancers,
                blockers,
                warnings,
            }),
            model::Report::Event(_) => return None,
        })
    }
}
