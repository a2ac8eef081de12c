//! Deletes the ENIs that dead nodes left behind.

use std::process::ExitCode;

use offramp_shared::lambda;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    lambda::serve(|_| Ok(()), offramp_sweep::handle).await
}
