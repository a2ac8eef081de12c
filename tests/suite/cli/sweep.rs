//! `sweep` and `subnets`.

use super::*;

#[tokio::test]
async fn sweep_previews_then_waits_through_the_grace_and_prints_outside_text_as_text() {
    let stack = Stack::of_binaries().await;
    let [first, _, _] = [(); 3].map(|()| stack.world().leak());
    stack.world().add_eni("\u{9b}2J\nfake row\u{202e}");
    let sweep =
        async |flags: &str| stack.cli(&format!("sweep --vpc {VPC} --sweep-grace-seconds 1 {flags}")).await;

    let preview = sweep("").await;
    assert!(
        preview.code == 1
            && preview.out.contains(r"\u{9b}2J\nfake row\u{202e}")
            && !preview.out.contains('\u{1b}'),
        "{preview:?}"
    );
    assert_eq!(stack.world().writes(), [""; 0]);
    assert_eq!(
        sweep(&format!("{first} --apply --wait --json")).await.json()["effects"],
        json!({"deleted": 1})
    );
    let applied = sweep("--apply --wait --sweep-max-deletes 1").await;
    assert!(applied.code == 0 && applied.out.contains("Freed 2 addresses"), "{applied:?}");
    assert_eq!(sweep("").await.code, 0);
}

#[tokio::test]
async fn sweep_waits_for_an_owner_that_is_shutting_down_and_lists_what_else_blocks_a_teardown() {
    let stack = Stack::of_binaries().await;
    let node = stack.world().launch();
    stack.world().add_cni_eni(&node);
    stack.world().add_cni_eni(&node).attached = Some((node.clone(), 1));
    let theirs = stack.world().add_eni("database standby").id.clone();
    stack.world().set_state(&node, "shutting-down");
    let mut listings = 0;
    stack.world().intercept(move |world, request| {
        listings += usize::from(request.operation == "DescribeNetworkInterfaces");
        (listings == 3 && world.instance(&node).state != "terminated")
            .then(|| world.set_state(&node, "terminated"));
        None
    });
    let printed =
        stack.cli(&format!("sweep --vpc {VPC} --sweep-grace-seconds 0 --apply --wait --json")).await;
    assert_eq!((printed.code, stack.world().deleted_enis.len()), (0, 2), "{printed:#?}");
    assert_eq!(
        Vec::from_iter(printed.json()["blockers"].as_array().unwrap().iter().map(|it| it["eni"].clone())),
        [theirs]
    );
}

#[tokio::test]
async fn subnets_say_whether_todays_pods_would_fit_prefix_delegation() {
    let (stack, cluster) = stack_with_cluster().await;
    stack.world().subnets.clear();
    stack.world().add_subnet("10.0.0.0/26", "us-east-1a");
    let (_, node) = cluster.add_node().await;
    cluster.add_pod("web", &node, json!({})).await;
    cluster.add_pod("proxy", &node, json!({"hostNetwork": true})).await;
    let fit = async || stack.cli(&format!("subnets {ALL} --json")).await.json()[0]["zone_fit"].clone();
    assert_eq!(
        fit().await,
        json!({"zone": "us-east-1a", "pods": 1, "prefixes_needed": 2, "prefixes_free": 2, "fits": true})
    );
    stack.world().add_eni_at("", &["10.0.0.20"]);
    assert_eq!(fit().await["fits"], false);
    assert_has(stack.cli(&format!("subnets {ALL}")).await.out, "rx.r");
}
