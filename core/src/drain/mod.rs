//! Drain's decisions.
//!
//! A [`board::Board`] holds every departing instance and what is known of every load balancer. Its runner
//! alternates two calls: `decide` gives actions and when to wake, and `observe` takes each action's result.
//!
//! `docs/architecture.md` says what each module holds, and follows one departure through them.

pub mod board;
mod departure;
mod inbox;
mod inventory;
pub mod model;
mod plan;
pub mod rules;
#[cfg(test)]
mod scenario;
mod schedule;
