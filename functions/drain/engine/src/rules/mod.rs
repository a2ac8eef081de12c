//! The questions that more than one part of drain asks, each a pure function with its cases beside it. A rule that only
//! one step needs is in that step's file.
//!
//! | Rule | Question |
//! |---|---|
//! | [`deadline`] | When must each step start? |
//! | [`intake`] | Which notices are live, and which departure do they belong to? |
//! | `addresses` | Which `ip` targets are this instance's? |
//! | `reach` | Which load balancers would a controller take a labelled Node out of? |
//! | `cover` | Who else would take a load balancer's traffic? |
//! | `queue` | May this departure take that capacity now? |
//! | [`cordoned`] | Which cordoned Nodes may get the label? |
//! | [`restore`] | What does undoing a drain by hand take? |
//! | [`upkeep`] | Which marks, holds and leases have outlived their reason? |

pub(crate) mod addresses;
pub mod cordoned;
pub(crate) mod cover;
pub mod deadline;
pub(crate) mod queue;

pub mod intake;
pub(crate) mod reach;
pub mod restore;

pub mod upkeep;
