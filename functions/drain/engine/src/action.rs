//! What the board asks its runner for, and what the runner brings back.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{
        Addresses, Answer, Api, Balancer, BalancerId, DisruptionBudget, HookAction, Leaving, NodeEvent,
        NodeIndex, NodeView, Notice, Outcome, Previous, Reason, Record, Removal, Service, Sighting, Step,
        Terms, Trigger,
    },
    ec2::{Instance, Tags},
    ids::InstanceId,
    marks::{Mark, Why},
    node::{Node, Pod, PodId},
    rate::Urgency,
    scaling::Lifecycle,
};

/// Why a call failed, in words for the operator.
pub type Failure = String;

#[derive(Debug)]
pub struct Decision {
    pub actions: Vec<Action>,
    /// When to decide again if nothing is observed first.
    pub wake: Timestamp,
}

/// Each is safe to repeat. All but a report and [`Self::SaveHints`] are answered by one [`Observation`].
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
    ReadHints,
    /// The fingerprints of the load balancers that the next search should try first.
    SaveHints(BTreeSet<u64>),

    ReadTerms {
        group: String,
    },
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
    Deregister {
        balancer: BalancerId,
        removals: Vec<Removal>,
        urgency: Urgency,
    },

    ReadInstances {
        instances: Vec<InstanceId>,
    },
    ReadAddresses {
        instances: Vec<InstanceId>,
    },

    ListNodes,
    /// The cluster's TargetGroupBindings.
    ListBindings,
    ListServices,
    ListBudgets,
    ListAttachments,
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
    Evict {
        instance: InstanceId,
        pod: Box<Pod>,
    },
    /// Gracefully.
    Delete {
        instance: InstanceId,
        pod: Box<Pod>,
        evidence: &'static str,
    },

    Report(Report),

    /// Whether the load balancer sends requests across zones.
    ReadCrossing {
        balancer: BalancerId,
    },
    /// As [`Self::Deregister`], for pods whose controller has not done it.
    DeregisterPods {
        balancer: BalancerId,
        removals: Vec<Removal>,
        urgency: Urgency,
    },
    /// Of the VPC's instances.
    ListZones,
    ListPods {
        namespace: String,
    },
    /// Which of these addresses a live pod has.
    FindAddresses(BTreeSet<IpAddr>),
    /// Takes our marks off that Node, if it has no sign. It gets no answer: the minute's run makes up for a failure.
    Unmark {
        instance: InstanceId,
        node: String,
    },
}

#[derive(Debug)]
pub enum Observation {
    /// The notices that are this board's to work on.
    Inbox(Vec<Notice>, Leaving),
    Checked(InstanceId, Box<Checked>),
    Discarded(InstanceId),
    /// `false`: another writer got there first.
    Saved(InstanceId, u32, Result<bool, Failure>),
    Hints(Result<BTreeSet<u64>, Failure>),

    Terms(String, Result<Terms, Failure>),
    /// Whether the action is still live.
    Heartbeat(InstanceId, Result<bool, Failure>),
    Completed(InstanceId, Result<(), Failure>),
    /// Whether the hold is still in force.
    HoldRenewed(InstanceId, Result<bool, Failure>),
    HoldReleased(InstanceId, Result<(), Failure>),

    Listed(Api, Result<Vec<Balancer>, Failure>),
    /// Of those that could be read.
    Tags(Vec<(BalancerId, Tags)>),
    /// `None`: the load balancer no longer exists.
    Read(BalancerId, Result<Option<Vec<Sighting>>, Failure>),
    Delay(BalancerId, Result<u32, Failure>),
    /// The instances that were removed, and why any other was not.
    Deregistered(BalancerId, Vec<InstanceId>, Option<Failure>),

    /// Those that EC2 shows.
    Instances(Result<Vec<Instance>, Failure>),
    Addresses(Result<BTreeMap<InstanceId, Addresses>, Failure>),

    /// `None`: EKS knows no such cluster.
    Nodes(Result<Option<NodeIndex>, Failure>),
    /// The ARNs or names of the target groups that they bind.
    Bindings(Result<BTreeSet<String>, Failure>),
    Services(Result<Vec<Service>, Failure>),
    Budgets(Result<Vec<DisruptionBudget>, Failure>),
    /// Attached volumes, by Node name.
    Attachments(Result<BTreeMap<String, BTreeSet<String>>, Failure>),
    /// `None`: the Node, or the cluster, is gone.
    Inspected(InstanceId, Result<Option<Box<NodeView>>, Failure>),
    Marked(InstanceId, Result<(), Failure>),
    Evicted(InstanceId, PodId, Result<Answer, Failure>),
    Deleted(InstanceId, PodId, Result<(), Failure>),

    Crossing(BalancerId, Result<bool, Failure>),
    PodsDeregistered(BalancerId, Option<Failure>),
    Zones(Result<BTreeMap<InstanceId, String>, Failure>),
    Pods(String, Result<Vec<Pod>, Failure>),
    /// For each address that was asked for, whether a live pod has it.
    AddressesFound(Result<BTreeMap<IpAddr, bool>, Failure>),
}

/// The answer to [`Action::Check`].
#[derive(Debug, Clone)]
pub struct Checked {
    pub previous: Result<Previous, Failure>,
    pub proofs: Vec<(Notice, Proof)>,
}

impl Checked {
    pub fn new(previous: Result<Previous, Failure>, proofs: Vec<(Notice, Proof)>) -> Self {
        Self { previous, proofs }
    }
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
}
