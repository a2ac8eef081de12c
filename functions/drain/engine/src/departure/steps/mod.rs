//! A departure's steps, in their order.
//!
//! Every decision takes them from the top, until one must wait or ends the departure. So each can be repeated, by this
//! invocation or the next. A step makes no call: it says what it wants, and what it is waiting for.

mod confirm;
mod cordon;
mod evict;
pub(super) mod finish;

mod hand_back;
mod label;
mod leave;
mod retire;
pub(crate) mod room;
mod streak;
pub(crate) mod surge;
mod volumes;

use self::{finish::Finish, leave::Leave, room::Room};
use super::{Context, Leaver};
use crate::wait::Progress;

/// The steps that remember something between decisions.
#[derive(Debug, Default)]
pub(super) struct Steps {
    room: Room,
    leave: Leave,
    finish: Finish,
}

impl Steps {
    pub(super) fn take(&mut self, leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
        cordon::advance(leaver, cx)?;
        surge::advance(leaver, cx)?;
        self.room.advance(leaver, cx)?;
        label::advance(leaver, cx)?;
        self.leave.advance(leaver, cx)?;
        confirm::advance(leaver, cx)?;
        if !leaver.policy().empties_the_node() {
            hand_back::advance(leaver, cx)?;
        } else if !leaver.node.is_absent() {
            evict::advance(leaver, cx)?;
            volumes::advance(leaver, cx)?;
            retire::advance(leaver, cx)?;
        }
        self.finish.advance(leaver, cx)
    }
}
