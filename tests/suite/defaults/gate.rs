//! The gate while it only observes, and on a developer's machine.

use offramp_tests::{
    gate::{Drainer, Gate, Party, TOKEN, eviction},
    kubernetes::paused::{ApiServer, Pod},
    sleep,
    stack::Stack,
};
use serde_json::json;

fn one_pod_of_three_nodes(mode: &str) -> (Stack, ApiServer, Gate, String) {
    let stack = Stack::in_process();
    let [node, ..] = [(); 3].map(|()| stack.world().launch());
    let cluster = ApiServer::serve(&stack);
    cluster.add_pod(&node, Pod::new("web"));
    let gate = Gate::deploy(&stack, mode);
    (stack, cluster, gate, node)
}

#[tokio::test(start_paused = true)]
async fn a_gate_that_only_observes_leaves_one_observed_record_for_each_node_that_it_would_hold() {
    let (stack, cluster, gate, node) = one_pod_of_three_nodes("observe");
    assert_eq!(gate.review(&eviction("web")).await["allowed"], true);
    assert!(stack.world().table.is_empty());
    Drainer::new(Party::Kubectl, gate.client(), &stack.sim, &node).give_sign().await;
    for _ in 0..3 {
        assert_eq!(gate.review(&eviction("web")).await["allowed"], true);
        sleep(10.0).await;
    }
    let keys = Vec::from_iter(stack.world().table.keys().cloned());
    assert!(matches!(&keys[..], [(pk, sk)] if pk == "observation" && sk.ends_with(&node)), "{keys:?}");
    assert_eq!((cluster.excluded().len(), stack.errors()), (0, vec![]));

    let operators = Stack::of_binaries().await;
    operators.world().table.clone_from(&stack.world().table);
    tokio::time::resume();
    let shown = operators.cli(&format!("status {node} --observed --stack offramp")).await;
    super::assert_says(&shown, 0, &["the gate would have held it", "offramp plan"]);
    assert!(!shown.out.contains("would take"), "{shown:#?}");
}

/// `cargo lambda watch` answers 500 for a function URL's response that has no `cookies`.
#[tokio::test(start_paused = true)]
async fn its_response_has_every_field_that_the_local_emulator_needs() {
    let (stack, ..) = one_pod_of_three_nodes("act");
    let event = json!({"rawPath": format!("/{TOKEN}"), "body": eviction("web").to_string()});
    let response = stack.invoke("gate", event).await.unwrap();
    assert_eq!((&response["statusCode"], &response["cookies"]), (&json!(200), &json!([])));
}
