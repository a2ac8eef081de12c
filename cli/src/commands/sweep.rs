//! `sweep`.

use std::collections::BTreeMap;

use jiff::Timestamp;
use offramp_core::{ids::EniId, settings::Mode, sweep::Verdict};
use offramp_shared::{
    Error, Offramp,
    sweep::{self, Effect, Entry, Report},
};
use serde_json::json;

use crate::output::{Output, line, table};

pub async fn run(
    offramp: &Offramp,
    out: &Output,
    only: Option<&EniId>,
    apply: bool,
    wait: bool,
) -> Result<bool, Error> {
    let mode = if apply { Mode::Act } else { Mode::Observe };
    let mut latest: BTreeMap<EniId, Entry> = BTreeMap::new();
    let failures = loop {
        out.progress("sweeping");
        let pass = sweep::run(offramp, mode, only, Timestamp::MAX).await?;
        let next = next_pass(offramp, &pass).filter(|_| wait);
        latest.retain(|_, entry| entry.effect == Some(Effect::Deleted));
        latest.extend(pass.entries.into_iter().map(|entry| (entry.eni.clone(), entry)));
        let Some(next) = next else { break pass.failures };
        out.milestone(format!("waiting for the grace to end at {next:.0}"));
        offramp.clock.sleep_until(next).await;
    };

    let report = Report::new(mode, latest.into_values().collect(), failures);
    let mut value = json!(report);
    value["enis"] = json!(report.entries);
    let whole = out.result(&value, &report.failures, || show(&report));
    let is_finding = |entry: &Entry| match entry.effect {
        Some(effect) => matches!(effect, Effect::Refused | Effect::Deferred),
        None => entry.leaked && !apply,
    };
    Ok(whole && !report.entries.iter().any(is_finding))
}

/// When another pass would get further, if one would.
fn next_pass(offramp: &Offramp, pass: &Report) -> Option<Timestamp> {
    let (now, had) = (offramp.clock.now(), |effect| pass.effects.contains_key(&effect));
    let waiting =
        pass.entries.iter().filter(|entry| entry.verdict == Verdict::Wait).filter_map(|entry| entry.due);
    let marked = had(Effect::Marked).then(|| now + offramp.settings.sweep_grace);
    waiting.chain(marked).chain((had(Effect::Deferred) && had(Effect::Deleted)).then_some(now)).max()
}

fn show(report: &Report) {
    if report.entries.is_empty() {
        return line("The VPC has no unattached ENI.");
    }
    let rows = report.entries.iter().map(|entry| {
        let verdict = match (entry.effect, entry.due) {
            (Some(effect), _) => format!("{effect:?}").to_lowercase(),
            (None, Some(due)) if entry.verdict == Verdict::Wait => {
                format!("wait until {}", due.strftime("%T UTC"))
            }
            (None, _) => entry.verdict.to_string(),
        };
        [
            entry.eni.to_string(),
            entry.description.clone(),
            entry.addresses.to_string(),
            verdict,
            entry.reason.clone(),
        ]
    });
    table(["ENI", "DESCRIPTION", "ADDRESSES", "VERDICT", "REASON"], rows);
    line("");
    line(match report.mode {
        Mode::Act => format!(
            "Freed {} addresses; leaked ENIs still hold {}.",
            report.addresses_freed, report.addresses_held
        ),
        Mode::Observe => format!(
            "Leaked ENIs hold {} addresses. Nothing was changed: --apply does that.",
            report.addresses_held
        ),
    });
}
