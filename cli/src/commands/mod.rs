//! The commands. Each says whether all is well.

pub mod audit;
pub mod drain;
pub mod hooks;
pub mod status;
pub mod sweep;
