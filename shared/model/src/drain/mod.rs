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
mod pod_entry;
mod pod_target;
mod record;
mod reserves;
mod sightings;
mod spend;
mod state;
mod stops;
pub mod stored;
mod warning;

pub use self::{
    addresses::Addresses,
    balancer::{
        Api, Balancer, BalancerId, ByBalancer, Health, Placement, RateLimits, Removal, Sighting, Target,
        TargetType,
    },
    cluster::{Answer, NodeEvent, NodeIndex, NodeView, Refusal},
    disruption::{BudgetId, DisruptionBudget},
    hold::{Hold, HoldState},
    membership::{Membership, Role, Stage, USUAL_DELAY},
    notice::{Cause, HookAction, Notice, Terms, Trigger},
    outcome::{Outcome, Reason},
    plan::{Plan, PlannedBalancer, PlannedPod},
    pod_entry::{LOOK_EARLY_BY, PodEntry, PodProgress, PodService},
    pod_target::PodTarget,
    record::{MOST_REMARKS, Previous, Record, Step},
    reserves::{Leaving, Reserves},
    sightings::{Before, Cover, Listing, Look, Others, Siblings, Sightings},
    spend::{ENTRIES_LAPSE, Ledger, RENEW_ENTRIES, Spend, Spent},
    state::{ByHand, State},
    stops::{Stop, Stops},
    warning::Warning,
};
pub use crate::routes::Service;
