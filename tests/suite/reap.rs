use std::sync::Arc;

use futures::future::join_all;
use offramp_model::seconds;
use offramp_tests::{
    kubernetes::{certificates, node_object},
    sim::{ApiServer, CLUSTER, EksCluster, Fault, OTHER_VPC},
    sleep,
    stack::{Stack, scheduled},
    until,
};
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::{assert_has, sample, stack_with_cluster};

/// The event says `shutting-down` whatever EC2 will say.
async fn reap(stack: &Stack, instance: &str) -> Result<Value, String> {
    let mut event = sample("shutting-down");
    event["detail"]["instance-id"] = json!(instance);
    stack.invoke("reap", event).await
}

#[tokio::test]
async fn gracefully_deletes_a_shutting_down_nodes_pods_once_even_if_they_tolerate_everything() {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster.add_node().await;
    cluster.start_controller_manager();
    cluster.start_kubelets();
    let agent = cluster.add_daemon_set("agent", json!({"terminationGracePeriodSeconds": 0}), &node).await;
    cluster.add_daemon_set("tolerant", json!({"tolerations": [{"operator": "Exists"}]}), &node).await;
    cluster.add_daemon_set("proxy", json!({"hostNetwork": true}), &node).await;
    stack.world().set_state(&instance, "shutting-down");
    sleep(0.5).await;

    assert_eq!(reap(&stack, &instance).await.unwrap()["pods_deleted"].as_array().unwrap().len(), 2);
    assert!(
        cluster.pod(agent["metadata"]["name"].as_str().unwrap()).await["metadata"]["deletionTimestamp"]
            .is_string()
    );
    assert_eq!(cluster.live_pods("proxy", &node).await.len(), 1);

    // The kubelet lives long enough to finish those deletions, and to start the tolerant pod's replacement.
    stack.world().instance(&instance).state = "running";
    until("the tolerant pod is back", async || !cluster.live_pods("tolerant", &node).await.is_empty()).await;
    stack.world().set_state(&instance, "shutting-down");
    reap(&stack, &instance).await.unwrap();
    stack.invoke("reap", scheduled()).await.unwrap();
    let deletions = cluster.requests("delete", "pods");
    assert_eq!(deletions.len(), 2);
    assert!(deletions.iter().all(|it| it["requestObject"]["gracePeriodSeconds"].as_u64() >= Some(1)
        && it["requestObject"]["preconditions"]["uid"].is_string()));
    assert!(!cluster.node(&node).await.is_null());
}

#[tokio::test]
async fn removes_a_terminated_node_and_its_pods_with_evidence_and_observing_only_logs_it() {
    let (stack, cluster) = stack_with_cluster().await;
    let [(instance, node), (unheard_of, lost_node), (_, other_node)] =
        [cluster.add_node().await, cluster.add_node().await, cluster.add_node().await];
    let address = cluster.add_pod("stale", &node, json!({})).await;
    cluster.add_pod("proxy", &node, json!({"hostNetwork": true})).await;
    cluster.add_pod("heir", &other_node, json!({})).await;
    cluster.run_pod("heir", &address).await.unwrap();
    stack.world().set_state(&instance, "terminated");

    let observed = reap(stack.set("MODE", "observe"), &instance).await.unwrap();
    assert!(cluster.is_live("stale").await && !cluster.node(&node).await.is_null());
    assert_eq!(reap(stack.set("MODE", "act"), &instance).await.unwrap(), observed);
    assert!(
        cluster.node(&node).await.is_null()
            && cluster.pod("stale").await.is_null()
            && cluster.pod("proxy").await.is_null()
    );
    assert!(cluster.is_live("heir").await);
    assert!(cluster.requests("delete", "nodes")[0]["requestObject"]["preconditions"]["uid"].is_string());

    let lines = [stack.logged("deleting a Node"), stack.logged("deleting a pod")].concat();
    assert_eq!(lines.len(), 6);
    lines
        .iter()
        .for_each(|line| assert_has(&line["evidence"], &format!("EC2 shows {instance} as terminated")));

    // Its event is lost.
    stack.world().set_state(&unheard_of, "terminated");
    assert_eq!(stack.invoke("reap", scheduled()).await.unwrap()["nodes_deleted"], json!([lost_node]));
}

#[tokio::test]
async fn deletes_nothing_without_proof() {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster
        .add_node_with(json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}))
        .await;
    cluster.add_pod("web", &node, json!({})).await;
    let left_alone = async |why: &str| {
        stack.invoke("reap", scheduled()).await.unwrap();
        assert_has(&reap(&stack, &instance).await.unwrap()["left_alone"], why);
    };
    left_alone("neither shutting down").await;
    stack.world().set_state(&instance, "stopped");
    left_alone("neither shutting down").await;

    stack.world().set_state(&instance, "terminated");
    stack.world().instance(&instance).shown_from = jiff::Timestamp::MAX;
    left_alone("does not know").await;
    stack.world().instance(&instance).shown_from = jiff::Timestamp::MIN;

    for filter in ["instance-id", "private-ip-address"] {
        stack.world().fail("DescribeInstances", filter, Fault::Denied);
        assert!(reap(&stack, &instance).await.is_err() && stack.invoke("reap", scheduled()).await.is_err());
        stack.world().heal();
    }

    let (heir, address) = {
        let mut world = stack.world();
        (world.launch(), world.instance(&instance).address.clone())
    };
    let own_address = std::mem::replace(&mut stack.world().instance(&heir).address, address);
    left_alone("has the Node's name or address").await;

    // The Node is made again for the heir, while the function's index still has the old instance under its name.
    stack.world().instance(&heir).address = own_address;
    cluster.send("DELETE", &format!("/api/v1/nodes/{node}"), Value::Null).await;
    cluster
        .create(
            "/api/v1/nodes",
            json!({"metadata": {"name": node}, "spec": {"providerID": format!("aws:///us-east-1a/{heir}")}}),
        )
        .await;
    assert_has(&reap(&stack, &instance).await.unwrap()["left_alone"], "no node of this cluster");

    assert!(cluster.is_live("web").await);
    assert!(
        ["nodes", "pods"]
            .iter()
            .all(|it| cluster.requests("delete", it).is_empty() && cluster.requests("patch", it).is_empty())
    );
}

#[tokio::test]
async fn leaves_a_node_whose_name_alone_a_live_instance_has() {
    let (stack, cluster) = stack_with_cluster().await;
    let heir = stack.world().launch();
    let name = stack.world().instance(&heir).dns_name();
    let (instance, node) = cluster.add_node_with(json!({"metadata": {"name": name}})).await;
    stack.world().set_state(&instance, "terminated");
    assert_has(&reap(&stack, &instance).await.unwrap()["left_alone"], &format!("{heir} has the Node's name"));
    assert!(!cluster.node(&node).await.is_null());
}

#[tokio::test]
async fn leaves_a_node_that_is_made_again_between_its_read_and_its_deletion_and_the_pods_too() {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster.add_node().await;
    cluster.add_pod("web", &node, json!({})).await;
    stack.world().set_state(&instance, "terminated");
    let last_read = Arc::new(Notify::new());
    let signal = last_read.clone();
    stack.world().intercept(move |_, request| {
        request.mentions("private-dns-name").then(|| signal.notify_one());
        None
    });

    // In this process, so that the run stands still while it is not polled.
    let offramp = stack.offramp("reap");
    let memory = Default::default();
    let mut run = Box::pin(offramp_reap::handle(&offramp, &memory, scheduled(), jiff::Timestamp::MAX));
    tokio::select! {
        early = &mut run => panic!("it never looked for a successor: {early:?}"),
        () = last_read.notified() => {}
    }
    cluster.send("DELETE", &format!("/api/v1/nodes/{node}"), Value::Null).await;
    cluster.add_node_with(json!({"metadata": {"name": node}})).await;

    assert_eq!(run.await.unwrap()["nodes_deleted"], json!([]));
    assert!(!cluster.node(&node).await.is_null() && cluster.is_live("web").await);
}

#[tokio::test]
async fn instances_that_are_not_ours_cost_one_call_each_and_at_most_one_listing() {
    let (stack, cluster) = stack_with_cluster().await;
    for index in 0..30 {
        let stranger = stack.world().launch();
        match index / 10 {
            0 => stack.world().instance(&stranger).vpc = "vpc-0000ffff".into(),
            1 => drop(
                stack.world().instance(&stranger).tags.insert("eks:cluster-name".into(), "staging".into()),
            ),
            _ => {}
        }
        stack.world().set_state(&stranger, "shutting-down");
        reap(&stack, &stranger).await.unwrap();
        assert_eq!(cluster.requests("list", "nodes").len(), index / 20);
    }
    assert_eq!(stack.world().count("ec2:"), 30);
}

#[tokio::test]
async fn reports_only_live_pods_that_share_an_address() {
    let (stack, cluster) = stack_with_cluster().await;
    let (_, node) = cluster.add_node().await;
    for (name, address) in
        [("a", 1), ("b", 1), ("live", 2), ("finished", 2), ("terminating", 2), ("host", 2), ("host-2", 2)]
    {
        cluster.add_pod(name, &node, json!({"hostNetwork": name.starts_with("host")})).await;
        cluster.run_pod(name, &format!("10.0.50.{address}")).await.unwrap();
    }
    cluster
        .send(
            "PATCH",
            "/api/v1/namespaces/default/pods/finished/status",
            json!({"status": {"phase": "Failed"}}),
        )
        .await;
    cluster.send("DELETE", "/api/v1/namespaces/default/pods/terminating", Value::Null).await;
    let response = stack.invoke("reap", scheduled()).await.unwrap();
    assert_eq!(response["conflicts"], json!([{"address": "10.0.50.1", "pods": ["default/a", "default/b"]}]));
}

fn join(stack: &Stack, server: &ApiServer) -> String {
    let mut world = stack.world();
    let id = world.launch();
    world.instance(&id).tags.insert("eks:cluster-name".into(), CLUSTER.into());
    server.add("nodes", node_object(&world.instances[&id]));
    id
}

#[tokio::test(start_paused = true)]
async fn looks_again_while_ec2_lags_an_event_and_not_for_ever() {
    for (states, lag, expected) in [
        (&["shutting-down"][..], 3, &["PATCH"][..]),
        (&["shutting-down", "terminated"], 3, &["PATCH", "DELETE"]),
        (&["shutting-down"], 600, &[]),
    ] {
        let stack = Stack::in_process();
        let server = ApiServer::serve(&stack);
        let instance = join(&stack, &server);
        stack.world().read_lag = seconds(lag);
        states.iter().for_each(|state| stack.world().set_state(&instance, state));
        let (event, began) = (stack.world().outbox.pop().unwrap(), tokio::time::Instant::now());
        stack.invoke("reap", event).await.unwrap();
        let requests = server.state().requests.clone();
        let writes = requests.iter().filter_map(|it| it.split(' ').next()).filter(|method| *method != "GET");
        assert_eq!(Vec::from_iter(writes), expected, "{states:?}");
        assert!(began.elapsed().as_secs() < 20);
    }
}

#[tokio::test(start_paused = true)]
async fn two_hundred_events_on_its_reserved_concurrency_stay_within_our_share() {
    let stack = Stack::in_process();
    let server = ApiServer::serve(&stack);
    let instances = Vec::from_iter((0..200).map(|_| join(&stack, &server)));
    instances.iter().for_each(|it| stack.world().set_state(it, "shutting-down"));
    let process = async |instances: &[String]| {
        for instance in instances {
            assert!(reap(&stack, instance).await.unwrap()["left_alone"].is_null());
        }
    };
    join_all(instances.chunks(200 / 5).map(process)).await;
    let calls = stack.world().calls.clone();
    for (made, call) in calls.iter().enumerate() {
        // Half of EC2's burst of 100 and refill of 20.
        let allowed = 50.0 + 10.0 * call.at.duration_since(calls[0].at).as_secs_f64();
        assert!(made as f64 <= allowed && call.error.is_none(), "call {made}: {call:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn reap_and_audit_name_a_wrong_vpc_or_cluster_and_pass_over_a_deleted_cluster() {
    let stack = Stack::in_process();
    let instance = stack.world().launch();
    stack.world().instance(&instance).tags.insert("eks:cluster-name".into(), CLUSTER.into());
    stack.world().set_state(&instance, "shutting-down");
    let run_all = async || {
        [
            reap(&stack, &instance).await,
            stack.invoke("reap", scheduled()).await,
            stack.invoke("audit", json!({})).await,
        ]
    };
    stack.set("CLUSTER_NAME", CLUSTER);
    run_all().await.into_iter().for_each(|outcome| drop(outcome.unwrap()));

    let [authority, ..] = certificates().unwrap();
    let endpoint = format!("https://127.0.0.1:{}", offramp_tests::process::free_port());
    stack.world().cluster = Some(EksCluster { endpoint, authority, ..Default::default() });
    stack.set("CLUSTER_NAME", "prdo");
    run_all()
        .await
        .into_iter()
        .for_each(|outcome| assert_has(outcome.unwrap_err(), "tagged for prod: check ClusterName"));
    stack.set("CLUSTER_NAME", CLUSTER).set("VPC_ID", OTHER_VPC);
    run_all().await.into_iter().for_each(|outcome| assert_has(outcome.unwrap_err(), "but VpcId"));
}

#[tokio::test(start_paused = true)]
async fn a_scheduled_run_that_leaves_dead_nodes_for_want_of_time_fails() {
    let stack = Stack::in_process();
    let server = ApiServer::serve(&stack);
    let instances = Vec::from_iter((0..200).map(|_| join(&stack, &server)));
    instances.iter().for_each(|it| stack.world().set_state(it, "terminated"));
    stack.set_timeout(20);
    assert_has(stack.invoke("reap", scheduled()).await.unwrap_err(), "left for the next run");
}
