//! `doctor`.

use std::collections::BTreeMap;

use offramp_model::settings::Mode;
use offramp_shared::{Error, VERSION, doctor};
use serde_json::json;

use super::audit;
use crate::{output::note, session::Session};

pub(crate) async fn run(
    session @ Session { offramp, out, .. }: &Session,
    ignored: &[&str],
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
    let mut found = doctor::examine_for_operator(offramp, holds).await?;
    match of_the_gate {
        Ok(findings) => found.findings.extend(findings),
        Err(_) if found.findings.iter().any(|it| it.check == "cluster-access") => {}
        Err(error) => found.failures.push(error.to_string()),
    }
    if let Some(deployment) = deployment {
        found.findings.extend(deployment.findings(offramp.settings.table()?, VERSION, offramp.clock.now()));
    }
    found.findings.retain(|finding| !ignored.contains(&finding.check));
    found.findings.sort_by_key(|finding| finding.severity);
    found.findings.iter_mut().for_each(|finding| finding.fix = session.pasteable(&finding.fix));
    let sound = audit::findings(session, &json!(found), &found.findings, &found.failures);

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
