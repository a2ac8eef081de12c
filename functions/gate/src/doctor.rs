//! Both ends of [doctor's test of the gate](probe).

use offramp_gate_rules::probe::{self, POD, Webhook};
use offramp_model::{finding::Finding, settings::Mode};
use offramp_shared::{Error, Offramp};

use crate::handler::cluster;

/// Whether the webhook is installed, points at this stack, and is really called; and whether the gate holds
/// evictions. `mode` is `None` if the stack's gate is off.
///
/// It needs an operator's credentials: the webhook is never called for drain's.
pub async fn examine(offramp: &Offramp, mode: Option<Mode>) -> Result<(Vec<Finding>, bool), Error> {
    let (stack, cluster) = (offramp.settings.table()?, cluster(offramp)?);
    let webhook = match cluster.webhook().await {
        // Nobody should need a right for the sake of a gate that is off.
        Err(error) if mode.is_none() && error.code() == Some(403) => Webhook::Absent,
        webhook => webhook?,
    };
    let warnings = match (mode, webhook) {
        (None, Webhook::Absent) => Vec::new(),
        _ => cluster.try_eviction(POD).await?,
    };
    let mut findings = probe::judge(stack, mode, webhook, &warnings);
    findings.extend(probe::explain(stack, mode, cluster.0.egress_mode().await?.as_deref(), &warnings));
    Ok((findings, probe::holds(stack, &warnings)))
}

/// The gate's answer, once it has tried each of its reads.
pub(super) async fn reply(offramp: &Offramp, is_current: bool) -> Result<Vec<String>, Error> {
    let (cluster, store) = (cluster(offramp)?, offramp.store()?);
    let in_cluster = async {
        tokio::try_join!(cluster.node_of("default", POD), cluster.node(POD), cluster.node_claim(POD))
            .map(drop)
    };
    let in_table = async { tokio::try_join!(store.holds().probe(), store.notices().all()).map(drop) };
    let (in_cluster, in_table) = tokio::join!(in_cluster, in_table);
    let failures = [in_cluster.err().map(Error::from), in_table.err().map(Error::from)];
    let failures = Vec::from_iter(failures.iter().flatten().map(Error::to_string));
    let mut reply = probe::reply(offramp.settings.table()?, &failures);
    reply.extend(probe::remarks(offramp.settings.mode, is_current));
    Ok(reply)
}
