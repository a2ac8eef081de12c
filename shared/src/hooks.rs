//! Our lifecycle hook on the groups, and the instances that wait in it.

use std::collections::HashMap;

use offramp_model::{
    scaling::{Group, Hook, Lifecycle, Member, needs_install, obstacle_to_hook},
    settings::Mode,
    setup::check_vpc,
};
use tracing::info;

use crate::{
    Error, Offramp,
    aws::{AwsError, Listed},
    error::note,
};

/// The groups that should have our hook, or have it. Finding the latter takes a call for every group.
pub async fn list(offramp: &Offramp) -> Result<Vec<(Group, Option<Hook>)>, AwsError> {
    let can_have_it = |it: &Listed| it.operator.is_none() && it.group.wants_hook(&offramp.settings);
    let possible = survey(offramp).await?.into_iter().filter(|(it, hook)| hook.is_some() || can_have_it(it));
    Ok(possible.map(|(listed, hook)| (listed.group, hook)).collect())
}

/// Every group, with its hook of our name.
pub async fn survey(offramp: &Offramp) -> Result<Vec<(Listed, Option<Hook>)>, AwsError> {
    let mut found = Vec::new();
    for listed in offramp.scaling.all_groups().await? {
        let hook = offramp.scaling.hook(&listed.group.name).await?;
        found.push((listed, hook));
    }
    Ok(found)
}

/// The groups that should have our hook, and can take it.
pub async fn wanted(Offramp { scaling, settings, .. }: &Offramp) -> Result<Vec<Group>, AwsError> {
    let mut tagged = scaling.tagged_groups(settings.cluster.as_deref()).await?;
    tagged.retain(|listed| listed.operator.is_none() && listed.group.wants_hook(settings));
    Ok(tagged.into_iter().map(|listed| listed.group).collect())
}

/// What came of [`check`].
#[derive(Debug, Default)]
pub struct Checked {
    /// The names of the groups whose hook was written.
    pub installed: Vec<String>,
    /// The groups that were left without it.
    pub unhooked: Vec<Group>,
    pub failures: Vec<String>,
}

/// Reads each group's hook and, if it `installs`, writes one that is missing or unsound. One group's failure does
/// not stop the others. A hook that this process has found is read again only every five minutes.
pub async fn check(offramp: &Offramp, mut groups: Vec<Group>, installs: bool) -> Checked {
    let Offramp { scaling, settings, clock, .. } = offramp;
    let plan = scaling.plan().advance(clock.now()).clone();
    groups.retain(|group| plan.reads_hook_of(&group.name));

    let mut checked = Checked::default();
    for group in groups {
        let Some(hook) = note(&mut checked.failures, scaling.hook(&group.name).await) else { continue };
        if installs && needs_install(hook) {
            info!(group = group.name, mode = %settings.mode, "installing our hook");
            if settings.mode == Mode::Observe {
                scaling.plan().found_hooked(&group.name);
            } else if note(&mut checked.failures, scaling.put_hook(&group.name).await).is_some() {
                scaling.plan().found_hooked(&group.name);
                checked.installed.push(group.name);
                continue;
            }
        } else if !needs_install(hook) && hook.is_some_and(|hook| hook.on_terminate) {
            scaling.plan().found_hooked(&group.name);
        }
        if !hook.is_some_and(|hook| hook.on_terminate) {
            checked.unhooked.push(group);
        }
    }
    checked
}

/// Hooks one group, and tags it so that drain keeps the hook there. Says whether the hook was written.
pub async fn install_on(offramp: &Offramp, name: &str) -> Result<bool, Error> {
    let Offramp { ec2, scaling, settings, .. } = offramp;
    let Some(Listed { group, operator, .. }) = scaling.group(name).await? else {
        return Err(Error::Refused(format!("this account and region have no Auto Scaling group {name:?}")));
    };
    let hook = scaling.hook(name).await?;
    if let Some(obstacle) = obstacle_to_hook(&group, operator.as_deref(), hook, &settings.hook) {
        return Err(Error::Refused(obstacle));
    }
    // A group is in one VPC, so one instance tells which.
    if let (Ok(vpc), Some(instance)) = (settings.vpc(), group.instances.first()) {
        for instance in ec2.instances_by_id(std::slice::from_ref(instance)).await? {
            check_vpc(format!("the Auto Scaling group {name}"), instance.vpc.as_ref(), vpc)?;
        }
    }
    if group.tagged_hook().is_none() {
        scaling.tag_for_hook(name).await?;
    }
    if needs_install(hook) {
        scaling.put_hook(name).await?;
    }
    Ok(needs_install(hook))
}

/// The instances that wait in some hook of a group that has ours. Only a heartbeat tells whether it is ours.
///
/// In a large account, only a process's first call and one every five minutes look beyond the tagged groups.
pub async fn waiting(offramp: &Offramp, failures: &mut Vec<String>) -> Vec<Member> {
    let Offramp { scaling, settings, clock, .. } = offramp;
    if scaling.plan().advance(clock.now()).lists_whole_account() {
        return waiting_anywhere(offramp, failures).await;
    }
    let groups = note(failures, scaling.tagged_groups(settings.cluster.as_deref()).await).unwrap_or_default();
    let waiting = groups.into_iter().flat_map(|it| it.members).filter(|it| it.state == Lifecycle::Waiting);
    in_hooked_groups(offramp, waiting.collect(), failures).await
}

/// As [`waiting`], always in every group.
pub async fn waiting_anywhere(offramp: &Offramp, failures: &mut Vec<String>) -> Vec<Member> {
    let waiting = note(failures, offramp.scaling.waiting().await).unwrap_or_default();
    in_hooked_groups(offramp, waiting, failures).await
}

async fn in_hooked_groups(
    offramp: &Offramp,
    mut waiting: Vec<Member>,
    failures: &mut Vec<String>,
) -> Vec<Member> {
    let mut hooked: HashMap<String, bool> = HashMap::new();
    for Member { group, .. } in &waiting {
        if !hooked.contains_key(group) {
            hooked.insert(
                group.clone(),
                note(failures, offramp.scaling.has_our_hook(group).await) == Some(true),
            );
        }
    }
    waiting.retain(|member| hooked[&member.group]);
    waiting
}
