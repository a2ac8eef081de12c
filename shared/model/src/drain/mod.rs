//! Plain values: what drain reads and stores.

mod addresses;
mod balancer;
mod cluster;
mod disruption;
mod hold;
mod membership;
mod notice;
mod outcome;
mod plan;
mod pod_target;
mod record;
mod reserves;
mod spend;
mod state;
pub mod stored;
mod warning;

pub use crate::routes::Service;
pub use addresses::Addresses;
pub use balancer::ByBalancer;
pub use balancer::{
    Api, Balancer, BalancerId, Health, Placement, RateLimits, Removal, Sighting, Target, TargetType,
};
pub use cluster::{Answer, NodeEvent, NodeIndex, NodeView, Refusal};
pub use disruption::{BudgetId, DisruptionBudget};
pub use hold::{Hold, HoldState};
pub use membership::USUAL_DELAY;
pub use membership::{Membership, Stage};
pub use notice::{Cause, HookAction, Notice, Terms, Trigger};
pub use outcome::{Outcome, Reason};
pub use plan::{Plan, PlannedBalancer, PlannedPod};
pub use record::MOST_REMARKS;
pub use record::{PodEntry, PodProgress, Previous, Record, Step};
pub use spend::{ENTRIES_LAPSE, Ledger, RENEW_ENTRIES, Spend, Spent};
pub use state::{ByHand, State};
pub use warning::Warning;
pub use {
    pod_target::PodTarget,
    reserves::{Leaving, Reserves},
};
