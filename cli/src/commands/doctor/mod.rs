//! `doctor`.

mod patches;
mod view;

use std::{collections::BTreeMap, path::Path};

use offramp_model::{deployment, finding::Severity, protection::Guards, settings::Mode};
use offramp_shared::{Error, VERSION, doctor, error::note as note_failure};
use serde_json::json;

use crate::{
    output::note,
    session::{Session, Stack},
};

pub(crate) async fn run(
    session @ Session { offramp, out, .. }: &Session,
    ignored: &[&str],
    patches: Option<&Path>,
) -> Result<bool, Error> {
    let (deployment, mut holds) = (session.stack.deployment(), doctor::gate_of(&offramp.settings));
    let mut of_the_gate = Ok(Vec::new());
    if let Some(deployment) = deployment {
        holds = deployment.gate_caps().filter(|_| deployment.gate_mode() == Some(Mode::Act));
        if offramp.cluster.is_some()
            && !offramp_gate_rules::CHECKS.iter().all(|check| ignored.contains(check))
        {
            out.progress("checking the gate");
            of_the_gate =
                offramp_gate::examine(offramp, deployment.gate_mode()).await.map(|(findings, works)| {
                    holds = holds.filter(|_| works);
                    findings
                });
        }
    }
    out.progress("checking rights, hooks, load balancers and pods");
    let drain = deployment.map_or(offramp.settings.mode, |deployment| deployment.drain_mode());
    let mut found = doctor::examine_for_operator(offramp, Guards { drain, gate: holds }).await?;
    match of_the_gate {
        Ok(findings) => found.findings.extend(findings),
        Err(_) if found.findings.iter().any(|it| it.check == "cluster-access") => {}
        Err(error) => found.failures.push(error.to_string()),
    }
    if let Some(deployment) = deployment {
        found.findings.extend(deployment.findings(offramp.settings.table()?, VERSION, offramp.clock.now()));
    }
    if let Stack::NothingStored(stack) = &session.stack {
        found.findings.push(deployment::silent(stack, None));
    }
    found.findings.retain(|finding| !ignored.contains(&finding.check));
    found.findings.sort_by_key(|finding| finding.severity);
    found.findings.iter_mut().for_each(|finding| finding.fix = session.pasteable(&finding.fix));
    for (_, fix) in found
        .workloads
        .iter_mut()
        .flat_map(|row| &mut row.grounds)
        .filter_map(|ground| ground.remedy.as_mut())
    {
        *fix = session.pasteable(fix);
    }
    let written = patches
        .and_then(|folder| note_failure(&mut found.failures, patches::write(folder, &found.workloads)));

    let mut value = json!(found);
    value["workloads"] = json!(found.workloads);
    let is_whole = out.result(&value, &found.failures, || view::print(&found));
    let sound = is_whole && found.findings.iter().all(|finding| finding.severity == Severity::Note);
    session.note_if_no_cluster();
    written.into_iter().flatten().for_each(note);

    let mut by_reason: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    found.not_proved.iter().for_each(|it| by_reason.entry(&it.reason).or_default().push(it.action));
    for (reason, actions) in by_reason {
        note(format!("not proved ({reason}): {}", actions.join(", ")));
    }
    if let Some(why) = session.stack.why_unknown() {
        note(format!("the stack's version and modes were not checked: {why}"));
    }
    Ok(sound)
}
