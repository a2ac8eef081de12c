//! `plan` and `drain` of a pool.

use super::*;

/// Nine of the ten targets of `web`, as words for the command.
async fn nine_of_ten() -> (Stack, Vec<String>, String) {
    let stack = Stack::of_binaries().await;
    let nodes = Vec::from_iter((0..10).map(|_| stack.world().launch()));
    stack.world().add_balancer("web", Kind::Alb, 0).with(&Vec::from_iter(nodes.iter().map(String::as_str)));
    let words = format!("{} {NO_CLUSTER} --last-target-wait-seconds 0", nodes[..9].join(" "));
    (stack, nodes, words)
}

fn healthy(stack: &Stack) -> usize {
    stack.world().balancer("web").targets.values().filter(|it| it.deregistered.is_none()).count()
}

#[tokio::test]
async fn with_no_pace_plan_and_drain_warn_that_most_of_a_load_balancer_would_leave() {
    let (stack, nodes, words) = nine_of_ten().await;
    let words = format!("{words} --keep-last=false");
    let warning = "9 of the 10 healthy targets of web would leave together";
    assert_eq!(
        stack
            .cli(&format!("plan {} {NO_CLUSTER} --keep-last=false", nodes[..5].join(" ")))
            .await
            .err
            .find("together"),
        None
    );
    assert_has(stack.cli(&format!("plan {words}")).await.err, warning);
    let asked = on_a_terminal(&stack, &format!("drain {words}"), "n\n").await.out;
    assert!(asked.find(warning).is_some_and(|at| Some(at) < asked.find("[y/N]")), "{asked}");
    let drained = stack.cli(&format!("drain {words}")).await;
    assert!(drained.code == 0 && drained.err.contains(warning) && healthy(&stack) == 1, "{drained:#?}");
}

#[tokio::test]
async fn plan_foretells_a_paced_drain_whose_terminal_counts_the_nodes_and_names_those_that_stay() {
    let (stack, nodes, words) = nine_of_ten().await;
    let paced = format!("{words} --max-unavailable 2 --keep-healthy 50%");
    let plan = stack.cli(&format!("plan {paced}")).await;
    assert!(plan.code == 1 && plan.out.contains("5 of 9 nodes would be drained"), "{plan:#?}");
    let turns = each(&stack.cli(&format!("plan {paced} --json")).await.json(), "turn");
    assert_eq!(turns.iter().position(|it| it["stays"].is_string()), Some(5));

    let drained = on_a_terminal(&stack, &format!("drain {paced} --yes"), "").await;
    assert_eq!((drained.code, healthy(&stack)), (1, 5), "{drained:#?}");
    for part in [
        "0 done, 2 under way, 7 waiting",
        "5 done, 0 under way, 4 waiting",
        &format!("{} was not touched", nodes[8]),
    ] {
        assert_has(&drained.out, part);
    }
    let again = stack.cli(&format!("drain {paced} --json")).await;
    let reasons = [vec!["finished"; 5], vec!["kept_last_target"; 4]].concat();
    assert_eq!((again.code, json!(each(&again.json(), "reason")), healthy(&stack)), (1, json!(reasons), 5));
    let undo = drained.out.split_once("To undo it: offramp ").unwrap().1.lines().next().unwrap();
    assert_eq!((stack.cli(undo).await.code, healthy(&stack)), (0, 10));
}

#[tokio::test]
async fn a_count_that_has_no_meaning_is_refused_by_its_flags_name_before_any_call() {
    let (stack, _, words) = nine_of_ten().await;
    for (command, flag) in
        [("plan", "--keep-healthy"), ("drain", "--keep-healthy"), ("drain", "--max-unavailable")]
    {
        for bad in ["0", "0%", "-1", "-5%", "101%", "half"] {
            let printed = stack.cli(&format!("{command} {words} {flag} {bad}")).await;
            assert_one_error(&printed, 2, "from 1% to 100%");
            assert_has(printed.err, flag);
        }
    }
    for (command, flag) in [
        ("status", "--limit"),
        ("max-pods m5.large", "--max-eni"),
        ("sweep", "--sweep-max-deletes"),
        ("sweep", "--api-share-percent"),
        ("doctor", "--timeout"),
    ] {
        let printed = stack.cli(&format!("{command} {NO_CLUSTER} {flag} -1")).await;
        assert_one_error(&printed, 2, flag);
        assert!(!printed.err.contains("unexpected argument"), "{printed:#?}");
    }
    assert_eq!(stack.world().calls.len(), 0);
}

#[tokio::test]
async fn an_instance_of_the_pool_that_has_gone_is_left_out_with_a_note() {
    let (stack, cluster) = stack_with_cluster().await;
    let old = || cluster.add_node_with(json!({"metadata": {"labels": {"pool": "old"}}}));
    let [live, terminated, forgotten] = [old().await.0, old().await.0, old().await.0];
    stack.world().set_state(&terminated, "terminated");
    stack.world().instance(&forgotten).shown_from = jiff::Timestamp::MAX;
    for command in ["plan", "drain", "restore"] {
        let printed = stack.cli(&format!("{command} -l pool=old {ALL} --json")).await;
        assert_eq!((printed.code, each(&printed.json(), "instance")), (0, vec![json!(live)]), "{printed:#?}");
        assert!(command == "restore" || printed.err.matches("left out").count() == 2, "{printed:#?}");
    }
    assert_eq!(stack.cli(&format!("drain {live} {terminated} {ALL}")).await.code, 0);
    stack.world().set_state(&live, "terminated");
    assert_has(stack.cli(&format!("restore -l pool=old {ALL}")).await.err, "which is terminated");
    assert_eq!(stack.cli(&format!("drain -l pool=old {ALL} --json")).await.json(), json!([]));
    // Named alone, or perhaps mistyped, it is a mistake.
    assert_one_error(&stack.cli(&format!("drain {terminated} {ALL}")).await, 1, "is terminated");
    assert_one_error(&stack.cli(&format!("drain {live} {forgotten} {ALL}")).await, 1, "EC2 has no instance");
}

#[tokio::test]
async fn plan_drain_and_doctor_say_that_an_ecs_instances_tasks_are_not_moved() {
    let (stack, nodes, _) = nine_of_ten().await;
    stack.world().instance(&nodes[0]).tags.insert("AmazonECSManaged".into(), String::new());
    stack.world().workers().tags.insert("AmazonECSManaged".into(), String::new());
    for command in [format!("plan {}", nodes[0]), format!("drain {}", nodes[0]), "doctor".into()] {
        let printed = stack.cli(&format!("{command} {NO_CLUSTER}")).await;
        assert_has(printed.out + &printed.err, "ECS's to move");
    }
    assert!(!stack.cli(&format!("plan {} {NO_CLUSTER}", nodes[1])).await.err.contains("ECS"));
}
