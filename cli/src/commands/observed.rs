//! `status --observed`.

use offramp_cli_rules::{history::Filter, names::NodeName, times::spoken};
use offramp_model::{observed::Observed, seconds};
use offramp_shared::Error;

use crate::{
    nodes::resolve,
    output::{BAD, HEADING, NOTE, labelled, line, styled, table},
    session::Session,
};

const HELD: &str = "the gate would have held it";

pub(super) async fn run(
    session @ Session { offramp, out, .. }: &Session,
    node: Option<&NodeName>,
    filter: &Filter,
    limit: usize,
) -> Result<bool, Error> {
    let stored = offramp.store()?.observations().all().await?;
    let (mut found, failures) = (stored.items, stored.failures);
    if let Some(name) = node {
        // A node that has left is known only by what was stored.
        let live = resolve(offramp, std::slice::from_ref(name)).await.unwrap_or_default();
        let is_it = |id| name.instance() == Some(&id) || live.contains(&id);
        found.retain(|it| is_it(it.instance.clone()) || it.node.as_ref().is_some_and(|it| name.fits(it)));
    }
    found.retain(|it| filter.admits_observed(it));
    let (shown, older) = found.split_at(limit.min(found.len()));
    Ok(out.result(&shown, &failures, || {
        match node {
            _ if found.is_empty() => line("Observe mode has stored no such departure in the last 30 days."),
            Some(_) => shown.iter().for_each(|observed| detail(observed, session)),
            None => overview(shown),
        }
        if !older.is_empty() {
            line(format!("and {} older; --since, --limit or --json shows more", older.len()));
        }
    }))
}

fn estimate(it: &Observed) -> String {
    spoken(seconds(it.estimated_seconds.try_into().unwrap_or(0)))
}

fn overview(all: &[Observed]) {
    let rows = all.iter().map(|it| {
        let planned = |figure: String| if it.by_gate { "-".to_owned() } else { figure };
        let remark = it.failures.first().or(it.warnings.first()).cloned().unwrap_or_default();
        [
            format!("{:.0}", it.at),
            it.instance.to_string(),
            it.node.clone().unwrap_or("-".into()),
            it.trigger.clone(),
            planned(it.balancers.len().to_string()),
            planned(it.pods.len().to_string()),
            planned(estimate(it)),
            if it.by_gate { HELD.to_owned() } else { remark },
        ]
    });
    table(
        ["OBSERVED", "INSTANCE", "NODE", "TRIGGER", "LOAD BALANCERS", "PODS", "WOULD TAKE", "REMARK"],
        rows,
    );
    line("None of these was drained. Name a node to see what would have been done.");
}

fn detail(it: &Observed, session: &Session) {
    let node = it.node.as_ref().map(|node| format!(" ({node})")).unwrap_or_default();
    styled(HEADING, format!("{}{node}: {}, {:.0}", it.instance, it.trigger, it.at));
    if it.by_gate {
        let plan = session.suggest(format_args!("plan {}", it.instance));
        line(format!("  {HELD}; while the node is there, this shows for what: {plan}"));
        return line("");
    }
    for it in &it.balancers {
        let last = if it.last_healthy { ", as its last healthy target" } else { "" };
        line(format!("  would leave {}{last}, and wait {} s", it.name, it.wait_seconds));
    }
    for pod in &it.pods {
        let blocked = pod.blocking_budgets.iter().map(|budget| format!(", blocked by {budget}"));
        let groups = pod.target_groups.iter().map(|group| format!(", an ip target of {group}"));
        line(format!("  would {}: {}{}", pod.action, pod.name, String::from_iter(groups.chain(blocked))));
    }
    line(format!("  would take about {}", estimate(it)));
    it.warnings.iter().for_each(|warning| labelled(NOTE, "warning:", warning));
    it.failures.iter().for_each(|failure| labelled(BAD, "not seen:", failure));
    line("");
}
