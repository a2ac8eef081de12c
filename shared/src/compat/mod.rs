//! What was released, as thin views of what has replaced it. Nothing else in the crate uses these.

pub(crate) mod drain;
pub(crate) mod jobs;
