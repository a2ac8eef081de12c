//! The ways to name a node.

use super::*;

#[tokio::test]
async fn each_name_of_a_node_gives_the_same_result_as_its_id() {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster.add_node_with(json!({"metadata": {"name": "worker-1.example"}})).await;
    let (other, _) = cluster.add_node().await;
    let host = stack.world().instance(&instance).clone();
    let plan = async |names: &[&str], flags: &str| {
        finish(start(&stack, &[&["plan", "--json"], names, &Vec::from_iter(flags.split(' '))].concat())).await
    };
    let expected = plan(&[&instance], ALL).await.json();
    assert_eq!(expected["node"], node);
    for name in [
        &node,
        "worker-1",
        &format!("node/{}", node.to_uppercase()),
        &format!("aws:///us-east-1a/{instance}"),
        &host.address,
        &host.dns_name(),
        &instance.to_uppercase(),
        &format!(" {instance}"),
    ] {
        assert_eq!(plan(&[name], ALL).await.json(), expected, "{name}");
    }
    for name in [&host.address, &host.dns_name()] {
        assert_eq!(plan(&[name], NO_CLUSTER).await.json()["instance"], instance);
    }
    assert_eq!(
        each(&plan(&[&other, &node, &instance], ALL).await.json(), "instance"),
        [other, instance.clone()]
    );
    assert_one_error(&plan(&["worker-9"], ALL).await, 1, "the cluster prod has no Node worker-9");
    assert_one_error(&plan(&[&node], NO_CLUSTER).await, 1, "pass --cluster");
    assert_one_error(&plan(&["ip-*"], ALL).await, 2, "expected an instance id");

    stack.invoke("drain", scheduled()).await.unwrap();
    stack.world().scale_in(&instance);
    assert_eq!(
        stack.cli(&format!("release {node} --stack offramp --json")).await.json(),
        json!({"released": [instance]})
    );
}
