//! Removes the stale pods of a node that died without our hook.

use std::process::ExitCode;

use offramp_shared::{lambda, reap};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    lambda::serve(|_| Ok(()), reap::handle).await
}
