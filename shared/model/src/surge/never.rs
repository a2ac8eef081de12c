//! May this pod's replacement be started first?

use jiff::Timestamp;

use super::{Deployment, HASH_LABEL, Owners};
use crate::{drain::DisruptionBudget, node::Pod, routes::Services};

/// Why not, as a clause about the pod.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Never {
    #[error("Offramp lacks the rights; apply `offramp manifests --surge`")]
    NoRights,
    #[error("it is no Deployment's pod")]
    NoDeployment,
    #[error("its Deployment has the strategy Recreate, or maxSurge: 0")]
    Strategy,
    #[error("its Deployment is being rolled out")]
    Rollout,
    #[error("its ReplicaSet cannot create pods: {0}")]
    CannotCreate(String),
    #[error("its volume {0} is ReadWriteOnce")]
    Volume(String),
    #[error("the {0} selects on {HASH_LABEL}")]
    SelectsOnHash(String),
    #[error("the budget {0} allows no eviction, ever")]
    Budget(String),
    #[error("it is marked not to be disrupted")]
    DoNotDisrupt,
}

#[derive(Debug, Clone, Copy)]
pub struct Surroundings<'a> {
    /// Of the pod's namespace. `None` if we may not read them.
    pub owners: Option<&'a Owners>,
    pub services: &'a Services,
    pub budgets: &'a [DisruptionBudget],
}

/// Gives the Deployment that is to own the pod meanwhile.
pub fn allowed<'a>(pod: &Pod, around: Surroundings<'a>, now: Timestamp) -> Result<&'a Deployment, Never> {
    let owners = around.owners.ok_or(Never::NoRights)?;
    let set = owners.replica_set_of(pod).filter(|_| pod.labels.contains_key(HASH_LABEL));
    let set = set.ok_or(Never::NoDeployment)?;
    let deployment = owners.deployment_of(set).ok_or(Never::NoDeployment)?;
    if !deployment.allows_surge {
        return Err(Never::Strategy);
    }
    if pod.is_not_to_be_disrupted(now) {
        return Err(Never::DoNotDisrupt);
    }
    if let Some(claim) = pod.claims.iter().find(|claim| owners.exclusive_claims.contains(*claim)) {
        return Err(Never::Volume(claim.clone()));
    }

    let mut released = pod.clone();
    released.labels.remove(HASH_LABEL);
    if let Some(service) =
        around.services.selecting(pod).into_iter().find(|service| !service.selects(&released))
    {
        return Err(Never::SelectsOnHash(format!("Service {service}")));
    }
    for budget in around.budgets {
        if budget.covers(pod) != budget.covers(&released) {
            return Err(Never::SelectsOnHash(format!("budget {budget}")));
        }
        // One pod more would make room in it, which its owner never meant it to have.
        if budget.forbids_all && budget.covers(pod) {
            return Err(Never::Budget(budget.to_string()));
        }
    }

    if owners.is_rolling_out(set) {
        return Err(Never::Rollout);
    }
    match &set.failure {
        Some(failure) => Err(Never::CannotCreate(failure.clone())),
        None => Ok(deployment),
    }
}

#[cfg(test)]
mod tests {
    use super::{super::cases::*, *};
    use crate::routes::Service;

    struct Case {
        pod: Pod,
        owners: Owners,
        service: Service,
        budget: DisruptionBudget,
    }

    fn judged(change: fn(&mut Case)) -> Result<String, Never> {
        let (namespace, name) = ("shop".to_owned(), "web".to_owned());
        let selector = [("app".into(), "web".into())].into();
        let mut case = Case {
            pod: Pod { claims: vec!["shared".into()], ..pod("old") },
            owners: owners(),
            service: Service {
                namespace: namespace.clone(),
                name: name.clone(),
                selector,
                ..Service::default()
            },
            budget: DisruptionBudget {
                namespace,
                name,
                selector: vec![has("app", "web")],
                ..Default::default()
            },
        };
        change(&mut case);
        let (services, budgets) = (Services::new(vec![case.service]), [case.budget]);
        let around = Surroundings { owners: Some(&case.owners), services: &services, budgets: &budgets };
        allowed(&case.pod, around, at(100)).map(|deployment| deployment.name.clone())
    }

    #[test]
    fn a_deployments_pod_may_be_released_whatever_holds_for_other_pods() {
        assert_eq!(judged(|_| {}), Ok("web".into()));
        assert!(
            judged(|case| (case.budget.forbids_all, case.budget.namespace) = (true, "other".into())).is_ok()
        );
        assert!(
            judged(|case| (case.pod.do_not_disrupt, case.pod.do_not_disrupt_until) = (true, Some(at(99))))
                .is_ok()
        );
        assert!(
            judged(|case| (case.owners.replica_sets[1].replicas, case.owners.replica_sets[1].controller) =
                (1, None))
            .is_ok()
        );
    }

    #[test]
    fn each_never_gives_its_reason() {
        use Never::*;
        let never = |change| judged(change).unwrap_err();
        assert_eq!(never(|case| case.pod.controller = Some("stateful-set".into())), NoDeployment);
        assert_eq!(never(|case| case.owners.replica_sets[0].controller = Some("argo".into())), NoDeployment);
        assert_eq!(never(|case| case.owners.deployments[0].allows_surge = false), Strategy);
        assert_eq!(never(|case| case.owners.replica_sets[1].replicas = 1), Rollout);
        assert_eq!(never(|case| case.owners.replica_sets[0].replicas = 0), Rollout);
        assert_eq!(
            never(|case| case.owners.replica_sets[0].failure = Some("quota".into())),
            CannotCreate("quota".into())
        );
        assert_eq!(never(|case| case.pod.claims.push("data".into())), Volume("data".into()));
        assert_eq!(
            never(|case| case.service.selector = case.pod.labels.clone()),
            SelectsOnHash("Service shop/web".into())
        );
        assert_eq!(
            never(|case| case.budget.selector.push(has(HASH_LABEL, "one"))),
            SelectsOnHash("budget shop/web".into())
        );
        assert_eq!(never(|case| case.budget.forbids_all = true), Budget("shop/web".into()));
        assert_eq!(never(|case| case.pod.do_not_disrupt = true), DoNotDisrupt);

        let around = Surroundings { owners: None, services: &Services::default(), budgets: &[] };
        assert_eq!(allowed(&pod("old"), around, at(0)), Err(NoRights));
    }
}
