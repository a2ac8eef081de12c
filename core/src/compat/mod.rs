//! The first release's types that newer ones have replaced, as thin views of those. Nothing else here uses them.

pub(crate) mod drain;
