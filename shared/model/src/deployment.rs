//! What drain stores of its stack every minute, so that `--stack` is all that the command needs.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    caps::Caps,
    drain::stored::Unreadable,
    finding::Finding,
    seconds,
    settings::{self, Mode, Settings},
    text::clip,
};

/// Each function, with the variable that tells drain of its mode and the parameter that sets it.
const MODES: [(&str, &str, &str); 5] = [
    ("drain", settings::MODE, "DrainMode"),
    ("sweep", "OFFRAMP_SWEEP_MODE", "SweepMode"),
    ("reap", "OFFRAMP_REAP_MODE", "ReapMode"),
    ("audit", "OFFRAMP_AUDIT_MODE", "AuditMode"),
    ("gate", settings::GATE_MODE, "GateMode"),
];
/// The settings that are stored as their variables have them. A list, so that no secret is ever stored.
const PASSED_ON: [&str; 6] = [
    settings::STOP_DELAY_SECONDS,
    settings::GATE_MAX_HOLD_SECONDS,
    settings::GATE_AUTOSCALER_HOLD_SECONDS,
    settings::SWEEP_GRACE_SECONDS,
    settings::SWEEP_KINDS,
    settings::SWEEP_MAX_DELETES,
];
/// Four missed runs are no accident.
const LONGEST_SILENCE: SignedDuration = seconds(300);

/// One cause fails many calls, and the log has them all.
const MOST_FAILURES: usize = 3;

/// What failed in a scheduled run. An operator's own rights and routes cannot show it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunFailure {
    error: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    fix: Option<String>,
}

impl RunFailure {
    pub fn new(error: &str, fix: Option<String>) -> Self {
        Self { error: clip(error), fix }
    }
}

/// Settings are kept by their variables' names, so any release reads those that it knows.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deployment {
    version: String,
    stored_at: Timestamp,
    variables: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    failures: Vec<RunFailure>,
}

impl Deployment {
    pub const FORMAT: u32 = 1;
    /// The names of the checks in [`Self::findings`].
    pub const CHECKS: &[&str] = &["version", "observing", "drain-silent", "drain-failing"];

    /// `variable` reads drain's environment.
    pub fn new(
        settings: &Settings,
        variable: impl Fn(&str) -> Option<String>,
        version: &str,
        now: Timestamp,
    ) -> Self {
        let count = |length: SignedDuration| Some(length.as_secs().to_string());
        let own = [
            (settings::VPC_ID, settings.vpc().ok().map(ToString::to_string)),
            (settings::CLUSTER_NAME, settings.cluster.clone()),
            (settings::HOOK_NAME, Some(settings.hook.clone())),
            (settings::MODE, Some(settings.mode.to_string())),
            (settings::MAX_DRAIN_SECONDS, count(settings.max_drain)),
            (settings::NLB_SETTLE_SECONDS, count(settings.nlb_settle)),
            (settings::LAST_TARGET_WAIT_SECONDS, count(settings.last_target_wait)),
            (settings::API_SHARE_PERCENT, Some(settings.api_share_percent.to_string())),
        ];
        let others =
            MODES.map(|(_, name, _)| name).into_iter().chain(PASSED_ON).map(|name| (name, variable(name)));
        let variables =
            others.chain(own).filter_map(|(name, value)| Some((name.to_owned(), value?))).collect();
        Self { version: version.to_owned(), stored_at: now, variables, failures: Vec::new() }
    }

    pub fn with_failures(self, mut failures: Vec<RunFailure>) -> Self {
        failures.truncate(MOST_FAILURES);
        Self { failures, ..self }
    }

    /// Plain JSON, which can be read in the console.
    pub fn encode(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub fn decode(format: u32, text: &str) -> Result<Self, Unreadable> {
        if format != Self::FORMAT {
            return Err(Unreadable::Damaged(format!(
                "it has format {format}, which needs a later `offramp`"
            )));
        }
        serde_json::from_str(text).map_err(|error| Unreadable::Damaged(error.to_string()))
    }

    /// A setting for the command. Never drain's mode: that a stack only observes stops no operator.
    pub fn setting(&self, name: &str) -> Option<&str> {
        match name {
            settings::MODE => None,
            settings::GATE_MODE if self.gate_mode() == Some(Mode::Observe) => Some("observe"),
            _ => self.variables.get(name).map(String::as_str),
        }
    }

    /// `None` if it is off. It only observes unless drain acts, as nothing would take a node out while it was held.
    pub fn gate_mode(&self) -> Option<Mode> {
        let drain_observes = self.mode(settings::MODE) == Some(Mode::Observe);
        self.mode(settings::GATE_MODE).map(|mode| if drain_observes { Mode::Observe } else { mode })
    }

    pub fn drain_mode(&self) -> Mode {
        self.mode(settings::MODE).unwrap_or(Mode::Act)
    }

    /// `None` if they cannot be read.
    pub fn gate_caps(&self) -> Option<Caps> {
        let caps = [settings::GATE_MAX_HOLD_SECONDS, settings::GATE_AUTOSCALER_HOLD_SECONDS];
        let read = Settings::read(|name| self.variables.get(name).filter(|_| caps.contains(&name)).cloned());
        read.ok().map(|it| it.gate_caps())
    }

    fn mode(&self, variable: &str) -> Option<Mode> {
        let word = self.variables.get(variable)?.trim();
        [Mode::Act, Mode::Observe].into_iter().find(|mode| word.eq_ignore_ascii_case(&mode.to_string()))
    }

    pub fn stored_at(&self) -> Timestamp {
        self.stored_at
    }

    /// Whether drain's schedule has stopped reaching the table.
    pub fn is_silent(&self, now: Timestamp) -> bool {
        now.duration_since(self.stored_at) > LONGEST_SILENCE
    }

    /// What doctor finds in a stack, for a command of this `version`.
    pub fn findings(&self, stack: &str, version: &str, now: Timestamp) -> Vec<Finding> {
        let mut findings = Vec::new();
        if self.version != version {
            let detail = format!("it runs Offramp {}, and this command is {version}", self.version);
            let fix = "use the command and the stack of one release";
            findings.push(Finding::problem("version", stack, detail, fix).note());
        }
        if self.is_silent(now) {
            findings.push(silent(stack, Some(self.stored_at)));
        } else {
            for RunFailure { error, fix } in &self.failures {
                let detail = format!("in drain's run at {:.0}: {error}", self.stored_at);
                let fix = fix.clone().unwrap_or_else(|| logs(stack));
                findings.push(Finding::problem("drain-failing", stack, detail, fix));
            }
        }
        for (function, variable, parameter) in MODES {
            if self.mode(variable) == Some(Mode::Observe) {
                let detail = "it only observes: it logs what it would do, and does none of it".into();
                let fix = format!("when its logs look right, set {parameter}=act");
                let finding = Finding::problem("observing", function, detail, fix);
                // While drain observes, no node is protected.
                findings.push(if variable == settings::MODE { finding } else { finding.note() });
            }
        }
        if self.gate_mode() != self.mode(settings::GATE_MODE) {
            let detail = "GateMode is act, but the gate only observes until drain acts too".into();
            findings.push(Finding::problem("observing", "gate", detail, "set DrainMode=act").note());
        }
        findings
    }
}

/// For a stack whose drain has not run since `last_run`, or ever.
pub fn silent(stack: &str, last_run: Option<Timestamp>) -> Finding {
    let detail = match last_run {
        Some(time) => format!("drain should run every minute, and last did at {time:.0}"),
        None => "drain should run every minute, and has left no sign that it ever did".to_owned(),
    };
    Finding::problem("drain-silent", stack, detail, format!("check DrainMode, and {}", logs(stack)))
}

/// How to see what drain has been doing.
pub fn logs(stack: &str) -> String {
    format!("run `aws logs tail /aws/lambda/{stack}-drain --since 1h`")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Never edit this file: it is what a released version wrote.
    const FORMAT_1: &str = include_str!("../fixtures/settings-format-1.json");

    fn stored() -> Deployment {
        Deployment::decode(1, FORMAT_1).unwrap()
    }

    #[test]
    fn opens_format_1_whole_and_refuses_others() {
        assert_eq!(serde_json::json!(stored()), serde_json::from_str::<serde_json::Value>(FORMAT_1).unwrap());
        assert!(Deployment::decode(2, FORMAT_1).unwrap_err().to_string().contains("format 2"));
        assert!(Deployment::decode(1, "{}").is_err());
    }

    #[test]
    fn stores_what_the_command_needs_and_nothing_else_from_the_environment() {
        let mut environment = stored().variables;
        environment.extend(
            ["OFFRAMP_GATE_TOKEN", "AWS_SECRET_ACCESS_KEY"].map(|name| (name.into(), "s".repeat(32))),
        );
        let variable = |name: &str| environment.get(name).cloned();
        let made = Deployment::new(&Settings::read(variable).unwrap(), variable, "0.1.0", stored().stored_at);
        assert_eq!(Deployment::decode(Deployment::FORMAT, &made.encode()).unwrap(), stored());
    }

    #[test]
    fn gives_the_command_every_setting_but_the_mode() {
        let settings = Settings::read(|name| stored().setting(name).map(Into::into)).unwrap();
        assert_eq!(
            (settings.mode, settings.max_drain, settings.cluster.as_deref()),
            (Mode::Act, seconds(900), Some("prod"))
        );
    }

    #[test]
    fn the_gate_only_observes_unless_drain_acts() {
        for (drain, expected) in [("act", Mode::Act), ("observe", Mode::Observe)] {
            let mut it = stored();
            it.variables
                .extend([(settings::MODE.into(), drain.into()), (settings::GATE_MODE.into(), "act".into())]);
            assert_eq!((it.gate_mode(), it.setting(settings::GATE_MODE)), (Some(expected), Some(drain)));
            let says_so = it
                .findings("prod", "0.1.0", it.stored_at)
                .iter()
                .any(|it| it.subject == "gate" && it.fix == "set DrainMode=act");
            assert_eq!(says_so, expected == Mode::Observe);
        }
    }

    #[test]
    fn a_drain_that_observes_fails_or_is_silent_is_a_problem_and_the_rest_are_notes() {
        let failing = stored().with_failures(vec![RunFailure::new("denied", None)]);
        let failing = Deployment::decode(Deployment::FORMAT, &failing.encode()).unwrap();
        let observing = ["Problem observing drain", "Note observing gate"];
        for (deployment, version, age, expected) in [
            (stored(), "0.1.0", 300, vec![]),
            (failing.clone(), "0.1.0", 300, vec!["Problem drain-failing prod"]),
            (failing, "0.2.0", 301, vec!["Note version prod", "Problem drain-silent prod"]),
        ] {
            let found = deployment.findings("prod", version, deployment.stored_at + seconds(age));
            let named = found.iter().map(|one| format!("{:?} {} {}", one.severity, one.check, one.subject));
            assert_eq!(Vec::from_iter(named), [&expected[..], &observing].concat());
        }
    }
}
