//! Removes the stale pods of a node that died without our hook.

use std::process::ExitCode;

use offramp_shared::lambda;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let memory = offramp_reap::Memory::default();
    lambda::serve(
        |_| Ok(()),
        async |offramp, payload, deadline| offramp_reap::handle(offramp, &memory, payload, deadline).await,
    )
    .await
}
