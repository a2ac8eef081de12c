//! The `OFFRAMP_*` settings. Empty means unset; surrounding spaces and the case of words do not matter.

use std::collections::BTreeSet;

use jiff::SignedDuration;

use crate::{caps::Caps, eni_kind::Kind, ids::VpcId, seconds, token::Token};

pub const VPC_ID: &str = "OFFRAMP_VPC_ID";
pub const CLUSTER_NAME: &str = "OFFRAMP_CLUSTER_NAME";
pub const MODE: &str = "OFFRAMP_MODE";
pub const TABLE: &str = "OFFRAMP_TABLE";
pub const HOOK_NAME: &str = "OFFRAMP_HOOK_NAME";
pub const INSTALL_HOOKS: &str = "OFFRAMP_INSTALL_HOOKS";
pub const MAX_DRAIN_SECONDS: &str = "OFFRAMP_MAX_DRAIN_SECONDS";
pub const NLB_SETTLE_SECONDS: &str = "OFFRAMP_NLB_SETTLE_SECONDS";
pub const STOP_DELAY_SECONDS: &str = "OFFRAMP_STOP_DELAY_SECONDS";
pub const LAST_TARGET_WAIT_SECONDS: &str = "OFFRAMP_LAST_TARGET_WAIT_SECONDS";
pub const EXCLUDE_CORDONED: &str = "OFFRAMP_EXCLUDE_CORDONED";
pub const API_SHARE_PERCENT: &str = "OFFRAMP_API_SHARE_PERCENT";
pub const GATE_MODE: &str = "OFFRAMP_GATE_MODE";
pub const GATE_TOKEN: &str = "OFFRAMP_GATE_TOKEN";
pub const GATE_PREVIOUS_TOKEN: &str = "OFFRAMP_GATE_PREVIOUS_TOKEN";
pub const GATE_MAX_HOLD_SECONDS: &str = "OFFRAMP_GATE_MAX_HOLD_SECONDS";
pub const GATE_AUTOSCALER_HOLD_SECONDS: &str = "OFFRAMP_GATE_AUTOSCALER_HOLD_SECONDS";
pub const SWEEP_GRACE_SECONDS: &str = "OFFRAMP_SWEEP_GRACE_SECONDS";
pub const SWEEP_KINDS: &str = "OFFRAMP_SWEEP_KINDS";
pub const SWEEP_MAX_DELETES: &str = "OFFRAMP_SWEEP_MAX_DELETES";

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SettingError {
    #[error("{name} is {value:?}; allowed: {allowed}")]
    Bad { name: &'static str, value: String, allowed: String },
    #[error("{name} is not set; it must be {allowed}")]
    Missing { name: &'static str, allowed: &'static str },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Act,
    /// Logs every action and takes none, except that our own hook is completed at once.
    Observe,
}

impl std::fmt::Display for Mode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if *self == Self::Act { "act" } else { "observe" })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    vpc: Option<VpcId>,
    table: Option<String>,
    gate_mode: Option<Mode>,
    gate_token: Option<Token>,
    gate_previous_token: Option<Token>,
    gate_caps: Caps,
    stop_delay: SignedDuration,

    pub cluster: Option<String>,
    pub mode: Mode,
    pub hook: String,
    pub install_hooks: bool,
    pub max_drain: SignedDuration,
    pub nlb_settle: SignedDuration,
    pub last_target_wait: SignedDuration,
    pub exclude_cordoned: bool,
    pub api_share_percent: u32,
    pub sweep_grace: SignedDuration,
    pub sweep_kinds: BTreeSet<Kind>,
    pub sweep_max_deletes: u32,
}

const A_VPC_ID: &str = "a VPC id such as vpc-0123456789abcdef0";

impl Settings {
    /// Reads and checks every setting. [`Self::vpc`] and [`Self::table`] are required only by those who
    /// ask for them.
    pub fn read(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, SettingError> {
        let source = Source(lookup);
        let sweep_kinds = source
            .get(SWEEP_KINDS, "a comma-separated list of cni, trunk, branch, primary and cilium", kinds)?
            .unwrap_or_else(|| [Kind::Cni, Kind::Trunk, Kind::Branch, Kind::Cilium].into());
        Ok(Self {
            vpc: source.get(VPC_ID, A_VPC_ID, |text| text.to_ascii_lowercase().parse().ok())?,
            table: source.name(TABLE, 3, 255, "_-.")?,
            gate_mode: source
                .word(
                    GATE_MODE,
                    &[("act", Some(Mode::Act)), ("observe", Some(Mode::Observe)), ("off", None)],
                )?
                .flatten(),
            gate_token: source.token(GATE_TOKEN)?,
            gate_previous_token: source.token(GATE_PREVIOUS_TOKEN)?,
            gate_caps: Caps::new(
                seconds(source.count(GATE_MAX_HOLD_SECONDS, 1, 420)?),
                seconds(source.count(GATE_AUTOSCALER_HOLD_SECONDS, 1, 90)?),
            ),
            cluster: source.name(CLUSTER_NAME, 1, 100, "_-")?,
            mode: source.word(MODE, &[("act", Mode::Act), ("observe", Mode::Observe)])?.unwrap_or(Mode::Act),
            hook: source.name(HOOK_NAME, 1, 255, "_-/")?.unwrap_or_else(|| "offramp".to_owned()),
            install_hooks: source.flag(INSTALL_HOOKS, true)?,
            max_drain: seconds(source.count(MAX_DRAIN_SECONDS, 1, 1800)?),
            nlb_settle: seconds(source.count(NLB_SETTLE_SECONDS, 0, 120)?),
            stop_delay: seconds(source.count(STOP_DELAY_SECONDS, 0, 15)?),
            last_target_wait: seconds(source.count(LAST_TARGET_WAIT_SECONDS, 0, 300)?),
            exclude_cordoned: source.flag(EXCLUDE_CORDONED, false)?,
            api_share_percent: source.count(API_SHARE_PERCENT, 1, 50)?,
            sweep_grace: seconds(source.count(SWEEP_GRACE_SECONDS, 0, 600)?),
            sweep_kinds,

            sweep_max_deletes: source.count(SWEEP_MAX_DELETES, 0, 200)?,
        })
    }

    /// For a stack that is yet to be deployed.
    pub fn for_stack(self, name: &str, vpc: VpcId) -> Self {
        Self { vpc: Some(vpc), table: Some(name.to_owned()), hook: name.to_owned(), ..self }
    }

    pub fn vpc(&self) -> Result<&VpcId, SettingError> {
        self.vpc.as_ref().ok_or(SettingError::Missing { name: VPC_ID, allowed: A_VPC_ID })
    }

    /// `None` while the gate is off.
    pub fn gate_mode(&self) -> Option<Mode> {
        self.gate_mode
    }

    pub fn gate_token(&self) -> Result<&Token, SettingError> {
        self.gate_token.as_ref().ok_or(SettingError::Missing { name: GATE_TOKEN, allowed: Token::ALLOWED })
    }

    /// Good as well, while the token is being changed.
    pub fn gate_previous_token(&self) -> Option<&Token> {
        self.gate_previous_token.as_ref()
    }

    pub fn gate_caps(&self) -> Caps {
        self.gate_caps
    }

    /// How long a pod that is an `ip` target must go on serving once it is told to stop. `settles`: behind an NLB.
    pub fn stop_delay(&self, settles: bool) -> SignedDuration {
        if settles { self.nlb_settle } else { self.stop_delay }
    }

    pub fn table(&self) -> Result<&str, SettingError> {
        let allowed = "the name of drain's DynamoDB table, which is the stack's name";
        self.table.as_deref().ok_or(SettingError::Missing { name: TABLE, allowed })
    }
}

/// A whole number of at least `least`, as a setting or a tag spells it.
pub fn whole_number(text: &str, least: u32) -> Option<u32> {
    text.trim().parse().ok().filter(|number| *number >= least)
}

fn kinds(text: &str) -> Option<BTreeSet<Kind>> {
    text.split(',').map(|word| word.trim().parse().ok()).collect()
}

struct Source<F>(F);

impl<F: Fn(&str) -> Option<String>> Source<F> {
    fn get<T>(
        &self,
        name: &'static str,
        allowed: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, SettingError> {
        let value = (self.0)(name).unwrap_or_default();
        match value.trim() {
            "" => Ok(None),
            text => match parse(text) {
                Some(parsed) => Ok(Some(parsed)),
                None => Err(SettingError::Bad { name, value, allowed: allowed.to_owned() }),
            },
        }
    }

    fn word<T: Copy>(&self, name: &'static str, words: &[(&str, T)]) -> Result<Option<T>, SettingError> {
        self.get(name, &Vec::from_iter(words.iter().map(|(word, _)| *word)).join(" or "), |text| {
            words.iter().find(|(word, _)| text.eq_ignore_ascii_case(word)).map(|(_, value)| *value)
        })
    }

    /// Its error goes to a log, so it leaves the value out.
    fn token(&self, name: &'static str) -> Result<Option<Token>, SettingError> {
        let hidden =
            |_| SettingError::Bad { name, value: "(not shown)".into(), allowed: Token::ALLOWED.into() };
        self.get(name, Token::ALLOWED, Token::parse).map_err(hidden)
    }

    fn flag(&self, name: &'static str, default: bool) -> Result<bool, SettingError> {
        Ok(self.word(name, &[("true", true), ("false", false)])?.unwrap_or(default))
    }

    fn count(&self, name: &'static str, least: u32, default: u32) -> Result<u32, SettingError> {
        let allowed = format!("a whole number from {least} to {}", u32::MAX);
        Ok(self.get(name, &allowed, |text| whole_number(text, least))?.unwrap_or(default))
    }

    fn name(
        &self,
        name: &'static str,
        shortest: usize,
        longest: usize,
        punctuation: &str,
    ) -> Result<Option<String>, SettingError> {
        let allowed = format!("{shortest} to {longest} letters, digits or any of {punctuation}");
        self.get(name, &allowed, |text| {
            let plain = text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c));
            (plain && (shortest..=longest).contains(&text.len())).then(|| text.to_owned())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings, SettingError> {
        Settings::read(|asked| (asked == name).then(|| value.to_owned()))
    }

    #[test]
    fn blank_means_the_default() {
        let settings = Settings::read(|_| Some("  ".into())).unwrap();
        assert_eq!(settings, Settings::read(|_| None).unwrap());
        assert_eq!((settings.mode, settings.max_drain), (Mode::Act, seconds(1800)));
        assert!(!settings.sweep_kinds.contains(&Kind::Primary));
        assert!(settings.vpc().unwrap_err().to_string().starts_with("OFFRAMP_VPC_ID is not set"));
    }

    #[test]
    fn spaces_and_case_do_not_matter() {
        assert_eq!(with(MODE, " Observe ").unwrap().mode, Mode::Observe);
        assert!(!with(INSTALL_HOOKS, "FALSE").unwrap().install_hooks);
        assert_eq!(with(SWEEP_KINDS, "CNI, primary").unwrap().sweep_kinds, [Kind::Cni, Kind::Primary].into());
        assert_eq!(with(SWEEP_GRACE_SECONDS, " 0").unwrap().sweep_grace, seconds(0));
    }

    #[test]
    fn a_bad_value_is_named_with_what_is_allowed() {
        for (name, value, allowed) in [
            (MODE, "dry-run", "act or observe"),
            (MAX_DRAIN_SECONDS, "0", "from 1"),
            (API_SHARE_PERCENT, "50%", "from 1"),
            (NLB_SETTLE_SECONDS, "-1", "from 0"),
            (SWEEP_GRACE_SECONDS, "99999999999", "4294967295"),
            (SWEEP_KINDS, "cni,lambda", "trunk"),
            (EXCLUDE_CORDONED, "yes", "true or false"),
            (VPC_ID, "vpc-*", "vpc-0123"),
            (HOOK_NAME, "two words", "letters"),
        ] {
            let error = with(name, value).unwrap_err().to_string();
            assert!(error.contains(name) && error.contains(value) && error.contains(allowed), "{error}");
        }
    }
}
