//! A deadline that every call to AWS or Kubernetes obeys.
//!
//! Cancelling a job from outside loses its results and the name of the call that hung. Under [`within`] that
//! call fails instead, like any other, and the job reports what it has.

use jiff::Timestamp;

use crate::Clock;

/// Completes "cannot ...: ".
pub(crate) const PASSED: &str = "no answer in the time that was left";

tokio::task_local! {
    static DEADLINE: (Clock, Timestamp);
}

/// Runs `work`, whose calls fail at `time`, or at the deadline around this one if that is earlier.
pub fn within<T>(clock: &Clock, time: Timestamp, work: impl Future<Output = T>) -> impl Future<Output = T> {
    let work = Box::pin(work);
    async move {
        let time = DEADLINE.try_with(|(_, outer)| time.min(*outer)).unwrap_or(time);
        DEADLINE.scope((clock.clone(), time), work).await
    }
}

/// `None` if the deadline comes first. A call is not begun after it.
pub(crate) fn bounded<T>(call: impl Future<Output = T>) -> impl Future<Output = Option<T>> {
    // An `async fn` would hold several copies of a future that is many kilobytes, in every caller.
    let call = Box::pin(call);
    async move {
        match DEADLINE.try_with(Clone::clone) {
            Ok((clock, time)) if clock.now() >= time => None,
            Ok((clock, time)) => clock.before(time, call).await,
            Err(_) => Some(call.await),
        }
    }
}
