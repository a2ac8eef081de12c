//! How `offramp doctor` tests the gate.
//!
//! A webhook that fails open fails in silence, so its configuration proves nothing. Doctor asks the API server for
//! a dry run of the eviction of a pod that does not exist. The gate knows that pod's name, tries its own reads, and
//! answers with warnings, which the API server passes on.

use offramp_model::{finding::Finding, settings::Mode, text::clip};

pub const POD: &str = "offramp-doctor-probe";
/// The name of the ValidatingWebhookConfiguration.
pub const WEBHOOK: &str = offramp_model::token::GATE_WEBHOOK;
/// The names of doctor's checks of the gate.
pub const CHECKS: &[&str] = &[REACHED, ACCESS];

const REACHED: &str = "gate-webhook";
const ACCESS: &str = "gate-access";
const GREETING: &str = "offramp-gate answers for the stack ";
const COMPLAINT: &str = "offramp-gate failed: ";
const OBSERVES: &str = "offramp-gate only observes";
const PREVIOUS_TOKEN: &str = "offramp-gate was called with its previous token";

/// The gate's warnings. `failures` are those of its own reads.
pub fn reply(stack: &str, failures: &[String]) -> Vec<String> {
    let complaints = failures.iter().map(|failure| clip(&format!("{COMPLAINT}{failure}")));
    [format!("{GREETING}{stack}")].into_iter().chain(complaints).collect()
}

/// What only the gate itself can tell. `is_current`: it was not called with its previous token.
pub fn remarks(mode: Mode, is_current: bool) -> impl Iterator<Item = String> {
    let all = [(mode == Mode::Observe, OBSERVES), (!is_current, PREVIOUS_TOKEN)];
    all.into_iter().filter(|(applies, _)| *applies).map(|(_, remark)| remark.to_owned())
}

fn has_answered(stack: &str, warnings: &[String]) -> bool {
    warnings.iter().any(|it| it.strip_prefix(GREETING) == Some(stack))
}

/// Whether the warnings show a gate that would hold an eviction.
pub fn holds(stack: &str, warnings: &[String]) -> bool {
    has_answered(stack, warnings) && !warnings.iter().any(|it| it == OBSERVES || it.starts_with(COMPLAINT))
}

/// Notes to go with those of [`judge`]. `egress` is the cluster's `controlPlaneEgressMode`. That, and not whether its
/// endpoint is private, decides how the control plane reaches a webhook.
pub fn explain(stack: &str, mode: Option<Mode>, egress: Option<&str>, warnings: &[String]) -> Vec<Finding> {
    let note =
        |check, detail: &str, fix: &str| Finding::problem(check, WEBHOOK, detail.to_owned(), fix).note();
    let said = |remark| has_answered(stack, warnings) && warnings.iter().any(|it| it == remark);
    let routed =
        egress.filter(|it| it.starts_with("CUSTOMER_") && mode.is_some() && !has_answered(stack, warnings));
    let notes = [
        routed.map(|egress| {
            let detail = format!("the cluster's controlPlaneEgressMode is {}, so the control plane calls a webhook through its subnets", clip(egress));
            note(REACHED, &detail, "give those subnets a route to the internet, as the gate's URL is public")
        }),
        said(PREVIOUS_TOKEN).then(|| {
            note(REACHED, "the webhook still has GatePreviousToken", "apply it with GateToken, before you clear that parameter")
        }),
        // With DrainMode=off, nothing stores the modes any more.
        (said(OBSERVES) && mode == Some(Mode::Act))
            .then(|| note("observing", "the gate only observes, as it does unless drain acts", "set DrainMode=act and GateMode=act")),
    ];
    notes.into_iter().flatten().collect()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Webhook {
    Absent,
    FailsOpen,
    /// Someone has changed its failure policy.
    FailsClosed,
}

/// `mode` is the gate's in `stack`, and `warnings` are all that came back from the dry run.
pub fn judge(stack: &str, mode: Option<Mode>, webhook: Webhook, warnings: &[String]) -> Vec<Finding> {
    const APPLY: &str = "run `offramp manifests --gate-url URL | kubectl apply -f -`, with this stack's GateUrl and GateToken as the URL";
    let finding = |check, detail: &str, fix: &str| Finding::problem(check, WEBHOOK, detail.to_owned(), fix);
    let starting = |prefix| warnings.iter().filter_map(move |it| it.strip_prefix(prefix)).map(clip);
    let stacks: Vec<String> = starting(GREETING).collect();
    let ours = stacks.iter().any(|it| it == stack);

    let mut findings = match (mode, webhook, stacks.first()) {
        _ if ours => starting(COMPLAINT)
            .map(|failure| {
                let detail = format!("the gate lets every eviction through, because it {failure}");
                finding(ACCESS, &detail, "check its role, its access entry, its RBAC and its network")
            })
            .collect(),
        // Another stack's gate is not this one's business.
        (None, Webhook::Absent, _) | (None, _, Some(_)) => Vec::new(),
        (None, ..) => vec![finding(
            REACHED,
            "the gate is off, and the API server still calls its webhook for every eviction",
            &format!("run `kubectl delete validatingwebhookconfiguration {WEBHOOK}`"),
        )],
        (_, _, Some(other)) => {
            vec![finding(REACHED, &format!("the webhook points at the stack {other}"), APPLY)]
        }
        (_, Webhook::Absent, _) => {
            vec![finding(REACHED, "the webhook is not installed, so nothing is held", APPLY)]
        }
        _ => vec![finding(
            REACHED,
            "the webhook is installed, but no gate answered a dry run, so nothing is held",
            &format!(
                "{APPLY}; if that URL was in place, see that the control plane can reach it, and read the gate's log"
            ),
        )],
    };
    if webhook == Webhook::FailsClosed {
        findings.push(finding(
            REACHED,
            "the webhook does not fail open, so a fault of the gate blocks every eviction",
            APPLY,
        ));
    }
    if ours && findings.is_empty() {
        findings.push(
            finding(REACHED, "the API server has just called this stack's gate, which works", "none needed")
                .note(),
        );
    }
    findings
}

#[cfg(test)]
mod tests {
    use offramp_model::finding::Severity::{Note, Problem};

    use super::*;

    #[test]
    fn explains_a_route_of_the_customers_an_old_token_and_a_gate_that_only_observes() {
        let answer = |mode, is_current| {
            Vec::from_iter(reply("prod", &[]).into_iter().chain(remarks(mode, is_current)))
        };
        for (egress, warnings, does_hold, expected) in [
            ("CUSTOMER_ROUTED", vec![], false, Some("CUSTOMER_ROUTED")),
            ("AWS_MANAGED", vec![], false, None),
            ("CUSTOMER_ROUTED", answer(Mode::Act, true), true, None),
            ("AWS_MANAGED", answer(Mode::Act, false), true, Some("GatePreviousToken")),
            ("AWS_MANAGED", answer(Mode::Observe, true), false, Some("only observes")),
            ("AWS_MANAGED", reply("prod", &["cannot read".into()]), false, None),
        ] {
            let notes = explain("prod", Some(Mode::Act), Some(egress), &warnings);
            assert_eq!(
                (holds("prod", &warnings), notes.len()),
                (does_hold, expected.iter().count()),
                "{warnings:?}"
            );
            assert!(expected.is_none_or(|part| notes[0].detail.contains(part)), "{notes:?}");
        }
    }

    #[test]
    fn only_an_answer_from_this_stacks_gate_shows_that_it_works() {
        use Webhook::*;
        let (on, from) = (Some(Mode::Act), |stack| reply(stack, &[]));
        let denied = reply("prod", &["cannot read the Node".into()]);
        for (mode, webhook, warnings, expected) in [
            (on, FailsOpen, from("prod"), Some((Note, REACHED, "which works"))),
            (on, Absent, from("prod"), Some((Note, REACHED, "which works"))),
            (on, FailsOpen, denied, Some((Problem, ACCESS, "because it cannot read the Node"))),
            (on, FailsOpen, from("prod-2"), Some((Problem, REACHED, "points at the stack prod-2"))),
            (on, FailsOpen, vec!["a policy's warning".into()], Some((Problem, REACHED, "no gate answered"))),
            (on, Absent, vec![], Some((Problem, REACHED, "not installed"))),
            (on, FailsClosed, from("prod"), Some((Problem, REACHED, "does not fail open"))),
            (None, FailsOpen, vec![], Some((Problem, REACHED, "the gate is off"))),
            (None, FailsOpen, from("prod-2"), None),
            (None, Absent, vec![], None),
        ] {
            match (&judge("prod", mode, webhook, &warnings)[..], expected) {
                ([], None) => {}
                ([it], Some((severity, check, part))) => {
                    assert!(
                        (it.severity, it.check) == (severity, check) && it.detail.contains(part),
                        "{it:?}"
                    );
                }
                (found, _) => panic!("{found:?} is not {expected:?}"),
            }
        }
    }
}
