//! The read behind [`Consent`].

use futures::{StreamExt, TryStreamExt, stream};
use offramp_engine::consent::Consent;
use offramp_model::ids::InstanceId;
use offramp_shared::{
    Error, Offramp,
    cluster::{Workloads, unless_gone},
};

const NODES_AT_ONCE: usize = 10;

/// Each instance whose pods need more consent than was given, and why.
pub async fn refusals(
    offramp: &Offramp,
    instances: &[InstanceId],
    consent: Consent,
) -> Result<Vec<(InstanceId, String)>, Error> {
    let Some(cluster) = &offramp.cluster else { return Ok(Vec::new()) };
    if consent == Consent::TO_ALL {
        return Ok(Vec::new());
    }
    let Some(index) = unless_gone(Workloads(cluster).index().await)? else { return Ok(Vec::new()) };
    let nodes =
        Vec::from_iter(instances.iter().filter_map(|id| Some((id.clone(), index.name(id)?.to_owned()))));
    let refusals = stream::iter(nodes).map(|(instance, node)| async move {
        Ok::<_, Error>(consent.refusal(&cluster.pods_on(&node).await?).map(|why| (instance, why)))
    });
    let refusals: Vec<_> = refusals.buffered(NODES_AT_ONCE).try_collect().await?;
    Ok(refusals.into_iter().flatten().collect())
}
