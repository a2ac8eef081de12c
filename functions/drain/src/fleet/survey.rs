//! The reads behind a drain of many nodes.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use offramp_engine::{
    consent::Consent,
    fleet::{self, Absence, Census, Pace, Rota},
    rules::restore,
};
use offramp_model::{
    drain::{Api, Balancer, BalancerId, Previous, Record, TargetType},
    ec2::InstanceState,
    ids::InstanceId,
    rate::Urgency,
};
use offramp_shared::{Error, Offramp, cluster::Workloads};

use crate::{inbox::Inbox, runner::addresses};

/// Of reads that no rate limit of ours paces.
const AT_ONCE: usize = 10;

/// The instances that were named, by whether they are there to drain.
#[derive(Debug, Default)]
pub struct Pool {
    present: Vec<InstanceId>,
    absent: Vec<(InstanceId, Absence)>,
    cautions: Vec<String>,
}

impl Pool {
    /// Refuses a live instance of another VPC.
    pub async fn read(offramp: &Offramp, instances: &[InstanceId]) -> Result<Self, Error> {
        let (vpc, found) = (offramp.settings.vpc()?, offramp.ec2.instances_by_id(instances).await?);
        let found = HashMap::<_, _>::from_iter(found.iter().map(|it| (&it.id, it)));
        // A plan needs no table, and a drain reads it again before it changes anything.
        let notices = async { offramp.store().ok()?.notices().all().await.ok() }.await;
        let (notices, mut pool) = (notices.map(|it| it.items).unwrap_or_default(), Self::default());
        for id in instances {
            match (found.get(id), Absence::of(found.get(id).copied(), &notices)) {
                (_, Some(why)) => pool.absent.push((id.clone(), why)),
                (Some(it), None) if it.vpc.as_ref() == Some(vpc) => {
                    pool.present.push(id.clone());
                    pool.cautions.extend(fleet::caution(it));
                }
                _ => return Err(Error::Refused(format!("{id} is not in {vpc}"))),
            }
        }
        Ok(pool)
    }

    /// Leaves none out, so that whatever comes next can judge each itself.
    pub fn whole(mut self) -> Self {
        self.present.extend(self.absent.drain(..).map(|(id, _)| id));
        self
    }

    pub fn present(&self) -> &[InstanceId] {
        &self.present
    }

    pub fn absent(&self) -> &[(InstanceId, Absence)] {
        &self.absent
    }

    pub fn cautions(&self) -> &[String] {
        &self.cautions
    }
}

/// A pool as a paced drain finds it.
#[derive(Debug)]
pub struct Fleet {
    pace: Pace,
    consent: Consent,
    /// Those that an earlier run left half done come first, as they are out of service already.
    to_drain: Vec<InstanceId>,
    drained: BTreeMap<InstanceId, Record>,
    start: Census,
    /// The load balancers that a node which waits is in, or that one of its pods could join.
    watched: Vec<Balancer>,
}

impl Fleet {
    pub async fn read(offramp: &Offramp, pool: &Pool, pace: Pace) -> Result<Self, Error> {
        let (mut drained, mut unfinished) = (BTreeMap::new(), BTreeSet::new());
        let histories = stream::iter(pool.present.clone()).map(|it| history(offramp, it)).buffered(AT_ONCE);
        for (latest, is_drained) in histories.try_collect::<Vec<_>>().await?.into_iter().flatten() {
            if is_drained {
                drained.insert(latest.instance.clone(), latest);
            } else if fleet::is_unfinished(&latest) {
                unfinished.insert(latest.instance);
            }
        }
        let needs_census = pace.keeps_healthy() || !drained.is_empty();
        let mut watched = if needs_census { list(offramp).await? } else { Vec::new() };
        let earlier = if pace.keeps_a_share() { earlier(offramp, pool).await? } else { Vec::new() };
        let owners = pool.present.iter().chain(earlier.iter().map(|it| &it.instance));
        let mut start = begin_census(offramp, &watched, owners.cloned().collect()).await?;
        count(offramp, &mut start, &watched, &earlier).await?;

        drained.retain(|instance, _| !start.has(instance));
        let mut to_drain =
            Vec::from_iter(pool.present.iter().filter(|it| !drained.contains_key(it)).cloned());
        to_drain.sort_by_key(|it| !unfinished.contains(it));
        let holding: BTreeSet<BalancerId> = start.holding(&to_drain);
        watched.retain(|it| it.targets == TargetType::Ip || holding.contains(&it.id));
        Ok(Self { pace, consent: Consent::TO_ALL, to_drain, drained, start, watched })
    }

    /// A node whose pods need more than this when its turn comes is left untouched.
    pub fn with_consent(self, consent: Consent) -> Self {
        Self { consent, ..self }
    }

    pub(super) fn consent(&self) -> Consent {
        self.consent
    }

    pub fn to_drain(&self) -> &[InstanceId] {
        &self.to_drain
    }

    /// The nodes that an earlier run drained, and that are still out of service.
    pub fn drained(&self) -> &BTreeMap<InstanceId, Record> {
        &self.drained
    }

    pub fn start(&self) -> &Census {
        &self.start
    }

    pub fn rota(&self, offramp: &Offramp) -> Rota {
        let patience = offramp.settings.last_target_wait;
        Rota::new(self.pace, self.to_drain.clone(), self.drained.len(), &self.start, patience)
    }

    /// The healthy targets now, less those of every node that anybody is draining.
    pub(super) async fn recount(&self, offramp: &Offramp) -> Result<Census, Error> {
        if !self.pace.keeps_healthy() {
            return Ok(Census::default());
        }
        let mut others = leaving(offramp).await?;
        let owners = self.to_drain.iter().chain(&others).cloned().collect();
        let mut census = begin_census(offramp, &self.watched, owners).await?;
        count(offramp, &mut census, &self.watched, &[]).await?;
        // A count of many load balancers takes a while, in which more may have begun to leave.
        others.extend(leaving(offramp).await?);
        others.iter().for_each(|it| census.discount(it));
        Ok(census)
    }
}

/// The warning for nodes that leave all together, if they need one. It reads no longer than `until`.
pub async fn exodus(offramp: &Offramp, instances: &[InstanceId], until: Timestamp) -> Option<String> {
    let mut census = Census::default();
    let reads = async {
        let balancers = list(offramp).await?;
        census = begin_census(offramp, &balancers, instances.iter().cloned().collect()).await?;
        count(offramp, &mut census, &balancers, &[]).await
    };
    let why = match offramp.clock.before(until, reads).await {
        Some(Ok(())) => None,
        Some(Err(error)) => Some(error.to_string()),
        None => Some("there are too many to read first; `offramp plan` reads them all".into()),
    };
    let unchecked =
        |why| format!("not every load balancer was checked for losing over half of its targets: {why}");
    census.exodus(instances).or(why.map(unchecked))
}

/// The instance's latest drain by hand, and whether it is still as that left it.
async fn history(offramp: &Offramp, instance: InstanceId) -> Result<Option<(Record, bool)>, Error> {
    let Ok(store) = offramp.store() else { return Ok(None) };
    let Some(record) = restore::latest(store.records().of(&instance).await?) else { return Ok(None) };
    let view = match (&offramp.cluster, &record.node) {
        (Some(cluster), Some(node)) if record.is_restorable() => Workloads(cluster).inspect(node).await?,
        _ => None,
    };
    let is_drained = fleet::is_drained(&record, view.as_deref());
    Ok(Some((record, is_drained)))
}

/// The drains by hand that were not undone, of instances that are alive or in the pool. Any other has been replaced
/// by now, or never will be.
async fn earlier(offramp: &Offramp, pool: &Pool) -> Result<Vec<Record>, Error> {
    let Ok(store) = offramp.store() else { return Ok(Vec::new()) };
    let by_hand = |_, stored| match stored {
        Previous::Record { record, .. } if restore::applies(&record) => Some(*record),
        _ => None,
    };
    let mut records = fleet::unrestored(store.records().scan(by_hand).await?);
    let instances = BTreeSet::from_iter(records.iter().map(|it| it.instance.clone()));
    let found = offramp.ec2.instances_by_id(&Vec::from_iter(instances)).await?;
    let alive = found.iter().filter(|it| it.state == InstanceState::Alive).map(|it| &it.id);
    let counted = BTreeSet::from_iter(alive.chain(pool.absent.iter().map(|(id, _)| id)));
    records.retain(|it| counted.contains(&it.instance));
    Ok(records)
}

async fn leaving(offramp: &Offramp) -> Result<BTreeSet<InstanceId>, Error> {
    Ok(Inbox::read(offramp.store()?).await?.leaving().into_keys().collect())
}

async fn list(offramp: &Offramp) -> Result<Vec<Balancer>, Error> {
    let mut all = Vec::new();
    for api in Api::BOTH {
        all.extend(offramp.elb.list(api, offramp.settings.vpc()?, Urgency::Ordinary).await?);
    }
    Ok(all)
}

async fn begin_census(
    offramp: &Offramp,
    balancers: &[Balancer],
    owners: BTreeSet<InstanceId>,
) -> Result<Census, Error> {
    if balancers.iter().all(|it| it.targets != TargetType::Ip) {
        return Ok(Census::default());
    }
    Ok(Census::new(&addresses(offramp, Vec::from_iter(owners)).await?))
}

/// Its calls wait while the nodes that are under way need the rate limit.
async fn count(
    offramp: &Offramp,
    census: &mut Census,
    balancers: &[Balancer],
    earlier: &[Record],
) -> Result<(), Error> {
    for Balancer { id, .. } in balancers {
        if let Some(sightings) = offramp.elb.read(id, &[], Urgency::Spare).await? {
            census.add(id.clone(), &sightings, earlier);
        }
    }
    Ok(())
}
