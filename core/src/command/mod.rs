//! The decisions that only the `offramp` command makes.
