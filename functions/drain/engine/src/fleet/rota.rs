//! Whose turn is it?
//!
//! Nodes begin in their order, each as soon as there is room. One that would leave a load balancer short is passed
//! over, and holds up no other. Its wait for a replacement counts only while no node is under way, since that node's
//! evictions may be what starts one.

use std::{collections::BTreeMap, fmt};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{
    drain::{BalancerId, Leaving},
    ids::InstanceId,
};

use super::{Census, Pace};
use crate::rules::queue::{Admit, Stock, admit};

#[derive(Debug, Clone)]
pub struct Rota {
    at_once: usize,
    /// The healthy targets that must stay in each load balancer.
    floors: BTreeMap<BalancerId, usize>,
    patience: SignedDuration,
    waiting: Vec<InstanceId>,
    under_way: Vec<InstanceId>,
    done: usize,
    /// Why each node that was passed over could not begin.
    obstacles: BTreeMap<InstanceId, String>,
    idle_since: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Progress {
    done: usize,
    under_way: usize,
    waiting: usize,
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} done, {} under way, {} waiting", self.done, self.under_way, self.waiting)
    }
}

impl Rota {
    /// `done` more nodes of the pool were drained by an earlier run.
    pub fn new(
        pace: Pace,
        waiting: Vec<InstanceId>,
        done: usize,
        start: &Census,
        patience: SignedDuration,
    ) -> Self {
        Self {
            at_once: pace.at_once(waiting.len() + done),
            floors: start.at_the_start().map(|(id, count)| (id.clone(), pace.floor(count))).collect(),
            patience,
            waiting,
            under_way: Vec::new(),
            done,
            obstacles: BTreeMap::new(),
            idle_since: None,
        }
    }

    /// Whether a node waits, and there is room for one more.
    pub fn has_room(&self) -> bool {
        !self.waiting.is_empty() && self.under_way.len() < self.at_once
    }

    /// The nodes that begin now. A census that failed lets none begin.
    pub fn admit(&mut self, mut census: Result<Census, String>, now: Timestamp) -> Vec<InstanceId> {
        census.iter_mut().for_each(|census| self.under_way.iter().for_each(|it| census.discount(it)));
        let before = self.under_way.len();
        self.obstacles.clear();
        for node in std::mem::take(&mut self.waiting) {
            if self.under_way.len() >= self.at_once {
                self.waiting.push(node);
            } else if let Some(obstacle) = self.obstacle_to(&node, &census) {
                self.obstacles.insert(node.clone(), obstacle);
                self.waiting.push(node);
            } else {
                census.iter_mut().for_each(|census| census.discount(&node));
                self.under_way.push(node);
            }
        }
        self.idle_since = self.under_way.is_empty().then(|| self.idle_since.unwrap_or(now));
        self.under_way[before..].to_vec()
    }

    fn obstacle_to(&self, node: &InstanceId, census: &Result<Census, String>) -> Option<String> {
        let census = match census {
            Ok(census) => census,
            Err(failure) => return Some(format!("the healthy targets could not be counted: {failure}")),
        };
        for (id, takes, serving) in census.takes(node) {
            let floor = self.floors.get(id).copied().unwrap_or(0);
            // The census has already left out what others have taken.
            if admit(takes, 0, Some(&Stock { serving, floor, replacement_coming: false })) != Admit::Go {
                let left = serving - takes;
                return Some(format!(
                    "{id} would be left with {left} of the {floor} healthy targets that --keep-healthy asks for"
                ));
            }
        }
        None
    }

    /// Looks again, once the nodes that were just admitted have announced their turns. `census` is the one that admitted
    /// them. Gives those that must wait after all, since another process announced a node first.
    pub fn confirm(
        &mut self,
        admitted: &[InstanceId],
        mut census: Census,
        leaving: &Leaving,
    ) -> Vec<InstanceId> {
        let mut withdrawn = Vec::new();
        for node in self.under_way.iter().filter(|node| !admitted.contains(node)) {
            census.discount(node);
        }
        for node in admitted {
            let Some(turn) = leaving.get(node).copied().flatten() else { continue };
            for (other, _) in
                leaving.iter().filter(|(other, its)| !admitted.contains(other) && **its < Some(turn))
            {
                census.discount(other);
            }
            match self.obstacle_to(node, &Ok(census.clone())) {
                None => census.discount(node),
                Some(obstacle) => {
                    self.obstacles.insert(node.clone(), obstacle);
                    withdrawn.push(node.clone());
                }
            }
        }
        self.under_way.retain(|node| !withdrawn.contains(node));
        self.waiting.splice(..0, withdrawn.iter().cloned());
        withdrawn
    }

    /// Its drain is over, however it went, or it needed none after all.
    pub fn end(&mut self, node: &InstanceId) {
        self.done += self.under_way.extract_if(.., |it| it == node).count();
    }

    /// Whether no more nodes will begin, and none is under way.
    pub fn is_over(&self, now: Timestamp) -> bool {
        let has_waited = self.idle_since.is_some_and(|since| now >= since + self.patience);
        self.under_way.is_empty() && (self.waiting.is_empty() || has_waited)
    }

    pub fn waiting(&self) -> &[InstanceId] {
        &self.waiting
    }

    pub fn under_way(&self) -> &[InstanceId] {
        &self.under_way
    }

    pub fn obstacle(&self, node: &InstanceId) -> Option<&str> {
        self.obstacles.get(node).map(String::as_str)
    }

    pub fn progress(&self) -> Progress {
        Progress { done: self.done, under_way: self.under_way.len(), waiting: self.waiting.len() }
    }

    /// Plays it through, if each node takes `seconds` and no new target appears. Gives the second at which each
    /// node begins, and the whole time. Those that would stay are left waiting.
    pub fn rehearse(
        &mut self,
        mut census: Census,
        seconds: impl Fn(&InstanceId) -> i64,
    ) -> (BTreeMap<InstanceId, i64>, i64) {
        let (mut starts, mut clock) = (BTreeMap::new(), 0);
        loop {
            for node in self.admit(Ok(census.clone()), Timestamp::UNIX_EPOCH) {
                census.discount(&node);
                starts.insert(node, clock);
            }
            let ends = self.under_way.iter().map(|node| (starts[node] + seconds(node), node.clone()));
            let Some((end, node)) = ends.min() else {
                return (starts, clock + if self.waiting.is_empty() { 0 } else { self.patience.as_secs() });
            };
            clock = end;
            self.end(&node);
        }
    }
}

#[cfg(test)]
mod tests {
    use offramp_model::{drain::Health, seconds};

    use super::{super::cases::*, *};

    fn web(healthy: impl IntoIterator<Item = u8>) -> Census {
        let mut census = Census::default();
        census.add(id("web"), &sighted(healthy, Health::Healthy), &[]);
        census
    }

    /// Nodes 1 to 9, of the ten targets of `web`.
    fn rota(max_unavailable: &str, keep_healthy: &str) -> Rota {
        let pace = Pace::new(max_unavailable.parse().ok(), keep_healthy.parse().ok());
        Rota::new(pace, nodes(1..=9), 0, &web(1..=10), seconds(300))
    }

    #[test]
    fn the_next_node_begins_as_soon_as_one_ends() {
        let mut rota = rota("2", "");
        assert_eq!(rota.admit(Ok(Census::default()), at(0)), nodes(1..=2));
        assert!(!rota.has_room() && rota.admit(Ok(Census::default()), at(1)).is_empty());
        rota.end(&node(2));
        assert_eq!(rota.admit(Ok(Census::default()), at(2)), nodes([3]));
        assert_eq!(rota.progress().to_string(), "1 done, 2 under way, 6 waiting");
    }

    #[test]
    fn a_node_that_is_under_way_counts_as_gone_while_it_still_reads_healthy() {
        let mut rota = rota("", "50%");
        assert_eq!(rota.admit(Ok(web(1..=10)), at(0)), nodes(1..=5));
        assert_eq!(rota.admit(Ok(web(1..=10)), at(1)), []);
        assert!(rota.obstacle(&node(6)).unwrap().starts_with("web would be left with 4 of the 5"));
        assert_eq!(rota.admit(Ok(web(1..=11)), at(2)), nodes([6]));
    }

    #[test]
    fn a_node_that_must_wait_holds_up_none_that_need_not() {
        let mut rota = rota("1", "9");
        assert_eq!(rota.admit(Ok(web(1..=8)), at(0)), nodes([9]));
    }

    #[test]
    fn the_wait_counts_from_when_nothing_is_under_way_and_anew_after_a_replacement() {
        let mut rota = rota("", "9");
        rota.admit(Ok(web(1..=10)), at(0));
        assert!(rota.admit(Ok(web(2..=10)), at(900)).is_empty() && !rota.is_over(at(900)));
        rota.end(&node(1));
        rota.admit(Ok(web(2..=10)), at(1000));
        assert_eq!(rota.admit(Ok(web(2..=11)), at(1299)), nodes([2]));
        rota.end(&node(2));
        rota.admit(Ok(web(3..=11)), at(1400));
        assert_eq!([1699, 1700].map(|second| rota.is_over(at(second))), [false, true]);
    }

    #[test]
    fn of_two_commands_that_counted_at_once_each_keeps_only_the_turns_that_the_floor_allows() {
        let pace = Pace::new(None, "5".parse().ok());
        let leaving = Leaving::from_iter(nodes([1, 5, 2, 6, 3, 7]).into_iter().zip((1..).map(Some)));
        let kept = [nodes(1..=4), nodes(5..=8)].map(|own| {
            let mut rota = Rota::new(pace, own, 0, &web(1..=8), seconds(300));
            let admitted = rota.admit(Ok(web(1..=8)), at(0));
            rota.confirm(&admitted, web(1..=8), &leaving);
            rota.under_way().to_vec()
        });
        assert_eq!(kept, [nodes(1..=2), nodes([5])]);
    }

    #[test]
    fn a_failed_read_lets_no_node_begin() {
        let mut rota = rota("", "1");
        assert_eq!(rota.admit(Err("denied".into()), at(0)), []);
        assert!(rota.obstacle(&node(1)).unwrap().ends_with("denied") && rota.is_over(at(300)));
    }

    #[test]
    fn a_rehearsal_gives_each_start_the_whole_time_and_those_that_stay() {
        let mut rota = rota("2", "50%");
        let (starts, whole) = rota.rehearse(web(1..=10), |it| if *it == node(1) { 250 } else { 100 });
        assert_eq!((Vec::from_iter(starts.into_values()), whole), (vec![0, 0, 100, 200, 250], 350 + 300));
        assert_eq!(rota.waiting(), nodes(6..=9));
    }
}
