//! Auto Scaling. Every call that names a hook names ours: there is no way to touch another.

use aws_config::SdkConfig;
use aws_sdk_autoscaling::types::{AutoScalingGroup, AutoScalingInstanceDetails};
use offramp_core::{
    drain::HookAction,
    ids::InstanceId,
    scaling::{Group, HEARTBEAT_TIMEOUT, Hook, Lifecycle, Member},
};

use super::{AwsError, Fault, QUICK, Request, configure, count, unless};

const TERMINATING: &str = "autoscaling:EC2_INSTANCE_TERMINATING";
const MOST_INSTANCES: usize = 50;
const MOST_GROUPS: i32 = 100;

pub struct Scaling {
    client: aws_sdk_autoscaling::Client,
    hook: String,
}

impl Scaling {
    pub(crate) fn new(sdk: &SdkConfig, hook: String) -> Self {
        Self { client: aws_sdk_autoscaling::Client::new(&configure(sdk, QUICK)), hook }
    }

    /// Whether the action is live. One that has ended, like a hook or group that was deleted, is "invalid".
    pub async fn heartbeat(&self, instance: &InstanceId, action: &HookAction) -> Result<bool, AwsError> {
        let call = (self.client.record_lifecycle_action_heartbeat())
            .lifecycle_hook_name(&self.hook)
            .auto_scaling_group_name(&action.group)
            .set_lifecycle_action_token(action.token.clone())
            .instance_id(instance.as_str());
        let request =
            Request::new("autoscaling:RecordLifecycleActionHeartbeat", format!("heartbeat {instance}"));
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
        let request =
            Request::new("autoscaling:CompleteLifecycleAction", format!("complete the hook of {instance}"));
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
        members.retain(|member| member.state == Lifecycle::Waiting);
        Ok(members)
    }

    async fn describe(&self, ids: Option<Vec<String>>) -> Result<Vec<Member>, AwsError> {
        let request = Request::new("autoscaling:DescribeAutoScalingInstances", "read Auto Scaling instances");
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
        let request = Request::new("autoscaling:DescribeAutoScalingGroups", "read Auto Scaling groups");
        let names = name.map(|name| vec![name.to_owned()]);
        let call = self
            .client
            .describe_auto_scaling_groups()
            .max_records(MOST_GROUPS)
            .set_auto_scaling_group_names(names);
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
            Request::new("autoscaling:DescribeLifecycleHooks", format!("read the hooks of {group}"));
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
        let request = Request::new("autoscaling:PutLifecycleHook", format!("put our hook on {group}"));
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
            Request::new("autoscaling:DeleteLifecycleHook", format!("remove our hook from {group}"));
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

fn group(it: &AutoScalingGroup) -> Option<Group> {
    let tags = it.tags().iter().filter_map(|tag| Some((tag.key()?.into(), tag.value().unwrap_or("").into())));
    Some(Group {
        name: it.auto_scaling_group_name()?.to_owned(),
        tags: tags.collect(),
        instances: it.instances().iter().filter_map(|it| it.instance_id()?.parse().ok()).collect(),
    })
}
