//! What the board asks its runner for, and what the runner brings back.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{
        Answer, Api, Balancer, BalancerId, HookAction, Leaving, NodeEvent, NodeView, Notice, Outcome,
        Previous, Reason, Record, Removal, Sighting, Spend, Spent, Step, Stops, Trigger,
    },
    ec2::Tags,
    ids::InstanceId,
    marks::{Mark, Why},
    node::{Node, Pod, PodId},
    rate::Urgency,
    scaling::Lifecycle,
    surge::Changed,
};

pub use crate::{
    departure::surge::PodChange,
    inventory::{Query, Reply},
};

/// Why a call failed, in words for the operator.
pub type Failure = String;

#[derive(Debug)]
pub struct Decision {
    pub actions: Vec<Action>,
    /// When to decide again if nothing is observed first.
    pub wake: Timestamp,
}

/// Each is safe to repeat, and is answered by one [`Observation`] unless it says otherwise.
#[derive(Debug, Clone)]
pub enum Action {
    /// Load the instance's latest record, and then see whether the notices' lifecycle actions are live. The
    /// record and the instance's state are each worth `patience` at most.
    Check {
        instance: InstanceId,
        notices: Vec<Notice>,
        patience: SignedDuration,
    },
    /// Delete notices that start nothing, or release their holds.
    Discard {
        instance: InstanceId,
        notices: Vec<Notice>,
    },
    /// Must fail if another writer has stored the record since revision `loaded`.
    Save {
        record: Box<Record>,
        loaded: u64,
        version: u32,
    },
    /// The fingerprints of the load balancers that the next search should try first. It gets no answer.
    SaveHints(BTreeSet<u64>),
    /// To add to those in the table. It gets no answer.
    SaveStops(Stops),
    Look(Query),

    Heartbeat {
        instance: InstanceId,
        action: HookAction,
    },
    Complete {
        instance: InstanceId,
        action: HookAction,
    },
    RenewHold {
        instance: InstanceId,
    },
    ReleaseHold {
        notice: Notice,
    },

    List {
        api: Api,
        urgency: Urgency,
    },
    ReadTags {
        balancers: Vec<BalancerId>,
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
    /// Whether the load balancer sends requests across zones.
    ReadCrossing {
        balancer: BalancerId,
    },
    Deregister {
        balancer: BalancerId,
        removals: Vec<Removal>,
        urgency: Urgency,
    },
    /// As [`Self::Deregister`], for stopping pods whose controller has not done it.
    DeregisterPods {
        balancer: BalancerId,
        removals: Vec<Removal>,
        urgency: Urgency,
    },

    Inspect {
        instance: InstanceId,
        node: String,
    },
    Mark {
        instance: InstanceId,
        node: Box<Node>,
        marks: Vec<Mark>,
        why: Why,
    },
    /// Takes our marks off that Node, if it has no sign. It gets no answer: the minute's run makes up for a failure.
    Unmark {
        instance: InstanceId,
        node: String,
    },
    Evict {
        instance: InstanceId,
        pod: Box<Pod>,
    },
    /// Enters pods in a PodDisruptionBudget's status, or gives their entries back.
    Spend {
        instance: InstanceId,
        spend: Spend,
    },
    /// Releases pods from their ReplicaSets, or undoes that.
    ChangePods {
        instance: InstanceId,
        changes: Vec<PodChange>,
    },
    /// Gracefully.
    Delete {
        instance: InstanceId,
        pod: Box<Pod>,
        evidence: &'static str,
    },

    /// It gets no answer.
    Report(Report),
}

#[derive(Debug)]
pub enum Observation {
    /// The notices that are this board's to work on.
    Inbox(Vec<Notice>, Leaving),
    Checked(InstanceId, Box<Checked>),
    Discarded(InstanceId),
    /// A record was not stored, since another writer got there first.
    Outvoted(InstanceId),
    Looked(Reply),
    Own(InstanceId, OwnResult),

    Listed(Api, Result<Vec<Balancer>, Failure>),
    /// Of those that could be read.
    Tags(Vec<(BalancerId, Tags)>),
    /// `None`: the load balancer no longer exists.
    Read(BalancerId, Result<Option<Vec<Sighting>>, Failure>),
    Delay(BalancerId, Result<u32, Failure>),
    Crossing(BalancerId, Result<bool, Failure>),
    /// The instances that were removed, and why any other target was not.
    Deregistered(BalancerId, Vec<InstanceId>, Option<Failure>),
    PodsDeregistered(BalancerId, Result<Vec<Removal>, Failure>),
}

/// The answer to a call that was made for one departure alone.
#[derive(Debug)]
pub enum OwnResult {
    /// Of that version of its record.
    Saved(u32, Result<(), Failure>),
    /// Whether the action is still live.
    Heartbeat(Result<bool, Failure>),
    Completed(Result<(), Failure>),
    /// Whether the hold is still in force.
    HoldRenewed(Result<bool, Failure>),
    HoldReleased(Result<(), Failure>),
    /// `None`: the Node, or the cluster, is gone.
    Inspected(Result<Option<Box<NodeView>>, Failure>),
    Marked(Result<(), Failure>),
    Evicted(PodId, Result<Answer, Failure>),
    Spent(Spend, Result<Spent, Failure>),
    Deleted(PodId, Result<(), Failure>),
    PodsChanged(Vec<(PodChange, Result<Changed, Failure>)>),
}

/// The answer to [`Action::Check`].
#[derive(Debug, Clone)]
pub struct Checked {
    pub previous: Result<Previous, Failure>,
    pub proofs: Vec<(Notice, Proof)>,
}

/// What Auto Scaling says of a notice's lifecycle action.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Proof {
    /// The notice has no action.
    NotNeeded,
    /// A heartbeat was taken. With it comes the instance's state, if that could be read: `None` in no group.
    Beats(Result<Option<Lifecycle>, Failure>),
    Ended,
    /// AWS will not take the heartbeat, and would not next time.
    Refused(Failure),
    Unanswered(Failure),
}

/// For logs, metrics and the Node's Events.
#[derive(Debug, Clone)]
pub enum Report {
    Step { instance: InstanceId, step: Step },
    Event(NodeEvent),
    PastHalfItsDeadline { instance: InstanceId, blockers: Vec<String> },
    Finished(Finished),
}

#[derive(Debug, Clone, serde::Serialize)]
pub struct Finished {
    pub instance: InstanceId,
    pub outcome: Outcome,
    /// `None` if the first release decided the outcome.
    pub reason: Option<Reason>,
    pub trigger: Trigger,
    pub seconds: f64,
    pub balancers: usize,
    pub blockers: Vec<String>,
    pub warnings: BTreeSet<String>,
    /// Whether the metrics count it.
    #[serde(skip)]
    pub counts: bool,
    /// And whether they count it as at risk.
    #[serde(skip)]
    pub counts_as_at_risk: bool,
}
