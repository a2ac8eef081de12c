//! The commands. Each says whether all is well.

pub(crate) mod audit;
pub(crate) mod doctor;
pub(crate) mod drain;
pub(crate) mod errors;
pub(crate) mod hooks;
pub(crate) mod manifests;
mod observed;
mod pace;
pub(crate) mod plan;
mod refusals;
pub(crate) mod restore;
pub(crate) mod setup;
pub(crate) mod status;
pub(crate) mod sweep;
