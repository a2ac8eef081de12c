//! Takes a terminating instance out of every load balancer, evicts its pods and completes its hook.

use std::process::ExitCode;

use offramp_shared::{drain, lambda};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    lambda::serve(|settings| settings.table().map(drop), drain::handle).await
}
