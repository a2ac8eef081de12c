//! Finding the Node, and a cluster that fails.

use futures::{StreamExt, stream};
use offramp_model::drain::Step;
use offramp_tests::{
    kubernetes::{certificates, is_excluded, node_object},
    sim::{CLUSTER, EksCluster, Kind},
    stack::{Stack, scheduled},
};
use serde_json::json;

use super::{drains_clean, is_forced, left_clean, two_nodes};
use crate::{assert_has, stack_with_cluster};

#[tokio::test]
async fn finds_the_node_by_provider_id_and_labels_it_before_deregistering() {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster.add_node_with(json!({"metadata": {"name": "i-0abc0abc0abc0abc0"}})).await;
    let (other, namesake) = cluster.add_node_with(json!({"metadata": {"name": instance}})).await;
    let never_joined = stack.world().launch();
    stack.world().add_balancer("web", Kind::Alb, 2).with(&[&instance, &other, &never_joined]);
    stack.route_events("drain");

    let (_, record) = drains_clean(&stack, &instance).await;
    assert_eq!(record.node, Some(node.clone()));
    assert!(is_excluded(&cluster.node(&node).await) && !is_excluded(&cluster.node(&namesake).await));
    let labelled =
        cluster.requests("patch", "nodes").into_iter().find(|it| is_excluded(&it["requestObject"])).unwrap();
    let deregistered =
        stack.world().calls.iter().find(|call| call.action.ends_with("DeregisterTargets")).unwrap().at;
    assert!(
        labelled["requestReceivedTimestamp"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap()
            < deregistered
    );
    assert_eq!(stack.world().balancer("web").removals(&instance), 1);

    let (_, record) = drains_clean(&stack, &never_joined).await;
    assert_eq!((record.node, stack.world().balancer("web").removals(&never_joined)), (None, 1));
}

#[tokio::test]
async fn leaves_the_load_balancers_and_is_forced_when_the_cluster_cannot_be_used() {
    let (stack, _cluster) = stack_with_cluster().await;
    stack.route_events("drain");
    let sound = stack.world().cluster.clone().unwrap();
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let [impostor, ..] = certificates().unwrap();
    for (broken, cause) in [
        (EksCluster { access_entries: [].into(), ..sound.clone() }, "401"),
        (
            EksCluster { endpoint: format!("https://{}", silent.local_addr().unwrap()), ..sound.clone() },
            "no answer in 10 s",
        ),
        (EksCluster { authority: impostor, ..sound }, "certificate"),
    ] {
        let [instance, other] = [(); 2].map(|()| stack.world().launch());
        stack.world().add_balancer("web", Kind::Alb, 1).with(&[&instance, &other]);
        stack.world().cluster = Some(broken);
        // A call that times out is made once more before it counts as failed.
        let deadline = if cause.starts_with("no answer") { "23" } else { "6" };
        stack.world().workers().tags.insert("offramp/max-drain-seconds".into(), deadline.into());
        let (release, record) = is_forced(&stack, &instance).await;
        assert_eq!(release.still_serving, [""; 0]);
        assert_has(record.blockers, cause);
    }
    assert!(stack.log().iter().any(|line| line["ClusterUnreachable"] == 1.0));
}

#[tokio::test(start_paused = true)]
async fn drains_a_plain_instance_once_the_cluster_is_deleted() {
    let (stack, node, other) = two_nodes();
    stack.set("CLUSTER_NAME", CLUSTER).world().add_balancer("web", Kind::Alb, 40).with(&[&node, &other]);
    drains_clean(&stack, &node).await;
    assert_eq!(stack.errors(), [""; 0]);
}

#[tokio::test]
async fn is_clean_when_the_cluster_is_deleted_mid_drain() {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster.add_node().await;
    cluster.add_pod("stuck", &node, json!({})).await;
    stack.route_events("drain");
    stack.world().scale_in(&instance);
    offramp_tests::until("it is evicted", async || !cluster.is_live("stuck").await).await;
    stack.world().cluster = None;
    drop(cluster);
    assert!(!left_clean(&stack, &instance).await.1.reached(Step::Evicted));
}

#[tokio::test]
async fn renews_its_token_before_it_expires_and_only_a_true_signature_passes() {
    let (stack, _cluster) = stack_with_cluster().await;
    let offramp = stack.offramp("drain");
    let tokens = || stack.world().cluster.clone().unwrap().tokens_accepted;
    for (minutes, expected) in [(0, 1), (5, 1), (9, 2)] {
        stack.world().origin += offramp_model::seconds(minutes * 60);
        offramp.cluster.as_ref().unwrap().nodes(None).await.unwrap();
        assert_eq!(tokens().len(), expected);
    }
    let passes = |token: &str| {
        stack.world().review_token(&json!({"spec": {"token": token}}))["status"]["authenticated"] == true
    };
    stack.world().origin += offramp_model::seconds(120);
    let (good, expired): (Vec<_>, Vec<_>) = tokens().into_iter().partition(|token| passes(token));
    assert_eq!((good.len(), expired.len()), (1, 1));

    use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
    let url = String::from_utf8(URL_SAFE_NO_PAD.decode(&good[0]["k8s-aws-v1.".len()..]).unwrap()).unwrap();
    assert!(!passes(&format!("k8s-aws-v1.{}", URL_SAFE_NO_PAD.encode(url.replace("=drain", "=operator")))));
}

#[tokio::test]
async fn fifty_departures_from_two_thousand_nodes_take_one_paged_listing() {
    let (stack, cluster): (Stack, _) = stack_with_cluster().await;
    let instances = Vec::from_iter((0..2000).map(|_| stack.world().launch()));
    let nodes = Vec::from_iter(stack.world().instances.values().map(node_object));
    stream::iter(nodes)
        .for_each_concurrent(8, async |node| drop(cluster.create("/api/v1/nodes", node).await))
        .await;
    let leaving = Vec::from_iter(instances.iter().step_by(40));
    leaving.iter().for_each(|instance| drop(stack.world().scale_in(instance)));

    stack.invoke("drain", scheduled()).await.unwrap();
    for instance in leaving {
        assert!(left_clean(&stack, instance).await.1.reached(Step::Retired));
    }
    let mut pages =
        Vec::from_iter(cluster.requests("list", "nodes").iter().map(|it| it["requestURI"].to_string()));
    pages.retain(|uri| !uri.contains("labelSelector"));
    assert_eq!((pages.len(), pages.iter().filter(|uri| !uri.contains("continue=")).count()), (8, 1));
}
