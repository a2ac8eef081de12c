use offramp_model::{ec2::MARK_TAG, seconds};
use offramp_tests::{sample::INSTANCE_TAG, sim::Fault, sleep, stack::Stack};
use serde_json::{Value, json};

use crate::assert_has;

async fn sweep(stack: &Stack) -> Value {
    stack.invoke("sweep", json!("anything")).await.unwrap()
}

/// Two runs, a grace apart. Gives the second's response.
async fn sweep_through_the_grace(stack: &Stack) -> Value {
    sweep(stack).await;
    sleep(600.0).await;
    sweep(stack).await
}

fn is_marked(stack: &Stack, eni: &str) -> bool {
    stack.world().eni(eni).tags.contains_key(MARK_TAG)
}

fn deleted(stack: &Stack) -> Vec<String> {
    sorted(stack.world().deleted_enis.iter().map(|eni| eni.id.clone()))
}

fn sorted(ids: impl IntoIterator<Item = String>) -> Vec<String> {
    std::collections::BTreeSet::from_iter(ids).into_iter().collect()
}

#[tokio::test(start_paused = true)]
async fn marks_a_dead_owners_enis_whatever_their_tags_and_deletes_them_after_the_grace() {
    let stack = Stack::in_process();
    let terminated = stack.world().launch();
    stack.world().set_state(&terminated, "terminated");
    let tagged = stack.world().add_cni_eni(&terminated).id.clone();
    let [old, bare] = [(); 2].map(|()| stack.world().leak());
    stack.world().eni(&old).tags = [("node.k8s.amazonaws.com/createdAt".into(), "2020".into())].into();
    stack.world().eni(&bare).tags.clear();
    stack.world().eni(&bare).prefixes.push("10.0.9.0/28".parse().unwrap());
    stack.world().empty_pages = true;

    assert_eq!(sweep(&stack).await["addresses_held"], 19);
    sleep(590.0).await;
    assert_eq!(sweep(&stack).await["verdicts"], json!({"wait": 3}));
    sleep(10.0).await;
    let response = sweep(&stack).await;
    assert_eq!((&response["addresses_freed"], &response["addresses_held"]), (&json!(19), &json!(0)));
    assert_eq!(deleted(&stack), sorted([tagged, old, bare]));
}

#[tokio::test(start_paused = true)]
async fn a_grace_of_zero_still_takes_two_runs_and_a_bad_mark_is_written_anew() {
    let stack = Stack::in_process();
    stack.set("SWEEP_GRACE_SECONDS", 0);
    for mark in [None, Some("yesterday"), Some(""), Some("9999-01-01T00:00:00Z")] {
        let eni = stack.world().leak();
        mark.into_iter().for_each(|mark| _ = stack.world().eni(&eni).tag(MARK_TAG, mark));
    }
    assert_eq!(sweep(&stack).await["effects"], json!({"marked": 4}));
    assert_eq!(sweep(&stack).await["effects"], json!({"deleted": 4}));
}

#[tokio::test(start_paused = true)]
async fn keeps_the_enis_of_an_owner_that_is_running_stopped_dying_hidden_or_too_new() {
    let stack = Stack::in_process();
    let owners = [(); 5].map(|()| stack.world().launch());
    owners.iter().for_each(|owner| _ = stack.world().add_cni_eni(owner));
    stack.world().set_state(&owners[1], "stopped");
    stack.world().set_state(&owners[2], "shutting-down");
    stack.world().instance(&owners[3]).managed = true;
    stack.world().primary_eni(&owners[3]).operator_managed = true;
    stack.world().instance(&owners[4]).shown_from = jiff::Timestamp::MAX;
    assert_eq!(sweep_through_the_grace(&stack).await["verdicts"], json!({"keep": 5}));
    assert_eq!(stack.world().writes(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn never_touches_what_is_not_the_cnis_or_is_vetoed() {
    let stack = Stack::in_process();
    stack.set("SWEEP_KINDS", "cni,trunk,branch,primary");
    {
        let mut world = stack.world();
        let (dead, other) = (world.forgotten_instance(), world.forgotten_instance());
        for description in [
            "standby",
            "AWS Lambda VPC ENI-x",
            "Amazon MSK network interface",
            "Amazon EKS prod",
            &format!("aws-K8S-{dead} copy"),
        ] {
            world.add_eni(description).tag(INSTANCE_TAG, &dead);
        }
        world.add_eni("");
        world.add_cni_eni(&dead).account = "444455556666".into();
        world.add_cni_eni(&dead).requester_managed = true;
        world.add_cni_eni(&dead).operator_managed = true;
        world.add_cni_eni(&dead).kind = "efa";
        world.add_cni_eni(&dead).tag(INSTANCE_TAG, &other);
        world.add_cni_eni(&dead).tag(INSTANCE_TAG, "*");
        let second = world.next_address();
        let eni = world.add_cni_eni(&dead);
        (eni.elastic_ip, _) = (true, eni.addresses.push(second));
        for tag in ["node.k8s.amazonaws.com/no_manage", "offramp/keep", "aws:cloudformation:stack-id"] {
            world.add_cni_eni(&dead).tag(tag, "").tag(MARK_TAG, "2020-01-01T00:00:00Z");
        }
        world.add_cni_eni(&dead).vpc = "vpc-0000ffff".into();
    }
    assert_eq!(sweep_through_the_grace(&stack).await["verdicts"], json!({"keep": 16}));
    assert_eq!(stack.world().writes(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn an_eni_that_is_attached_again_loses_its_mark_and_starts_a_new_grace() {
    let stack = Stack::in_process();
    let (eni, node) = {
        let mut world = stack.world();
        (world.leak(), world.launch())
    };
    sweep(&stack).await;
    stack.world().eni(&eni).attached = Some((node, 1));
    sleep(700.0).await;
    sweep(&stack).await;
    assert_eq!(Vec::from_iter(stack.world().eni(&eni).tags.keys().cloned()), [INSTANCE_TAG]);
    stack.world().eni(&eni).attached = None;
    sweep(&stack).await;
    assert_eq!(sweep(&stack).await["verdicts"], json!({"wait": 1}));
}

#[tokio::test(start_paused = true)]
async fn two_stacks_with_different_kinds_leave_each_others_marks() {
    let stack = Stack::in_process();
    let dead = stack.world().forgotten_instance();
    let (cni, trunk) = {
        let mut world = stack.world();
        (world.leak(), world.add_trunk(&dead).id.clone())
    };
    for kinds in ["cni", "trunk", "cni", "trunk"] {
        sweep(stack.set("SWEEP_KINDS", kinds)).await;
    }
    assert!(is_marked(&stack, &cni) && is_marked(&stack, &trunk));
    assert_eq!(stack.world().writes(), ["ec2:CreateTags"; 2]);
}

#[tokio::test(start_paused = true)]
async fn keeps_a_live_owner_in_the_last_batch_and_a_whole_batch_whose_lookup_fails() {
    let stack = Stack::in_process();
    stack.set("SWEEP_GRACE_SECONDS", 0).set("SWEEP_MAX_DELETES", 1000);
    let owners = Vec::from_iter((0..450).map(|_| stack.world().launch()));
    let enis = Vec::from_iter(owners.iter().map(|owner| stack.world().add_cni_eni(owner).id.clone()));
    owners[..449].iter().for_each(|owner| stack.world().set_state(owner, "terminated"));
    stack.world().fail("DescribeInstances", &owners[200], Fault::ServerError);
    for _ in 0..2 {
        assert_has(stack.invoke("sweep", json!({})).await.unwrap_err(), "cannot look up instances");
    }
    assert_eq!(deleted(&stack), sorted([&enis[..200], &enis[400..449]].concat()));
}

#[tokio::test(start_paused = true)]
async fn skips_an_eni_that_is_attached_or_deleted_after_the_listing_and_goes_on() {
    for operation in ["DescribeInstances", "DeleteNetworkInterface"] {
        let stack = Stack::in_process();
        let [attached, taken, denied, orphan] = [(); 4].map(|()| stack.world().leak());
        let node = stack.world().launch();
        sweep(stack.set("SWEEP_GRACE_SECONDS", 0)).await;
        stack.world().intercept(move |world, request| {
            if request.operation == operation {
                world.eni(&attached).attached = Some((node.clone(), 1));
                world.enis.retain(|id, _| *id != taken && *id != denied);
            }
            (request.get("NetworkInterfaceId") == Some(&denied)).then_some(Fault::Denied)
        });
        assert_eq!(sweep(&stack).await["effects"], json!({"deleted": 1, "skipped": 3}));
        assert_eq!(deleted(&stack), [orphan]);
        assert_eq!(
            stack.world().count("DeleteNetworkInterface"),
            if operation == "DescribeInstances" { 1 } else { 4 }
        );
    }
}

#[tokio::test(start_paused = true)]
async fn deletes_a_branch_only_when_its_trunk_and_instance_are_dead() {
    let stack = Stack::in_process();
    let doomed = {
        let mut world = stack.world();
        let (live, dead) = (world.launch(), world.forgotten_instance());
        let [attached, waiting, orphan, kept] =
            [&live, &live, &dead, &dead].map(|owner| world.add_trunk(owner).id.clone());
        world.eni(&attached).attached = Some((live.clone(), 1));
        world.eni(&kept).tag("offramp/keep", "");
        [&attached, &waiting, &kept, "junk"].into_iter().for_each(|trunk| _ = world.add_branch(trunk));
        world.add_branch("eni-0000dead").in_use = true;
        world.add_branch("eni-0000dead").tag(INSTANCE_TAG, &live);
        world.add_trunk(&dead).tags.clear();
        [world.add_branch("eni-0000dead").id.clone(), world.add_branch(&orphan).id.clone(), orphan]
    };
    sweep_through_the_grace(&stack).await;
    assert_eq!(deleted(&stack), sorted(doomed));
}

#[tokio::test(start_paused = true)]
async fn enis_that_refuse_deletion_or_their_mark_are_reported_and_starve_no_other() {
    let stack = Stack::in_process();
    stack.set("SWEEP_MAX_DELETES", 4);
    let enis = Vec::from_iter((0..34).map(|_| stack.world().leak()));
    enis[..30].iter().for_each(|eni| {
        stack.world().fail("DeleteNetworkInterface", eni, Fault::Refused("InvalidNetworkInterface.InUse"))
    });
    (0..49).for_each(|index| _ = stack.world().eni(&enis[30]).tag(&format!("tag-{index}"), ""));
    assert_eq!(sweep_through_the_grace(&stack).await["effects"], json!({"deleted": 3, "refused": 31}));
    assert_eq!(deleted(&stack), sorted(enis[31..].to_vec()));
}

#[tokio::test(start_paused = true)]
async fn a_denied_deletion_fails_the_run_after_the_rest_is_done() {
    let stack = Stack::in_process();
    let [denied, orphan] = [(); 2].map(|()| stack.world().leak());
    stack.world().fail("DeleteNetworkInterface", &denied, Fault::Denied);
    sweep(stack.set("SWEEP_GRACE_SECONDS", 0)).await;
    assert_has(
        stack.invoke("sweep", json!({})).await.unwrap_err(),
        "the role needs ec2:DeleteNetworkInterface",
    );
    assert_eq!(deleted(&stack), [orphan]);
}

#[tokio::test(start_paused = true)]
async fn a_vpc_that_does_not_exist_is_an_error() {
    let stack = Stack::in_process();
    assert_has(
        stack.set("VPC_ID", "vpc-0000ffff").invoke("sweep", json!({})).await.unwrap_err(),
        "vpc-0000ffff does not exist",
    );
}

#[tokio::test(start_paused = true)]
async fn stops_cleanly_before_its_deadline_or_at_its_limit_and_the_next_run_goes_on() {
    let stack = Stack::in_process();
    (0..400).for_each(|_| drop(stack.world().leak()));
    stack.set("SWEEP_MAX_DELETES", 30);
    assert_eq!(sweep_through_the_grace(&stack).await["effects"], json!({"deleted": 30, "deferred": 370}));
    stack.set("SWEEP_MAX_DELETES", 1000).set_timeout(100);
    assert!(sweep(&stack).await["effects"]["deferred"].as_u64() > Some(50));
    sweep(&stack).await;
    let world = stack.world();
    assert_eq!((world.enis.len(), world.calls.iter().filter(|call| call.error.is_some()).count()), (0, 0));
}

#[tokio::test]
async fn observing_logs_the_same_verdicts_and_evidence_and_writes_nothing() {
    let stack = Stack::of_binaries().await;
    let (live, primary) = {
        let mut world = stack.world();
        let (live, dead, long_ago) =
            (world.launch(), world.launch(), (world.now - seconds(9000)).to_string());
        world.leak_among_look_alikes(&live);
        world.add_cni_eni(&live).tag(MARK_TAG, &long_ago);
        world.add_trunk(&dead).tag(MARK_TAG, &long_ago);
        let primary = world.primary_eni(&dead).tag(INSTANCE_TAG, &dead);
        primary.delete_on_termination = false;
        let primary = primary.id.clone();
        world.set_state(&dead, "terminated");
        (live, primary)
    };
    let observed = sweep(stack.set("MODE", "observe")).await;
    assert_eq!(stack.world().writes(), [""; 0]);
    assert_eq!(observed["verdicts"], json!({"keep": 6, "unmark": 1, "mark": 3, "delete": 1}));
    assert_eq!(sweep(stack.set("MODE", "act")).await["verdicts"], observed["verdicts"]);

    let judged = Vec::from_iter(
        stack.logged("judged").iter().map(|line| json!([line["eni"], line["verdict"], line["reason"]])),
    );
    assert_eq!(judged[..11], judged[11..]);
    let [would, did] = ["would delete", "deleting"].map(|message| stack.logged(message).remove(0));
    assert_eq!((&would["evidence"], &would["was"]), (&did["evidence"], &did["was"]));
    assert_has(&did["evidence"], "is terminated");
    assert_has(&did["was"], "aws-k8s-trunk-eni");
    assert!(!did["evidence"].to_string().contains(&live));

    // A leaked primary ENI is always reported with its cause, and deleted only on request.
    assert_has(judged.iter().find(|line| line[0] == primary), "DeleteOnTermination=false");
    stack.set("SWEEP_KINDS", "primary").set("SWEEP_GRACE_SECONDS", 0);
    sweep(&stack).await;
    sweep(&stack).await;
    assert!(deleted(&stack).contains(&primary));
}

#[tokio::test(start_paused = true)]
async fn a_deletion_that_aws_fails_or_throttles_fails_the_run() {
    for fault in [Fault::ServerError, Fault::Throttled] {
        let stack = Stack::in_process();
        let eni = stack.world().leak();
        stack.world().fail("DeleteNetworkInterface", "", fault);
        sweep(stack.set("SWEEP_GRACE_SECONDS", 0)).await;
        assert_has(stack.invoke("sweep", json!({})).await.unwrap_err(), &format!("cannot delete {eni}"));
    }
}
