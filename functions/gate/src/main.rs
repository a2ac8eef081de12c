//! Answers the API server's admission reviews: "not yet", until the node has left its load balancers.

use std::process::ExitCode;

use offramp_shared::lambda;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let recent = offramp_gate::Recent::default();
    lambda::serve(offramp_gate::require, async |offramp, payload, deadline| {
        offramp_gate::handle(offramp, &recent, payload, deadline).await
    })
    .await
}
