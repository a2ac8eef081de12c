//! `offramp drain` at a pace: nodes join one drain by hand as their turns come.
//!
//! They share one board, and so its reads and its rate limits. A node that waits has not been touched, and has no
//! record.

mod survey;

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use futures::{FutureExt, future::join_all};
use jiff::SignedDuration;
use offramp_engine::{
    action::Report,
    board::Board,
    fleet::{self, Absence, Census, Rota},
};
use offramp_model::{
    drain::{Notice, Reason, Record},
    ids::InstanceId,
    seconds,
};
use offramp_shared::{Error, Offramp, clock::sleep};
pub use survey::{Fleet, Pool, exodus};
use tokio::sync::Notify;

use crate::{by_hand, consent, inbox::Inbox, runner::Runner};

/// Between counts of the healthy targets while a node waits for one, and between tries after a failure.
const RECOUNT: SignedDuration = seconds(5);

#[derive(Debug, Default)]
pub struct Drained {
    /// Of this run's drains, and of those that an earlier run finished.
    pub records: BTreeMap<InstanceId, Record>,
    /// The nodes whose turn never came, each with a record that is not stored.
    pub untouched: BTreeMap<InstanceId, Record>,
    /// Those that went by themselves while they waited.
    pub absent: Vec<(InstanceId, Absence)>,
}

/// As [`by_hand::drain`], at the fleet's pace. `tell` is called whenever the rota may have changed.
pub async fn drain(
    offramp: &Offramp,
    fleet: Fleet,
    mut board: Board,
    cancelled: impl Future<Output = ()> + Send,
    mut watch: impl FnMut(&Board, Vec<Report>),
    mut tell: impl FnMut(&Rota),
) -> Result<Drained, Error> {
    let (inbox, began) = (Inbox::read(offramp.store()?).await?, offramp.clock.now());
    let rota = fleet.rota(offramp);
    rota.waiting().iter().try_for_each(|instance| by_hand::refuse_if_leaving(&inbox, instance))?;
    Error::if_any(offramp_shared::doctor::access(offramp).await?.into_iter().map(|it| it.detail).collect())?;

    let writer = format!("manual-{:016x}", fastrand::u64(..));
    let (runner, cancelled) = (&Runner::new(offramp, &writer)?, cancelled.shared());
    let mut usher = Usher { runner, fleet: &fleet, rota, fates: BTreeMap::new() };
    let (joined, ended, stopped, busy) =
        (Notify::new(), Notify::new(), AtomicBool::new(false), AtomicUsize::new(0));
    let working = async {
        while cancelled.peek().is_none() {
            let watch = |board: &Board, reports| {
                watch(board, reports);
                let count = runner.by_hand().len();
                if busy.swap(count, Relaxed) != count {
                    ended.notify_one();
                }
            };
            by_hand::work(runner, &mut board, &joined, cancelled.clone(), watch).await?;
            ended.notify_one();
            while runner.by_hand().is_empty() {
                if stopped.load(Relaxed) {
                    return Ok(());
                }
                joined.notified().await;
            }
        }
        Ok::<_, Error>(())
    };
    let ushering = async {
        tokio::select! {
            biased;
            () = cancelled.clone() => {}
            () = usher.run(&joined, &ended, &mut tell) => {}
        }
        stopped.store(true, Relaxed);
        joined.notify_one();
        Ok(())
    };
    let result = tokio::try_join!(biased; ushering, working);
    by_hand::end_turns(runner).await;
    result?;

    let Usher { rota, mut fates, .. } = usher;
    let mut drained = Drained { records: fleet.drained().clone(), ..Drained::default() };
    for instance in fleet.to_drain() {
        let was_stopped = cancelled.peek().is_some();
        let why = match fates.remove(instance) {
            Some(Fate::Absent(why)) => {
                drained.absent.push((instance.clone(), why));
                continue;
            }
            Some(Fate::Begun(notice)) => match by_hand::record_of(offramp, &notice).await? {
                Some(record) => {
                    drained.records.insert(instance.clone(), record);
                    continue;
                }
                None if was_stopped => (Reason::Cancelled, None),
                None => return Err(Error::Refused(format!("the record of {instance} cannot be read back"))),
            },
            Some(Fate::Refused(why)) => (Reason::Unfinished, Some(why)),
            None if was_stopped => (Reason::Cancelled, None),
            None => (Reason::KeptLastTarget, rota.obstacle(instance).map(str::to_owned)),
        };
        let record = fleet::not_begun(instance.clone(), why, began, offramp.clock.now());
        drained.untouched.insert(instance.clone(), record);
    }
    Ok(drained)
}

/// What came of a node's turn.
enum Fate {
    Begun(Notice),
    Absent(Absence),
    Refused(String),
}

/// Hands each node to the runner when the rota says so.
struct Usher<'a> {
    runner: &'a Runner<'a>,
    fleet: &'a Fleet,
    rota: Rota,
    fates: BTreeMap<InstanceId, Fate>,
}

impl Usher<'_> {
    async fn run(&mut self, joined: &Notify, ended: &Notify, tell: &mut impl FnMut(&Rota)) {
        let offramp = self.runner.offramp();
        loop {
            // Before the census, which must not show as healthy a node that we take for gone.
            for instance in self.rota.under_way().to_vec() {
                if !self.runner.by_hand().contains_key(&instance) {
                    self.rota.end(&instance);
                }
            }
            let (mut admitted, mut counted) = (Vec::new(), Census::default());
            if self.rota.has_room() {
                let census = self.fleet.recount(offramp).await.map_err(|error| error.to_string());
                counted = census.clone().unwrap_or_default();
                admitted = self.rota.admit(census, offramp.clock.now());
            }
            tell(&self.rota);
            if self.rota.is_over(offramp.clock.now()) {
                return;
            } else if admitted.is_empty() {
                tokio::time::timeout(RECOUNT.unsigned_abs(), ended.notified()).await.ok();
            } else {
                self.begin(admitted, &counted).await;
                joined.notify_one();
            }
        }
    }

    /// A node may have waited for hours, so it is looked at again. An outage gets as long as a missing target does.
    async fn begin(&mut self, mut instances: Vec<InstanceId>, counted: &Census) {
        let offramp = self.runner.offramp();
        let limit = offramp.clock.now() + offramp.settings.last_target_wait;
        while let Err(error) = self.try_to_begin(&instances, counted).await {
            instances.retain(|it| !self.fates.contains_key(it));
            if offramp.clock.now() >= limit {
                return self
                    .fates
                    .extend(instances.into_iter().map(|it| (it, Fate::Refused(error.to_string()))));
            }
            sleep(RECOUNT).await;
        }
    }

    /// Announces each node's turn, looks again, and only then hands it over. So of two commands that counted at the same
    /// moment, the later one sees the earlier.
    async fn try_to_begin(&mut self, instances: &[InstanceId], counted: &Census) -> Result<(), Error> {
        let offramp = self.runner.offramp();
        let (pool, inbox) = (Pool::read(offramp, instances).await?, Inbox::read(offramp.store()?).await?);
        self.fates.extend(pool.absent().iter().map(|(id, why)| (id.clone(), Fate::Absent(*why))));
        let (store, mut announced) = (offramp.store()?, Vec::new());
        let refusals = consent::refusals(offramp, pool.present(), self.fleet.consent()).await?;
        self.fates.extend(refusals.into_iter().map(|(id, why)| (id, Fate::Refused(why))));
        let allowed = pool.present().iter().filter(|id| !self.fates.contains_key(id));
        for notice in join_all(allowed.map(|id| by_hand::notice(offramp, id))).await {
            let notice = notice?;
            match by_hand::refuse_if_leaving(&inbox, &notice.instance) {
                Ok(()) => announced.push((store.turns().take(&notice.instance).await?, notice)),
                Err(why) => {
                    self.fates.insert(notice.instance, Fate::Refused(why.to_string()));
                }
            }
        }
        let admitted = Vec::from_iter(announced.iter().map(|(_, notice)| notice.instance.clone()));
        let withdrawn = self.rota.confirm(&admitted, counted.clone(), &Inbox::read(store).await?.leaving());
        for (turn, notice) in announced {
            if withdrawn.contains(&notice.instance) {
                // One that cannot be ended lapses.
                store.turns().end(turn).await.ok();
            } else {
                self.fates.insert(notice.instance.clone(), Fate::Begun(notice.clone()));
                self.runner.by_hand().insert(notice.instance.clone(), (notice, turn));
            }
        }
        Ok(())
    }
}
