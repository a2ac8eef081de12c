//! What each kind of departure leaves in the table and on its Node, and sweep's mark.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use offramp_tests::{
    gate::{Drainer, Gate, Party},
    kubernetes::paused::{ApiServer, Pod},
    sim::{Hook, Kind},
    sleep,
    stack::{Stack, scheduled},
};
use serde_json::{Value, json};

use super::{assert_golden, opened};

/// Two nodes. Each has a pod behind the `Local` Service `web`, and a pod that is an `ip` target of `shop`.
pub(super) fn two_nodes() -> (Stack, ApiServer, String) {
    let stack = Stack::in_process();
    let nodes = [(); 2].map(|()| stack.world().launch());
    let cluster = ApiServer::serve(&stack);
    stack.world().add_balancer("web", Kind::Alb, 30).tagged().with(&[&nodes[0], &nodes[1]]);
    stack.world().add_balancer("shop", Kind::Alb, 10).tagged();
    cluster.state().add_service("web", 80);
    for (index, node) in nodes.iter().enumerate() {
        cluster.add_pod(node, Pod { name: format!("web-{index}"), ..Pod::new("web") });
        cluster.add_pod(node, Pod { name: format!("shop-{index}"), pre_stop: 20, ..Pod::new("shop") });
    }
    cluster.bind_pods("shop", "shop");
    (stack, cluster, nodes[0].clone())
}

/// The last that was written under each key, since notices, turns and the lease are deleted again.
struct Written(Arc<Mutex<BTreeMap<String, Value>>>);

impl Written {
    fn watch(stack: &Stack) -> Self {
        let items = Arc::new(Mutex::new(BTreeMap::new()));
        let seen = items.clone();
        stack.world().intercept(move |_, request| {
            if request.operation == "PutItem" {
                let item = opened(&request.json["Item"]);
                seen.lock().unwrap().insert(format!("{} {}", item["pk"], item["sk"]), item);
            }
            None
        });
        Self(items)
    }

    fn items(&self) -> Vec<Value> {
        self.0.lock().unwrap().values().cloned().collect()
    }

    fn with_the_node(&self, cluster: &ApiServer, instance: &str) -> Value {
        let state = cluster.state();
        let node = state.node(instance);
        let events: Vec<_> =
            state.events.iter().map(|event| json!([event["type"], event["reason"]])).collect();
        json!({
            "table": self.items(),
            "annotations": node["metadata"]["annotations"],
            "labels": node["metadata"]["labels"],
            "spec": node["spec"],
            "events": events,
        })
    }
}

#[tokio::test(start_paused = true)]
async fn a_hook_with_a_tied_pod_and_an_ip_target() {
    let (stack, cluster, node) = two_nodes();
    let written = Written::watch(&stack);
    let event = stack.world().scale_in(&node).remove(0);
    stack.invoke("drain", event).await.unwrap();
    assert_golden("stored-hook", written.with_the_node(&cluster, &node));
}

#[tokio::test(start_paused = true)]
async fn a_spot_warning() {
    let (stack, cluster, node) = two_nodes();
    let written = Written::watch(&stack);
    let event = stack.world().warn_of_spot_interruption(&node);
    stack.invoke("drain", event).await.unwrap();
    assert_golden("stored-spot", written.with_the_node(&cluster, &node));
}

#[tokio::test(start_paused = true)]
async fn a_hold() {
    let (stack, cluster, node) = two_nodes();
    let written = Written::watch(&stack);
    let gate = Gate::deploy(&stack, "act");
    Drainer::new(Party::Kubectl, gate.client(), &stack.sim, &node).run().await;
    sleep(60.0).await;
    assert_golden("stored-hold", written.with_the_node(&cluster, &node));
}

#[tokio::test(start_paused = true)]
async fn a_drain_by_hand() {
    let (stack, cluster, node) = two_nodes();
    let written = Written::watch(&stack);
    stack.drain_by_hand(&node).await.unwrap().unwrap();
    assert_golden("stored-by-hand", written.with_the_node(&cluster, &node));
}

#[tokio::test(start_paused = true)]
async fn observe_mode() {
    let (stack, cluster, node) = two_nodes();
    // Another hook keeps the instance there while it is looked at.
    stack.world().workers().hooks.insert("Terminate-LC-Hook".into(), Hook::SOUND);
    let written = Written::watch(&stack);
    let event = stack.world().scale_in(&node).pop().unwrap();
    stack.set("MODE", "observe").invoke("drain", event).await.unwrap();
    assert_golden("stored-observed", written.with_the_node(&cluster, &node));
}

#[tokio::test(start_paused = true)]
async fn the_stacks_settings_and_the_mark_on_a_leaked_eni() {
    let (stack, _cluster, _) = two_nodes();
    let (written, eni) = (Written::watch(&stack), stack.world().leak());
    stack.invoke("drain", scheduled()).await.unwrap();
    stack.invoke("sweep", scheduled()).await.unwrap();
    let tags = stack.world().eni(&eni).tags.clone();
    assert_golden("stored-schedules", json!({"table": written.items(), "eni_tags": tags}));
}
