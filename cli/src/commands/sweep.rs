//! `sweep`.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use offramp_model::{ec2::KEEP_TAG, ids::EniId, seconds, settings::Mode};
use offramp_shared::{Error, Offramp};
use offramp_sweep::{
    Effect, Entry, Report,
    rule::{Blocker, Verdict, security_group_blocker},
};
use serde_json::json;

use crate::output::{Output, line, note, table};

/// Between looks at owners that are shutting down.
const POLL: SignedDuration = seconds(5);
/// An instance that takes longer than this to shut down is stuck.
const LONGEST_SHUTDOWN: SignedDuration = seconds(900);

pub(crate) async fn run(
    offramp: &Offramp,
    out: &Output,
    only: Option<&EniId>,
    apply: bool,
    wait: bool,
) -> Result<bool, Error> {
    let mode = if apply { Mode::Act } else { Mode::Observe };
    let mut latest: BTreeMap<EniId, Entry> = BTreeMap::new();
    let (mut blockers, mut patience) = (Vec::new(), LONGEST_SHUTDOWN);
    let mut kept = BTreeSet::new();
    let failures = loop {
        out.progress("sweeping");
        let pass = offramp_sweep::run(offramp, mode, only, Timestamp::MAX).await?;
        let (next, mut failures) = (next_pass(offramp, &pass), pass.failures);
        latest.retain(|_, entry| entry.effect == Some(Effect::Deleted));
        latest.extend(pass.entries.into_iter().map(|entry| (entry.eni.clone(), entry)));
        if !wait {
            break failures;
        }
        if let Some(next) = next {
            out.milestone(format!("waiting for the grace to end at {next:.0}"));
            offramp.clock.sleep_until(next).await;
            continue;
        }
        let mut outlook = match offramp_sweep::outlook(offramp).await {
            Ok(outlook) => outlook,
            Err(error) => break [failures, vec![error.to_string()]].concat(),
        };
        // Waiting changes nothing for one that this pass has tried.
        let was_tried =
            |id| latest.get(id).is_some_and(|it| it.effect.is_some_and(|it| it != Effect::Skipped));
        let is_asked_for = |id: &EniId| only.is_none_or(|only| id == only);
        let awaited = outlook.deletable.iter().filter(|id| is_asked_for(id) && !was_tried(*id)).count();
        outlook.blockers.retain(|blocker| blocker.eni.as_ref().is_some_and(is_asked_for));
        kept = outlook.leaked_but_kept.into_iter().filter(is_asked_for).collect();
        blockers = outlook.blockers;
        if awaited > 0 && patience.is_zero() {
            failures.push(format!("gave up on {awaited} ENIs whose owners are still shutting down"));
        }
        if awaited == 0 || !failures.is_empty() {
            break failures;
        }
        if patience == LONGEST_SHUTDOWN {
            out.milestone(format!("waiting for the owners of {awaited} ENIs to shut down"));
        }
        patience -= POLL;
        offramp.clock.sleep_until(offramp.clock.now() + POLL).await;
    };

    let mut unchecked = None;
    if wait && only.is_none() {
        match offramp.ec2.security_groups(offramp.settings.vpc()?).await {
            Ok(groups) => blockers.extend(groups.into_iter().filter_map(security_group_blocker)),
            // Blockers do not change the status, so neither does a look for them that fails.
            Err(error) => unchecked = Some(error),
        }
    }

    let report = Report::new(mode, latest.into_values().collect(), failures);
    kept.extend(
        report.entries.iter().filter(|entry| entry.is_leaked_but_kept).map(|entry| entry.eni.clone()),
    );
    let mut value = json!(report);
    value["enis"] = json!(report.entries);
    if wait {
        value["blockers"] = json!(blockers);
    }
    let whole = out.result(&value, &report.failures, || {
        show(&report);
        show_blockers(&blockers);
    });
    if let Some(error) = unchecked {
        note(format!("security groups were not checked: {error}"));
    }
    if !kept.is_empty() {
        out.warn(format!(
            "sweep will not delete {} leaked ENIs: delete them yourself, add their kind to --sweep-kinds, or tag them \
             {KEEP_TAG}",
            kept.len()
        ));
    }
    let is_finding = |entry: &Entry| match entry.effect {
        Some(effect) => matches!(effect, Effect::Refused | Effect::Deferred),
        None => entry.leaked && !apply,
    };
    Ok(whole && kept.is_empty() && !report.entries.iter().any(is_finding))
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
            (Some(effect), _) => effect.to_string(),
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
        // A zero would read as if those of no known owner were well.
        _ if report.unowned_enis > 0 && report.entries.iter().all(|entry| !entry.leaked) => {
            "No ENI is proved to have leaked, so sweep deletes none.".to_owned()
        }
        Mode::Act => format!(
            "Freed {} addresses; leaked ENIs still hold {}.",
            report.addresses_freed, report.addresses_held
        ),
        Mode::Observe => format!(
            "Leaked ENIs hold {} addresses. Nothing was changed: --apply does that.",
            report.addresses_held
        ),
    });
    if report.unowned_enis > 0 {
        line(format!(
            "{} unattached ENIs of no known owner hold {} addresses. They may have leaked, and only you can tell.",
            report.unowned_enis, report.addresses_unowned
        ));
    }
    let is_other = |entry: &&Entry| entry.verdict == Verdict::Keep && !entry.leaked && !entry.is_unowned;
    let others = Vec::from_iter(report.entries.iter().filter(is_other));
    if !others.is_empty() {
        let addresses: u64 = others.iter().map(|it| it.addresses).sum();
        line(format!(
            "That leaves out {addresses} addresses on {} unattached ENIs, which are kept for the reasons above.",
            others.len()
        ));
    }
}

fn show_blockers(blockers: &[Blocker]) {
    if !blockers.is_empty() {
        line("");
        line("Sweep will not delete these, and they would block the deletion of their subnets or the VPC:");
        let rows = blockers.iter().map(|Blocker { eni, security_group, description, reason }| {
            let id = eni.as_ref().map(EniId::to_string).or(security_group.clone());
            [id.unwrap_or_default(), description.clone(), reason.clone()]
        });
        table(["ID", "DESCRIPTION", "REASON"], rows);
    }
}
