use super::*;
use crate::{
    cases::instance,
    drain::{Balancer, DisruptionBudget, Health, Sighting, Target, TargetType},
    finding::Severity,
    node::{Node, Pod, PodId, PodKind, PodState, Toleration},
    routes::{Referrer, Service, Services, TargetPort},
    settings::{Mode, Settings},
    stop_delay::{ContainerSpec, Hook, PodSpec, StopDelays},
    surge,
};

const PLAIN: (&str, &str) = ("team", "shop");
const MANAGED: (&str, &str) = ("eks.amazonaws.com/nodegroup", "workers");
const KARPENTER: (&str, &str) = ("karpenter.sh/nodepool", "default");
const AUTO_MODE: (&str, &str) = ("eks.amazonaws.com/compute-type", "auto");
const NODE_PORT: u16 = 30080;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Way {
    Local,
    Cluster,
    Ip,
    Ingress,
}
use Way::{Cluster, Ingress, Ip, Local};

/// Two hooked nodes, each with one pod of the Deployment `shop/web`.
struct Scene {
    guards: Guards,
    hooked: BTreeSet<crate::ids::InstanceId>,
    autoscaler: Autoscaler,
    minor: Option<u32>,
    nodes: Vec<Node>,
    replicas: Vec<Replica>,
    service: Service,
    budgets: Vec<DisruptionBudget>,
    balancers: Vec<Reading>,
    asking: Asking,
    is_bound_elsewhere: bool,
    is_whole: bool,
}

fn settings() -> Settings {
    Settings::read(|_| None).unwrap()
}

fn app(pre_stop: Option<Hook<'static>>) -> ContainerSpec<'static> {
    ContainerSpec { name: "app", ports: vec![(8080, "http")], pre_stop, ..ContainerSpec::default() }
}

fn scene(way: Way, (key, value): (&str, &str), sleep: i64) -> Scene {
    let node = |number: u8| Node {
        name: format!("node-{number}"),
        instance: Some(instance(number.into())),
        labels: [(key.into(), value.into())].into(),
        ..Node::default()
    };
    let replica = |number: u8| {
        let pod = Pod {
            id: PodId { namespace: "shop".into(), name: format!("web-{number}"), uid: String::new() },
            node: Some(format!("node-{number}")),
            labels: [("app".into(), "web".into())].into(),
            addresses: vec![[10, 0, 0, number].into()],
            grace_seconds: 30,
            ready: true,
            ..Pod::default()
        };
        let workload = Workload::of(&pod, Some(("Deployment", "web")));
        Replica { pod, workload, has_readiness_gate: true, always_restarts: true }
    };
    let sighting = |number: u8| {
        let (instance, address, port) = match way {
            Ip => (None, Some([10, 0, 0, number].into()), 8080),
            _ => (Some(instance(number.into())), None, NODE_PORT),
        };
        let target = Target { address, port: Some(port), placement: None };
        Sighting { instance, target, health: Health::Healthy, starting: false, shifted: false }
    };
    let balancer = Balancer {
        id: "arn:targetgroup/edge/1".to_owned().into(),
        targets: if way == Ip { TargetType::Ip } else { TargetType::Instance },
        settles: false,
        ports: Vec::new(),
        attached: true,
        in_other_vpc: false,
    };
    let reading = Reading {
        balancer,
        delay: 30,
        targets: [1, 2].map(sighting).into(),
        is_managed: true,
        crosses_zones: true,
    };
    let referrer = Referrer { name: "ingress/shop".into(), port: TargetPort::Number(8080) };
    let service = Service {
        namespace: "shop".into(),
        name: "web".into(),
        selector: [("app".into(), "web".into())].into(),
        node_ports: vec![NODE_PORT],
        target_ports: [(NODE_PORT, TargetPort::Number(8080))].into(),
        forwards: way != Local,
        is_load_balancer: false,
        named_by: if way == Ingress { vec![referrer] } else { Vec::new() },
    };
    let scene = Scene {
        guards: Guards { drain: Mode::Act, gate: None },
        hooked: [instance(1), instance(2)].into(),
        autoscaler: Autoscaler::Absent,
        minor: Some(34),
        nodes: [1, 2].map(node).into(),
        replicas: [1, 2].map(replica).into(),
        service,
        budgets: Vec::new(),
        balancers: if way == Ingress { Vec::new() } else { vec![reading] },
        asking: Asking::new(),
        is_bound_elsewhere: false,
        is_whole: true,
    };
    scene.running(&[app((sleep > 0).then_some(Hook::Sleep(sleep)))])
}

impl Scene {
    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn pods(mut self, change: impl Fn(&mut Pod)) -> Self {
        self.replicas.iter_mut().for_each(|replica| change(&mut replica.pod));
        self
    }

    fn running(self, containers: &[ContainerSpec<'_>]) -> Self {
        let spec = PodSpec { containers: containers.to_vec(), annotations: Vec::new(), grace: seconds(30) };
        self.pods(|pod| pod.stop_delays = StopDelays::of(&spec))
    }

    fn gated(self) -> Self {
        self.with(|scene| scene.guards.gate = Some(settings().gate_caps()))
    }

    fn autoscaled(self) -> Self {
        self.with(|scene| scene.autoscaler = Autoscaler::Running)
    }

    fn delay(self, delay: u32) -> Self {
        self.with(|scene| scene.balancers[0].delay = delay)
    }

    fn daemons(self) -> Self {
        self.pods(|pod| pod.kind = PodKind::DaemonSet)
    }

    fn tolerant(self) -> Self {
        self.pods(|pod| {
            pod.tolerations = vec![Toleration { operator: "Exists".into(), ..Toleration::default() }]
        })
    }

    fn budget(self, most_room: u32) -> Self {
        let (namespace, name) = ("shop".into(), "keep".into());
        self.with(|scene| {
            scene.budgets.push(DisruptionBudget { namespace, name, most_room, ..Default::default() })
        })
    }

    fn lone(mut self) -> Self {
        self.replicas.truncate(1);
        if self.service.forwards && self.balancers[0].balancer.targets == TargetType::Instance {
            return self;
        }
        self.with(|scene| scene.balancers[0].targets.truncate(1))
    }

    fn surging(self, allows_surge: bool) -> Self {
        let deployment = surge::Deployment { name: "web".into(), uid: "web".into(), allows_surge };
        let controller = Some("web".into());
        let set = surge::ReplicaSet {
            uid: "set".into(),
            controller,
            selector: Vec::new(),
            replicas: 1,
            failure: None,
        };
        let owners =
            surge::Owners { deployments: vec![deployment], replica_sets: vec![set], ..Default::default() };
        self.with(|scene| scene.asking = [("shop".into(), Some(owners))].into()).pods(|pod| {
            pod.controller = Some("set".into());
            pod.labels.insert(surge::HASH_LABEL.into(), "1".into());
        })
    }

    fn assess(&self) -> Protection {
        let elsewhere = [("arn:targetgroup/theirs/1".to_owned().into(), &self.service)];
        assess(&Estate {
            settings: &settings(),
            guards: self.guards,
            deadline: seconds(1800),
            hooked: Some(&self.hooked),
            autoscaler: self.autoscaler,
            minor: self.minor,
            nodes: &self.nodes,
            replicas: &self.replicas,
            services: &Services::new(vec![self.service.clone()]),
            budgets: &self.budgets,
            balancers: &self.balancers,
            unreadable: if self.is_bound_elsewhere { &elsewhere } else { &[] },
            asking: &self.asking,
            is_whole: self.is_whole,
            now: jiff::Timestamp::UNIX_EPOCH,
        })
    }

    /// Each row's verdict and checks, and whether it needs the gate.
    fn answer(&self) -> String {
        let mut words = Vec::new();
        for row in self.assess().workloads {
            words.push(<&str>::from(row.verdict));
            words.extend(row.grounds.iter().filter_map(|ground| Some(ground.remedy.as_ref()?.0)));
            words.extend(row.needs_gate.then_some("(gate)"));
        }
        words.join(" ")
    }

    fn fix(&self) -> String {
        serde_json::json!(self.assess().workloads[0])["fix"].as_str().unwrap().to_owned()
    }
}

#[track_caller]
fn assert_answers<const N: usize>(cases: [(Scene, &str); N]) {
    for (index, (scene, expected)) in cases.into_iter().enumerate() {
        assert_eq!(scene.answer(), expected, "case {index}");
    }
}

#[test]
fn a_pod_that_is_not_tied_needs_its_stop_delay_and_never_the_gate() {
    for nodes in [PLAIN, MANAGED, KARPENTER, AUTO_MODE] {
        assert_answers([
            (scene(Ip, nodes, 15), "protected"),
            (scene(Ip, nodes, 15).autoscaled(), "protected"),
            (scene(Ip, nodes, 14), "at_risk no-prestop-delay"),
            (scene(Ip, nodes, 14).gated(), "at_risk no-prestop-delay"),
            (
                scene(Ip, nodes, 15).with(|scene| scene.balancers[0].balancer.settles = true),
                "at_risk no-prestop-delay",
            ),
            (scene(Ip, nodes, 0).running(&[app(Some(Hook::Other))]), "unknown unknown-prestop-delay"),
            (scene(Ingress, nodes, 5), "protected"),
            (scene(Ingress, nodes, 4), "at_risk no-prestop-delay"),
        ]);
    }
}

#[test]
fn a_tied_pod_needs_the_gate_where_another_tool_evicts_it() {
    let unmanaged = |scene: &mut Scene| scene.balancers[0].is_managed = false;
    let tagged = |scene: &mut Scene| scene.autoscaler = Autoscaler::Tagged;
    assert_answers([
        (scene(Local, PLAIN, 0), "protected"),
        (scene(Local, MANAGED, 0), "at_risk needs-gate (gate)"),
        (scene(Local, MANAGED, 0).daemons(), "protected"),
        (scene(Local, MANAGED, 0).gated().delay(300), "protected (gate)"),
        (scene(Local, MANAGED, 0).gated().with(unmanaged), "at_risk unmanaged-target-group (gate)"),
        (scene(Local, PLAIN, 0).autoscaled().daemons(), "at_risk needs-gate (gate)"),
        (scene(Local, PLAIN, 0).autoscaled().gated(), "protected (gate)"),
        (scene(Local, PLAIN, 0).autoscaled().gated().delay(300), "at_risk autoscaler-cap (gate)"),
        (scene(Local, PLAIN, 0).with(tagged), "unknown needs-gate"),
        (scene(Local, PLAIN, 0).with(tagged).gated(), "protected"),
        (scene(Local, KARPENTER, 0), "at_risk node-uncovered (gate)"),
        (scene(Local, KARPENTER, 0).gated().with(unmanaged), "protected (gate)"),
        (scene(Local, KARPENTER, 0).gated().delay(600), "at_risk gate-cap (gate)"),
    ]);
}

#[test]
fn behind_a_cluster_service_every_node_that_is_a_target_counts() {
    let adds_a_node_of_karpenters = |scene: &mut Scene| {
        let labels = [(KARPENTER.0.into(), KARPENTER.1.into())].into();
        scene.nodes.push(Node { instance: Some(instance(3)), labels, ..Node::default() });
        let targets = &mut scene.balancers[0].targets;
        targets.push(Sighting { instance: Some(instance(3)), ..targets[0].clone() });
    };
    assert_answers([
        (scene(Cluster, MANAGED, 5).autoscaled(), "protected"),
        (scene(Cluster, PLAIN, 0), "at_risk no-prestop-delay"),
        (scene(Cluster, PLAIN, 5).with(adds_a_node_of_karpenters), "at_risk node-uncovered (gate)"),
        (scene(Local, PLAIN, 0).with(adds_a_node_of_karpenters), "protected"),
        (scene(Cluster, PLAIN, 5).delay(1800), "at_risk delay-above-deadline"),
        (
            scene(Cluster, PLAIN, 5)
                .delay(0)
                .with(|scene| scene.balancers[0].balancer.id = "old".to_owned().into()),
            "at_risk classic-draining-off",
        ),
        (scene(Cluster, PLAIN, 0).with(|scene| scene.balancers.clear()), ""),
    ]);
}

#[test]
fn a_pod_that_nobody_evicts_must_be_taken_out_first() {
    assert_answers([
        (scene(Ip, PLAIN, 0).daemons(), "protected"),
        (scene(Ip, PLAIN, 0).daemons().autoscaled(), "at_risk no-prestop-delay"),
        (scene(Ip, KARPENTER, 15).daemons(), "protected"),
        (scene(Ip, KARPENTER, 15).tolerant(), "at_risk node-uncovered (gate)"),
        (scene(Ip, KARPENTER, 0).tolerant().gated(), "protected (gate)"),
        (scene(Ingress, KARPENTER, 5).tolerant().gated(), "at_risk never-evicted"),
        (scene(Ingress, PLAIN, 5).pods(|pod| pod.kind = PodKind::Mirror), "at_risk never-evicted"),
    ]);
}

#[test]
fn no_stop_delay_helps_where_the_instance_just_ends() {
    let unhooked = |scene: &mut Scene| scene.hooked.clear();
    let observing = |scene: &mut Scene| scene.guards.drain = Mode::Observe;
    assert_answers([
        (scene(Ip, PLAIN, 15).with(unhooked), "at_risk node-uncovered"),
        (scene(Ip, MANAGED, 15).with(unhooked), "protected"),
        (scene(Cluster, MANAGED, 5).with(unhooked).gated(), "at_risk node-uncovered"),
        (scene(Ip, PLAIN, 15).with(observing), "at_risk observing"),
        (scene(Local, PLAIN, 0).with(observing), "at_risk observing"),
        (scene(Ip, KARPENTER, 15).with(observing), "protected"),
    ]);
}

#[test]
fn auto_mode_is_told_to_use_ip_targets_and_its_own_label_for_readiness_gates() {
    assert_answers([
        (scene(Cluster, AUTO_MODE, 5), "at_risk node-uncovered"),
        (scene(Cluster, AUTO_MODE, 5).gated(), "unknown not-checked"),
    ]);
    let fix = scene(Local, AUTO_MODE, 0).fix();
    assert!(fix.contains("ip targets") && !fix.contains("gate"), "{fix}");
    for (nodes, label) in
        [(AUTO_MODE, " eks.amazonaws.com/pod-readiness"), (KARPENTER, " elbv2.k8s.aws/pod-readiness")]
    {
        let findings =
            scene(Ip, nodes, 15).with(|scene| scene.replicas[0].has_readiness_gate = false).assess().findings;
        assert!(matches!(&findings[..], [only] if only.fix.contains(label)), "{findings:?}");
    }
}

#[test]
fn a_lone_replica_and_a_budget_that_never_allows_are_named() {
    let on_one_node = |way| scene(way, PLAIN, 15).pods(|pod| pod.node = Some("node-1".into()));
    for way in [Local, Cluster, Ip, Ingress] {
        let lone = |change: fn(&mut Pod)| {
            scene(way, PLAIN, 15).with(|scene| {
                change(&mut scene.replicas[1].pod);
                scene.balancers.iter_mut().for_each(|reading| reading.targets[1].health = Health::Registered);
            })
        };
        assert_answers([
            (lone(|pod| pod.state = PodState::Terminating), "at_risk lone-replica"),
            (lone(|pod| pod.ready = false), "at_risk lone-replica"),
            (lone(|pod| pod.node = None).budget(0), "at_risk lone-replica budget-never-allows"),
            (scene(way, PLAIN, 15).budget(0), "at_risk budget-never-allows"),
            (scene(way, PLAIN, 15).budget(1), "protected"),
            (on_one_node(way), "at_risk lone-replica"),
            // A spot reclaim waits for no budget.
            (on_one_node(way).budget(1), "at_risk lone-replica"),
        ]);
    }
}

#[test]
fn a_replica_is_not_alone_beside_another_workloads_or_a_target_outside_the_cluster() {
    assert_answers([
        (
            scene(Cluster, PLAIN, 5).with(|scene| scene.replicas[1].workload.name = "canary".into()),
            "protected protected",
        ),
        (scene(Ip, PLAIN, 15).with(|scene| scene.replicas.truncate(1)), "protected"),
    ]);
}

#[test]
fn what_was_not_read_is_never_called_protected() {
    assert_answers([
        (scene(Ip, PLAIN, 15).with(|scene| scene.is_whole = false), "unknown not-checked"),
        (scene(Ip, PLAIN, 0).with(|scene| scene.is_whole = false), "at_risk no-prestop-delay"),
        (scene(Ip, PLAIN, 15).with(|scene| scene.is_bound_elsewhere = true), "unknown not-checked"),
    ]);
    let unexplained = scene(Local, KARPENTER, 0).with(|scene| scene.service.node_ports.clear()).assess();
    let found =
        Vec::from_iter(unexplained.findings.iter().map(|finding| (finding.check, finding.subject.as_str())));
    assert_eq!(found, [("node-uncovered", "edge"), ("not-checked", "edge")]);
    assert!(unexplained.workloads.is_empty() && unexplained.needs_gate);
}

#[test]
fn the_worst_comes_first_and_a_shared_cause_has_one_finding() {
    let named = |scene: &mut Scene| {
        scene.replicas[0].workload.name = "a".into();
        scene.replicas[1].workload.name = "b".into();
    };
    let short = |scene: &mut Scene| scene.replicas[1].pod.stop_delays = StopDelays::default();
    let rows = scene(Ip, PLAIN, 15).with(named).with(short).assess().workloads;
    let order = Vec::from_iter(rows.iter().map(|row| (row.workload.name.as_str(), row.verdict)));
    assert_eq!(order, [("b", Verdict::AtRisk), ("a", Verdict::Protected)]);

    let findings = scene(Local, KARPENTER, 0).with(named).assess().findings;
    let found = Vec::from_iter(findings.iter().map(|finding| (finding.severity, finding.subject.as_str())));
    assert_eq!(found, [(Severity::Problem, "shop/deployment/a, shop/deployment/b")]);
}

#[test]
fn the_fix_is_the_programs_setting_or_the_policy_or_a_patch_and_never_replaces_a_hook() {
    let exec = |words: &[&'static str]| Some(Hook::Exec(words.to_vec()));
    let linkerd = ContainerSpec { name: "linkerd-proxy", ..ContainerSpec::default() };
    let traefik = ContainerSpec { image: "traefik:v3", ..app(None) };
    for (containers, minor, expected, has_patch) in [
        (vec![app(None)], 36, "namespace shop offramp/stop-delay=15`", false),
        (vec![app(None)], 35, "a preStop that sleeps for 15 s", true),
        (vec![app(Some(Hook::Sleep(1)))], 36, "a preStop that sleeps for 15 s", true),
        (
            vec![app(exec(&["sh", "-c", "sleep 1; quit"]))],
            36,
            "the container app sleep for 15 s first",
            false,
        ),
        (vec![app(exec(&["/wait-shutdown"]))], 36, "--shutdown-grace-period=15", true),
        (vec![app(Some(Hook::Sleep(15))), linkerd], 36, "proxy-wait-before-exit-seconds: \"15\"", false),
        (vec![traefik], 36, "say so in the pod's annotation", false),
    ] {
        let fix = scene(Ip, PLAIN, 0).running(&containers).with(|scene| scene.minor = Some(minor)).fix();
        assert!(fix.contains(expected) && fix.contains("--patches") == has_patch, "{fix}");
    }
}

#[test]
fn the_policys_label_is_enough_for_every_workload_of_the_namespace() {
    let mut both = scene(Ip, PLAIN, 0).with(|scene| scene.minor = Some(36));
    both.service = scene(Ingress, PLAIN, 0).service;
    both.replicas[1].workload.name = "only-forwarded".into();
    both.balancers[0].targets.truncate(1);
    let rows = both.assess().workloads;
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.shortfall.as_ref().unwrap().needs_seconds)), [15, 5]);
    assert!(rows.iter().all(|row| serde_json::json!(row)["fix"].to_string().contains("stop-delay=15`")));
}

#[test]
fn a_lone_replica_is_protected_only_where_a_surge_would_really_be_waited_for() {
    let lone = |way, nodes| scene(way, nodes, 15).lone();
    assert_answers([
        (lone(Ip, PLAIN), "at_risk lone-replica"),
        (lone(Ip, PLAIN).surging(true), "protected"),
        (lone(Local, PLAIN).surging(true), "protected"),
        (lone(Ip, PLAIN).surging(false), "at_risk lone-replica"),
        (scene(Ip, PLAIN, 0).lone().surging(true), "at_risk no-prestop-delay"),
        (lone(Ip, KARPENTER).surging(true), "at_risk lone-replica (gate)"),
        (lone(Ip, KARPENTER).surging(true).gated(), "protected (gate)"),
        (lone(Ip, AUTO_MODE).surging(true).gated(), "at_risk lone-replica"),
        (lone(Local, KARPENTER).surging(true).gated(), "at_risk lone-replica (gate)"),
    ]);
    assert!(lone(Ip, PLAIN).fix().ends_with("`kubectl label namespace shop offramp/surge=true`"));
    assert!(!lone(Local, KARPENTER).gated().fix().contains("surge"));
    assert!(lone(Ip, PLAIN).surging(false).assess().findings[0].detail.contains("Recreate"));
}

#[test]
fn a_namespace_that_asks_for_surges_without_the_rights_is_a_problem_even_with_no_lone_replica() {
    let found = scene(Ip, PLAIN, 15).with(|scene| scene.asking = [("shop".into(), None)].into()).assess();
    let [finding] = &found.findings[..] else { panic!("{found:?}") };
    assert_eq!((finding.check, finding.severity), ("surge-rights", Severity::Problem));
}

#[test]
fn a_zones_only_node_is_at_risk_where_zones_are_not_crossed() {
    let zoned = |way, zones: [&str; 2], crosses_zones| {
        scene(way, PLAIN, 15).with(|scene| {
            scene.balancers[0].crosses_zones = crosses_zones;
            for (node, zone) in scene.nodes.iter_mut().zip(zones) {
                node.labels.insert("topology.kubernetes.io/zone".into(), zone.into());
            }
        })
    };
    for way in [Ip, Local, Cluster] {
        assert_answers([
            (zoned(way, ["east", "west"], false), "at_risk alone-in-zone"),
            (zoned(way, ["east", "west"], true), "protected"),
            (zoned(way, ["east", "east"], false), "protected"),
        ]);
    }
}
