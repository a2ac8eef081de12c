//! `hooks` and `release`.

use offramp_cli_rules::{names::NodeName, times::spoken};
use offramp_model::{
    drain::HookAction,
    scaling::{HEARTBEAT_TIMEOUT, HOOK_TAG, Member},
};
use offramp_shared::{Error, Offramp, doctor::checks, hooks};
use serde_json::json;

use crate::{
    args::Hooks,
    nodes,
    output::{Output, can_ask, line, note, table},
    session::{Session, Stack},
};

pub(crate) async fn run(
    session @ Session { offramp, out, .. }: &Session,
    action: Hooks,
) -> Result<bool, Error> {
    if let Hooks::Install { yes, .. } = action {
        vouch_for_the_stack(session, yes)?;
    }
    out.progress("reading the Auto Scaling groups");
    let (name, mut failures) = (&offramp.settings.hook, Vec::new());
    match action {
        Hooks::List => list(session).await,
        Hooks::Install { group, .. } => install(session, group).await,
        Hooks::Remove => {
            let mut removed = Vec::new();
            for (group, _) in hooks::list(offramp)
                .await?
                .into_iter()
                .filter(|(_, hook)| hook.is_some_and(|it| it.on_terminate))
            {
                match offramp.scaling.delete_hook(&group.name).await {
                    Ok(()) => removed.push(group.name),
                    Err(error) => failures.push(error.to_string()),
                }
            }
            Ok(out.result(&json!({"removed": removed}), &failures, || {
                each_or(
                    &removed,
                    |group| format!("Took the hook {name} off {group}."),
                    "No hook was removed.",
                );
                line("A stack with InstallHooks=true puts it back within five minutes.");
            }))
        }
    }
}

/// A hook that nothing answers delays every termination. It is allowed, as a stack may be deployed next.
fn vouch_for_the_stack(session: &Session, yes: bool) -> Result<(), Error> {
    let Stack::Missing(name) = &session.stack else { return Ok(()) };
    session.out.warn(format!(
        "there is no such stack as {name} in this account and region, so nothing would answer the hook, and \
         each instance would wait in it for {} before it terminates undrained",
        spoken(HEARTBEAT_TIMEOUT)
    ));
    if yes || !can_ask() || session.out.confirm("Install it anyway?") {
        return Ok(());
    }
    Err(Error::Refused("no hook was written".into()))
}

async fn install(
    session @ Session { offramp, out, .. }: &Session,
    only: Option<String>,
) -> Result<bool, Error> {
    let (mut checked, mut otherwise) = (hooks::Checked::default(), "No hook was written.".to_owned());
    if let Some(group) = only {
        if hooks::install_on(offramp, &group).await? {
            checked.installed.push(group);
        }
    } else {
        let groups = hooks::wanted(offramp).await?;
        if groups.is_empty() && hooks::list(offramp).await?.is_empty() {
            otherwise = needs_no_hook(session).await?.ok_or_else(|| Error::Refused(no_groups(session)))?;
        }
        checked = hooks::check(offramp, groups, true).await;
    }
    let name = &offramp.settings.hook;
    Ok(out.result(&json!({"installed": checked.installed}), &checked.failures, || {
        each_or(&checked.installed, |group| format!("Put the hook {name} on {group}."), &otherwise);
    }))
}

/// For when no group has our hook or should: why that is well, if it is. Fails if the cluster's name is wrong.
async fn needs_no_hook(session: &Session) -> Result<Option<String>, Error> {
    let Some(cluster) = &session.offramp.cluster else { return Ok(None) };
    cluster.reach().await?;
    Ok(Some(format!(
        "The cluster {} has no Auto Scaling group that takes a hook. Karpenter's nodes take none, and `{}` says \
         whether they need the gate.",
        cluster.name(),
        session.suggest("doctor")
    )))
}

fn no_groups(session: &Session) -> String {
    let hook = &session.offramp.settings.hook;
    let cluster = if session.may_lack_its_cluster() { "pass --cluster, " } else { "" };
    format!(
        "no Auto Scaling group has the hook {hook} or should: {cluster}run `hooks install --group NAME`, or tag a \
         group {HOOK_TAG}={hook}"
    )
}

async fn list(session @ Session { offramp, out, .. }: &Session) -> Result<bool, Error> {
    let groups = hooks::list(offramp).await?;
    let needs_none = if groups.is_empty() { needs_no_hook(session).await? } else { None };
    let problems = |(group, hook): &(_, _)| {
        Vec::from_iter(checks::group(group, *hook, &offramp.settings).iter().map(|it| it.check))
    };
    let entries: Vec<_> =
        groups.iter().map(|it| json!({"group": it.0.name, "hook": it.1, "problems": problems(it)})).collect();
    out.result(&entries, &[], || {
        if groups.is_empty() {
            return line(needs_none.clone().unwrap_or_else(|| no_groups(session)));
        }
        let rows = groups.iter().map(|it @ (group, hook)| {
            let timeout = hook.map_or("none".to_owned(), |hook| format!("{} s", hook.heartbeat_seconds));
            [group.name.clone(), group.instances.len().to_string(), timeout, problems(it).join(", ")]
        });
        table(["AUTO SCALING GROUP", "INSTANCES", "HOOK", "PROBLEMS"], rows);
    });
    Ok(needs_none.is_some() || (!groups.is_empty() && groups.iter().all(|it| problems(it).is_empty())))
}

/// Of one instance or, with `None`, of all.
pub(crate) async fn release(offramp: &Offramp, out: &Output, node: Option<NodeName>) -> Result<bool, Error> {
    let only = nodes::resolve(offramp, node.as_slice()).await?.pop();
    let (mut released, mut failures) = (Vec::new(), Vec::new());
    let waiting = hooks::waiting_anywhere(offramp, &mut failures).await;
    for Member { instance, group, .. } in
        waiting.into_iter().filter(|it| only.as_ref().is_none_or(|id| it.instance == *id))
    {
        match offramp.scaling.complete(&instance, &HookAction { group, token: None }).await {
            Ok(was_live) => released.extend(was_live.then_some(instance)),
            Err(error) => failures.push(error.to_string()),
        }
    }
    if let Some(instance) = only {
        let is_done = !released.is_empty();
        let unhooked = format!("{instance} is not waiting in the hook {}", offramp.settings.hook);
        match offramp_gate::release(offramp, &instance).await {
            Ok(true) => released = vec![instance],
            // The hook is the way out when the table is broken.
            Err(Error::Setting(_)) | Ok(false) if is_done => {}
            Err(error) if is_done => note(format!("any hold of the gate's is left: {error}")),
            Ok(false) if failures.is_empty() => {
                return Err(Error::Refused(format!("{unhooked}, and the gate does not hold it")));
            }
            Err(Error::Setting(_)) if failures.is_empty() => {
                return Err(Error::Refused(format!("{unhooked}; to end a hold of the gate's, pass --stack")));
            }
            Err(Error::Setting(_)) | Ok(false) => {}
            Err(error) => failures.push(error.to_string()),
        }
    }
    Ok(out.result(&json!({"released": released}), &failures, || {
        each_or(&released, |instance| format!("Released {instance}."), "No instance was released.");
    }))
}

fn each_or<T>(items: &[T], each: impl Fn(&T) -> String, otherwise: &str) {
    items.iter().map(each).for_each(line);
    if items.is_empty() {
        line(otherwise);
    }
}
