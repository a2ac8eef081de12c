//! Drain's decisions.
//!
//! A [`board::Board`] holds every departing instance and what is known of every load balancer. Its runner
//! alternates two calls: `decide` gives actions and when to wake, and `observe` takes each action's result.
//!
//! `docs/code.md` says what each module holds, and follows one departure through them.

pub mod action;
mod blocker;
pub mod board;
#[cfg(test)]
mod cases;
pub mod consent;
mod departure;
pub mod fleet;
mod inbox;
mod inventory;
mod plan;
mod policy;
mod recurring;
mod resume;
pub mod rules;
mod schedule;
#[cfg(test)]
mod stories;
pub mod unprotected;
mod wait;
#[cfg(test)]
mod world;
