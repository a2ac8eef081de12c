//! When a Node gets the label that has a controller deregister it from everything.

use offramp_tests::{
    kubernetes::paused::ApiServer,
    load::Load,
    sim::{Fault, Kind},
    sleep,
    stack::Stack,
    until,
};

use super::{drains_clean, two_nodes};
use crate::assert_within;

/// Two Nodes that will leave 300 groups, and one more group as `prepare` makes it.
fn two_in_many_groups(prepare: impl FnOnce(&Stack, &str, &str)) -> (Stack, ApiServer, [String; 2]) {
    let run = Load::new(2, 300, 0.0).set_up();
    let (stack, leaving): (_, [String; 2]) = (run.stack, run.nodes.try_into().unwrap());
    prepare(&stack, &leaving[0], &leaving[1]);
    stack.world().balancers.values_mut().for_each(|group| _ = group.tagged());
    let nodes = ApiServer::serve(&stack);
    stack.route_events("drain");
    stack.run_schedule(30.0);
    (stack, nodes, leaving)
}

/// Lets `first` leave, and `second` once every group has been read for it.
async fn one_after_the_other(stack: &Stack, [first, second]: &[String; 2]) {
    stack.world().scale_in(first);
    sleep(70.0).await;
    stack.world().scale_in(second);
}

#[tokio::test(start_paused = true)]
async fn a_late_arrival_is_labelled_on_the_reads_made_for_another() {
    let (stack, nodes, leaving) = two_in_many_groups(|_, _, _| {});
    let reads_until_labelled = async |instance: &String| {
        let before = stack.world().count("DescribeTargetHealth");
        stack.world().scale_in(instance);
        until("it is labelled", async || nodes.excluded().contains(instance)).await;
        stack.world().count("DescribeTargetHealth") - before
    };
    assert!(reads_until_labelled(&leaving[0]).await >= 300, "the first has no such reads");
    sleep(10.0).await;
    assert!(reads_until_labelled(&leaving[1]).await < 30);
}

#[tokio::test(start_paused = true)]
async fn an_earlier_read_does_not_vouch_for_the_instance_that_was_its_last_healthy_one() {
    let (stack, nodes, leaving) = two_in_many_groups(|stack, first, second| {
        stack
            .world()
            .add_balancer("pair", Kind::Alb, 30)
            .tagged()
            .with(&[first, second])
            .register(second, 81);
    });
    one_after_the_other(&stack, &leaving).await;
    sleep(200.0).await;
    assert_eq!(nodes.state().node(&leaving[1])["spec"]["unschedulable"], true, "its drain has begun");
    assert_eq!(nodes.excluded(), leaving[..1]);
}

#[tokio::test(start_paused = true)]
async fn an_old_read_vouches_for_nothing() {
    let (stack, first, second) = two_nodes();
    let [third, fourth] = [(); 2].map(|()| stack.world().launch());
    stack.world().add_balancer("web", Kind::Alb, 300).tagged().with(&[&first, &second, &third, &fourth]);
    let nodes = ApiServer::serve(&stack);
    stack.world().scale_in(&first);
    sleep(60.0).await;
    for sick in [third, fourth] {
        stack.world().balancer("web").of(&sick).for_each(|target| target.healthy = false);
    }
    stack
        .world()
        .intercept(|_, request| (request.operation == "DescribeTargetHealth").then_some(Fault::Hang));
    stack.world().scale_in(&second);
    sleep(20.0).await;
    assert_eq!(nodes.state().node(&second)["spec"]["unschedulable"], true, "its drain has begun");
    assert_eq!(nodes.excluded(), [first]);
}

#[tokio::test(start_paused = true)]
async fn an_nlb_group_is_read_again_and_ahead_of_the_rest_before_the_label() {
    let (stack, nodes, leaving) = two_in_many_groups(|stack, first, second| {
        let others = [(); 2].map(|()| stack.world().launch());
        stack
            .world()
            .add_balancer("mqtt", Kind::Nlb, 0)
            .tagged()
            .with(&[first, second, &others[0], &others[1]]);
    });
    one_after_the_other(&stack, &leaving).await;
    let mut waited = 0.0;
    while nodes.excluded().len() < 2 {
        sleep(0.01).await;
        waited += 0.01;
    }
    let now = stack.world().now;
    stack.world().balancer("mqtt").deregister(&leaving[1], now);
    assert_within(waited, 0.0..10.0);
    let (_, record) = stack.departed(&leaving[1]).await;
    assert!(record.balancers.keys().any(|id| id.name() == "mqtt"), "the target vanished unseen");
}

#[tokio::test(start_paused = true)]
async fn an_nlb_group_that_could_not_be_read_before_the_label_still_gets_its_settle_time() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("mqtt", Kind::Nlb, 0).tagged().with(&[&node, &other]);
    ApiServer::serve(&stack).start_controller();
    let mended = stack.world().now + offramp_model::seconds(90);
    stack.world().intercept(move |world, request| {
        (request.operation == "DescribeTargetHealth" && world.now < mended).then_some(Fault::ServerError)
    });
    let (release, record) = drains_clean(&stack, &node).await;
    assert!(record.balancers.is_empty(), "the controller was first");
    assert_within(release.seconds, 210.0..250.0);
}
