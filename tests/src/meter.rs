//! Tells the functions' own work from the simulation's, when both run on one thread.

use std::{
    cell::Cell,
    future::poll_fn,
    thread::LocalKey,
    time::{Duration, Instant},
};

use aws_config::SdkConfig;
use aws_smithy_runtime_api::client::{
    http::{HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn},
    orchestrator::HttpRequest,
};

use crate::sim::Sim;

thread_local! {
    static IN_FUNCTIONS: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    /// The part of that which the simulated AWS took to answer them.
    static IN_AWS: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// The real time that this thread has spent in the functions' code and the SDK.
pub fn own_work() -> Duration {
    IN_FUNCTIONS.get().saturating_sub(IN_AWS.get())
}

pub(crate) async fn invocation<T>(work: impl Future<Output = T>) -> T {
    timed(&IN_FUNCTIONS, work).await
}

/// As [`Sim::sdk`], with the simulation's work counted apart.
pub(crate) fn sdk(sim: &Sim, role: &str) -> SdkConfig {
    let connector = SharedHttpConnector::new(Metered(sim.clone()));
    sim.sdk(role).into_builder().http_client(http_client_fn(move |_, _| connector.clone())).build()
}

#[derive(Debug)]
struct Metered(Sim);

impl HttpConnector for Metered {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let sim = self.0.clone();
        HttpConnectorFuture::new(timed(&IN_AWS, async move { sim.call(request).await }))
    }
}

fn timed<F: Future>(total: &'static LocalKey<Cell<Duration>>, work: F) -> impl Future<Output = F::Output> {
    let mut work = Box::pin(work);
    poll_fn(move |context| {
        let began = Instant::now();
        let polled = work.as_mut().poll(context);
        total.set(total.get() + began.elapsed());
        polled
    })
}
