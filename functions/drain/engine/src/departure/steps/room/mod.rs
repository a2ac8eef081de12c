//! Keeps the node in service until every pool that it draws on can do without it, and then takes from all at once.
//!
//! Each file here reads one kind of pool, asks [`admit`](crate::rules::queue::admit), and says what the answer leads to.

mod balancers;
pub(crate) mod budgets;
mod nodes;

use jiff::Timestamp;
use offramp_model::drain::Step;

use self::budgets::Budgets;
use crate::{
    blocker::Blocker,
    departure::{Context, Leaver, entries::Written},
    rules::deadline::patience,
    wait::{Progress, Wait, together},
};

#[derive(Debug, Default)]
pub(super) struct Room {
    budgets: Budgets,
    /// Since when every pool has had room.
    admitted_at: Option<Timestamp>,
}

impl Room {
    pub(super) fn advance(&mut self, leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
        let has_room = self.ask_every_pool(leaver, cx);
        leaver.is_admitted =
            has_room.is_ok() && (leaver.record().reached(Step::Found) || leaver.has_begun_to_leave());
        if !leaver.is_admitted {
            self.admitted_at = None;
            return has_room;
        }
        let admitted_at = *self.admitted_at.get_or_insert(cx.now);
        if leaver.is_out() {
            return Ok(());
        }
        self.spend_budgets(admitted_at, leaver, cx)
    }

    fn ask_every_pool(&mut self, leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
        // Its own entries have used up the room that it saw.
        let is_spending = self.admitted_at.is_some();
        let budgets = if is_spending { Ok(()) } else { self.budgets.advance(leaver, cx) };
        together([balancers::advance(leaver, cx), budgets])?;
        // Letting go ends the hold, so that comes only after every wait.
        nodes::advance(leaver, cx)
    }

    /// The write is atomic, so it settles any race with another process.
    fn spend_budgets(&mut self, admitted_at: Timestamp, leaver: &mut Leaver, cx: &Context<'_>) -> Progress {
        let wanted = budgets::tied_pods(leaver, cx);
        let may_insist = !budgets::must_go(leaver, cx);
        match leaver.entries.insist_on(&wanted) {
            Written::Refused if may_insist => {
                leaver.is_admitted = false;
                self.admitted_at = None;
                self.budgets.look_again(cx.now);
                Wait::on(Blocker::TurnUnknown(None)).pause()
            }
            Written::Pending
                if may_insist && cx.now < admitted_at + leaver.times().patience(patience::CLUSTER) =>
            {
                Wait::on(Blocker::Entries(leaver.entries.failure().cloned())).pause()
            }
            Written::Entered | Written::Refused | Written::Pending => Ok(()),
        }
    }
}
