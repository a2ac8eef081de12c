//! Sweep, reap and audit say what they leave behind, and delete nothing that they were not asked to.

use offramp_tests::{
    sample::INSTANCE_TAG,
    sim::{Fault, VPC},
    stack::{Printed, Stack, scheduled},
};
use serde_json::json;

use super::{assert_says, metric};
use crate::{assert_has, stack_with_cluster};

async fn sweep(stack: &Stack, flags: &str) -> Printed {
    stack.cli(&format!("sweep --vpc {VPC} --sweep-grace-seconds 0 {flags}")).await
}

#[tokio::test]
async fn ciliums_leaks_are_deleted() {
    let stack = Stack::of_binaries().await;
    let dead = stack.world().forgotten_instance();
    stack.world().add_cilium_eni(&dead, false);
    assert_says(&sweep(&stack, "--apply --wait").await, 0, &["Freed 1 addresses"]);
}

#[tokio::test]
async fn a_leaked_eni_that_sweep_will_not_delete_alarms_and_fails_the_command_until_it_is_tagged_to_be_kept()
{
    let stack = Stack::of_binaries().await;
    let dead = stack.world().forgotten_instance();
    let primary = stack.world().add_eni("").tag(INSTANCE_TAG, &dead).id.clone();
    let with_an_elastic_ip = stack.world().leak();
    stack.world().eni(&with_an_elastic_ip).elastic_ip = true;
    stack.world().leak();
    assert_eq!(metric(&stack, "sweep", "LeakedEnisKept").await, Some(2.0));
    for flags in ["--apply", "--apply --wait"] {
        assert_says(&sweep(&stack, flags).await, 1, &["will not delete 2 leaked ENIs", "offramp/keep"]);
    }
    for eni in [&primary, &with_an_elastic_ip] {
        stack.world().eni(eni).tag("offramp/keep", "");
    }
    assert_eq!(metric(&stack, "sweep", "LeakedEnisKept").await, Some(0.0));
    assert_says(&sweep(&stack, "--apply").await, 0, &[]);

    stack.world().fail("DescribeInstances", "", Fault::Denied);
    assert_eq!(metric(&stack, "sweep", "LeakedEnisKept").await, None);
}

#[tokio::test]
async fn a_hooked_plain_group_that_leaks_its_primary_enis_is_named_by_audit_and_counted_by_sweep() {
    let stack = Stack::of_binaries().await;
    let [ours, theirs] = [(); 2].map(|()| stack.world().launch());
    stack.world().add_group("theirs").hooks.clear();
    stack.world().instance(&theirs).group = Some(("theirs".into(), "InService"));
    stack.world().instance(&theirs).tags.insert("aws:autoscaling:groupName".into(), "theirs".into());
    for instance in [&ours, &theirs] {
        stack.world().primary_eni(instance).delete_on_termination = false;
    }
    for _ in 0..40 {
        stack.world().add_eni("");
    }
    let audit = stack.cli(&format!("audit --vpc {VPC}")).await;
    assert_says(&audit, 1, &[&format!("problem[primary-eni-will-leak] {ours}"), "40 unattached ENIs"]);
    assert!(!audit.out.contains(&theirs), "{audit:#?}");
    assert_eq!(metric(&stack, "audit", "Findings").await, Some(1.0));

    let preview = sweep(&stack, "").await;
    assert_says(&preview, 0, &["40 unattached ENIs of no known owner hold 40 addresses"]);
    assert!(!preview.out.contains(" 0 addresses"), "{preview:#?}");
    assert_eq!(metric(&stack, "sweep", "AddressesUnowned").await, Some(40.0));
}

#[tokio::test]
async fn a_security_group_that_a_load_balancer_controller_left_blocks_a_teardown() {
    let stack = Stack::of_binaries().await;
    let (controllers, in_trees) = {
        let mut world = stack.world();
        world.add_security_group("default");
        let controllers = world.add_security_group("k8s-traffic-prod-1a2b3c");
        controllers.tags.insert("elbv2.k8s.aws/cluster".into(), "prod".into());
        (controllers.id.clone(), world.add_security_group("k8s-elb-a1b2c3").id.clone())
    };
    assert_says(&sweep(&stack, "--apply --wait").await, 0, &[&controllers, &in_trees]);
    let blockers = sweep(&stack, "--apply --wait --json").await.json()["blockers"].take();
    let mut named =
        Vec::from_iter(blockers.as_array().unwrap().iter().map(|it| it["security_group"].to_string()));
    named.sort();
    let mut expected = [controllers, in_trees].map(|id| json!(id).to_string());
    expected.sort();
    assert_eq!(named, expected);

    stack.world().fail("DescribeSecurityGroups", "", Fault::Denied);
    assert_says(&sweep(&stack, "--apply --wait").await, 0, &["not checked", "ec2:DescribeSecurityGroups"]);
}

#[tokio::test]
async fn audit_notes_a_node_that_gains_nothing_from_prefix_delegation() {
    let (stack, cluster) = stack_with_cluster().await;
    let (_, node) = cluster.add_node().await;
    cluster.set_cni(&[("ENABLE_PREFIX_DELEGATION", "true")]).await;
    let audit = async || stack.cli(&format!("audit --vpc {VPC} --cluster prod")).await;
    assert_says(&audit().await, 0, &["note[prefixes-unused] m5.large", "29", "maxPods: 110"]);
    let raised = json!({"status": {"allocatable": {"pods": "110"}}});
    cluster.send("PATCH", &format!("/api/v1/nodes/{node}/status"), raised).await;
    assert_eq!(audit().await.out, "No problem found.\n");
}

#[tokio::test]
async fn reap_spares_a_node_that_a_new_instance_has_adopted_in_an_ipv6_cluster() {
    const ADDRESS: &str = "2001:db8::17";
    let (stack, cluster) = stack_with_cluster().await;
    let addresses = json!([{"type": "InternalIP", "address": ADDRESS}]);
    let node = json!({"metadata": {"name": "node.corp.example"}, "status": {"addresses": addresses}});
    let (dead, node) = cluster.add_node_with(node).await;
    stack.world().set_state(&dead, "terminated");
    let successor = stack.world().launch();
    stack.world().instance(&successor).ipv6_address = Some(ADDRESS.into());
    assert_eq!(stack.invoke("reap", scheduled()).await.unwrap()["nodes_deleted"], json!([]));
    stack.world().instance(&successor).ipv6_address = None;
    assert_eq!(stack.invoke("reap", scheduled()).await.unwrap()["nodes_deleted"], json!([node]));
}

#[tokio::test(start_paused = true)]
async fn a_mistyped_call_for_the_doctor_is_refused_and_is_no_order_to_run() {
    let stack = Stack::in_process();
    stack.world().leak();
    for function in ["sweep", "audit"] {
        for payload in [
            json!({"action": "doctor."}),
            json!({"action": "check"}),
            json!({"acton": "Doctor"}),
            json!({"doctor": true}),
            json!("doctor"),
        ] {
            assert_has(stack.invoke(function, payload).await.unwrap_err(), "doctor");
        }
    }
    assert_eq!(stack.world().calls.len(), 0);
    assert_eq!(
        stack.invoke("sweep", json!({"key1": "value1"})).await.unwrap()["effects"],
        json!({"marked": 1})
    );
}
