//! Takes a terminating instance out of every load balancer, evicts its pods and completes its hook.

use std::process::ExitCode;

use offramp_shared::lambda;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    lambda::serve(|settings| settings.table().map(drop), offramp_drain::handle).await
}
