//! Where the steps meet, told in an operator's words.

mod ip_targets;
mod never_worse;
mod orders;
mod steady;
mod storms;
mod survives;

use offramp_model::{
    drain::{Reason, Step},
    marks::Mark,
    seconds,
};

use crate::{
    action::{Action, Query},
    world::World,
};

#[track_caller]
fn assert_between(second: Option<i64>, range: std::ops::Range<i64>) {
    assert!(second.is_some_and(|it| range.contains(&it)), "{second:?} is not in {range:?}");
}
