//! From the API's objects to the little that decisions need.

use jiff::SignedDuration;
use k8s_openapi::{
    api::core::v1 as api,
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use offramp_model::{
    ids::InstanceId,
    node::{Node, Pod, PodId, PodKind, PodState, Taint, Toleration},
    protection::{Replica, Workload},
    selector::Requirement,
    stop_delay::{self, ContainerSpec, Hook, StopDelays},
    surge::Release,
};

/// The priority of `system-cluster-critical`. Users' classes stop at half of it.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;
const DEFAULT_GRACE_SECONDS: i64 = 30;
/// Its value can also be a duration, which counts from the pod's start.
const KARPENTERS_DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
/// The annotations that ask Karpenter or Cluster Autoscaler to leave a pod alone.
const DO_NOT_DISRUPT: [(&str, &str); 3] = [
    (KARPENTERS_DO_NOT_DISRUPT, "true"),
    ("karpenter.sh/do-not-evict", "true"),
    ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
];

pub fn node(it: api::Node) -> Node {
    let (spec, status) = (it.spec.unwrap_or_default(), it.status.unwrap_or_default());
    let internal = status.addresses.iter().flatten().filter(|address| address.type_ == "InternalIP");
    let taint = |it: api::Taint| Taint {
        key: it.key,
        effect: it.effect,
        value: it.value,
        time_added: it.time_added.map(|time| time.0),
    };
    Node {
        name: it.metadata.name.unwrap_or_default(),
        uid: it.metadata.uid.unwrap_or_default(),
        resource_version: it.metadata.resource_version.unwrap_or_default(),
        created: it.metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
        instance: spec.provider_id.as_deref().and_then(InstanceId::from_provider_id),
        addresses: internal.filter_map(|address| address.address.parse().ok()).collect(),
        ready: status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True"),
        deleted: it.metadata.deletion_timestamp.is_some(),
        cordoned: spec.unschedulable.unwrap_or(false),
        labels: it.metadata.labels.unwrap_or_default(),
        annotations: it.metadata.annotations.unwrap_or_default(),
        taints: spec.taints.into_iter().flatten().map(taint).collect(),
        allocatable_pods: status.allocatable.and_then(|it| quantity(&it.get("pods")?.0)),
    }
}

/// The API server writes 1,000 as `1k`.
fn quantity(text: &str) -> Option<u32> {
    match text.strip_suffix('k') {
        Some(thousands) => thousands.parse::<u32>().ok()?.checked_mul(1000),
        None => text.parse().ok(),
    }
}

pub fn pod(it: api::Pod) -> Pod {
    let stop_delays = stop_delays(&it);
    let (meta, spec, status) = (it.metadata, it.spec.unwrap_or_default(), it.status.unwrap_or_default());
    let name = meta.name.unwrap_or_default();
    let controller = meta.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
    let claim = |volume: api::Volume| match (volume.persistent_volume_claim, volume.ephemeral) {
        (Some(claim), _) => Some(claim.claim_name),
        (None, ephemeral) => ephemeral.map(|_| format!("{name}-{}", volume.name)),
    };
    let toleration = |it: api::Toleration| Toleration {
        key: it.key.unwrap_or_default(),
        operator: it.operator.unwrap_or_default(),
        value: it.value.unwrap_or_default(),
        effect: it.effect.unwrap_or_default(),
    };
    let addresses = status.pod_ips.into_iter().flatten().map(|it| it.ip).chain(status.pod_ip);
    let mut addresses: Vec<_> = addresses.filter_map(|address| address.parse().ok()).collect();
    addresses.sort_unstable();
    addresses.dedup();
    let grace = spec.termination_grace_period_seconds.unwrap_or(DEFAULT_GRACE_SECONDS);
    let (labels, annotations) = (meta.labels.unwrap_or_default(), meta.annotations.unwrap_or_default());
    let is_annotated = |(key, value): &(&str, &str)| {
        annotations.get(*key).is_some_and(|text| text.eq_ignore_ascii_case(value))
    };
    let for_good = DO_NOT_DISRUPT.iter().any(is_annotated);
    let for_a_time = annotations.get(KARPENTERS_DO_NOT_DISRUPT).and_then(|text| text.parse().ok());
    let for_a_time = for_a_time.filter(SignedDuration::is_positive);
    let do_not_disrupt_until = match (for_a_time, &status.start_time) {
        (Some(time), Some(started)) if !for_good => started.0.checked_add(time).ok(),
        _ => None,
    };
    Pod {
        ready: status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True"),
        pending: status.phase.as_deref() == Some("Pending"),
        host_ports: host_ports(&spec),
        uncontrolled: controller.is_none(),
        controller: controller.map(|owner| owner.uid.clone()),
        release: Release::read(&labels, &annotations),
        runs_to_an_end: spec.restart_policy.as_deref().is_some_and(|policy| policy != "Always"),
        local_data: spec.volumes.iter().flatten().any(|volume| volume.empty_dir.is_some()),
        do_not_disrupt: for_good || for_a_time.is_some(),
        do_not_disrupt_until,
        stop_delays,
        due: meta.deletion_timestamp.as_ref().map(|time| time.0),
        node: spec.node_name,
        kind: match controller {
            _ if annotations.contains_key("kubernetes.io/config.mirror") => PodKind::Mirror,
            Some(owner) if owner.kind == "DaemonSet" => PodKind::DaemonSet,
            _ => PodKind::Workload,
        },
        state: match status.phase.as_deref() {
            Some("Succeeded" | "Failed") => PodState::Finished,
            _ if meta.deletion_timestamp.is_some() => PodState::Terminating,
            _ => PodState::Live,
        },
        created: meta.creation_timestamp.map(|time| time.0).unwrap_or_default(),
        grace_seconds: grace.max(0).try_into().unwrap_or(u32::MAX),
        critical: spec.priority.is_some_and(|priority| priority >= CRITICAL_PRIORITY),
        host_network: spec.host_network.unwrap_or(false),
        addresses,
        labels,
        tolerations: spec.tolerations.into_iter().flatten().map(toleration).collect(),
        claims: spec.volumes.into_iter().flatten().filter_map(claim).collect(),
        id: PodId { namespace: meta.namespace.unwrap_or_default(), name, uid: meta.uid.unwrap_or_default() },
    }
}

pub(super) fn requirements(selector: LabelSelector) -> Vec<Requirement> {
    let mut terms = Vec::new();
    for (key, value) in selector.match_labels.into_iter().flatten() {
        terms.push(Requirement::new(Some(key), "In".to_owned(), vec![value]));
    }
    for term in selector.match_expressions.into_iter().flatten() {
        terms.push(Requirement::new(Some(term.key), term.operator, term.values.unwrap_or_default()));
    }
    terms
}

pub(super) fn is_zero(amount: &IntOrString) -> bool {
    match amount {
        IntOrString::Int(count) => *count == 0,
        IntOrString::String(percent) => percent.trim_end_matches('%').parse() == Ok(0),
    }
}

fn host_ports(spec: &api::PodSpec) -> Vec<u16> {
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let mut ports = Vec::new();
    for port in containers.flat_map(|container| container.ports.iter().flatten()) {
        let on_host = match port.host_port {
            Some(number) => number,
            None if spec.host_network == Some(true) => port.container_port,
            None => continue,
        };
        ports.extend(u16::try_from(on_host).ok());
    }
    ports
}

pub(super) fn replica(object: api::Pod) -> Replica {
    let mut owners = object.metadata.owner_references.iter().flatten();
    let controller = owners.find(|owner| owner.controller == Some(true)).cloned();
    let mut gates = object.spec.iter().flat_map(|spec| spec.readiness_gates.iter().flatten());
    let has_readiness_gate = gates.any(|gate| gate.condition_type.starts_with("target-health."));
    let restart_policy = object.spec.as_ref().and_then(|spec| spec.restart_policy.as_deref());
    let always_restarts = restart_policy.is_none_or(|policy| policy == "Always");
    let pod = pod(object);
    let workload = Workload::of(&pod, controller.as_ref().map(|owner| (&*owner.kind, &*owner.name)));
    Replica { pod, workload, has_readiness_gate, always_restarts }
}

fn stop_delays(pod: &api::Pod) -> StopDelays {
    let Some(spec) = &pod.spec else { return StopDelays::default() };
    let mut containers = Vec::from_iter(spec.containers.iter().map(container));
    for init in spec.init_containers.iter().flatten() {
        if init.restart_policy.as_deref() == Some("Always") {
            containers.push(ContainerSpec { sidecar: true, ..container(init) });
        }
    }
    let annotations = pod.metadata.annotations.iter().flatten();
    let grace = spec.termination_grace_period_seconds.unwrap_or(DEFAULT_GRACE_SECONDS).max(0);
    StopDelays::of(&stop_delay::PodSpec {
        containers,
        annotations: annotations.map(|(key, value)| (key.as_str(), value.as_str())).collect(),
        grace: SignedDuration::from_secs(grace),
    })
}

fn container(container: &api::Container) -> ContainerSpec<'_> {
    let (variables, ports) = (container.env.iter().flatten(), container.ports.iter().flatten());
    ContainerSpec {
        name: &container.name,
        image: container.image.as_deref().unwrap_or_default(),
        command: container.command.iter().chain(&container.args).flatten().map(String::as_str).collect(),
        variables: variables.filter_map(|set| Some((set.name.as_str(), set.value.as_deref()?))).collect(),
        ports: ports
            .filter_map(|port| {
                Some((port.container_port.try_into().ok()?, port.name.as_deref().unwrap_or("")))
            })
            .collect(),
        pre_stop: container.lifecycle.as_ref().and_then(|hooks| hooks.pre_stop.as_ref()).map(pre_stop),
        sidecar: false,
    }
}

fn pre_stop(hook: &api::LifecycleHandler) -> Hook<'_> {
    if let Some(sleep) = &hook.sleep {
        Hook::Sleep(sleep.seconds)
    } else if let Some(command) = hook.exec.as_ref().and_then(|exec| exec.command.as_ref()) {
        Hook::Exec(command.iter().map(String::as_str).collect())
    } else if let Some(get) = &hook.http_get {
        Hook::Get(get.path.as_deref().unwrap_or("/"))
    } else {
        Hook::Other
    }
}
