//! A call that is repeated, and its latest answer.

use jiff::Timestamp;

use crate::{
    action::Failure,
    recurring::{Recurring, Timing},
};

#[derive(Debug, Default)]
pub(crate) struct Lookup<T> {
    call: Recurring,
    answer: T,
}

impl<T> Lookup<T> {
    pub(crate) fn call(&self) -> &Recurring {
        &self.call
    }

    /// The latest, which is empty before the first.
    pub(crate) fn answer(&self) -> &T {
        &self.answer
    }

    pub(crate) fn since(&self, time: Timestamp) -> Option<&T> {
        self.call.succeeded_since(time).then_some(&self.answer)
    }

    pub(crate) fn begin(&mut self, now: Timestamp) {
        self.call.start(true, now);
    }

    pub(crate) fn take(&mut self, result: Result<T, Failure>, timing: Timing) {
        self.merge(result, timing, |answer, new| *answer = new);
    }

    pub(crate) fn merge<U>(
        &mut self,
        result: Result<U, Failure>,
        timing: Timing,
        merge: impl FnOnce(&mut T, U),
    ) {
        if let Some(new) = self.call.finish(result, timing) {
            merge(&mut self.answer, new);
        }
    }
}
