//! Answers the API server's admission reviews: "not yet", until the node has left its load balancers.

use std::process::ExitCode;

use offramp_shared::{gate, lambda};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let recent = gate::Recent::default();
    lambda::serve(gate::require, async |offramp, payload, deadline| {
        gate::handle(offramp, &recent, payload, deadline).await
    })
    .await
}
