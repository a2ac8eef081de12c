//! One leaving of one instance.
//!
//! [`Departure::advance`] has its steps, from top to bottom. Each looks at the present state and asks a rule what
//! is missing, so any of them can be repeated, by this invocation or the next. What the steps remember is in the
//! parts, one to a file.

mod claims;
mod context;
mod exits;
mod gate;
mod hook;
mod journal;
mod node;
mod parts;
mod pod;
mod pods;
mod reports;
mod roster;
mod search;
mod standing;

use jiff::{SignedDuration, Timestamp};

use self::{
    claims::Claims, gate::Gate, hook::HookKeeper, journal::Journal, node::WatchedNode, pods::Pods,
    reports::Reports, search::Search,
};
pub(super) use self::{
    context::Context,
    exits::Exits,
    parts::{Parts, Seating, TERMS_LIFE},
    pod::{Surroundings, WatchedPod},
    roster::Roster,
    standing::Standing,
};
use super::{
    model::{Action, BalancerId, Label, Reason, Record, Report, Resident, Step},
    rules::{
        deadline::patience,
        evict::{Next, Phase},
        guard, label, outcome, routes,
        setup::Setup,
        volumes,
    },
};
use crate::{marks::Mark, node::PodKind, rate::Urgency, seconds};

/// How often to look at a Node whose pods need nothing of us yet.
const WATCH_IDLY: SignedDuration = seconds(20);
/// And at one whose sign could be taken back.
const WATCH_SIGN: SignedDuration = seconds(5);

/// Pays for so many calls to the API server, if its rate limit allows them now.
pub(super) type Afford<'a> = &'a mut dyn FnMut(u32, Urgency) -> bool;

#[derive(Debug)]
pub(super) struct Departure {
    parts: Parts,
    reports: Reports,
    /// Since when nothing has been left to do.
    done_since: Option<Timestamp>,
}

impl Departure {
    pub fn new(parts: Parts, stored: bool) -> Self {
        Self { reports: Reports::new(parts.journal.record(), stored), parts, done_since: None }
    }

    pub fn parts(&self) -> &Parts {
        &self.parts
    }

    pub fn parts_mut(&mut self) -> &mut Parts {
        &mut self.parts
    }

    pub fn into_record(self) -> Record {
        self.parts.journal.into_record()
    }

    /// Gives the calls to make on its Node. Those to load balancers are the schedule's, which makes one for all
    /// who are leaving a target group.
    pub fn advance(&mut self, cx: &Context<'_>, afford: Afford<'_>) -> Vec<Action> {
        self.parts.orient(cx);
        self.cordon(cx);
        self.find(cx);
        let stop = self.call_off().or_else(|| self.guard(cx)).or_else(|| self.exclude(cx));
        let left = self.wait(cx);
        self.pick_pods_that_go_first(cx);
        let phase = self.phase(left, cx);
        if let Some(reason) = stop.or_else(|| self.outcome(phase, cx)) {
            self.conclude(reason, cx);
            return Vec::new();
        }
        let mut calls = self.stop_pods(phase, cx, afford);
        calls.extend(self.mark_and_watch(phase, cx, afford));
        calls
    }

    fn cordon(&mut self, cx: &Context<'_>) {
        let Parts { journal, node, .. } = &mut self.parts;
        if journal.policy().empties_the_node() {
            node.want(Mark::Cordon, cx.now);
            if node.has(Mark::Cordon) {
                journal.reach(Step::Cordoned, cx.now);
            }
        }
    }

    fn find(&mut self, cx: &Context<'_>) {
        let Parts { journal, search, .. } = &mut self.parts;
        if !journal.record().reached(Step::Found) && search.has_tried_all(cx) {
            journal.reach(Step::Found, cx.now);
        }
    }

    /// A hold is over once its sign has been taken back.
    fn call_off(&self) -> Option<Reason> {
        let Parts { journal, node, .. } = &self.parts;
        let sign = journal.policy().purpose.sign()?;
        let gone = node.view().map_or(node.is_absent() && !sign.is_final(), |view| view.sign().is_none());
        gone.then_some(Reason::CalledOff)
    }

    fn guard(&mut self, cx: &Context<'_>) -> Option<Reason> {
        let facts = self.parts.standing(cx).guard_facts();
        let Parts { journal, exits, gate, guard, .. } = &mut self.parts;
        *guard = facts.map(|facts| guard::verdict(facts, journal.policy().guard, &journal.times(), cx.now));
        match (*guard)? {
            guard::Verdict::HoldUntil(_) => {
                journal.reach(Step::Guarded, cx.now);
                // The replacement may be waiting for another party's eviction.
                gate.let_go();
            }
            guard::Verdict::GoOn => {
                let warn = |id| journal.warn_of_one(format!("{id} was left with no other healthy target"));
                exits.last_healthy().iter().for_each(warn);
            }
            guard::Verdict::Stop if journal.policy().empties_the_node() => {
                return Some(Reason::KeptLastTarget);
            }
            guard::Verdict::Stop => return Some(Reason::LastTarget),
        }
        None
    }

    fn exclude(&mut self, cx: &Context<'_>) -> Option<Reason> {
        let Parts { journal, search, exits, node, gate, guard, .. } = &mut self.parts;
        let (policy, times) = (*journal.policy(), journal.times());
        // A label that is undone with its sign is put on only for a sign that we have seen, and only if we can list it.
        let revocable = policy.label == Label::AfterSearchIfRoom;
        let unconfirmed =
            (journal.record().is_hold_only() && !gate.is_confirmed()) || (revocable && node.view().is_none());
        if node.wanted_since(Mark::Exclude).is_none() && !unconfirmed {
            let facts = label::Facts {
                searching: search.holds_label_back(&times, cx),
                guarded: matches!(guard, Some(guard::Verdict::HoldUntil(_))),
                census: revocable
                    .then(|| cx.inventory.nodes.census(journal.instance(), search.joined()))
                    .flatten(),
            };
            let unlistable = revocable
                && !node.has(Mark::Exclude)
                && node.view().is_some_and(|it| it.node.has_foreign_marks());
            match label::verdict(facts, policy.label, &times, cx.now) {
                _ if unlistable => return Some(Reason::HalfExcluded),
                label::Verdict::NoRoom => return Some(Reason::HalfExcluded),
                label::Verdict::Now => node.want(Mark::Exclude, cx.now),
                label::Verdict::Wait => {}
            }
        }
        if node.wanted_since(Mark::Exclude).is_some()
            && node.has(Mark::Exclude)
            && !journal.record().reached(Step::Excluded)
        {
            journal.reach(Step::Excluded, cx.now);
            let returned =
                journal.record().balancers.iter().filter(|(_, it)| it.removals > 0 && !it.is_by_address());
            Vec::from_iter(returned.map(|(id, _)| id.clone()))
                .iter()
                .for_each(|id| exits.forgive(id, journal));
        }
        None
    }

    /// Since when it has been out of every load balancer.
    fn wait(&mut self, cx: &Context<'_>) -> Option<Timestamp> {
        let standing = self.parts.standing(cx);
        let deregistered = standing.exits.registered().is_empty() || standing.has_given_up_on_the_rest();
        let Parts { journal, search, exits, pods, gate, .. } = &mut self.parts;
        if !deregistered {
            pods.set_traffic_moved(false);
        }
        let left = search.confirm(
            deregistered && exits.has_waited(journal.record(), cx.now),
            journal.record(),
            cx,
        )?;
        for id in exits.registered() {
            journal.warn_of_one(format!("it is still registered with {id}, since no controller took it out"));
        }
        journal.reach(Step::LeftBalancers, cx.now);
        if journal.policy().empties_the_node() {
            gate.let_go();
        }
        Some(left)
    }

    /// Some load balancers cannot be left until a pod has stopped: one that holds the node for want of that pod's
    /// replacement, and one whose controller registers the pod again for as long as it lives.
    fn pick_pods_that_go_first(&mut self, cx: &Context<'_>) {
        let standing = self.parts.standing(cx);
        let (record, services) = (standing.record(), &cx.inventory.services);
        if standing.node.view().is_none() || !standing.journal.policy().empties_the_node() {
            return;
        }
        let uids = |pods: Vec<&Resident>| Vec::from_iter(pods.into_iter().map(|it| it.pod.id.uid.clone()));
        let mut picks: Vec<(BalancerId, Option<Vec<String>>, bool)> = Vec::new();

        let returned = standing.exits.by_address().intersection(standing.exits.registered());
        for id in returned.filter(|id| record.balancers[*id].removals > 0) {
            let (routes, mut pods) = (standing.routes(id), standing.pods.residents());
            pods.retain(|it| routes.iter().any(|route| route.is(it)));
            picks.push((id.clone(), Some(uids(pods)), false));
        }
        if let (Some(guard::Verdict::HoldUntil(_)), Some(since)) = (standing.guard, record.at(Step::Guarded))
        {
            let patient = cx.now < since + standing.journal.times().patience(patience::CLUSTER);
            let services =
                services.since(standing.search.joined()).map(Vec::as_slice).or((!patient).then_some(&[]));
            for (id, services) in
                standing.exits.last_healthy().difference(&record.explained).zip(services.iter().cycle())
            {
                picks.push((
                    id.clone(),
                    routes::behind(&standing.routes(id), &standing.pods.residents(), services).map(uids),
                    true,
                ));
            }
        }

        let Parts { journal, pods, .. } = &mut self.parts;
        for (id, uids, held) in picks {
            // Only a workload's pod gets a replacement elsewhere.
            let is_picked = |it: &&mut WatchedPod| {
                (!held || it.pod().is_evictable())
                    && uids.as_ref().is_none_or(|uids| uids.contains(&it.pod().id.uid))
            };
            let picked =
                pods.all_mut().iter_mut().filter(is_picked).map(|it| it.go_first(id.name(), journal)).count();
            if uids.is_none() && picked > 0 {
                journal.warn_of_one(format!(
                    "no Service or host port explains {id}, so every pod is evicted while it holds the node"
                ));
            }
            if held {
                journal.edit().explained.insert(id);
                journal.store_soon();
            }
        }
    }

    /// Evict, await the volumes, retire: says how far those have come.
    fn phase(&mut self, left: Option<Timestamp>, cx: &Context<'_>) -> Phase {
        let Parts { journal, node, pods, .. } = &mut self.parts;
        let Some(left) = left else { return Phase::Serving };
        if node.is_absent() || !journal.policy().empties_the_node() {
            return Phase::Ending;
        }
        // Whatever stopped before this view may have dropped requests, and is named for it.
        node.outdate(left);
        pods.set_traffic_moved(pods.has_traffic_moved() || node.inspection().since(left));
        let Some(view) = node.view().filter(|_| pods.has_traffic_moved()) else { return Phase::Serving };

        let around = pods.surroundings(Phase::TrafficMoved, journal, cx.now);
        if !node.inspection().since(left) || pods.awaited(PodKind::Workload, around, journal).next().is_some()
        {
            return Phase::TrafficMoved;
        }
        journal.reach(Step::Evicted, cx.now);

        if let (Some(since), false) =
            (journal.record().at(Step::Evicted), journal.record().reached(Step::VolumesDetached))
        {
            let attachments = &cx.inventory.attachments;
            let remain =
                |volumes: &std::collections::BTreeSet<String>| !volumes.is_subset(&view.staying_volumes);
            match volumes::verdict(volumes::Facts {
                attached: attachments.since(since).map(|all| all.get(&view.node.name).is_some_and(remain)),
                listing_failed: attachments.call().failure().is_some(),
                expected: journal.record().pods.values().any(|it| it.has_volumes),
                node_not_ready: !view.node.ready,
                out_of_time: cx.now >= journal.times().volumes_until(since),
            }) {
                volumes::Verdict::Wait => return Phase::TrafficMoved,
                volumes::Verdict::Done => {}
                volumes::Verdict::GiveUp => {
                    let cause =
                        attachments.call().failure().map_or("they were still attached", String::as_str);
                    journal.warn(format!("stopped waiting for its volumes: {cause}"));
                }
            }
            journal.reach(Step::VolumesDetached, cx.now);
        }

        node.want(Mark::Taint, cx.now);
        if !node.is_past(Mark::Taint, journal, cx.now)
            || pods.awaited(PodKind::DaemonSet, around, journal).next().is_some()
        {
            return Phase::Emptied;
        }
        journal.reach(Step::Retired, cx.now);
        Phase::Ending
    }

    fn stop_pods(&mut self, phase: Phase, cx: &Context<'_>, afford: Afford<'_>) -> Vec<Action> {
        let (Parts { journal, node, pods, hook, .. }, now) = (&mut self.parts, cx.now);
        if !journal.policy().empties_the_node() {
            return Vec::new();
        }
        let last_moment = journal.policy().doomed && now >= journal.times().retire_by(SignedDuration::ZERO);
        let around = pods.surroundings(if last_moment { Phase::Ending } else { phase }, journal, now);
        let (mut calls, mut untainted) = (Vec::new(), false);
        for pod in pods.all_mut() {
            let (next, urgency) = (pod.next(around, journal), journal.policy().urgency);
            calls.extend(match (next, pod.pod().kind) {
                (Next::Wait | Next::Skip, _) => None,
                (_, PodKind::DaemonSet) => {
                    // The taint goes first, or its DaemonSet would make it again.
                    node.want(Mark::Taint, now);
                    let call = node
                        .is_past(Mark::Taint, journal, now)
                        .then(|| pod.delete(journal, || afford(1, urgency), now))
                        .flatten();
                    untainted |= call.is_some() && !node.has(Mark::Taint);
                    call
                }
                _ if !node.announce_evictions(journal, now) => None,
                (Next::Delete, _)
                    if pod.prepare_override(cx.inventory.budgets.answer(), hook, journal, now) =>
                {
                    pod.delete(journal, || afford(1, urgency), now)
                }
                _ => {
                    journal.reach(Step::Evicting, now);
                    // One with time to spare leaves room for other nodes' marks, and for those that may have to wait.
                    let in_no_hurry = now < around.times.stop_by(pod.pod().grace())
                        && !pod.may_be_kept_waiting(&cx.inventory.budgets);
                    let urgency =
                        if in_no_hurry && urgency == Urgency::Ordinary { Urgency::Spare } else { urgency };
                    pod.evict(
                        around.times.patience(cx.retry_gap() * 4) / 4,
                        journal,
                        || afford(1, urgency),
                        now,
                    )
                }
            });
        }
        if untainted {
            pods.note_untainted_retirement();
        }
        if around.phase == Phase::Ending {
            pods.note_ending();
        }
        calls
    }

    fn mark_and_watch(&mut self, phase: Phase, cx: &Context<'_>, afford: Afford<'_>) -> Vec<Action> {
        let standing = self.parts.standing(cx);
        let ip_sighting = standing.exits.by_address().intersection(standing.exits.registered());
        let ip_sighting = ip_sighting.map(|id| standing.record().balancers[id].read).max();
        let Parts { journal, node, pods, .. } = &mut self.parts;
        let (times, urgency) = (journal.times(), journal.policy().urgency);
        let around = pods.surroundings(phase, journal, cx.now);
        // No view can show it empty while a pod has yet to be asked.
        let is_emptying = || pods.all().iter().all(|it| it.next(around, journal) != Next::Evict);
        let gap = match () {
            () if !journal.policy().empties_the_node() => WATCH_SIGN,
            () if pods.all().iter().any(WatchedPod::is_on_its_way) && is_emptying() => cx.watch_gap(),
            () if phase > Phase::Serving => cx.retry_gap() * 2,
            () => WATCH_IDLY,
        };
        let gap = times.patience(gap * 2) / 2;
        let stale = node.inspection().is_older_than(gap, cx.now)
            || ip_sighting.is_some_and(|read| !node.inspection().since(read));
        let mark = node.mark(journal, || afford(1, urgency), cx.now);
        Vec::from_iter(mark.or_else(|| node.inspect(journal, stale, || afford(2, urgency), cx.now)))
    }

    fn outcome(&mut self, phase: Phase, cx: &Context<'_>) -> Option<Reason> {
        let setup = self.parts.standing(cx).setup();
        let (Parts { journal, node, pods, hook, .. }, now) = (&mut self.parts, cx.now);
        let around = pods.surroundings(phase, journal, now);
        let done = phase == Phase::Ending
            && !setup.contains(&Setup::Unknown)
            && (!journal.policy().empties_the_node()
                || pods.awaited(PodKind::Workload, around, journal).next().is_none())
            && node.is_marked_as_far_as_it_can_be(journal, now);
        self.done_since = done.then(|| self.done_since.unwrap_or(now));
        let facts = outcome::Facts {
            // An instance that died early has left its load balancers too. Only a heartbeat tells the two apart.
            done: self.done_since.is_some_and(|since| hook.prove(journal, since)),
            past_deadline: now >= journal.times().deadline(),
            wrong_setup: setup.iter().any(|it| matches!(it, Setup::Wrong(_))),
            overridden: !journal.record().overridden.is_empty(),
            unmarked: node.lacks_a_mark(),
        };
        outcome::reason(facts, journal.policy())
    }

    pub fn conclude(&mut self, reason: Reason, cx: &Context<'_>) {
        if self.parts.journal.is_working() {
            self.parts.note_blockers(cx);
            self.parts.journal.decide(reason, cx.now);
            let Parts { journal, pods, .. } = &mut self.parts;
            pods.warn(journal, cx.now);
            if journal.record().notices.iter().any(|it| it.keeps_instance)
                && journal.record().reached(Step::Deregistered)
            {
                journal.warn("the instance is kept, and will serve again only where Auto Scaling or a controller registers it".into());
            }
        }
    }

    /// Keeps the hook and the hold alive while it works, and lets go of both once its outcome is stored.
    pub fn tend(&mut self, cx: &Context<'_>) -> Vec<Action> {
        let Parts { journal, hook, gate, .. } = &mut self.parts;
        let mut actions =
            Vec::from_iter(hook.tend(journal, cx).into_iter().chain(gate.tend(journal, cx.now)));
        if !journal.is_working() && hook.has_let_go(journal) && gate.has_let_go(journal) {
            journal.reach(Step::Completed, cx.now);
        }
        actions.extend(self.reports.of_new_steps(journal.record(), cx.now).into_iter().map(Action::Report));
        if self.reports.is_overdue(journal, cx.now) {
            let (instance, blockers) = (journal.instance().clone(), self.parts.blockers(cx));
            actions.push(Action::Report(Report::PastHalfItsDeadline { instance, blockers }));
        }
        actions
    }
}
