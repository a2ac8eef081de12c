//! The simulated AWS and all that runs on it: the test suite, the demo, the sandbox and the benchmarks.
//!
//! Nothing here reaches beyond 127.0.0.1, and no product code knows of it.

pub mod gate;
pub mod history;
pub mod ip_app;
pub mod kubernetes;
pub mod lambda;
pub mod load;
pub mod lone_apps;
pub mod meter;
pub mod moto;
pub mod pool;
pub mod process;
pub mod sample;
pub mod sim;
pub mod stack;
pub mod storms;
pub mod template;
pub mod traffic;

use std::time::Duration;

pub async fn sleep(seconds: f64) {
    tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
}

/// Waits for something that must come to pass. The limit only turns a hang into a failure.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    const LIMIT: Duration = Duration::from_secs(150);
    let waiting = async {
        while !holds().await {
            sleep(0.1).await;
        }
    };
    tokio::time::timeout(LIMIT, waiting).await.unwrap_or_else(|_| panic!("gave up waiting until {what}"));
}

/// Runs on a clock that jumps ahead whenever every task is waiting, so that hours take milliseconds.
pub fn on_paused_clock<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime").block_on(work)
}
