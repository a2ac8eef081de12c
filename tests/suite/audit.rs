use offramp_tests::{
    kubernetes::{Kubernetes, merge},
    sim::{Fault, VPC},
    stack::Stack,
};
use serde_json::{Value, json};

use crate::{assert_has, stack_with_cluster};

const CUSTOM: (&str, &str) = ("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG", "true");

const ROLE_TAG: &str = "kubernetes.io/role/cni";

/// `aws-node` with these settings, on the nodes that `placement` selects.
async fn run_cni_on(cluster: &Kubernetes, env: &[(&str, &str)], placement: Value) {
    cluster.set_cni(env).await;
    let mut pod = merge(json!({}), placement);
    pod["nodeSelector"]["none"] = Value::Null;
    let path = "/apis/apps/v1/namespaces/kube-system/daemonsets/aws-node";
    cluster.send("PATCH", path, json!({"spec": {"template": {"spec": pod}}})).await;
}

async fn run_cni(cluster: &Kubernetes, env: &[(&str, &str)]) {
    run_cni_on(cluster, env, json!({})).await;
}

fn tag_subnet(stack: &Stack, subnet: &str, key: &str, value: &str) {
    stack.world().subnets.get_mut(subnet).unwrap().tags.insert(key.into(), value.into());
}

async fn findings(stack: &Stack) -> Vec<Value> {
    stack.invoke("audit", json!({})).await.unwrap()["findings"].as_array().unwrap().clone()
}

fn checks(findings: &[Value]) -> Vec<&str> {
    findings.iter().map(|it| it["check"].as_str().unwrap()).collect()
}

async fn second_subnet(stack: &Stack) -> Value {
    stack.invoke("audit", json!({})).await.unwrap()["subnets"][1].clone()
}

fn fragment(stack: &Stack) -> Vec<String> {
    stack.world().add_subnet("10.1.0.0/24", "us-east-1a");
    Vec::from_iter(
        (1..15)
            .map(|block| stack.world().add_eni_at("", &[&format!("10.1.0.{}", block * 16 + 5)]).id.clone()),
    )
}

#[tokio::test]
async fn finds_nodes_that_advertise_too_many_pods_and_shows_the_recommendation_apart() {
    let (stack, cluster) = stack_with_cluster().await;
    let (_, node) = cluster.add_node().await;
    let subnet = stack.world().subnets.keys().next().unwrap().clone();
    cluster.add_eni_config("default", &subnet).await;
    cluster.add_eni_config("unused", "subnet-0000dead").await;
    run_cni(&cluster, &[]).await;
    assert_eq!(findings(&stack).await, [json!(null); 0]);

    run_cni(&cluster, &[CUSTOM]).await;
    let found = findings(&stack).await;
    assert_eq!((checks(&found), &found[0]["subject"]), (vec!["overcommitted"], &json!(node)));
    assert_eq!(
        found[0]["detail"],
        "m5.large advertises 29 pods, 9 over; 20 is right: (3 ENIs - 1 for custom networking) x (10 addresses - 1) + 2 = 20"
    );
    assert_has(&found[0]["fix"], "maxPods: 20");
    assert!(stack.log().iter().any(|line| line["OvercommittedNodes"] == 1.0));

    run_cni(&cluster, &[("MAX_ENI", "1"), ("ENABLE_IPv6", "t")]).await;
    assert_eq!(findings(&stack).await.len(), 0);

    run_cni(&cluster, &[]).await;
    cluster.add_node_with(json!({"metadata": {"labels": {"node.kubernetes.io/instance-type": "c5.4xlarge"}}, "status": {"allocatable": {"pods": "234"}}})).await;
    let found = findings(&stack).await;
    assert_eq!((checks(&found), &found[0]["severity"]), (vec!["above-recommendation"], &json!("note")));
    assert_has(&found[0]["detail"], "at most 110");
    assert_eq!(stack.world().writes(), [""; 0]);
}

#[tokio::test]
async fn finds_bad_eni_configs_primary_enis_that_will_leak_and_subnets_out_of_prefixes() {
    let (stack, cluster) = stack_with_cluster().await;
    run_cni(&cluster, &[CUSTOM, ("ENABLE_PREFIX_DELEGATION", "1")]).await;
    let mut instances = Vec::new();
    for config in ["missing", "far", "gone", "fragmented"] {
        instances.push(
            cluster
                .add_node_with(json!({"metadata": {"labels": {"k8s.amazonaws.com/eniConfig": config}}}))
                .await
                .0,
        );
    }
    assert_eq!(checks(&findings(&stack).await), ["eniconfig-missing"; 4]);

    fragment(&stack);
    let (fragmented, far) = {
        let mut world = stack.world();
        (world.subnets.keys().last().unwrap().clone(), world.add_subnet("10.2.0.0/24", "us-east-1b"))
    };
    for (name, subnet) in [("far", far.as_str()), ("gone", "subnet-0000dead"), ("fragmented", &fragmented)] {
        cluster.add_eni_config(name, subnet).await;
    }
    stack.world().primary_eni(&instances[0]).delete_on_termination = false;
    stack
        .world()
        .instance(&instances[0])
        .tags
        .insert("aws:ec2launchtemplate:id".into(), "lt-0123abcd".into());
    stack.world().launch_templates.insert("lt-0123abcd".into(), "gpu-workers".into());
    let found = findings(&stack).await;
    assert_eq!(
        checks(&found),
        [
            "eniconfig-missing",
            "eniconfig-subnet-gone",
            "eniconfig-wrong-zone",
            "low-prefixes",
            "primary-eni-will-leak",
            "unowned-enis"
        ]
    );
    assert_has(&found[4]["fix"], "the launch template gpu-workers");
}

#[tokio::test(start_paused = true)]
async fn a_subnet_with_one_address_in_each_block_has_no_prefix_and_the_blockers_are_named() {
    let stack = Stack::in_process();
    let enis = fragment(&stack);
    let dead = stack.world().forgotten_instance();
    stack.world().eni(&enis[3]).description = format!("aws-K8S-{dead}");
    let subnet = second_subnet(&stack).await;
    assert_eq!(
        json!([subnet["free_addresses"], subnet["free_prefixes"], subnet["free_prefixes_at_least"]]),
        json!([237, 0, 0])
    );
    let blocking = subnet["blocking_enis"].as_array().unwrap();
    assert!(
        enis.iter()
            .all(|eni| blocking.iter().any(|it| it["eni"] == *eni && it["leaked"] == (*eni == enis[3])))
    );
}

#[tokio::test(start_paused = true)]
async fn counts_a_prefix_reservation_as_free_and_an_explicit_one_as_taken() {
    let stack = Stack::in_process();
    let id = stack.world().add_subnet("10.1.0.0/24", "us-east-1a");
    for (kind, free) in [("prefix", 14), ("explicit", 4)] {
        let reservations =
            ["10.1.0.0/25", "10.1.0.128/27", "10.1.0.160/28"].map(|cidr| (cidr.parse().unwrap(), kind));
        stack.world().subnets.get_mut(&id).unwrap().reservations = reservations.into();
        let subnet = second_subnet(&stack).await;
        assert_eq!(
            json!([subnet["free_addresses"], subnet["free_prefixes"], subnet["free_prefixes_at_least"]]),
            json!([79, free, free])
        );
    }
}

#[tokio::test]
async fn gives_a_range_and_the_reason_where_addresses_are_hidden() {
    let stack = Stack::of_binaries().await;
    stack.world().add_subnet("10.1.0.0/24", "us-east-1a");
    stack.world().add_eni_at("theirs", &["10.1.0.20", "10.1.0.21", "10.1.0.99"]).shown_from =
        jiff::Timestamp::MAX;
    let subnet = second_subnet(&stack).await;
    assert_eq!(
        json!([subnet["free_prefixes"], subnet["free_prefixes_at_least"], subnet["hidden_addresses"]]),
        json!([14, 11, 3])
    );
    let printed = stack.cli("subnets --vpc vpc-0123456789abcdef0").await;
    assert_has(&printed.out, "11 to 14 free prefixes");
    assert_has(&printed.out, "3 addresses are in use by ENIs that we cannot see");
}

#[tokio::test]
async fn a_failed_read_fails_the_run_and_clears_no_alarm() {
    let stack = Stack::of_binaries().await;
    let addresses = Vec::from_iter((4..15).map(|last| format!("10.1.0.{last}")));
    stack.world().add_subnet("10.1.0.0/28", "us-east-1a");
    stack.world().add_eni_at("", &Vec::from_iter(addresses.iter().map(String::as_str)));
    assert_eq!(checks(&findings(&stack).await), ["low-addresses", "unowned-enis"]);
    stack.world().fail("DescribeSubnets", "", Fault::Denied);
    assert_has(stack.invoke("audit", json!({})).await.unwrap_err(), "ec2:DescribeSubnets");
    assert_eq!(
        Vec::from_iter(stack.log().iter().filter_map(|line| line["SubnetsLowOnAddresses"].as_f64())),
        [1.0]
    );
}

#[tokio::test]
async fn judges_only_the_nodes_that_aws_node_runs_on() {
    let (stack, cluster) = stack_with_cluster().await;
    let crowded = async |labels| {
        cluster
            .add_node_with(
                json!({"metadata": {"labels": labels}, "status": {"allocatable": {"pods": "110"}}}),
            )
            .await
            .1
    };
    crowded(json!({"kubernetes.io/os": "windows", "pool": "a"})).await;
    crowded(json!({"cni": "cilium", "pool": "a"})).await;
    crowded(json!({"pool": "b"})).await;
    let judged = crowded(json!({"pool": "a"})).await;
    let terms = json!([{"matchExpressions": [{"key": "cni", "operator": "NotIn", "values": ["cilium"]}]}]);
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    run_cni_on(&cluster, &[], json!({"nodeSelector": {"pool": "a"}, "affinity": affinity})).await;
    let found = findings(&stack).await;
    assert_eq!(Vec::from_iter(found.iter().map(|it| it["subject"].clone())), [&judged, "max-pods"]);
    assert_has(&found[1]["detail"], "not judged on 3 of 4 nodes");
}

#[tokio::test]
async fn knows_subnet_discovery_for_max_pods_and_for_free_prefixes() {
    let (stack, cluster) = stack_with_cluster().await;
    cluster.add_node().await;
    run_cni(&cluster, &[]).await;
    let own = stack.world().subnets.keys().next().unwrap().clone();
    tag_subnet(&stack, &own, ROLE_TAG, "0");
    assert_eq!(checks(&findings(&stack).await), ["no-pod-subnet", "overcommitted"]);

    fragment(&stack);
    let fragmented = stack.world().subnets.keys().last().unwrap().clone();
    tag_subnet(&stack, &fragmented, ROLE_TAG, "1");
    let found = findings(&stack).await;
    assert_eq!(checks(&found), ["overcommitted", "unowned-enis"]);
    assert_has(&found[0]["detail"], "20 is right");
    let printed = stack.cli("max-pods m5.large --cluster prod").await;
    assert!(
        printed.out.contains("= 29") && printed.err.contains(&own) && printed.err.contains("m5.large 20"),
        "{printed:?}"
    );

    run_cni(&cluster, &[("ENABLE_PREFIX_DELEGATION", "true")]).await;
    let found = findings(&stack).await;
    assert_eq!(
        json!([checks(&found), found[0]["subject"], found[0]["severity"]]),
        json!([["low-prefixes", "unowned-enis"], fragmented, "problem"])
    );
    for (cidr, zone, owner) in [
        ("10.2.0.0/24", "us-east-1a", "prod"),
        ("10.3.0.0/24", "us-east-1b", "prod"),
        ("10.4.0.0/24", "us-east-1a", "test"),
    ] {
        let subnet = stack.world().add_subnet(cidr, zone);
        tag_subnet(&stack, &subnet, ROLE_TAG, "1");
        tag_subnet(&stack, &subnet, &format!("cni.networking.k8s.aws/cluster/{owner}"), "shared");
    }
    assert_eq!(findings(&stack).await[0]["severity"], "note");
    let subnets = stack.cli(&format!("subnets --vpc {VPC} --cluster prod --json")).await.json();
    assert_eq!(subnets[0]["zone_fit"]["prefixes_free"], 14);

    run_cni(&cluster, &[("ENABLE_SUBNET_DISCOVERY", "false")]).await;
    assert_eq!(checks(&findings(&stack).await), ["unowned-enis"]);
}

#[tokio::test]
async fn max_pods_takes_the_clusters_live_settings_and_adds_the_flags() {
    let (stack, cluster) = stack_with_cluster().await;
    assert_has(stack.cli("max-pods m5.large --cluster prod").await.err, "does not run the VPC CNI");
    run_cni(&cluster, &[CUSTOM]).await;
    for (flags, pods) in [("", 29), ("--cluster prod", 20), ("--cluster prod --prefix-delegation", 290)] {
        assert_eq!(stack.cli(&format!("max-pods m5.large --json {flags}")).await.json()[0]["max_pods"], pods);
    }
}

#[tokio::test(start_paused = true)]
async fn names_an_old_trunk_that_sweep_must_keep_because_it_names_no_instance() {
    let stack = Stack::in_process();
    let trunk = stack.world().add_trunk("").id.clone();
    stack.world().eni(&trunk).tags.clear();
    let found = findings(&stack).await;
    assert_eq!(checks(&found), ["trunk-without-owner"]);
    assert_has(&found[0]["fix"], &format!("--network-interface-id {trunk}"));
}
