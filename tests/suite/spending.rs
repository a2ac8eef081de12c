//! Entries in a PodDisruptionBudget's status, on the real disruption controller and on its stand-in.

use offramp_model::{
    drain::{Answer, BudgetId, Refusal, Spend, Spent},
    node::Pod,
};
use offramp_shared::cluster::Workloads;
use offramp_tests::{
    kubernetes::paused::{self, ApiServer, Budget, Keeps},
    sleep,
    stack::Stack,
    until,
};
use serde_json::json;

use crate::stack_with_cluster;

fn entering(pod: &Pod) -> Spend {
    Spend {
        budget: BudgetId { namespace: "default".into(), name: "web-budget".into() },
        node: pod.node.clone().unwrap(),
        wanted: vec![pod.id.clone()],
        give_back: Vec::new(),
        at_least: 1,
    }
}

fn giving_back(pod: &Pod) -> Spend {
    Spend { wanted: Vec::new(), give_back: vec![pod.id.clone()], ..entering(pod) }
}

/// For two pods on two nodes, under a budget that has room for one.
async fn spends_where_everyone_can_see(cluster: Workloads<'_>) {
    let pods = cluster.pods_of("default").await.unwrap();
    let budget = async || cluster.budgets().await.unwrap().remove(0);
    let spend = async |spend: Spend| cluster.spend(&spend).await.unwrap();

    for _ in 0..5 {
        let (first, second) = tokio::join!(spend(entering(&pods[0])), spend(entering(&pods[1])));
        assert!((first == Spent::NoRoom) != (second == Spent::NoRoom), "{first:?} {second:?}");
        spend(giving_back(&pods[usize::from(first == Spent::NoRoom)])).await;
    }

    assert_eq!(spend(entering(&pods[0])).await, Spent::Entered([pods[0].id.clone()].into()));
    sleep(1.5).await;
    let entered = budget().await;
    assert_eq!((entered.room, entered.disrupted.len()), (0, 1));
    for pod in &pods {
        assert_eq!(cluster.evict(pod).await.unwrap(), Answer::Refused(Refusal::Budget));
    }
    spend(entering(&pods[0])).await;
    assert!(budget().await.disrupted[&pods[0].id.name] > entered.disrupted[&pods[0].id.name]);

    let mut unknown = entering(&pods[0]);
    unknown.budget.name = "other".into();
    assert_eq!(spend(unknown).await, Spent::Gone);

    spend(giving_back(&pods[0])).await;
    assert_eq!(cluster.evict(&pods[0]).await.unwrap(), Answer::Accepted);
    assert_eq!(spend(entering(&pods[1])).await, Spent::NoRoom);
}

#[tokio::test]
async fn the_real_controller_counts_an_entered_pod_as_gone_until_it_is_given_back() {
    let (stack, cluster) = stack_with_cluster().await;
    cluster.start_controller_manager();
    for name in ["one", "two"] {
        let (_, node) = cluster.add_node().await;
        cluster.add_pod(name, &node, json!({})).await;
        let label = json!({"metadata": {"labels": {"app": "web"}}});
        cluster.send("PATCH", &format!("/api/v1/namespaces/default/pods/{name}"), label).await;
    }
    cluster.add_budget("web-budget", "web", 1).await;
    let [drain, reap] = ["drain", "reap"].map(|role| stack.offramp(role).cluster.unwrap());
    until("it has room", async || Workloads(&drain).budgets().await.unwrap()[0].room == 1).await;

    let read_only = json!({"rules": [
        {"apiGroups": ["", "policy"], "resources": ["pods", "poddisruptionbudgets"], "verbs": ["list"]},
    ]});
    cluster.send("PATCH", "/apis/rbac.authorization.k8s.io/v1/clusterroles/offramp-reap", read_only).await;
    until("it may read budgets", async || Workloads(&reap).budgets().await.is_ok()).await;
    let pod = Workloads(&drain).pods_of("default").await.unwrap().remove(0);
    assert_eq!(Workloads(&reap).spend(&entering(&pod)).await.unwrap(), Spent::Denied);

    spends_where_everyone_can_see(Workloads(&drain)).await;
}

fn two_paused_pods() -> (Stack, ApiServer) {
    let stack = Stack::in_process();
    let instances = [(); 2].map(|()| stack.world().launch());
    let cluster = ApiServer::serve(&stack);
    for (name, instance) in ["one", "two"].iter().zip(&instances) {
        cluster.add_pod(instance, paused::Pod { app: "web".into(), ..paused::Pod::new(name) });
    }
    cluster.state().budgets.push(Budget::keeping("web", Keeps::MinAvailable(1)));
    (stack, cluster)
}

#[tokio::test(start_paused = true)]
async fn the_stand_in_counts_an_entered_pod_as_the_real_controller_does() {
    let (stack, _cluster) = two_paused_pods();
    spends_where_everyone_can_see(Workloads(&stack.offramp("drain").cluster.unwrap())).await;
}

#[tokio::test(start_paused = true)]
async fn an_entry_lapses_two_minutes_after_its_last_renewal() {
    let (stack, cluster) = two_paused_pods();
    let drain = stack.offramp("drain").cluster.unwrap();
    let pod = Workloads(&drain).pods_of("default").await.unwrap().remove(0);
    for wait in [100.0, 118.0] {
        Workloads(&drain).spend(&entering(&pod)).await.unwrap();
        sleep(wait).await;
        assert_eq!(cluster.state().disrupted("web-budget"), [pod.id.name.as_str()]);
    }
    sleep(3.0).await;
    assert_eq!(Workloads(&drain).budgets().await.unwrap()[0].room, 1);
}
