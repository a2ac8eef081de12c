//! The released faces of the table, of drains by hand, of plans and of evictions.

use jiff::SignedDuration;
use offramp_core::{
    drain::{
        Notice, Previous, Record,
        model::{self, Answer, DisruptionBudget, Refusal},
    },
    ids::InstanceId,
    node::Pod,
};

use crate::{
    Error, Offramp,
    aws::{AwsError, Store},
    cluster::{Cluster, ClusterError, Workloads},
};

/// A view of [`Store`], in the types of format 1.
#[derive(Clone, Copy)]
pub struct Table<'a>(Store<'a>);

impl Offramp {
    pub fn table(&self) -> Result<Table<'_>, Error> {
        self.store().map(Table)
    }
}

impl Table<'_> {
    pub async fn store_notice(&self, notice: &Notice) -> Result<(), AwsError> {
        self.0.notices().store(&notice.clone().into()).await
    }

    /// An unreadable notice is passed over.
    pub async fn notices(&self) -> Result<Vec<Notice>, AwsError> {
        Ok(self.0.notices().all().await?.items.into_iter().map(Into::into).collect())
    }

    pub async fn discard(&self, notice: &Notice) -> Result<(), AwsError> {
        self.0.notices().discard(&notice.clone().into()).await
    }

    pub async fn latest(&self, instance: &InstanceId) -> Result<Previous, AwsError> {
        self.0.records().latest(instance).await.map(Into::into)
    }

    /// What a later format has stored of the record is kept.
    pub async fn save(
        &self,
        record: &Record,
        writer: &str,
        loaded: u64,
        version: u32,
    ) -> Result<bool, AwsError> {
        let whole = match self.0.records().one(&record.instance, &record.id).await? {
            model::Previous::Record { record: stored, .. } => record.clone().laid_over(*stored),
            _ => record.clone().into(),
        };
        self.0.records().save(&whole, writer, loaded, version).await
    }

    /// Every record, or one instance's.
    pub async fn history(
        &self,
        instance: Option<&InstanceId>,
    ) -> Result<Vec<(InstanceId, Previous)>, AwsError> {
        match instance {
            Some(instance) => Ok(self
                .0
                .records()
                .of(instance)
                .await?
                .into_iter()
                .map(|it| (instance.clone(), it.into()))
                .collect()),
            None => self.0.records().scan(|instance, it| Some((instance, it.into()))).await,
        }
    }

    pub async fn take_lease(&self, holder: &str, term: SignedDuration) -> Result<bool, AwsError> {
        Ok(self.0.lease().take_if_free(holder, term).await?.is_some())
    }

    pub async fn release_lease(&self, holder: &str) -> Result<(), AwsError> {
        self.0.lease().release(holder).await
    }

    pub async fn probe(&self) -> Result<(), AwsError> {
        self.0.lease().probe().await
    }
}

/// A view of [`Answer`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Eviction {
    /// Accepted, or the pod was already gone.
    Done,
    /// A budget forbids it, or the pod is under two.
    Protected,
    NamespaceTerminating,
}

/// A cluster's PodDisruptionBudgets.
#[derive(Default)]
pub struct Budgets(Vec<DisruptionBudget>);

impl Budgets {
    pub fn covering(&self, pod: &Pod) -> Vec<String> {
        self.0.iter().filter(|it| it.covers(pod)).map(ToString::to_string).collect()
    }

    /// Those that would refuse the pod's eviction now, if it is ready. Any two do, whatever they allow.
    pub fn blocking(&self, pod: &Pod) -> Vec<String> {
        let covering = self.covering(pod);
        let blocked = covering.len() > 1 || self.0.iter().any(|it| it.covers(pod) && !it.allows_disruption);
        if blocked { covering } else { Vec::new() }
    }
}

impl Cluster {
    pub async fn budgets(&self) -> Result<Budgets, ClusterError> {
        Workloads(self).budgets().await.map(Budgets)
    }

    /// Any other refusal is an error.
    pub async fn evict(&self, pod: &Pod) -> Result<Eviction, ClusterError> {
        match Workloads(self).send_eviction(pod).await? {
            (Answer::Refused(Refusal::Budget), _) => Ok(Eviction::Protected),
            (Answer::Refused(Refusal::NamespaceTerminating), _) => Ok(Eviction::NamespaceTerminating),
            (Answer::Refused(_), Some(error)) => Err(error),
            _ => Ok(Eviction::Done),
        }
    }
}

/// A view of [`crate::drain::by_hand`], for one instance.
pub mod manual {
    use offramp_core::drain::{Board, Report};

    use super::{Error, InstanceId, Notice, Offramp, Record};
    use crate::drain::by_hand;
    pub use crate::drain::by_hand::{Restored, restore};

    pub async fn notice(offramp: &Offramp, instance: &InstanceId) -> Result<Notice, Error> {
        by_hand::notice(offramp, instance).await.map(Into::into)
    }

    /// `watch` is called with each step that is reached.
    pub async fn drain(
        offramp: &Offramp,
        instance: &InstanceId,
        mut watch: impl FnMut(&Board, Vec<Report>),
    ) -> Result<Record, Error> {
        let (instances, board) = (std::slice::from_ref(instance), Board::new(offramp.settings.clone()));
        let watch = |board: &mut Board, reports: Vec<_>| {
            watch(board, reports.into_iter().filter_map(Report::of).collect())
        };
        Ok(by_hand::drain(offramp, instances, board, std::future::pending(), watch).await?.remove(0).into())
    }
}

/// A view of [`crate::drain::plans`].
pub mod preview {
    use offramp_core::drain::Plan;

    use super::{Error, Notice, Offramp};

    /// `progress` is told how many load balancers have been read, of how many.
    pub async fn plans(
        offramp: &Offramp,
        notices: &[Notice],
        progress: impl FnMut((usize, usize)),
    ) -> Result<Vec<Plan>, Error> {
        let notices: Vec<_> = notices.iter().cloned().map(Into::into).collect();
        Ok(crate::drain::plans::preview(offramp, &notices, progress)
            .await?
            .into_iter()
            .map(|it| it.plan)
            .collect())
    }
}
