//! The table, and the answer to each of a board's actions.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{Answer, Api, Hold, Leaving, Notice, Plan, Previous, Record, Stops},
    ec2::{Instance, InstanceState, Tags},
    ids::InstanceId,
    rate::Budget,
    routes::Services,
    scaling::Lifecycle,
    seconds,
};

use super::{
    World,
    cluster::{Host, ZONE},
};
use crate::{
    action::{Action, Checked, Observation, OwnResult, Proof, Query, Reply, Report},
    board::Board,
};

/// A board decides again this soon after an answer, so many times a second.
const ROUND_TRIP: SignedDuration = SignedDuration::from_millis(40);
const ROUNDS: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct Table {
    pub notices: Vec<Notice>,
    pub stops: Stops,
    pub holds: BTreeMap<InstanceId, Hold>,
    /// Oldest first, each with its revision.
    pub records: BTreeMap<InstanceId, Vec<(Record, Revision)>>,
}

/// With when its writer began.
type Revision = (u64, Option<Timestamp>);

impl Table {
    pub(crate) fn inbox(&self) -> Vec<Notice> {
        self.notices.iter().cloned().chain(self.holds.values().filter_map(Hold::notice)).collect()
    }

    /// A change from outside, which a running drain finds at its next store.
    pub(crate) fn amend(&mut self, instance: &InstanceId, change: impl FnOnce(&Record) -> Option<Record>) {
        if let Some((record, stamp)) = self.records.get_mut(instance).and_then(|all| all.last_mut())
            && let Some(changed) = change(record)
        {
            (*record, *stamp) = (changed, (stamp.0 + 1, None));
        }
    }

    fn save(&mut self, record: Record, loaded: u64, version: u32, writer: Timestamp) -> bool {
        let all = self.records.entry(record.instance.clone()).or_default();
        let is_ours = |(revision, last): &(u64, _)| *revision == loaded || *last == Some(writer);
        if all.iter().any(|(it, stamp)| it.id == record.id && !is_ours(stamp)) {
            return false;
        }
        all.retain(|(it, _)| it.id != record.id);
        all.push((record, (loaded + u64::from(version), Some(writer))));
        all.sort_by(|(a, _), (b, _)| a.id.cmp(&b.id));
        true
    }

    fn release(&mut self, notice: &Notice) {
        let released = self.holds.get(&notice.instance).and_then(|hold| hold.released_by(notice));
        self.holds.extend(released.map(|hold| (notice.instance.clone(), hold)));
    }
}

/// One invocation, or one command.
pub(crate) struct Run {
    board: Board,
    is_cancelled: bool,
    /// A command's own notices, each with its turn, until they have been discarded.
    by_hand: Vec<(Notice, u64)>,
    /// Answers that are on their way, each with when it was asked for and when it comes.
    slow: Vec<(Observation, Timestamp, Timestamp)>,
    /// Tells its stores from another's.
    began: Timestamp,
}

impl Run {
    pub(crate) fn new(board: Board, by_hand: Vec<(Notice, u64)>, now: Timestamp) -> Self {
        let turn = by_hand.first().map_or(0, |(_, turn)| *turn);
        Self {
            board,
            is_cancelled: false,
            began: now - SignedDuration::from_nanos(turn as i64),
            by_hand,
            slow: Vec::new(),
        }
    }

    pub(crate) fn drains(&self, instance: &InstanceId) -> bool {
        self.by_hand.iter().any(|(notice, _)| notice.instance == *instance)
    }

    pub(crate) fn wind_down(&mut self, now: Timestamp) {
        self.board.wind_down(now);
    }

    pub(crate) fn cancel(&mut self, now: Timestamp) {
        self.board.cancel(now);
        self.is_cancelled = true;
    }
}

impl World {
    /// `offramp plan`, or observe mode's look at a notice.
    pub(crate) fn plan(&mut self, notice: Notice) -> Plan {
        let mut run = Run::new(Board::new(self.settings.clone()), Vec::new(), self.now);
        run.board.suppose(notice, self.now);
        for _ in 0..100 {
            let Some(actions) = run.board.survey([Budget::elb(50); 2], self.now) else {
                return run.board.plans(self.now).remove(0);
            };
            self.perform(&mut run, actions);
        }
        panic!("the survey never ends");
    }

    pub(crate) fn run_boards(&mut self) {
        let (holds, notices): (Vec<_>, Vec<_>) = self
            .table
            .inbox()
            .into_iter()
            .partition(|notice| notice.is_hold() && self.is_by_hand(&notice.instance));
        let turns = self.commands.iter().flat_map(|command| &command.by_hand);
        let mut leaving =
            Leaving::from_iter(turns.map(|(notice, turn)| (notice.instance.clone(), Some(*turn))));
        leaving.extend(notices.iter().map(|it| (it.instance.clone(), None)));
        if self.function.is_none() && !notices.is_empty() && self.now >= self.lease_free {
            self.function = Some(Run::new(Board::new(self.settings.clone()), Vec::new(), self.now));
        }
        if let Some(run) = self.function.take() {
            self.function = self.work(run, Observation::Inbox(notices, leaving.clone()));
        }
        // The latest first, so that no story rests on the earliest being the quickest.
        for run in std::mem::take(&mut self.commands).into_iter().rev() {
            let mut own = Vec::from_iter(holds.iter().filter(|hold| run.drains(&hold.instance)).cloned());
            own.extend(run.by_hand.iter().map(|(notice, _)| notice.clone()));
            if let Some(run) = self.work(run, Observation::Inbox(own, leaving.clone())) {
                self.commands.insert(0, run);
            }
        }
    }

    /// Gives the run back unless it has ended.
    fn work(&mut self, mut run: Run, inbox: Observation) -> Option<Run> {
        run.board.observe(inbox, self.now, self.now);
        for (answer, began, _) in run.slow.extract_if(.., |(.., comes)| *comes <= self.now) {
            run.board.observe(answer, began, self.now);
        }
        for _ in 0..ROUNDS {
            let actions = run.board.decide([Budget::elb(50); 2], self.now).actions;
            if actions.is_empty() {
                let is_over =
                    run.board.is_empty() || (run.is_cancelled && run.board.blockers(self.now).is_empty());
                return Some(run).filter(|_| !is_over);
            }
            let is_killed = self.kills.take_if(|kills| actions.iter().any(kills)).is_some();
            self.perform(&mut run, actions);
            if is_killed {
                self.lease_free = self.now + seconds(20);
                return None;
            }
        }
        Some(run)
    }

    fn perform(&mut self, run: &mut Run, actions: Vec<Action>) {
        let began = self.now;
        self.now += ROUND_TRIP;
        for action in actions {
            let fails = self.fails.as_ref().is_some_and(|fails| fails(&action));
            if !matches!(action, Action::Save { .. } | Action::Report(_)) {
                self.calls.push(action.clone());
            }
            let is_slow = self.pods_take > 0 && matches!(action, Action::Look(Query::Pods(_)));
            match if fails { Some(failure(action)) } else { self.answer(action, run) } {
                Some(answer) if is_slow => run.slow.push((answer, began, began + seconds(self.pods_take))),
                Some(answer) => run.board.observe(answer, began, self.now),
                None => {}
            }
        }
    }

    fn answer(&mut self, action: Action, run: &mut Run) -> Option<Observation> {
        use Observation as Seen;
        let now = self.now;
        Some(match action {
            Action::Check { instance, notices, .. } => {
                let latest = self.table.records.get(&instance).and_then(|all| all.last().cloned());
                let previous = latest.map_or(Previous::None, |(record, (revision, _))| Previous::Record {
                    record: Box::new(record),
                    revision,
                });
                let live = &self.cluster.hosts[&self.cluster.name_of(&instance)].action;
                let proof = |it: &Notice| match it.action() {
                    None => Proof::NotNeeded,
                    action if action == live.as_ref() => Proof::Beats(Ok(Some(Lifecycle::Waiting))),
                    Some(_) => Proof::Ended,
                };
                let proofs = notices.iter().map(|it| (it.clone(), proof(it))).collect();
                Seen::Checked(instance, Box::new(Checked { previous: Ok(previous), proofs }))
            }
            Action::Discard { instance, notices } => {
                run.by_hand.retain(|(own, _)| !notices.contains(own));
                notices.iter().for_each(|it| self.table.release(it));
                self.table.notices.retain(|it| !notices.contains(it));
                Seen::Discarded(instance)
            }
            Action::Save { record, loaded, version } => {
                let instance = record.instance.clone();
                let is_saved = self.table.save(*record, loaded, version, run.began);
                if is_saved {
                    Seen::Own(instance, OwnResult::Saved(version, Ok(())))
                } else {
                    Seen::Outvoted(instance)
                }
            }
            Action::Look(query) => Seen::Looked(self.look_up(query)),
            Action::Heartbeat { instance, .. } => {
                let is_live = self.cluster.hosts[&self.cluster.name_of(&instance)].action.is_some();
                Seen::Own(instance, OwnResult::Heartbeat(Ok(is_live)))
            }
            Action::Complete { instance, .. } => {
                let node = self.cluster.name_of(&instance);
                let (reaching, host) = (self.reaching(&node), self.cluster.host(&node));
                if host.action.take().is_some() {
                    (host.released, host.ends_at) = (Some((now, reaching)), Some(now));
                }
                Seen::Own(instance, OwnResult::Completed(Ok(())))
            }
            Action::RenewHold { instance } => {
                let renewed = self.table.holds.get(&instance).and_then(|hold| hold.renewed(now));
                self.table.holds.extend(renewed.clone().map(|hold| (instance.clone(), hold)));
                Seen::Own(instance, OwnResult::HoldRenewed(Ok(renewed.is_some())))
            }
            Action::ReleaseHold { notice } => {
                self.table.release(&notice);
                Seen::Own(notice.instance, OwnResult::HoldReleased(Ok(())))
            }

            Action::List { api, .. } => {
                let groups = self.groups.values().filter(|_| api == Api::V2);
                Seen::Listed(api, Ok(groups.map(|it| it.listed()).collect()))
            }
            Action::ReadTags { balancers } => {
                let ours = |managed: bool| managed.then(|| ("elbv2.k8s.aws/cluster".into(), "prod".into()));
                let tags = |name: &str| Tags::from_iter(ours(self.groups[name].managed));
                Seen::Tags(balancers.iter().map(|id| (id.clone(), tags(id.name()))).collect())
            }
            Action::Read { balancer, .. } => {
                let sightings = self.groups.get(balancer.name()).map(|it| it.read(&self.cluster, now));
                Seen::Read(balancer, Ok(sightings))
            }
            Action::ReadDelay { balancer, .. } => {
                Seen::Delay(balancer.clone(), Ok(self.groups[balancer.name()].delay))
            }
            Action::Deregister { balancer, removals, .. } => {
                let group = self.groups.get_mut(balancer.name())?;
                for (it, target) in
                    removals.iter().flat_map(|it| it.targets.iter().map(move |target| (it, target)))
                {
                    group.deregister(
                        &target.address.map_or(self.cluster.name_of(&it.instance), |it| it.to_string()),
                        now,
                    );
                }
                Seen::Deregistered(balancer, removals.into_iter().map(|it| it.instance).collect(), None)
            }

            Action::Inspect { instance, node } => {
                Seen::Own(instance, OwnResult::Inspected(Ok(self.cluster.view(&node))))
            }
            Action::Mark { instance, node, marks, why } => {
                self.cluster.host(&node.name).node = self.node(&node.name).marked(&marks, why, now);
                Seen::Own(instance, OwnResult::Marked(Ok(())))
            }
            Action::Evict { instance, pod } => {
                // A webhook turns the first of these into a dry run.
                let asked = self.count(|it| matches!(it, Action::Evict { pod: its, .. } if its.id == pod.id));
                let is_dry = pod.id.name.starts_with("dry") && asked == 1;
                Seen::Own(
                    instance,
                    OwnResult::Evicted(
                        pod.id.clone(),
                        Ok(if is_dry { Answer::Accepted } else { self.evict_past_the_gate(&pod.id.name) }),
                    ),
                )
            }
            Action::Delete { instance, pod, .. } => {
                self.delete_pod(&pod.id.name);
                Seen::Own(instance, OwnResult::Deleted(pod.id, Ok(())))
            }

            Action::Spend { instance, spend } => {
                let spent = self.cluster.spend(&spend, now);
                Seen::Own(instance, OwnResult::Spent(spend, Ok(spent)))
            }
            Action::ChangePods { .. } => panic!("no namespace here asks for a surge"),
            Action::ReadCrossing { balancer } => {
                Seen::Crossing(balancer.clone(), Ok(self.groups[balancer.name()].crosses_zones))
            }
            Action::DeregisterPods { balancer, removals, .. } => {
                let (group, targets) =
                    (self.groups.get_mut(balancer.name())?, removals.iter().flat_map(|it| &it.targets));
                targets.filter_map(|it| it.address).for_each(|it| group.deregister(&it.to_string(), now));
                Seen::PodsDeregistered(balancer, Ok(removals))
            }
            Action::Unmark { node, .. } => {
                self.cluster.host(&node).node = self.node(&node).unmarked();
                return None;
            }

            Action::Report(Report::Finished(finished)) => {
                self.finished.extend(Some(finished).filter(|it| it.counts));
                return None;
            }
            Action::SaveStops(stops) => {
                self.table.stops = self.table.stops.merged(&stops, now);
                return None;
            }
            Action::Report(_) | Action::SaveHints(_) => return None,
        })
    }

    fn look_up(&self, query: Query) -> Reply {
        let cluster = &self.cluster;
        match query {
            Query::Stops => Reply::Stops(Ok(self.table.stops.clone())),
            Query::Hints => Reply::Hints(Ok(BTreeSet::new())),
            Query::Terms(group) => Reply::Terms(group, Ok(self.terms.clone())),
            Query::OpenGroups => Reply::OpenGroups(Ok(!self.terms.is_closed)),
            Query::Instances(instances) => {
                let vpc = self.settings.vpc().ok();
                let state = |id: &InstanceId| {
                    if cluster.hosts[&cluster.name_of(id)].is_up {
                        InstanceState::Alive
                    } else {
                        InstanceState::Terminated
                    }
                };
                let shown = |id| Instance {
                    state: state(&id),
                    id,
                    vpc: vpc.cloned(),
                    addresses: Vec::new(),
                    dns_name: None,
                    tags: self.instance_tags.clone(),
                };
                Reply::Instances(Ok(instances.into_iter().map(shown).collect()))
            }
            Query::Addresses(instances) => {
                let of = |id: InstanceId| (id.clone(), cluster.addresses(&cluster.name_of(&id)));
                Reply::Addresses(Ok(instances.into_iter().map(of).collect()))
            }
            Query::Zones => {
                let zone = |host: &Host| Some((host.instance.clone(), host.node.labels.get(ZONE)?.clone()));
                Reply::Zones(Ok(cluster.hosts.values().filter_map(zone).collect()))
            }
            Query::Nodes => Reply::Nodes(Ok(Some(cluster.index()))),
            Query::Bindings => Reply::Bindings(Ok(Default::default())),
            Query::Services => Reply::Services(Ok(Services::new(cluster.services.clone()))),
            Query::Budgets => Reply::Budgets(Ok(cluster.disruption_budgets())),
            Query::SurgeNamespaces => Reply::SurgeNamespaces(Ok(BTreeSet::new())),
            Query::Owners(namespace) => Reply::Owners(namespace, Ok(None)),
            Query::Attachments => Reply::Attachments(Ok(BTreeMap::new())),
            Query::Pods(namespace) => Reply::Pods(namespace, Ok(cluster.pods.clone())),
            Query::HostPortPods => Reply::HostPortPods(Ok(cluster.pods.clone())),
            Query::Holders(all) => {
                let is_held = |address| cluster.pod_at(address).is_some_and(|pod| pod.holds_own_address());
                Reply::Holders(Ok(all.into_iter().map(|address| (address, is_held(address))).collect()))
            }
        }
    }
}

fn failure(action: Action) -> Observation {
    use Observation as Seen;
    let why = || "it is down".to_owned();
    match action {
        Action::Save { record, version, .. } => {
            Seen::Own(record.instance, OwnResult::Saved(version, Err(why())))
        }
        Action::Read { balancer, .. } => Seen::Read(balancer, Err(why())),
        Action::Look(Query::Addresses(_)) => Seen::Looked(Reply::Addresses(Err(why()))),
        Action::Look(Query::Holders(_)) => Seen::Looked(Reply::Holders(Err(why()))),
        Action::Look(Query::Nodes) => Seen::Looked(Reply::Nodes(Err(why()))),
        Action::Look(Query::Zones) => Seen::Looked(Reply::Zones(Err(why()))),
        Action::Look(Query::Pods(namespace)) => Seen::Looked(Reply::Pods(namespace, Err(why()))),
        Action::DeregisterPods { balancer, .. } => Seen::PodsDeregistered(balancer, Err(why())),
        Action::Evict { instance, pod } => Seen::Own(instance, OwnResult::Evicted(pod.id, Err(why()))),
        Action::Look(Query::Services) => Seen::Looked(Reply::Services(Err(why()))),
        Action::Look(Query::Budgets) => Seen::Looked(Reply::Budgets(Err(why()))),
        Action::Inspect { instance, .. } => Seen::Own(instance, OwnResult::Inspected(Err(why()))),
        Action::Mark { instance, .. } => Seen::Own(instance, OwnResult::Marked(Err(why()))),
        Action::Spend { instance, spend } => Seen::Own(instance, OwnResult::Spent(spend, Err(why()))),
        other => panic!("no story has made this fail yet: {other:?}"),
    }
}
