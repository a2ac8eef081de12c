//! Up to five departures of every kind over random pools, through the function and two commands, with crashes and restores.

use proptest::{
    prelude::Rng,
    test_runner::{RngAlgorithm, TestRng},
};

use super::*;

const NODES: [&str; 12] = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"];
const LEAVERS: usize = 5;
const APPS: [&str; 2] = ["web", "shop"];
/// No wait of the queue's runs out in this time, so none may go below a floor.
const PATIENCE: u32 = 3000;

struct Dice(TestRng);

impl Dice {
    fn below(&mut self, end: usize) -> usize {
        self.0.next_u32() as usize % end
    }
}

/// Each app has two to four tied pods on the nodes that may leave, and perhaps a budget.
fn pools(dice: &mut Dice) -> World {
    let mut world = World::new(&NODES).set(|it| {
        (it.max_drain, it.last_target_wait) = (seconds(PATIENCE), seconds(PATIENCE));
    });
    world.cluster.denies_spending = dice.below(4) == 0;
    for app in APPS {
        world = world.service(app, [5, 20][dice.below(2)]);
        let (first, replicas) = (dice.below(LEAVERS), 2 + dice.below(3));
        for replica in 0..replicas {
            world = world.pod(app, NODES[(first + replica) % LEAVERS]);
        }
        if dice.below(3) > 0 {
            world = world.budget(app, replicas as u32 - 1);
        }
    }
    // So that no replacement lands on a node that is about to leave, which would be nobody's turn.
    for node in &NODES[..LEAVERS] {
        world.taint(node, "full").cluster.add_pod("db", node, crate::cases::at(0));
    }
    world
}

/// The app's pods that run, are Ready, and whose node is in its load balancer.
fn in_service(world: &World, app: &str) -> u32 {
    let serves = |pod: &&Pod| {
        pod.is_serving() && pod.labels["app"] == app && world.groups[app].has(pod.node.as_ref().unwrap())
    };
    world.cluster.pods.iter().filter(serves).count() as u32
}

fn wait_above_every_floor(world: &mut World, length: usize, story: &[String]) {
    for _ in 0..length {
        world.wait(1);
        for app in APPS {
            let floor = world.cluster.budgets.get(app).copied().unwrap_or(1);
            assert!(
                in_service(world, app) >= floor,
                "{app} is below {floor} at {}: {story:?}",
                world.second()
            );
        }
    }
}

fn play(seed: u32) {
    let mut dice = Dice(TestRng::from_seed(
        RngAlgorithm::XorShift,
        &u128::from(seed + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835).to_le_bytes(),
    ));
    let mut world = pools(&mut dice);

    let mut story = vec![format!(
        "seed {seed}, budgets {:?}, denied: {}",
        world.cluster.budgets, world.cluster.denies_spending
    )];
    let leavers = &NODES[..1 + dice.below(LEAVERS)];
    for node in leavers {
        let way = ["hook", "by hand", "kubectl", "karpenter"][dice.below(4)];
        match way {
            "by hand" if world.commands.len() < 2 => world.drain_by_hand(node, false),
            "kubectl" => world.kubectl_drain(node),
            "karpenter" => world.delete_node(node),
            _ => world.scale_in(node),
        };
        story.push(format!("{way} {node} at {}", world.second()));
        wait_above_every_floor(&mut world, [0, 1, 4, 15][dice.below(4)], &story);
        // A hold that is new would lapse in a crash, as it must.
        if dice.below(5) == 0 {
            wait_above_every_floor(&mut world, 2, &story);
            story.push(format!("crash at {}", world.crash().second()));
        }
    }
    let restored =
        leavers.iter().find(|node| world.is_by_hand(&world.instance(node))).filter(|_| dice.below(2) == 0);
    if let Some(node) = restored {
        wait_above_every_floor(&mut world, 2, &story);
        story.push(format!("restore {node} at {}", world.second()));
        world.restore(node);
    }
    // A turn takes the delay, the replacement's start and its health checks. So whoever can go does.
    let is_at_rest = |world: &World| {
        world.function.is_none() && world.commands.is_empty() && world.table.inbox().is_empty()
    };
    let limit = world.second() + 30 + 70 * leavers.len() as i64;
    while !is_at_rest(&world) {
        assert!(world.second() < limit, "somebody still waits: {story:?}");
        wait_above_every_floor(&mut world, 1, &story);
    }
    wait_above_every_floor(&mut world, 15, &story);
    assert!(world.cluster.disrupted.is_empty(), "not all was given back: {story:?}");
    for node in leavers.iter().filter(|node| Some(*node) != restored) {
        let has_left = world.reason(node).is_some() && world.stopped(&format!("db-{node}")).is_some();
        assert!(has_left, "{node} never left: {story:?}");
    }
    assert_eq!(world.cut(), [""; 0], "{story:?}");
}

#[test]
fn no_pool_goes_below_its_floor_whoever_can_go_does_and_all_is_given_back() {
    (0..150).for_each(play);
}
