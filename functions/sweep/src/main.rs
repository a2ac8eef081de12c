//! Deletes the ENIs that dead nodes left behind.

use std::process::ExitCode;

use offramp_shared::{lambda, sweep};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    lambda::serve(|_| Ok(()), sweep::handle).await
}
