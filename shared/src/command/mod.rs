//! The reads that only the `offramp` command makes.
