//! Answers the queries that all departures share.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use offramp_engine::action::{Query, Reply};
use offramp_model::{
    drain::{Addresses, Terms},
    ids::{InstanceId, VpcId},
    scaling::{Lifecycle, MAX_DRAIN_TAG},
};
use offramp_shared::{
    Offramp,
    aws::AwsError,
    cluster::{Surges, Workloads, unless_gone},
};

use super::{counted, logged, stored};

/// To find a pod by its address, the API server goes through them all.
const MOST_LOOKUPS: usize = 4;

/// `None` for a question to a cluster that is not named, which the board never asks.
pub(super) async fn answer(offramp: &Offramp, vpc: &VpcId, query: Query) -> Option<Reply> {
    let cluster = offramp.cluster.as_ref();
    let workloads = cluster.map(Workloads);
    Some(match query {
        Query::Hints => Reply::Hints(match offramp.store() {
            Ok(store) => logged(store.hints().load().await),
            // A plan needs no table.
            Err(_) => Ok(Default::default()),
        }),
        Query::Stops => Reply::Stops(stored(offramp, |store| store.stops().load()).await),
        Query::Terms(group) => {
            let terms = logged(terms(offramp, &group).await);
            Reply::Terms(group, terms)
        }
        Query::OpenGroups => Reply::OpenGroups(logged(
            offramp.scaling.has_an_open_group(offramp.settings.cluster.as_ref()?).await,
        )),
        Query::Instances(instances) => {
            Reply::Instances(logged(offramp.ec2.instances_by_id(&Vec::from_iter(instances)).await))
        }
        Query::Addresses(instances) => {
            Reply::Addresses(logged(addresses(offramp, Vec::from_iter(instances)).await))
        }
        Query::Zones => Reply::Zones(logged(offramp.ec2.zones(vpc).await)),

        Query::Nodes => Reply::Nodes(counted(offramp, unless_gone(workloads?.index().await))),
        Query::Bindings => {
            Reply::Bindings(logged(unless_gone(workloads?.bindings().await)).map(Option::unwrap_or_default))
        }
        Query::Services => Reply::Services(logged(workloads?.services().await)),
        Query::Budgets => Reply::Budgets(logged(workloads?.budgets().await)),
        Query::Attachments => Reply::Attachments(logged(cluster?.attachments().await)),
        Query::Pods(namespace) => {
            let pods = logged(workloads?.pods_of(&namespace).await);
            Reply::Pods(namespace, pods)
        }
        Query::HostPortPods => Reply::HostPortPods(logged(workloads?.pods_with_host_ports().await)),
        Query::SurgeNamespaces => Reply::SurgeNamespaces(
            logged(unless_gone(Surges(cluster?).namespaces().await)).map(Option::unwrap_or_default),
        ),
        Query::Owners(namespace) => {
            let owners = logged(Surges(cluster?).owners(&namespace).await);
            Reply::Owners(namespace, owners)
        }
        Query::Holders(addresses) => {
            let workloads = workloads?;
            let find = |address| async move { workloads.has_pod_at(address).await.map(|has| (address, has)) };
            Reply::Holders(logged(
                stream::iter(addresses).map(find).buffered(MOST_LOOKUPS).try_collect().await,
            ))
        }
    })
}

async fn terms(offramp: &Offramp, group: &str) -> Result<Terms, AwsError> {
    let scaling = &offramp.scaling;
    let (listed, hook) = tokio::try_join!(biased; scaling.group(group), scaling.hook(group))?;
    let Some(mut listed) = listed else { return Ok(Terms { hook, ..Terms::default() }) };
    listed.members.retain(|member| matches!(member.state, Lifecycle::Starting | Lifecycle::InService));
    Ok(Terms {
        hook,
        max_drain_tag: listed.group.tags.remove(MAX_DRAIN_TAG),
        is_closed: listed.is_closed,
        active: listed.members.into_iter().map(|member| member.instance).collect(),
    })
}

pub(crate) async fn addresses(
    offramp: &Offramp,
    instances: Vec<InstanceId>,
) -> Result<BTreeMap<InstanceId, Addresses>, AwsError> {
    let enis = offramp.ec2.enis_attached_to(&instances).await?;
    let mut found: BTreeMap<_, _> =
        instances.into_iter().map(|instance| (instance, Addresses::default())).collect();
    for eni in &enis {
        if let Some(addresses) = eni.instance().and_then(|instance| found.get_mut(instance)) {
            addresses.add(eni);
        }
    }
    Ok(found)
}
