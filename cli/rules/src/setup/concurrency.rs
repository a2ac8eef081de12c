//! How much of the account's Lambda concurrency the stack can reserve. Asking for more rolls it back.

use super::Advice;

/// Lambda lets no function reserve the last of it.
const KEPT_BY_LAMBDA: u32 = 100;
/// The template's defaults.
const REAP: u32 = 5;
const GATE: u32 = 250;
/// Under a smaller bound, draining a few nodes would throttle the gate.
const LEAST_FOR_GATE: u32 = 50;

pub(super) fn reserve(unreserved: u32, advice: &mut Advice) {
    let spare = unreserved.saturating_sub(KEPT_BY_LAMBDA);
    let has_only = format!("The account has only {unreserved} of Lambda concurrency unreserved");
    if spare < REAP {
        advice.set("ReapReservedConcurrency", "none");
        advice.say(format!("{has_only}, so reap reserves none."));
    }
    // The other half is left for the account's other functions.
    let for_gate = spare.saturating_sub(REAP) / 2;
    if !advice.adds_gate() || for_gate >= GATE {
        return;
    }
    if for_gate >= LEAST_FOR_GATE {
        advice.set("GateReservedConcurrency", for_gate);
        advice.say(format!(
            "{has_only}, so the gate takes {for_gate}. Evictions beyond that go through unheld."
        ));
    } else {
        advice.set("GateReservedConcurrency", "none");
        advice.say(format!(
            "{has_only}, so the gate has no bound, and a flood of its URL could starve drain. Ask AWS for more."
        ));
    }
}
