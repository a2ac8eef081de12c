//! Finds wrong max-pods and fragmented subnets.

use std::process::ExitCode;

use offramp_shared::lambda;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    lambda::serve(|_| Ok(()), offramp_audit::handle).await
}
