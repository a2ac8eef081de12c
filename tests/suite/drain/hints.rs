//! A hint orders the search, and never shortens it.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use offramp_tests::{kubernetes::paused::ApiServer, sim::Kind, sleep, stack::Stack};

use super::{drains_clean, two_nodes};

const LIKELY: usize = 20;
const OTHERS: usize = 600;

/// Every 31st of 620 groups holds the instances, and the last holds the first of them too. Gives the 20.
fn add_groups(stack: &Stack, instances: &[&str], staying: &str) -> Vec<String> {
    let (mut world, mut likely) = (stack.world(), Vec::new());
    for index in 0..LIKELY + OTHERS {
        let group = world.add_balancer(&format!("group-{index:03}"), Kind::Alb, 5).with(&[staying]);
        if index % 31 == 15 {
            likely.push(group.with(instances).name.clone());
        }
    }
    world.balancer("group-619").with(&instances[..1]);
    likely
}

/// Drains the instance, and gives how many other groups had been read when it left the last of `likely`.
async fn others_read_first(stack: &Stack, instance: &str, likely: Vec<String>) -> usize {
    let read = Arc::new(Mutex::new(BTreeSet::new()));
    let (seen, id) = (read.clone(), instance.to_owned());
    stack.world().intercept(move |world, request| {
        let name = request.get("TargetGroupArn").filter(|_| request.operation == "DescribeTargetHealth")?;
        let name = name.split('/').nth(1)?.to_owned();
        if !likely.contains(&name) && likely.iter().any(|it| world.balancer(it).removals(&id) == 0) {
            seen.lock().unwrap().insert(name);
        }
        None
    });
    drains_clean(stack, instance).await;
    assert_eq!(stack.world().balancer("group-619").removals(instance), 1);
    read.lock().unwrap().len()
}

#[tokio::test(start_paused = true)]
async fn the_groups_that_an_earlier_drain_found_are_left_first() {
    let (stack, node, other) = two_nodes();
    let earlier = stack.world().launch();
    let likely = add_groups(&stack, &[&node, &earlier], &other);
    drains_clean(&stack, &earlier).await;
    sleep(600.0).await;
    // A new setting makes the next invocation a cold start.
    stack.set("MAX_DRAIN_SECONDS", 1800);
    let read = others_read_first(&stack, &node, likely).await;
    assert!(read < OTHERS / 4, "{read} other groups were read first");
}

#[tokio::test(start_paused = true)]
async fn the_groups_that_are_tagged_for_the_cluster_or_bound_are_left_first() {
    let (stack, node, other) = two_nodes();
    let cluster = ApiServer::serve(&stack);
    let likely = add_groups(&stack, &[&node], &other);
    for name in &likely[..10] {
        stack.world().balancer(name).tagged();
    }
    for name in &likely[10..] {
        let arn = stack.world().balancer(name).arn();
        cluster.state().bind(&arn);
    }
    let read = others_read_first(&stack, &node, likely).await;
    assert!(read < OTHERS / 4, "{read} other groups were read first");
}

#[tokio::test(start_paused = true)]
async fn hints_that_are_all_wrong_hide_no_group() {
    let (stack, node, other) = two_nodes();
    let earlier = stack.world().launch();
    let cluster = ApiServer::serve(&stack);
    for name in ["stale", "deleted"] {
        stack.world().add_balancer(name, Kind::Alb, 5).tagged().with(&[&earlier, &other]);
    }
    drains_clean(&stack, &earlier).await;
    let deleted = stack.world().balancers.remove("deleted").unwrap();
    cluster.state().bind(&deleted.arn());
    stack.world().add_balancer("unhinted", Kind::Nlb, 5).with(&[&node, &other]);
    drains_clean(&stack, &node).await;
}
