//! Short ways to write the rules' inputs.

pub(crate) use offramp_model::cases::*;
use offramp_model::drain::{Notice, Record};

use crate::{
    policy::Policy,
    rules::deadline::{self, Timetable},
};

/// Of a drain that began at 0.
pub(crate) fn until(deadline: u32) -> Timetable {
    Timetable::new(at(0), at(deadline))
}

pub(crate) fn spot_policy() -> Policy {
    Policy::spot(at(120), at(120), true)
}

pub(crate) fn record(notice: Notice) -> Record {
    let deadline = deadline::of(std::slice::from_ref(&notice), &Default::default(), &settings());
    Record::new(notice, None, deadline)
}
