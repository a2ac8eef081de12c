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

    /// The latest, if there has been one.
    pub(crate) fn known(&self) -> Option<&T> {
        self.call.has_succeeded().then_some(&self.answer)
    }

    pub(crate) fn newer_than(&self, time: Timestamp) -> Option<&T> {
        self.call.succeeded_since(time).then_some(&self.answer)
    }

    pub(crate) fn start(&mut self) {
        self.call.start();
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
