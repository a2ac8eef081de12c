//! One harmless call for each right.
//!
//! A read proves its right by working, and an EC2 write by a dry run. Any other write is made on something that
//! does not exist. A denial of that is a finding, but "not found" proves nothing: AWS may look first.

use std::collections::{BTreeMap, BTreeSet};

use jiff::SignedDuration;
use offramp_model::{
    drain::{Api, BalancerId, HookAction, Removal, Target},
    ec2::{Eni, EniStatus, KEEP_TAG, MARK_TAG},
    finding::{Finding, Severity},
    ids::InstanceId,
    rate::Urgency,
    seconds,
    setup::check_vpc,
};
use serde::Serialize;

use super::rights::{Job, Scoped, TO_DRAIN};
use crate::{
    Error, Offramp,
    aws::{AwsError, Fault},
    deadline::within,
    doctor::checks,
};

const NOTHING: &str = "offramp-doctor-probe";
/// With no route, every probe hangs, and all of them must fit in one invocation.
const LONGEST_PROBE: SignedDuration = seconds(30);
const DELETE: &str = "ec2:DeleteNetworkInterface";

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct NotProved {
    pub action: &'static str,
    pub reason: String,
}

pub(super) struct Probes<'a> {
    offramp: &'a Offramp,
    /// By check and subject, since jobs share rights.
    findings: BTreeMap<(&'static str, String), Finding>,
    not_proved: BTreeMap<&'static str, String>,
    /// From here on, a right that is found missing is only a note.
    optional: bool,
}

impl<'a> Probes<'a> {
    pub(super) fn new(offramp: &'a Offramp) -> Self {
        Self { offramp, findings: BTreeMap::new(), not_proved: BTreeMap::new(), optional: false }
    }

    pub(super) fn finish(self) -> (Vec<Finding>, Vec<NotProved>) {
        let not_proved = self.not_proved.into_iter().map(|(action, reason)| NotProved { action, reason });
        (self.findings.into_values().collect(), not_proved.collect())
    }

    pub(super) async fn all_for(&mut self, jobs: &[Job]) -> Result<(), Error> {
        for job in jobs {
            match job {
                Job::Drain => {
                    self.any_drain().await?;
                    self.tags().await?;
                    self.holds().await;
                    self.hooks().await;
                    self.installing().await;
                }
                Job::Sweep => self.sweep().await?,
                Job::Reap => self.instances().await,
                Job::Audit => {
                    self.audit().await?;
                    self.on_nothing("autoscaling:DescribeLifecycleHooks", self.offramp.scaling.hook(NOTHING))
                        .await;
                }
            }
        }
        self.cluster_in_vpc(&permissions(jobs)).await
    }

    /// First what no drain can do without, and then the rest as notes.
    pub(super) async fn all_for_an_operator(&mut self) -> Result<(), Error> {
        let needed = TO_DRAIN.map(|permission| (permission, None));
        self.any_drain().await?;
        self.hooks().await;
        self.cluster_in_vpc(&needed).await?;
        self.optional = true;
        self.installing().await;
        self.holds().await;
        self.tags().await?;
        self.sweep().await?;
        self.audit().await?;
        self.cluster(&Vec::from_iter(permissions(Job::ALL).into_iter().filter(|it| !needed.contains(it))))
            .await;
        Ok(())
    }

    async fn cluster_in_vpc(&mut self, permissions: &[Scoped]) -> Result<(), Error> {
        let Some(cluster) = self.offramp.cluster.as_ref().filter(|_| !permissions.is_empty()) else {
            return Ok(());
        };
        // A failure to look it up is a finding of the next step.
        let (name, actual) = (cluster.name(), cluster.vpc().await.unwrap_or_default());
        if let Err(wrong) =
            check_vpc(format!("the cluster {name}"), actual.as_ref(), self.offramp.settings.vpc()?)
        {
            self.found(checks::wrong_vpc(name, &wrong));
        }
        self.cluster(permissions).await;
        Ok(())
    }

    pub(super) async fn any_drain(&mut self) -> Result<(), Error> {
        let Offramp { scaling, settings, .. } = self.offramp;
        self.vpc().await?;
        let groups = self.prove(scaling.tagged_groups(settings.cluster.as_deref())).await.unwrap_or_default();
        match groups.first() {
            Some(listed) => _ = self.prove(scaling.hook(&listed.group.name)).await,
            None => self.on_nothing("autoscaling:DescribeLifecycleHooks", scaling.hook(NOTHING)).await,
        }
        self.balancers().await?;

        let Ok(store) = self.offramp.store() else { return Ok(()) };
        match self.in_time(store.notices().all()).await {
            Err(error) if error.fault == Fault::Gone => {
                let fix = "deploy the stack, or check its name";
                self.found(Finding::problem("table", settings.table()?, error.to_string(), fix));
            }
            read => {
                self.judge(read);
                // DynamoDB tests a condition only for a caller who may write.
                self.prove(store.lease().probe()).await;
                self.prove(store.lease().release(NOTHING)).await;
            }
        }
        Ok(())
    }

    async fn balancers(&mut self) -> Result<(), Error> {
        let (Offramp { elb, settings, .. }, urgency) = (self.offramp, Urgency::Ordinary);
        let no_target_group = self.no_target_group().await;
        let removal = [Removal { instance: nobody(), targets: vec![Target::default()] }];
        for nowhere in no_target_group.into_iter().chain([NOTHING.to_owned().into()]) {
            let [health, attributes, deregister] = if nowhere.api() == Api::Classic {
                [
                    "elasticloadbalancing:DescribeInstanceHealth",
                    "elasticloadbalancing:DescribeLoadBalancerAttributes",
                    "elasticloadbalancing:DeregisterInstancesFromLoadBalancer",
                ]
            } else {
                [
                    "elasticloadbalancing:DescribeTargetHealth",
                    "elasticloadbalancing:DescribeTargetGroupAttributes",
                    "elasticloadbalancing:DeregisterTargets",
                ]
            };
            let listed =
                self.prove(elb.list(nowhere.api(), settings.vpc()?, urgency)).await.unwrap_or_default();
            if let Some(real) = listed.first() {
                self.prove(elb.read(&real.id, &[], urgency)).await;
                self.prove(elb.delay(&real.id, urgency)).await;
            } else {
                self.on_nothing(health, elb.read(&nowhere, &[], urgency)).await;
                self.on_nothing(attributes, elb.delay(&nowhere, urgency)).await;
            }
            let remove = async { elb.deregister(&nowhere, &removal, urgency).await.1.map_or(Ok(()), Err) };
            self.on_nothing(deregister, remove).await;
        }
        Ok(())
    }

    async fn no_target_group(&mut self) -> Option<BalancerId> {
        let path = format!("targetgroup/{NOTHING}/0000000000000000");
        self.prove(self.offramp.ec2.arn("elasticloadbalancing", &path)).await.map(BalancerId::from)
    }

    /// Apart from [`Self::balancers`], since a drain can do without tags.
    async fn tags(&mut self) -> Result<(), Error> {
        let Offramp { elb, settings, .. } = self.offramp;
        let Some(nowhere) = self.no_target_group().await else { return Ok(()) };
        let listed = self.prove(elb.list(nowhere.api(), settings.vpc()?, Urgency::Ordinary)).await;
        match listed.unwrap_or_default().first() {
            Some(real) => _ = self.prove(elb.tags(std::slice::from_ref(&real.id))).await,
            None => self.on_nothing("elasticloadbalancing:DescribeTags", elb.tags(&[nowhere])).await,
        }
        Ok(())
    }

    /// Apart from [`Self::any_drain`], since a drain needs it only while the gate holds its node.
    async fn holds(&mut self) {
        let Ok(store) = self.offramp.store() else { return };
        self.prove(store.holds().probe()).await;
    }

    async fn hooks(&mut self) {
        let scaling = &self.offramp.scaling;
        let (instance, action) = (nobody(), HookAction { group: NOTHING.into(), token: None });
        self.prove(scaling.member(&instance)).await;
        self.on_nothing("autoscaling:RecordLifecycleActionHeartbeat", scaling.heartbeat(&instance, &action))
            .await;
        self.on_nothing("autoscaling:CompleteLifecycleAction", scaling.complete(&instance, &action)).await;
    }

    async fn installing(&mut self) {
        let Offramp { scaling, settings, .. } = self.offramp;
        if settings.install_hooks {
            self.on_nothing("autoscaling:PutLifecycleHook", scaling.put_hook(NOTHING)).await;
        }
    }

    /// The reads that drain, sweep and audit share. Says whether ENIs can be read.
    async fn vpc(&mut self) -> Result<bool, Error> {
        let Offramp { ec2, settings, .. } = self.offramp;
        match self.in_time(ec2.require_vpc(settings.vpc()?)).await {
            Err(Error::Aws(error)) if error.fault != Fault::NoCredentials => _ = self.judge::<()>(Err(error)),
            other => other?,
        }
        self.instances().await;
        Ok(self.prove(ec2.enis_attached_to(&[nobody()])).await.is_some())
    }

    async fn instances(&mut self) {
        self.prove(self.offramp.ec2.instances_by_id(&[nobody()])).await;
    }

    async fn sweep(&mut self) -> Result<(), Error> {
        let Offramp { ec2, settings, .. } = self.offramp;
        let enis = if self.vpc().await? { self.judge(ec2.enis_in(settings.vpc()?).await) } else { None };
        let account = self.prove(ec2.account()).await;
        let is_fair_game =
            |eni: &&Eni| Some(&*eni.account) == account && !eni.managed && eni.tag(KEEP_TAG).is_none();
        let likeness = |eni: &&Eni| (eni.tag(MARK_TAG).is_some(), eni.status == EniStatus::Available);
        let Some(eni) = enis.iter().flatten().filter(is_fair_game).max_by_key(likeness) else {
            for action in ["ec2:CreateTags", "ec2:DeleteTags", DELETE] {
                self.not_proved.insert(action, "no ENI was found for a dry run".into());
            }
            return Ok(());
        };
        self.prove(ec2.may_mark(&eni.id)).await;
        self.prove(ec2.may_unmark(&eni.id)).await;
        match self.in_time(ec2.may_delete(&eni.id)).await {
            Err(error)
                if error.fault == Fault::Denied
                    && !error.is_explicit_deny()
                    && eni.tag(MARK_TAG).is_none() =>
            {
                self.not_proved
                    .insert(DELETE, "sweep may delete only marked ENIs, and none is marked".into());
            }
            other => _ = self.judge(other),
        }
        Ok(())
    }

    async fn audit(&mut self) -> Result<(), Error> {
        let Offramp { ec2, settings, .. } = self.offramp;
        self.vpc().await?;
        self.prove(ec2.instance_types(&["m5.large".into()])).await;
        self.prove(ec2.may_read_launch_templates()).await;
        match self.prove(ec2.subnets(settings.vpc()?)).await.unwrap_or_default().first() {
            Some(subnet) => _ = self.prove(ec2.reservations(&subnet.id)).await,
            None => {
                _ = self
                    .not_proved
                    .insert("ec2:GetSubnetCidrReservations", "no subnet was found to read".into())
            }
        }
        Ok(())
    }

    pub(super) async fn cluster(&mut self, permissions: &[Scoped]) {
        let Some(cluster) = &self.offramp.cluster else { return };
        for &(permission @ (verb, _, resource), object) in permissions {
            match cluster.may(permission, object).await {
                Ok(true) => {}
                Ok(false) => {
                    let detail = format!("the cluster does not let us {verb} {resource}");
                    let fix = "run `offramp manifests | kubectl apply -f -`, or `kubectl apply -f deploy/rbac.yaml`";
                    self.found(Finding::problem("rbac", format!("{verb} {resource}"), detail, fix));
                }
                Err(error) => {
                    return self.found(Finding::problem(
                        "cluster-access",
                        cluster.name(),
                        error.to_string(),
                        error.fix(),
                    ));
                }
            }
        }
    }

    async fn in_time<T>(&self, call: impl Future<Output = T>) -> T {
        let clock = &self.offramp.clock;
        within(clock, clock.now() + LONGEST_PROBE, call).await
    }

    /// For a call whose success proves its right.
    async fn prove<T>(&mut self, call: impl Future<Output = Result<T, AwsError>>) -> Option<T> {
        let result = self.in_time(call).await;
        self.judge(result)
    }

    async fn on_nothing<T>(&mut self, action: &'static str, call: impl Future<Output = Result<T, AwsError>>) {
        match self.in_time(call).await {
            Err(error) if !matches!(error.fault, Fault::Gone | Fault::Invalid) => {
                _ = self.judge::<T>(Err(error))
            }
            _ => {
                _ = self
                    .not_proved
                    .insert(action, "there is no dry run, and a call on nothing was not denied".into())
            }
        }
    }

    fn judge<T>(&mut self, result: Result<T, AwsError>) -> Option<T> {
        let error = match result {
            Ok(answer) => return Some(answer),
            Err(error) => error,
        };
        let action = error.action;
        let problem = |check, fix: String| Finding::problem(check, action, error.to_string(), fix);
        match error.fault {
            Fault::Denied if error.blames_role() => self.found(problem("iam", format!("allow {action}"))),
            Fault::Denied => {
                self.found(problem("iam", format!("change the policy that AWS names, to allow {action}")))
            }
            Fault::Transient => {
                self.found(problem(
                    "network",
                    "from inside a VPC, each AWS API needs NAT or a VPC endpoint".into(),
                ));
            }
            _ => _ = self.not_proved.insert(action, error.to_string()),
        }
        None
    }

    fn found(&mut self, mut finding: Finding) {
        if self.optional {
            (finding.severity, finding.detail) =
                (Severity::Note, format!("{} (a drain can do without it)", finding.detail));
        }
        self.findings.entry((finding.check, finding.subject.clone())).or_insert(finding);
    }
}

fn permissions(jobs: &[Job]) -> Vec<Scoped> {
    Vec::from_iter(BTreeSet::from_iter(jobs.iter().flat_map(|job| job.scoped_permissions())))
}

fn nobody() -> InstanceId {
    "i-00000000000000000".parse().expect("a well-formed id")
}
