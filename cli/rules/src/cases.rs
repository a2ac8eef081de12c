//! Short ways to write records, for tests.

use jiff::{SignedDuration, Timestamp};

use offramp_model::{
    drain::{Cause, HookAction, Notice, Reason, Record},
    ids::InstanceId,
};

/// Minutes after 14:00.
pub(crate) fn at(minute: i64) -> Timestamp {
    "2026-12-01T14:00:00Z".parse::<Timestamp>().unwrap() + SignedDuration::from_mins(minute)
}

pub(crate) fn instance(number: u8) -> InstanceId {
    format!("i-{number:08x}").parse().unwrap()
}

pub(crate) fn hook() -> Cause {
    Cause::Hook(HookAction { group: "workers".into(), token: None })
}

/// Its deadline is half an hour on.
pub(crate) fn running(cause: Cause, minute: i64) -> Record {
    Record::new(Notice::new(instance(1), at(minute), cause), None, at(minute + 30))
}

pub(crate) fn ended(from: i64, to: i64, reason: Reason) -> Record {
    let mut record = running(hook(), from);
    record.close(reason, at(to));
    record
}
