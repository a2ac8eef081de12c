//! What people and other tools do to a node, and the gate that those meet.

use jiff::Timestamp;
use offramp_gate_rules::{Ask, Leaving, Verdict};
use offramp_model::{
    drain::{Answer, BalancerId, Cause, HookAction, Notice, Previous, Record, Refusal, Step},
    ids::InstanceId,
    marks::{self, Fate, Mark},
    node::{AUTOSCALERS_TAINT, CORDONS_TAINT, KARPENTERS_TAINT, PodKind, PodState, Taint},
    routes::Services,
    seconds,
};

use super::{World, cluster::Stop, runner::Run};
use crate::{
    board::Board,
    rules::{cordoned::Cordoned, deadline, restore, upkeep},
};

/// A tool that evicts a node's pods, and asks again every 5 s.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Drainer {
    Kubectl,
    /// It gives the node up at that time.
    Autoscaler(Timestamp),
    Karpenter,
}

impl World {
    pub(crate) fn cordon(&mut self, node: &str) -> &mut Self {
        if !std::mem::replace(&mut self.cluster.host(node).node.cordoned, true) {
            self.taint(node, CORDONS_TAINT);
        }
        self
    }

    pub(crate) fn uncordon(&mut self, node: &str) -> &mut Self {
        let host = self.cluster.host(node);
        (host.node.cordoned, host.drainer) = (false, None);
        host.node.taints.retain(|it| it.key != AUTOSCALERS_TAINT && it.key != CORDONS_TAINT);
        self
    }

    pub(crate) fn taint(&mut self, node: &str, key: &str) -> &mut Self {
        let value = (key == AUTOSCALERS_TAINT).then(|| self.now.as_second().to_string());
        let taint = Taint { key: key.into(), effect: "NoSchedule".into(), value, time_added: Some(self.now) };
        self.cluster.host(node).node.taints.push(taint);
        self
    }

    pub(crate) fn kubectl_drain(&mut self, node: &str) -> &mut Self {
        self.cordon(node).begin(node, Drainer::Kubectl)
    }

    /// Cluster Autoscaler, with `--max-pod-eviction-time`.
    pub(crate) fn scale_down(&mut self, node: &str, patience: u32) -> &mut Self {
        let gives_up = self.taint(node, AUTOSCALERS_TAINT).wait(5).now + seconds(patience);
        self.begin(node, Drainer::Autoscaler(gives_up))
    }

    /// As when it has expired: Karpenter has put no taint on it.
    pub(crate) fn delete_node(&mut self, node: &str) -> &mut Self {
        let host = self.cluster.host(node);
        host.node.deleted = true;
        host.node.labels.insert("karpenter.sh/nodepool".into(), "default".into());
        self.begin(node, Drainer::Karpenter)
    }

    pub(crate) fn scale_in(&mut self, node: &str) -> &mut Self {
        let action = HookAction { group: "workers".into(), token: Some(self.now.to_string()) };
        let host = self.cluster.host(node);
        if host.is_up && host.action.is_none() && host.released.is_none() {
            host.action = Some(action.clone());
            self.table.notices.push(Notice::new(host.instance.clone(), self.now, Cause::Hook(action)));
        }
        self
    }

    pub(crate) fn spot_warning(&mut self, node: &str) -> &mut Self {
        let (host, reclaim_at) = (self.cluster.host(node), self.now + seconds(120));
        if host.ends_at.is_none() {
            host.ends_at = Some(reclaim_at);
            let cause = Cause::Spot { group: Some("workers".into()), reclaim_at };
            self.table.notices.push(Notice::new(host.instance.clone(), self.now, cause));
        }
        self
    }

    /// `offramp drain`, which refuses a node that the function is draining.
    pub(crate) fn drain_by_hand(&mut self, node: &str, keep_last: bool) -> &mut Self {
        self.drain_together(&[node], keep_last)
    }

    /// One command for several nodes.
    pub(crate) fn drain_together(&mut self, nodes: &[&str], keep_last: bool) -> &mut Self {
        let mut turns = Vec::new();
        for node in nodes {
            let instance = self.instance(node);
            let is_leaving =
                self.table.inbox().iter().any(|it| it.instance == instance) || self.is_by_hand(&instance);
            if !is_leaving && self.cluster.hosts[*node].is_up {
                self.turns += 1;
                turns.push((Notice::new(instance, self.now, Cause::Manual { group: None }), self.turns));
            }
        }
        if !turns.is_empty() {
            let mut board = Board::new(self.settings.clone());
            if keep_last {
                board.keep_last();
            }
            self.commands.push(Run::new(board, turns, self.now));
        }
        self
    }

    pub(crate) fn is_by_hand(&self, instance: &InstanceId) -> bool {
        self.commands.iter().any(|command| command.drains(instance))
    }

    pub(crate) fn press_ctrl_c(&mut self) -> &mut Self {
        self.commands.iter_mut().for_each(|it| it.cancel(self.now));
        self.until(|it| it.commands.is_empty())
    }

    pub(crate) fn lose_the_terminal(&mut self) -> &mut Self {
        self.commands.clear();
        self
    }

    pub(crate) fn crash(&mut self) -> &mut Self {
        if self.function.take().is_some() {
            self.lease_free = self.now + seconds(20);
        }
        self
    }

    /// The function's invocation is out of time.
    pub(crate) fn end_invocation(&mut self) -> &mut Self {
        self.function.iter_mut().for_each(|it| it.wind_down(self.now));
        self.wait(1).function = None;
        self
    }

    pub(crate) fn extend(&mut self, node: &str, by: u32) -> &mut Self {
        self.table.amend(&self.instance(node), |it| deadline::extended(it, None, seconds(by)).ok());
        self
    }

    /// `offramp restore`. Says whether it had something to undo.
    pub(crate) fn restore(&mut self, node: &str) -> bool {
        let (instance, now) = (self.instance(node), self.now);
        let stored = |it: &&Record| Previous::Record { record: Box::new((*it).clone()), revision: 0 };
        let record = restore::latest(self.records(node).iter().rev().map(stored).collect());
        let is_terminated = self.table.notices.iter().any(|it| it.instance == instance);
        let Some(record) = record.filter(|_| !is_terminated) else { return false };
        self.table.amend(&instance, |it| it.called_off(now));
        self.until(|it| {
            !it.is_by_hand(&instance) && it.table.inbox().iter().all(|notice| notice.instance != instance)
        });
        self.cluster.host(node).node = self.node(node).unmarked();
        let view = self.cluster.view(node);
        for (id, targets) in restore::registrations(&record, &self.cluster.addresses(node), view.as_deref()).0
        {
            let key = targets[0].address.map_or(node.to_owned(), |it| it.to_string());
            self.groups.get_mut(id.name()).unwrap().register(&key, self.now);
        }
        let mut all = self.table.records.values_mut().flatten().map(|(it, _)| it);
        all.find(|it| it.instance == instance && it.id == record.id)
            .unwrap()
            .steps
            .insert(Step::Restored, self.now);
        true
    }

    /// One eviction by someone else. Says whether it went through.
    pub(crate) fn evict(&mut self, pod: &str) -> bool {
        let Some(it) = self.cluster.pods.iter().find(|it| it.id.name == pod) else { return true };
        let node = it.node.clone().unwrap();
        self.gate_allows(&node, Ask::Evict) && self.evict_past_the_gate(pod) == Answer::Accepted
    }

    pub(crate) fn evict_past_the_gate(&mut self, pod: &str) -> Answer {
        let it = self.cluster.pods.iter().find(|it| it.id.name == pod && it.state == PodState::Live);
        if it.is_some_and(|it| it.ready && self.cluster.room(&it.labels["app"]) == 0) {
            return Answer::Refused(Refusal::Budget);
        }
        self.delete_pod(pod);
        Answer::Accepted
    }

    pub(crate) fn delete_pod(&mut self, pod: &str) -> &mut Self {
        if let Some(it) = self.cluster.pods.iter().find(|it| it.id.name == pod) {
            let mut groups = self.reaching(it.node.as_ref().unwrap()).into_iter();
            let in_traffic =
                it.ready && groups.any(|name| self.cluster.leads_to(self.groups[&name].port, it));
            self.cluster.stop(pod, Stop { at: self.now, in_traffic });
        }
        self
    }

    fn gate_allows(&mut self, node: &str, ask: Ask) -> bool {
        let (host, caps) = (&self.cluster.hosts[node], self.settings.gate_caps());
        let Ok(leaving) = Leaving::of(&host.node, ask, self.now) else { return true };
        match leaving.verdict(
            self.table.holds.get(&host.instance),
            &self.table.notices,
            host.deadline,
            caps,
            self.now,
        ) {
            Verdict::Allow(_) => true,
            Verdict::Wait(_) => false,
            Verdict::Store(hold) => {
                self.table.holds.insert(host.instance.clone(), hold.clone());
                !hold.is_in_force(self.now)
            }
        }
    }

    fn begin(&mut self, node: &str, drainer: Drainer) -> &mut Self {
        if self.cluster.hosts[node].is_up {
            self.cluster.host(node).drainer = Some(drainer);
            self.drain_once(node, drainer);
        }
        self
    }

    pub(crate) fn run_drainers(&mut self) {
        let hosts = self.cluster.hosts.iter().filter(|_| self.now.as_second() % 5 == 0);
        for (node, drainer) in
            Vec::from_iter(hosts.filter_map(|(name, it)| Some((name.clone(), it.drainer?))))
        {
            self.drain_once(&node, drainer);
        }
    }

    fn drain_once(&mut self, node: &str, drainer: Drainer) {
        if drainer == Drainer::Karpenter && !self.gate_allows(node, Ask::Terminate) {
            return;
        }
        if matches!(drainer, Drainer::Autoscaler(gives_up) if self.now >= gives_up) {
            self.uncordon(node);
            return;
        }
        let pods = self.cluster.pods_on(node).filter(|it| {
            it.kind == PodKind::Workload && !(drainer == Drainer::Karpenter && it.tolerates(KARPENTERS_TAINT))
        });
        let pods = Vec::from_iter(pods.cloned());
        for pod in pods.iter().filter(|it| it.state == PodState::Live) {
            self.evict(&pod.id.name);
        }
        if pods.is_empty() {
            self.cluster.host(node).drainer = None;
            match drainer {
                Drainer::Kubectl => {}
                Drainer::Autoscaler(_) => _ = self.scale_in(node),
                Drainer::Karpenter => self.cluster.host(node).ends_at = Some(self.now + seconds(5)),
            }
        }
    }

    /// The minute's chores.
    pub(crate) fn run_upkeep(&mut self) {
        let (inbox, now) = (self.table.inbox(), self.now);
        let nodes =
            Vec::from_iter(self.cluster.hosts.values().filter(|it| it.is_up).map(|it| it.node.clone()));
        let services = Services::new(self.cluster.services.clone());
        let mut cordoned = Cordoned::new(&nodes, &services);
        for (node, wanted) in marks::exclude_cordoned(&nodes, self.settings.exclude_cordoned, now) {
            if !wanted.has(Mark::Exclude) || cordoned.admit(&node.name, &self.cluster.pods) {
                self.cluster.host(&node.name).node = wanted;
            }
        }
        for name in Vec::from_iter(self.cluster.hosts.keys().cloned()) {
            let (host, view) = (&self.cluster.hosts[&name], self.cluster.view(&name));
            let is_leaving =
                self.is_by_hand(&host.instance) || inbox.iter().any(|it| it.instance == host.instance);
            let parked =
                view.zip(self.records(&name).pop()).filter(|_| upkeep::is_parked(&host.node, is_leaving));
            let is_missed = |(id, behind): &(&BalancerId, upkeep::Behind)| {
                upkeep::has_nothing_serving(id, *behind, &self.groups[id.name()].read(&self.cluster, now))
            };
            if parked.is_some_and(|(view, record)| {
                upkeep::could_serve(record, &view, &services).iter().any(is_missed)
            }) {
                self.cluster.host(&name).node = self.node(&name).spared();
            }
        }
        for host in self.cluster.hosts.values_mut() {
            let fate =
                if host.action.is_none() && host.released.is_none() { Fate::InService } else { Fate::Other };
            let has_outlived = |marks| match upkeep::question(&marks, &inbox) {
                upkeep::Question::Sign => upkeep::has_lost_its_sign(&host.node, &marks, now),
                upkeep::Question::Fate => marks::outlived(&host.node, &marks, fate, now),
                upkeep::Question::None => false,
            };
            if host.node.marks().is_some_and(has_outlived) {
                host.node = host.node.unmarked();
            }
            if let Some(guarded) = upkeep::guarded_again(
                &host.node,
                self.commands.iter().any(|it| it.drains(&host.instance)),
                now,
            ) {
                host.node = guarded;
            }
            let seen = host.is_up.then_some(&host.node);
            if self.table.holds.get(&host.instance).is_some_and(|hold| upkeep::is_spent(hold, seen)) {
                self.table.amend(&host.instance, |it| upkeep::called_off(it, now));
                self.table.holds.remove(&host.instance);
            }
        }
    }
}
