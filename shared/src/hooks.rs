//! Our lifecycle hook on the groups, and the instances that wait in it.

use std::collections::HashMap;

use offramp_core::{
    scaling::{Group, Hook, Member, needs_install},
    settings::Mode,
};
use tracing::info;

use crate::{Offramp, aws::AwsError, error::note};

/// The groups that should have our hook, or have it. Finding the latter takes a call for every group.
pub async fn list(offramp: &Offramp) -> Result<Vec<(Group, Option<Hook>)>, AwsError> {
    let mut listed = Vec::new();
    for group in offramp.scaling.groups(None).await? {
        let hook = offramp.scaling.hook(&group.name).await?;
        if hook.is_some() || group.wants_hook(&offramp.settings) {
            listed.push((group, hook));
        }
    }
    Ok(listed)
}

/// Gives the groups whose hook was written. One group's failure does not stop the others.
pub async fn install(offramp: &Offramp, failures: &mut Vec<String>) -> Vec<String> {
    let Offramp { scaling, settings, .. } = offramp;
    let mut installed = Vec::new();
    for group in note(failures, scaling.groups(None).await).unwrap_or_default() {
        if group.wants_hook(settings)
            && note(failures, scaling.hook(&group.name).await).is_some_and(needs_install)
        {
            info!(group = group.name, mode = %settings.mode, "installing our hook");
            if settings.mode == Mode::Act && note(failures, scaling.put_hook(&group.name).await).is_some() {
                installed.push(group.name);
            }
        }
    }
    installed
}

/// The instances that wait in some hook of a group that has ours. Only a heartbeat tells whether it is ours.
pub async fn waiting(offramp: &Offramp, failures: &mut Vec<String>) -> Vec<Member> {
    let mut hooked: HashMap<String, bool> = HashMap::new();
    let mut waiting = note(failures, offramp.scaling.waiting().await).unwrap_or_default();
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
