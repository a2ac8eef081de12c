//! Plain values: what drain reads, stores and asks for.

mod action;
mod addresses;
mod balancer;
mod blocker;
mod cluster;
mod disruption;
mod hold;
mod membership;
mod notice;
mod outcome;
mod plan;
mod pod_target;
mod policy;
mod record;
mod recurring;
mod reserves;
mod resume;
mod state;
pub mod stored;
mod warning;

pub use action::{Action, Checked, Decision, Failure, Finished, Observation, Proof, Report};
pub use addresses::Addresses;
pub(crate) use balancer::ByBalancer;
pub use balancer::{
    Api, Balancer, BalancerId, Health, Placement, RateLimits, Removal, Sighting, Target, TargetType,
};
pub(crate) use blocker::Blocker;
pub use cluster::{Answer, NodeEvent, NodeIndex, NodeView, Refusal, Service};
pub use disruption::DisruptionBudget;
pub use hold::{Hold, HoldState};
pub(crate) use membership::USUAL_DELAY;
pub use membership::{Membership, Stage};
pub use notice::{Cause, HookAction, Notice, Terms, Trigger};
pub use outcome::{Outcome, Reason};
pub use plan::{Plan, PlannedBalancer, PlannedPod};
pub(crate) use policy::{Evictions, Guard, Label, Policy};
pub(crate) use record::MOST_REMARKS;
pub use record::{PodEntry, PodProgress, Previous, Record, Step};
pub(crate) use recurring::{Recurring, Timing};
pub(crate) use resume::{Beginning, carry};
pub use state::{ByHand, State};
pub use warning::Warning;
pub use {
    pod_target::PodTarget,
    reserves::{Leaving, Reserves},
};
