//! What observe mode stores, and `offramp status --observed`.

use super::*;

#[tokio::test]
async fn what_observe_mode_would_have_done_is_shown_only_when_asked_for_and_is_no_departure() {
    let (stack, cluster) = stack_with_cluster().await;
    let ((instance, node), (other, _)) = (cluster.add_node().await, cluster.add_node().await);
    cluster.add_pod("web", &node, json!({})).await;
    stack.world().add_balancer("shop", Kind::Alb, 300).with(&[&instance, &other]);
    // Another's hook keeps the instance there while it is looked at.
    stack.world().workers().hooks.insert("Terminate-LC-Hook".into(), offramp_tests::sim::Hook::SOUND);
    let event = stack.world().scale_in(&instance).pop().unwrap();
    stack.set("MODE", "observe").invoke("drain", event).await.unwrap();

    let status = async |flags: &str| stack.cli(&format!("status --stack offramp {flags}")).await;
    let observed = status("--observed --json --balancer SHOP --since 1h").await.json();
    assert_eq!(
        (each(&observed, "instance"), each(&observed, "trigger")),
        (vec![json!(instance)], vec![json!("hook")])
    );
    assert_has(status("--observed").await.out, &node);
    let detail = status(&format!("--observed {node}")).await.out;
    assert_has(&detail, "would leave shop, and wait 300 s");
    assert_has(&detail, "would evict: default/web");
    for flags in ["--balancer api", "--until 1h", &other] {
        assert_eq!(status(&format!("--observed --json {flags}")).await.json(), json!([]), "{flags}");
    }
    assert_one_error(&status("--observed --outcome clean").await, 2, "cannot be used with");

    let drains = status("--json").await;
    assert_eq!((drains.code, drains.json()), (0, json!([])));
    assert!(
        stack
            .offramp("operator")
            .store()
            .unwrap()
            .records()
            .scan(|_, stored| Some(stored))
            .await
            .unwrap()
            .is_empty()
    );
    assert!(stack.records(&instance).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_observation_that_cannot_be_stored_fails_the_run_and_holds_no_instance() {
    let stack = Stack::in_process();
    let node = stack.world().launch();
    stack.world().fail("PutItem", "observation", Fault::Denied);
    let event = stack.world().scale_in(&node).pop().unwrap();
    let error = stack.set("MODE", "observe").invoke("drain", event).await.unwrap_err();
    assert_has(error, "cannot store what was observed");
    assert!(!stack.world().is_held(&node));
}
