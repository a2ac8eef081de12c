//! Which load balancer calls to make next, for all departures together.
//!
//! The load balancer work is a loop over groups. Whoever needs a group read, the group that was read longest
//! ago goes first, and whoever is leaving it goes in one call. A late arrival so joins the loop where it is.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};

use super::{
    Action, Api, BalancerId, Board, Membership, Removal, Stage, TargetType, board::Watched,
    departure::Departure,
};
use crate::{
    rate::{Budget, Call, Urgency},
    seconds,
    settings::Settings,
};

/// A deregistration rests on a read at most this old. Someone else may have made the call since.
const FRESH_READ: SignedDuration = seconds(20);
/// Reads are quicker than deregistrations, and would go stale in a longer queue than this.
const LONGEST_QUEUE: usize = 8;
/// How often to look at a group that holds a departure back for an unknown time.
const LOOK_AGAIN: SignedDuration = seconds(5);
/// A confirming read waits this long for others who are due in the same group.
const GATHER: SignedDuration = seconds(3);
/// The list is also read after each notice and before each completion, so this only finds new groups sooner.
const RELIST: SignedDuration = seconds(180);
const LEAST_LIST_GAP: SignedDuration = seconds(1);

/// The rate limiter's state, indexed by [`Api`].
pub type Budgets = [Budget; 2];

/// Why a group should be read, most pressing first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    Spot,
    Confirm,
    Find,
    /// To deregister from it.
    Refresh,
    Poll,
}

#[derive(Debug, Default)]
struct Wants {
    read: Option<Need>,
    /// A read that is needed only if the last one has gone stale.
    refresh: Option<Need>,
    /// Someone will be due shortly, so a confirming read should wait for them.
    gathering: bool,
    /// Someone has waited for that long enough.
    gathered: bool,
    delay: Option<Need>,
}

impl Board {
    pub(super) fn plan_balancer_calls(
        &mut self,
        mut budgets: Budgets,
        now: Timestamp,
        actions: &mut Vec<Action>,
    ) {
        let mut afford = |api: Api, call, urgency| budgets[api as usize].spend(call, urgency, now).is_ok();
        let working = || self.departures.values().filter(|it| it.is_working());
        let Some(urgency) = working().map(Departure::urgency).min() else { return };

        for api in Api::BOTH {
            let listing = &mut self.shared.listings[api as usize];
            let awaited = working().any(|it| !listing.since(it.clear_since.unwrap_or(it.joined)));
            let due = listing.is_older_than(if awaited { LEAST_LIST_GAP } else { RELIST }, now);
            if listing.start(due && listing.is_free(now) && afford(api, Call::Read, urgency), now) {
                actions.push(Action::List { api, urgency });
            }
        }

        let mut queued = [0; 2];
        for (urgency, _, balancer, removals) in self.removals(now) {
            if !afford(balancer.api(), Call::Write, urgency) {
                queued[balancer.api() as usize] += 1;
            } else if let Some(watched) = self.shared.balancers.get_mut(&balancer) {
                watched.removal.busy = true;
                actions.push(Action::Deregister { balancer, removals, urgency });
            }
        }

        for (need, is_delay, _, balancer) in self.reads(now) {
            let urgency = match need {
                Need::Spot => Urgency::Urgent,
                Need::Poll => Urgency::Spare,
                _ => Urgency::Ordinary,
            };
            let api = balancer.api();
            let waits_for_queue = need == Need::Refresh && queued[api as usize] >= LONGEST_QUEUE;
            if waits_for_queue || !afford(api, Call::Read, urgency) {
                continue;
            }
            let Some(watched) = self.shared.balancers.get_mut(&balancer) else { continue };
            let urgency = urgency.min(Urgency::Ordinary);
            if is_delay {
                watched.delay_read.busy = true;
                actions.push(Action::ReadDelay { balancer, urgency });
            } else {
                watched.visit.busy = true;
                let instances = self.departures.keys().filter(|_| api == Api::Classic).cloned().collect();
                actions.push(Action::Read { balancer, instances, urgency });
            }
        }
    }

    /// The deregistrations that could be made now, in order.
    fn removals(&mut self, now: Timestamp) -> Vec<(Urgency, Timestamp, BalancerId, Vec<Removal>)> {
        let mut ready = Vec::new();
        for (id, watched) in &mut self.shared.balancers {
            if watched.visit.is_older_than(FRESH_READ, now) {
                watched.leaving = Vec::new();
            }
            let Some(read) = watched.visit.fresh.filter(|_| watched.is_free(now)) else { continue };
            let (mut urgency, mut removals, mut unstored) = (Urgency::Ordinary, Vec::new(), false);
            for Removal { instance, targets } in &watched.leaving {
                let Some(departure) = self.departures.get(instance) else { continue };
                let Some(membership) = departure.record.balancers.get(id) else { continue };
                if !departure.wants_removal(membership, &self.settings, now) {
                    continue;
                }
                let verified = targets.iter().all(|it| it.address.is_none_or(|it| departure.had(it, read)));
                if membership.stored_by > departure.saved {
                    // One call serves everyone, so it waits for a store that is going well.
                    unstored |= departure.save.failure.is_none() && now < read + FRESH_READ / 4;
                } else if verified {
                    urgency = urgency.min(departure.urgency());
                    removals.push(Removal { instance: instance.clone(), targets: targets.clone() });
                }
            }
            if !removals.is_empty() && (!unstored || urgency == Urgency::Urgent) {
                ready.push((urgency, read, id.clone(), removals));
            }
        }
        ready.sort_by(|a, b| (a.0, a.1, &a.2).cmp(&(b.0, b.1, &b.2)));
        ready
    }

    /// The reads that are wanted, in order: of a group's targets or, with `true`, of its delay.
    fn reads(&mut self, now: Timestamp) -> Vec<(Need, bool, Option<Timestamp>, BalancerId)> {
        let mut wants: HashMap<&BalancerId, Wants> = HashMap::new();
        let mut unlisted = Vec::new();
        for departure in self.departures.values().filter(|it| it.is_working()) {
            let first = |need| if departure.is_spot() && need != Need::Poll { Need::Spot } else { need };
            // Once it may deregister, finding a group means queueing for it.
            let search = first(if departure.may_deregister(now) { Need::Refresh } else { Need::Find });
            for id in &departure.unread {
                if departure.claims_known
                    || self.shared.balancers.get(id).is_some_and(|it| departure.can_search(it))
                {
                    lower(&mut wants.entry(id).or_default().read, search);
                }
            }
            let last_look = departure.last_look(&self.settings);
            for (id, membership) in
                departure.record.balancers.iter().filter(|(_, it)| it.stage != Stage::Deleted)
            {
                let need = departure.next_read(membership, last_look, &self.settings, now);
                let soon = membership
                    .due(self.settings.nlb_settle)
                    .is_some_and(|due| now < due && due <= now + GATHER);
                if need.is_none() && !soon && membership.delay.is_some() {
                    continue;
                }
                let wants = wants.entry(id).or_default();
                match need {
                    Some(Need::Refresh) => lower(&mut wants.refresh, first(Need::Refresh)),
                    Some(need) => lower(&mut wants.read, first(need)),
                    None => {}
                }
                wants.gathering |= soon;
                wants.gathered |= membership
                    .due(self.settings.nlb_settle)
                    .is_some_and(|due| need == Some(Need::Confirm) && now >= due + departure.margin(GATHER));
                if membership.delay.is_none() {
                    // Until the usual delay proves wrong, knowing the true one can wait.
                    let presses =
                        need == Some(Need::Confirm) || membership.last_healthy || id.api() == Api::Classic;
                    lower(&mut wants.delay, if presses { Need::Confirm } else { Need::Poll });
                }
            }
        }

        let mut reads = Vec::new();
        for (id, wants) in wants {
            let Some(watched) = self.shared.balancers.get(id) else {
                // It is in a record, but not in a listing.
                unlisted.extend(self.shared.listings[id.api() as usize].fresh.map(|_| id.clone()));
                continue;
            };
            let gathers = wants.read == Some(Need::Confirm) && wants.gathering && !wants.gathered;
            let awaits_call = !watched.leaving.is_empty() || !watched.removal.is_free(now);
            let refresh = wants.refresh.filter(|_| !awaits_call);
            let need = wants.read.filter(|_| !gathers).into_iter().chain(refresh).min();
            if let Some(need) = need.filter(|_| watched.is_free(now)) {
                reads.push((need, false, watched.visit.fresh, id.clone()));
            }
            if let Some(need) = wants.delay.filter(|_| watched.delay_read.is_free(now)) {
                reads.push((need, true, None, id.clone()));
            }
        }
        unlisted.into_iter().for_each(|id| self.watch_unlisted(id));
        // Finding and refreshing take turns in one loop.
        let class = |need: Need| if need == Need::Refresh { Need::Find } else { need };
        reads.sort_by(|a, b| (class(a.0), a.2, a.1, &a.3).cmp(&(class(b.0), b.2, b.1, &b.3)));
        reads
    }

    /// Paging can skip a group, so only its own answer shows that it was unlisted.
    fn watch_unlisted(&mut self, id: BalancerId) {
        let Some(membership) = self.records().find_map(|record| record.balancers.get(&id)) else { return };
        let by_address = membership.targets.iter().any(|target| target.address.is_some());
        let targets = if by_address { TargetType::Ip } else { TargetType::Instance };
        self.watch(super::Balancer { id, targets, settles: membership.settles });
    }
}

fn lower(slot: &mut Option<Need>, need: Need) {
    *slot = Some(slot.map_or(need, |other| other.min(need)));
}

impl Watched {
    fn is_free(&self, now: Timestamp) -> bool {
        self.visit.is_free(now) && !self.removal.busy
    }
}

impl Departure {
    fn wants_removal(&self, membership: &Membership, settings: &Settings, now: Timestamp) -> bool {
        membership.stage == Stage::Registered
            && self.is_working()
            && !membership.keeps_returning()
            && !self.is_held(membership, settings, now)
            && self.may_deregister(now)
    }

    fn next_read(
        &self,
        membership: &Membership,
        last_look: Option<Timestamp>,
        settings: &Settings,
        now: Timestamp,
    ) -> Option<Need> {
        let age = now.duration_since(membership.read);
        let look_again = age >= self.margin(LOOK_AGAIN);
        let Some(due) = membership.due(settings.nlb_settle) else {
            return match self.wants_removal(membership, settings, now) {
                true => Some(Need::Refresh),
                false => (look_again && (membership.last_healthy || membership.keeps_returning()))
                    .then_some(Need::Find),
            };
        };
        if membership.is_over(settings.nlb_settle, now) {
            let outdated =
                last_look.is_some_and(|since| membership.read < since && now >= since + self.lap());
            return outdated.then_some(Need::Confirm);
        }
        if now >= due {
            return (membership.read < due || look_again).then_some(Need::Confirm);
        }
        // Someone else made the call, at a time that we do not know.
        let may_end_early = membership.stage == Stage::Draining && !membership.ours;
        (may_end_early && look_again && age >= self.lap()).then_some(Need::Poll)
    }
}
