//! One pure function of a small input for each question that a drain asks, with its cases beside it.
//!
//! | Rule | Question |
//! |---|---|
//! | [`deadline`] | When must each step start? |
//! | [`intake`] | Which notices are live, and which departure do they belong to? |
//! | `setup` | Do the stack's settings fit this instance? |
//! | `addresses` | Which `ip` targets are this instance's? |
//! | `cover` | Who else would take a load balancer's traffic? |
//! | `guard` | Which load balancers hold it, and until when? |
//! | `routes` | Which pods does a load balancer send traffic to? |
//! | `turn` | Does a budget have room for its tied pods? |
//! | `label` | May the exclusion label go on? |
//! | `deregister` | What is left to do in this load balancer? |
//! | [`evict`] | For this pod: wait, evict, delete, or do not await? |
//! | `retire` | The same for a DaemonSet's pod |
//! | `outcome` | Is it over, and what do we call it? |
//! | [`restore`] | What does undoing a drain by hand take? |
//! | [`upkeep`] | Which marks, holds and leases have outlived their reason? |

pub(crate) mod addresses;
pub(crate) mod cover;
pub mod deadline;
pub(crate) mod deregister;
pub mod evict;
pub(crate) mod guard;
pub mod intake;
pub(crate) mod label;
pub(crate) mod outcome;
pub mod restore;
pub(crate) mod retire;
pub(crate) mod routes;
pub(crate) mod setup;
pub(crate) mod turn;
pub mod upkeep;
