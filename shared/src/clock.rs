//! The time, from the same source that the SDK signs with.

use aws_smithy_async::time::SharedTimeSource;
use jiff::{SignedDuration, Timestamp};

#[derive(Debug, Clone)]
pub struct Clock(SharedTimeSource);

impl Clock {
    pub fn new(source: SharedTimeSource) -> Self {
        Self(source)
    }

    /// In whole milliseconds, which keeps records and marks short.
    pub fn now(&self) -> Timestamp {
        let millis = Timestamp::try_from(self.0.now()).map_or(0, Timestamp::as_millisecond);
        Timestamp::from_millisecond(millis).unwrap_or_default()
    }

    pub async fn sleep_until(&self, time: Timestamp) {
        sleep(time.duration_since(self.now())).await;
    }

    /// `None` if `time` comes first.
    pub async fn before<T>(&self, time: Timestamp, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.sleep_until(time) => None,
            done = work => Some(done),
        }
    }
}

pub async fn sleep(duration: SignedDuration) {
    tokio::time::sleep(duration.try_into().unwrap_or_default()).await;
}
