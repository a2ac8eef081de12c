//! Removes the stale pods of a node that died without our hook.

use std::process::ExitCode;

use offramp_shared::{lambda, reap};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let memory = reap::Memory::default();
    lambda::serve(
        |_| Ok(()),
        async |offramp, payload, deadline| reap::handle(offramp, &memory, payload, deadline).await,
    )
    .await
}
