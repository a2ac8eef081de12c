//! Auto Scaling. Every call that names a hook names ours: there is no way to touch another.

use std::sync::{Mutex, MutexGuard, PoisonError};

use aws_config::SdkConfig;
use aws_sdk_autoscaling::types::{AutoScalingGroup, AutoScalingInstanceDetails, Filter, Tag};
use offramp_model::{
    drain::{BalancerId, HookAction},
    ec2,
    ids::InstanceId,
    rate::{Budget, Call, Quota, Urgency},
    scaling::{Group, HEARTBEAT_TIMEOUT, HOOK_TAG, Hook, Lifecycle, Member, ReadPlan},
};

use super::{AwsError, Fault, QUICK, Request, configure, count, limiter::Limiter, unless};
use crate::Clock;

const TERMINATING: &str = "autoscaling:EC2_INSTANCE_TERMINATING";
const MOST_INSTANCES: usize = 50;
const MOST_GROUPS: i32 = 100;

pub struct Scaling {
    client: aws_sdk_autoscaling::Client,
    hook: String,
    limiter: Limiter,
    plan: Mutex<ReadPlan>,
}

/// A group, and what else its listing shows.
pub struct Listed {
    pub group: Group,
    /// The service that alone may change it, or put a hook on it.
    pub operator: Option<String>,
    /// Without those of its warm pool.
    pub members: Vec<Member>,
    /// Its `MaxSize` is 0.
    pub is_closed: bool,
    /// The load balancers that Auto Scaling drains by itself, before any hook fires.
    pub attached: Vec<BalancerId>,
}

impl Scaling {
    pub fn new(sdk: &SdkConfig, hook: String, share_percent: u32, clock: &Clock) -> Self {
        Self {
            client: aws_sdk_autoscaling::Client::new(&configure(sdk, QUICK)),
            hook,
            limiter: Limiter::new(Budget::new(Quota::AUTO_SCALING, share_percent), clock),
            plan: Mutex::default(),
        }
    }

    pub fn plan(&self) -> MutexGuard<'_, ReadPlan> {
        self.plan.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn request(&self, action: &'static str, attempt: impl Into<String>) -> Request<'_> {
        Request::new(action, attempt).limited(&self.limiter, Call::Read, Urgency::Ordinary)
    }

    /// For a call on which an instance waits. It may use the whole limit, and other calls wait while it does.
    fn urgent_request(&self, action: &'static str, attempt: String) -> Request<'_> {
        Request::new(action, attempt).limited(&self.limiter, Call::Write, Urgency::Urgent)
    }

    /// Whether the action is live. One that has ended, like a hook or group that was deleted, is "invalid".
    pub async fn heartbeat(&self, instance: &InstanceId, action: &HookAction) -> Result<bool, AwsError> {
        let call = (self.client.record_lifecycle_action_heartbeat())
            .lifecycle_hook_name(&self.hook)
            .auto_scaling_group_name(&action.group)
            .set_lifecycle_action_token(action.token.clone())
            .instance_id(instance.as_str());
        let request = self
            .urgent_request("autoscaling:RecordLifecycleActionHeartbeat", format!("heartbeat {instance}"));
        Ok(unless(Fault::Invalid, request.send(|| call.clone().send()).await)?.is_some())
    }

    /// Whether the action was live until this call. Never `ABANDON`, which would cancel other hooks.
    pub async fn complete(&self, instance: &InstanceId, action: &HookAction) -> Result<bool, AwsError> {
        let call = (self.client.complete_lifecycle_action())
            .lifecycle_hook_name(&self.hook)
            .auto_scaling_group_name(&action.group)
            .set_lifecycle_action_token(action.token.clone())
            .instance_id(instance.as_str())
            .lifecycle_action_result("CONTINUE");
        let request = self.urgent_request(
            "autoscaling:CompleteLifecycleAction",
            format!("complete the hook of {instance}"),
        );
        Ok(unless(Fault::Invalid, request.send(|| call.clone().send()).await)?.is_some())
    }

    pub async fn member(&self, instance: &InstanceId) -> Result<Option<Member>, AwsError> {
        Ok(self.members(std::slice::from_ref(instance)).await?.pop())
    }

    /// An instance that is in no group is left out.
    pub async fn members(&self, instances: &[InstanceId]) -> Result<Vec<Member>, AwsError> {
        let mut members = Vec::new();
        for batch in instances.chunks(MOST_INSTANCES) {
            members.extend(self.describe(Some(batch.iter().map(InstanceId::to_string).collect())).await?);
        }
        Ok(members)
    }

    /// The instances that wait in some hook, in any group.
    pub async fn waiting(&self) -> Result<Vec<Member>, AwsError> {
        let mut members = self.describe(None).await?;
        self.plan().listed(members.len());
        members.retain(|member| member.state == Lifecycle::Waiting);
        Ok(members)
    }

    async fn describe(&self, ids: Option<Vec<String>>) -> Result<Vec<Member>, AwsError> {
        let request = self.request("autoscaling:DescribeAutoScalingInstances", "read Auto Scaling instances");
        let call = self
            .client
            .describe_auto_scaling_instances()
            .max_records(MOST_INSTANCES as i32)
            .set_instance_ids(ids);
        let send = |token| call.clone().set_next_token(token).send();
        request
            .pages(
                send,
                |page| page.next_token(),
                |page| page.auto_scaling_instances().iter().filter_map(member).collect(),
            )
            .await
    }

    /// All groups, or the one with this name.
    pub async fn groups(&self, name: Option<&str>) -> Result<Vec<Group>, AwsError> {
        Ok(self.list(name, None).await?.into_iter().map(|it| it.group).collect())
    }

    pub async fn group(&self, name: &str) -> Result<Option<Listed>, AwsError> {
        Ok(self.list(Some(name), None).await?.pop())
    }

    /// Whether any of the cluster's groups may have an instance.
    pub async fn has_an_open_group(&self, cluster: &str) -> Result<bool, AwsError> {
        let is_ours = |listed: &Listed| ec2::clusters(&listed.group.tags).any(|name| name == cluster);
        Ok(self.tagged_groups(Some(cluster)).await?.iter().any(|listed| !listed.is_closed && is_ours(listed)))
    }

    pub async fn all_groups(&self) -> Result<Vec<Listed>, AwsError> {
        self.list(None, None).await
    }

    /// Every group that [`Group::wants_hook`], and few others. Filters can only narrow each other, so it takes two.
    pub(crate) async fn tagged_groups(&self, cluster: Option<&str>) -> Result<Vec<Listed>, AwsError> {
        let mut keys = Filter::builder().name("tag-key").values(HOOK_TAG);
        let mut groups = Vec::new();
        if let Some(cluster) = cluster {
            keys = keys.values(format!("kubernetes.io/cluster/{cluster}")).values("aws:eks:cluster-name");
            let named = Filter::builder().name("tag:eks:cluster-name").values(cluster);
            groups = self.list(None, Some(named.build())).await?;
        }
        groups.extend(self.list(None, Some(keys.build())).await?);
        groups.sort_by(|a, b| a.group.name.cmp(&b.group.name));
        groups.dedup_by(|a, b| a.group.name == b.group.name);
        Ok(groups)
    }

    async fn list(&self, name: Option<&str>, filter: Option<Filter>) -> Result<Vec<Listed>, AwsError> {
        let request = self.request("autoscaling:DescribeAutoScalingGroups", "read Auto Scaling groups");
        let call = (self.client.describe_auto_scaling_groups())
            .max_records(MOST_GROUPS)
            .set_auto_scaling_group_names(name.map(|name| vec![name.to_owned()]))
            .set_filters(filter.map(|filter| vec![filter]));
        let send = |token| call.clone().set_next_token(token).send();
        request
            .pages(
                send,
                |page| page.next_token(),
                |page| page.auto_scaling_groups().iter().filter_map(group).collect(),
            )
            .await
    }

    /// The hook with our name, if the group exists and has one.
    pub async fn hook(&self, group: &str) -> Result<Option<Hook>, AwsError> {
        let request =
            self.request("autoscaling:DescribeLifecycleHooks", format!("read the hooks of {group}"));
        let answer = request
            .send(|| self.client.describe_lifecycle_hooks().auto_scaling_group_name(group).send())
            .await;
        let hooks =
            unless(Fault::Invalid, answer)?.and_then(|answer| answer.lifecycle_hooks).unwrap_or_default();
        Ok(hooks.iter().find(|hook| hook.lifecycle_hook_name() == Some(&self.hook)).map(|hook| Hook {
            on_terminate: hook.lifecycle_transition() == Some(TERMINATING),
            heartbeat_seconds: count(hook.heartbeat_timeout()),
            global_seconds: hook.global_timeout().map_or(u32::MAX, |seconds| count(Some(seconds))),
            abandons: hook.default_result() != Some("CONTINUE"),
        }))
    }

    pub async fn has_our_hook(&self, group: &str) -> Result<bool, AwsError> {
        Ok(self.hook(group).await?.is_some_and(|hook| hook.on_terminate))
    }

    pub async fn put_hook(&self, group: &str) -> Result<(), AwsError> {
        let call = (self.client.put_lifecycle_hook())
            .lifecycle_hook_name(&self.hook)
            .auto_scaling_group_name(group)
            .lifecycle_transition(TERMINATING)
            .heartbeat_timeout(HEARTBEAT_TIMEOUT.as_secs() as i32)
            .default_result("CONTINUE");
        let request = self.request("autoscaling:PutLifecycleHook", format!("put our hook on {group}"));
        request.send(|| call.clone().send()).await.map(drop)
    }

    /// Opts the group in to our hook. Its instances do not get the tag.
    pub(crate) async fn tag_for_hook(&self, group: &str) -> Result<(), AwsError> {
        let tag = Tag::builder().resource_type("auto-scaling-group").resource_id(group);
        let tag = tag.key(HOOK_TAG).value(&self.hook).propagate_at_launch(false).build();
        let call = self.client.create_or_update_tags().tags(tag);
        let request = self.request("autoscaling:CreateOrUpdateTags", format!("tag {group}"));
        request.send(|| call.clone().send()).await.map(drop)
    }

    /// This releases the instances that wait in it.
    pub async fn delete_hook(&self, group: &str) -> Result<(), AwsError> {
        let call = self
            .client
            .delete_lifecycle_hook()
            .lifecycle_hook_name(&self.hook)
            .auto_scaling_group_name(group);
        let request =
            self.request("autoscaling:DeleteLifecycleHook", format!("remove our hook from {group}"));
        request.send(|| call.clone().send()).await.map(drop)
    }
}

fn member(it: &AutoScalingInstanceDetails) -> Option<Member> {
    Some(Member {
        instance: it.instance_id()?.parse().ok()?,
        group: it.auto_scaling_group_name()?.to_owned(),
        state: Lifecycle::parse(it.lifecycle_state()?),
    })
}

fn group(it: &AutoScalingGroup) -> Option<Listed> {
    let tags = it.tags().iter().filter_map(|tag| Some((tag.key()?.into(), tag.value().unwrap_or("").into())));
    let name = it.auto_scaling_group_name()?;
    let members = Vec::from_iter(it.instances().iter().filter_map(|it| {
        let state = it.lifecycle_state().map_or(Lifecycle::Other, |state| Lifecycle::parse(state.as_str()));
        Some(Member { instance: it.instance_id()?.parse().ok()?, group: name.to_owned(), state })
    }));
    let instances = members.iter().map(|member| member.instance.clone()).collect();
    Some(Listed {
        group: Group { name: name.to_owned(), tags: tags.collect(), instances },
        operator: it.operator().map(|operator| operator.principal().unwrap_or("another service").to_owned()),
        members,
        is_closed: it.max_size() == Some(0),
        attached: it
            .target_group_arns()
            .iter()
            .chain(it.load_balancer_names())
            .map(|id| id.clone().into())
            .collect(),
    })
}
