//! Reads PodDisruptionBudgets, and writes the entries in their status.

use std::collections::BTreeMap;

use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use k8s_openapi::{
    api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetStatus},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{
    Api, Client, Resource,
    api::{ListParams, ObjectList, Patch, PatchParams},
    client::Body,
    core::{Request, Status},
};
use offramp_model::drain::{BudgetId, DisruptionBudget, Ledger, Spend, Spent};
use serde_json::{Map, Value, json};

use super::{ClusterError, Connection, convert};

/// Each write of ours or of an eviction's makes the controller write too, so a busy budget loses us several races.
const WRITE_ATTEMPTS: u32 = 8;

pub(super) async fn list(connection: &Connection) -> Result<Vec<DisruptionBudget>, ClusterError> {
    let mut budgets = Vec::new();
    let each = |listed| budgets.extend(budget(listed));
    connection.list("list disruption budgets", Api::all, ListParams::default(), each).await?;
    Ok(budgets)
}

/// The write holds only if nobody has written since the read, so two who want the last room cannot both get it.
pub(super) async fn spend(connection: &Connection, spend: &Spend) -> Result<Spent, ClusterError> {
    let (id, mut on_node) = (&spend.budget, Vec::new());
    connection
        .list(
            &format!("list the pods on {}", spend.node),
            |client| Api::namespaced(client, &id.namespace),
            ListParams::default().fields(&format!("spec.nodeName={}", spend.node)),
            |pod| on_node.push(convert::pod(pod)),
        )
        .await?;
    let mut attempts = 0;
    loop {
        let (budget, now) =
            connection.call(&format!("read the budget {id}"), |client| read(client, id)).await?;
        let Some(budget) = budget else { return Ok(Spent::Gone) };
        let before = ledger(&budget);
        let mut after = before.clone();
        let spent = after.spend(spend, &on_node, now);
        if after == before {
            return Ok(spent);
        }
        let patch = &Patch::Merge(difference(&budget, &before, &after));
        let write = |client| async move {
            let budgets = Api::<PodDisruptionBudget>::namespaced(client, &id.namespace);
            budgets.patch_status(&id.name, &PatchParams::default(), patch).await
        };
        attempts += 1;
        match connection.call(&format!("write the status of the budget {id}"), write).await {
            Ok(_) => return Ok(spent),
            Err(error) if error.code() == Some(403) => return Ok(Spent::Denied),
            // The next read says whether a 404 was the budget's, or a webhook's.
            Err(error) if matches!(error.code(), Some(404 | 409)) && attempts < WRITE_ATTEMPTS => {}
            Err(error) => return Err(error),
        }
    }
}

/// With the server's time, since the controller ages an entry by its own clock. A listing needs no right to `get`.
async fn read(client: Client, id: &BudgetId) -> kube::Result<(Option<PodDisruptionBudget>, Timestamp)> {
    let named = ListParams::default().fields(&format!("metadata.name={}", id.name));
    let request = Request::new(PodDisruptionBudget::url_path(&(), Some(&id.namespace))).list(&named);
    let (head, body) =
        client.send(request.map_err(kube::Error::BuildRequest)?.map(Body::from)).await?.into_parts();
    let body = body.collect_bytes().await?;
    if !head.status.is_success() {
        let plain = || Status::failure(&String::from_utf8_lossy(&body), "").with_code(head.status.as_u16());
        return Err(kube::Error::Api(serde_json::from_slice(&body).unwrap_or_else(|_| plain()).boxed()));
    }
    let date = head.headers.get(http::header::DATE).map(http::HeaderValue::as_bytes).unwrap_or_default();
    let now =
        DateTimeParser::new().parse_timestamp(date).map_err(|error| kube::Error::Service(error.into()))?;
    let listed: ObjectList<PodDisruptionBudget> =
        serde_json::from_slice(&body).map_err(kube::Error::SerdeError)?;
    Ok((listed.items.into_iter().find(|budget| budget.metadata.name.as_ref() == Some(&id.name)), now))
}

fn ledger(budget: &PodDisruptionBudget) -> Ledger {
    let Some(status) = &budget.status else { return Ledger::default() };
    // A controller that cannot count the pods allows nothing, and leaves its old counts standing.
    let is_uncounted = status.conditions.iter().flatten().any(|condition| condition.reason == "SyncFailed");
    Ledger {
        is_current: status.observed_generation >= budget.metadata.generation,
        allowed: count(status.disruptions_allowed),
        surplus: if is_uncounted {
            i32::MIN
        } else {
            status.current_healthy.saturating_sub(status.desired_healthy)
        },
        disrupted: entries(status),
    }
}

fn difference(budget: &PodDisruptionBudget, before: &Ledger, after: &Ledger) -> Value {
    let mut entries = Map::new();
    for name in before.disrupted.keys().chain(after.disrupted.keys()) {
        if before.disrupted.get(name) != after.disrupted.get(name) {
            entries.insert(name.clone(), json!(after.disrupted.get(name)));
        }
    }
    json!({
        "metadata": {"resourceVersion": budget.metadata.resource_version},
        "status": {"disruptionsAllowed": after.allowed, "disruptedPods": entries},
    })
}

/// `None` for one that selects no pod.
fn budget(listed: PodDisruptionBudget) -> Option<DisruptionBudget> {
    let (spec, status) = (listed.spec?, listed.status.unwrap_or_default());
    Some(DisruptionBudget {
        namespace: listed.metadata.namespace?,
        name: listed.metadata.name?,
        selector: convert::requirements(spec.selector?),
        allows_disruption: status.disruptions_allowed > 0,
        forbids_all: spec.max_unavailable.as_ref().is_some_and(convert::is_zero)
            || spec.min_available == Some(IntOrString::String("100%".into())),
        lets_unready_go: spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow")
            || (status.desired_healthy > 0 && status.current_healthy >= status.desired_healthy),
        room: count(status.disruptions_allowed),
        most_room: count(status.expected_pods.saturating_sub(status.desired_healthy)),
        disrupted: entries(&status),
    })
}

fn entries(status: &PodDisruptionBudgetStatus) -> BTreeMap<String, Timestamp> {
    status.disrupted_pods.iter().flatten().map(|(pod, time)| (pod.clone(), time.0)).collect()
}

fn count(number: i32) -> u32 {
    u32::try_from(number).unwrap_or(0)
}
