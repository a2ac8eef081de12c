//! Our lifecycle hook on the groups, and the instances that wait in it.

use std::collections::HashMap;

use offramp_model::{
    scaling::{Group, Hook, Lifecycle, Member, needs_install},
    settings::Mode,
};
use tracing::info;

use crate::{
    Offramp,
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

/// Gives the groups whose hook was written. One group's failure does not stop the others. A hook that this
/// process has found sound is read again only every five minutes.
pub async fn install(offramp: &Offramp, failures: &mut Vec<String>) -> Vec<String> {
    let Offramp { scaling, settings, clock, .. } = offramp;
    let plan = scaling.plan().advance(clock.now()).clone();
    let mut groups =
        note(failures, scaling.tagged_groups(settings.cluster.as_deref()).await).unwrap_or_default();
    groups.retain(|it| {
        it.operator.is_none() && it.group.wants_hook(settings) && plan.reads_hook_of(&it.group.name)
    });

    let mut installed = Vec::new();
    for Group { name, .. } in groups.into_iter().map(|it| it.group) {
        let Some(hook) = note(failures, scaling.hook(&name).await) else { continue };
        if needs_install(hook) {
            info!(group = name, mode = %settings.mode, "installing our hook");
            if settings.mode == Mode::Act {
                let Some(()) = note(failures, scaling.put_hook(&name).await) else { continue };
                installed.push(name.clone());
            }
        }
        scaling.plan().found_hooked(&name);
    }
    installed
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
