//! `restore`.

use futures::{StreamExt, stream};
use offramp_drain::{
    by_hand::{self, Restored},
    fleet::Pool,
};
use offramp_engine::fleet::Absence;
use offramp_model::{drain::Previous, ids::InstanceId};
use offramp_shared::{Error, Offramp};
use serde_json::json;

use crate::{
    args::Nodes,
    output::{line, one_or_all},
    session::{Session, note_left_out},
};

/// Each may wait some seconds for its drain to stop.
const AT_ONCE: usize = 20;

pub(crate) async fn run(
    session @ Session { offramp, out, .. }: &Session,
    nodes: &Nodes,
) -> Result<bool, Error> {
    let mut instances = session.instances(nodes).await?;
    if nodes.selector.is_some() {
        instances = still_drained(offramp, instances).await?;
    }
    // If this read fails, each node meets its own error below.
    if !nodes.is_one()
        && let Ok(pool) = Pool::read(offramp, &instances).await
    {
        out.pause();
        for (instance, why) in
            pool.absent().iter().filter(|(_, why)| nodes.selector.is_some() || *why != Absence::Unknown)
        {
            note_left_out(instance, *why);
            instances.retain(|it| it != instance);
        }
    }
    out.progress("restoring");
    let restore = async |instance| (instance, by_hand::restore(offramp, instance).await);
    let mut all = Vec::new();
    for (instance, result) in
        stream::iter(&instances).map(restore).buffered(AT_ONCE).collect::<Vec<_>>().await
    {
        // One node's trouble does not keep the others out of service.
        all.push(match result {
            Ok(restored) => {
                restored.notes.iter().for_each(|it| out.warn(it));
                (instance, restored)
            }
            Err(error) if nodes.is_one() => return Err(error),
            Err(error) => (instance, Restored { failures: vec![error.to_string()], ..Restored::default() }),
        });
    }

    let entry = |(instance, restored): &(&InstanceId, Restored)| {
        let mut entry = json!(restored);
        entry["instance"] = json!(instance);
        entry
    };
    let failures = Vec::from_iter(all.iter().flat_map(|(_, it)| it.failures.clone()));
    Ok(out.result(&one_or_all(nodes.is_one(), all.iter().map(entry)), &failures, || {
        for (instance, Restored { node, balancers, .. }) in &all {
            node.iter().for_each(|node| line(format!("Undid our marks on the Node {node}.")));
            balancers.iter().for_each(|balancer| line(format!("Registered {instance} with {balancer}.")));
        }
        if all.iter().all(|(_, it)| it.node.is_none() && it.balancers.is_empty()) {
            line("Nothing was changed.");
        }
    }))
}

/// A selector also matches nodes that were never drained. One whose record cannot be read is kept, to be told of.
async fn still_drained(offramp: &Offramp, instances: Vec<InstanceId>) -> Result<Vec<InstanceId>, Error> {
    let mut drained = Vec::new();
    for instance in instances {
        match offramp.store()?.records().latest(&instance).await? {
            Previous::None => {}
            Previous::Record { record, .. } if !record.is_restorable() => {}
            _ => drained.push(instance),
        }
    }
    Ok(drained)
}
