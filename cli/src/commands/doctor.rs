//! `doctor`.

use std::collections::BTreeMap;

use offramp_shared::{Error, command::VERSION, doctor, gate};
use serde_json::json;

use super::audit;
use crate::{output::note, session::Session};

pub async fn run(session @ Session { offramp, out, .. }: &Session, ignored: &[&str]) -> Result<bool, Error> {
    out.progress("checking rights, hooks, load balancers and pods");
    let mut found = doctor::examine_operator(offramp).await?;
    if let Some(deployment) = session.stack.deployment() {
        found.findings.extend(deployment.findings(offramp.settings.table()?, VERSION, offramp.clock.now()));
        let is_in_reach =
            offramp.cluster.is_some() && found.findings.iter().all(|it| it.check != "cluster-access");
        if is_in_reach && !offramp_core::gate::CHECKS.iter().all(|check| ignored.contains(check)) {
            out.progress("checking the gate");
            match gate::examine(offramp, deployment.gate_mode()).await {
                Ok(findings) => found.findings.extend(findings),
                Err(error) => found.failures.push(error.to_string()),
            }
        }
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
