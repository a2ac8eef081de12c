//! Makes calls wait for their rate limit, in the order that they came.

use std::sync::{Mutex, MutexGuard, PoisonError};

use offramp_model::rate::{Budget, Call, Urgency};

use crate::{Clock, clock::sleep};

pub struct Limiter {
    budget: Mutex<Budget>,
    /// One for each kind of call and urgency, since each waits for other tokens. Only the first in a queue tries for
    /// one: if all did, an unlucky heartbeat could lose every race until its hook timed out.
    queues: [[tokio::sync::Mutex<()>; 3]; 2],
    clock: Clock,
}

impl Limiter {
    pub fn new(budget: Budget, clock: &Clock) -> Self {
        Self { budget: Mutex::new(budget), queues: Default::default(), clock: clock.clone() }
    }

    pub fn budget(&self) -> MutexGuard<'_, Budget> {
        self.budget.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn acquire(&self, call: Call, urgency: Urgency) {
        let _first = self.queues[call as usize][urgency as usize].lock().await;
        loop {
            let Err(wait) = self.budget().spend(call, urgency, self.clock.now()) else { return };
            sleep(wait).await;
        }
    }

    pub fn throttled(&self, call: Call) {
        self.budget().throttled(call, self.clock.now());
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use aws_smithy_async::time::{SharedTimeSource, TimeSource};
    use futures::{StreamExt, stream::FuturesUnordered};
    use offramp_model::rate::Quota;
    use tokio::time::Instant;

    use super::*;

    #[derive(Debug)]
    struct Paused(Instant);

    impl TimeSource for Paused {
        fn now(&self) -> SystemTime {
            SystemTime::UNIX_EPOCH + self.0.elapsed()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn no_call_is_overtaken_by_a_later_one_of_its_kind() {
        let clock = Clock::new(SharedTimeSource::new(Paused(Instant::now())));
        let limiter = Limiter::new(Budget::new(Quota::AUTO_SCALING, 50), &clock);
        let call = async |index: u64| {
            tokio::time::sleep(Duration::from_millis(7 * index)).await;
            limiter.acquire(Call::Write, Urgency::Urgent).await;
            index
        };
        let order: Vec<u64> = FuturesUnordered::from_iter((0..300).map(call)).collect().await;
        assert!(order.is_sorted(), "{order:?}");
    }
}
