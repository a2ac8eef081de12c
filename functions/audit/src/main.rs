//! Finds wrong max-pods and fragmented subnets.

use std::process::ExitCode;

use offramp_shared::{audit, lambda};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    lambda::serve(|_| Ok(()), audit::handle).await
}
