//! The flags that stand for settings, and where a setting comes from when it has none.

use clap::Args;
use offramp_cli_rules::times::duration;
use offramp_model::{
    deployment::Deployment,
    settings::{self, SettingError, Settings},
    shell::shell_word,
};

use crate::args::{Cli, Command};

/// Stands for `--stack`. Any other flag or variable wins over it.
const STACK: &str = "OFFRAMP_STACK";

#[derive(Debug, Args)]
#[command(next_help_heading = "Common options")]
pub(crate) struct Global {
    /// The deployed stack. Unless a VPC is given, its settings are used [env: OFFRAMP_STACK]
    #[arg(long, global = true, value_name = "NAME")]
    pub stack: Option<String>,
    /// The VPC, if not the stack's [env: OFFRAMP_VPC_ID]
    #[arg(long, global = true, visible_alias = "vpc", value_name = "ID")]
    vpc_id: Option<String>,
    /// The EKS cluster, if not the stack's [env: OFFRAMP_CLUSTER_NAME]
    #[arg(long, global = true, visible_alias = "cluster", value_name = "NAME")]
    cluster_name: Option<String>,
    /// Drain's DynamoDB table, if not the stack's [env: OFFRAMP_TABLE]
    #[arg(long, global = true, value_name = "NAME")]
    table: Option<String>,
    /// Our lifecycle hook, if not the stack's [env: OFFRAMP_HOOK_NAME] [default: offramp]
    #[arg(long, global = true, value_name = "NAME")]
    hook_name: Option<String>,
    /// Our share of AWS's rate limits [env: OFFRAMP_API_SHARE_PERCENT] [default: 50]
    #[arg(long, global = true, value_name = "N", allow_negative_numbers = true)]
    api_share_percent: Option<String>,
    /// The AWS profile. It wins over keys in the environment
    #[arg(long, global = true, value_name = "NAME")]
    pub profile: Option<String>,
    /// The AWS region
    #[arg(long, global = true, value_name = "NAME")]
    pub region: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Debug, Default, Args)]
pub(crate) struct DrainSettings {
    /// How long a drain may take: 90, 90s, 10m or 1h [env: OFFRAMP_MAX_DRAIN_SECONDS] [default: 30m]
    #[arg(long, visible_alias = "timeout", value_name = "DURATION", allow_negative_numbers = true)]
    max_drain_seconds: Option<String>,
    /// The least wait after leaving an NLB's target group [env: OFFRAMP_NLB_SETTLE_SECONDS] [default: 2m]
    #[arg(long, value_name = "DURATION", allow_negative_numbers = true)]
    nlb_settle_seconds: Option<String>,
    /// The stop delay that a pod which is an `ip` target needs [env: OFFRAMP_STOP_DELAY_SECONDS] [default: 15s]
    #[arg(long, value_name = "DURATION", allow_negative_numbers = true)]
    stop_delay_seconds: Option<String>,
    /// How long a last healthy target waits for another [env: OFFRAMP_LAST_TARGET_WAIT_SECONDS] [default: 5m]
    #[arg(long, value_name = "DURATION", allow_negative_numbers = true)]
    last_target_wait_seconds: Option<String>,
}

#[derive(Debug, Default, Args)]
pub(crate) struct SweepSettings {
    /// How long an ENI stays marked before it is deleted [env: OFFRAMP_SWEEP_GRACE_SECONDS] [default: 10m]
    #[arg(long, value_name = "DURATION", allow_negative_numbers = true)]
    sweep_grace_seconds: Option<String>,
    /// Any of cni, trunk, branch, primary and cilium [env: OFFRAMP_SWEEP_KINDS] [default: cni,trunk,branch,cilium]
    #[arg(long, value_name = "KINDS")]
    sweep_kinds: Option<String>,
    /// The most deletions in one pass [env: OFFRAMP_SWEEP_MAX_DELETES] [default: 200]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    sweep_max_deletes: Option<String>,
}

/// `None` if it is unset or blank.
pub(crate) fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

impl Global {
    /// The stack that the flag or its variable names.
    pub(crate) fn stack(&self) -> Option<String> {
        self.stack.as_ref().map(|name| name.trim().to_owned()).or_else(|| variable(STACK))
    }

    /// Those that another command of ours needs in order to reach the same stack, for a shell.
    pub(crate) fn to_paste(&self) -> String {
        let ours = [
            ("--stack", &self.stack),
            ("--vpc", &self.vpc_id),
            ("--cluster", &self.cluster_name),
            ("--table", &self.table),
            ("--hook-name", &self.hook_name),
        ];
        format!("{} {}", words(&ours), self.to_paste_for_aws()).trim().to_owned()
    }

    /// The same for the AWS CLI.
    pub(crate) fn to_paste_for_aws(&self) -> String {
        words(&[("--profile", &self.profile), ("--region", &self.region)])
    }
}

fn words(flags: &[(&str, &Option<String>)]) -> String {
    let given =
        flags.iter().filter_map(|(flag, value)| Some(format!("{flag} {}", shell_word(value.as_ref()?))));
    Vec::from_iter(given).join(" ")
}

/// A flag that was given.
struct Flag<'a> {
    variable: &'static str,
    spellings: &'static [&'static str],
    value: &'a str,
}

impl Flag<'_> {
    fn is_duration(&self) -> bool {
        self.variable.ends_with("_SECONDS")
    }

    /// As its variable would have it. A duration that cannot be read is left for the setting to refuse.
    fn setting(&self) -> String {
        let length = duration(self.value).ok().filter(|_| self.is_duration());
        length.map_or_else(|| self.value.to_owned(), |it| it.as_secs().to_string())
    }

    fn refusal(&self, allowed: &str) -> String {
        let was_typed = |flag: &&&str| {
            std::env::args_os().any(|word| word.to_string_lossy().split('=').next() == Some(**flag))
        };
        let flag = self.spellings.iter().find(was_typed).unwrap_or(&self.spellings[0]);
        let units = if self.is_duration() { " seconds, or a duration such as 90s, 10m or 1h" } else { "" };
        format!("{flag} ({}) is {:?}; allowed: {allowed}{units}", self.variable, self.value)
    }
}

/// Flags first, then the environment, then what the stack has stored. The error names what was typed.
pub(crate) fn settings(cli: &Cli, stack: Option<&Deployment>) -> Result<Settings, String> {
    let (no_drain, no_sweep) = Default::default();
    let (drain, sweep): (&DrainSettings, &SweepSettings) = match &cli.command {
        Command::Plan { settings, .. }
        | Command::Drain { settings, .. }
        | Command::Doctor { settings, .. } => (settings, &no_sweep),
        Command::Sweep { settings, .. } => (&no_drain, settings),
        _ => (&no_drain, &no_sweep),
    };
    let global = &cli.global;
    let all: [(_, &'static [&'static str], _); 14] = [
        (settings::VPC_ID, &["--vpc-id", "--vpc"], &global.vpc_id),
        (settings::CLUSTER_NAME, &["--cluster-name", "--cluster"], &global.cluster_name),
        (settings::TABLE, &["--table"], &global.table),
        (settings::TABLE, &["--stack"], &global.stack),
        (settings::HOOK_NAME, &["--hook-name"], &global.hook_name),
        (settings::HOOK_NAME, &["--stack"], &global.stack),
        (settings::API_SHARE_PERCENT, &["--api-share-percent"], &global.api_share_percent),
        (settings::MAX_DRAIN_SECONDS, &["--max-drain-seconds", "--timeout"], &drain.max_drain_seconds),
        (settings::NLB_SETTLE_SECONDS, &["--nlb-settle-seconds"], &drain.nlb_settle_seconds),
        (settings::STOP_DELAY_SECONDS, &["--stop-delay-seconds"], &drain.stop_delay_seconds),
        (
            settings::LAST_TARGET_WAIT_SECONDS,
            &["--last-target-wait-seconds"],
            &drain.last_target_wait_seconds,
        ),
        (settings::SWEEP_GRACE_SECONDS, &["--sweep-grace-seconds"], &sweep.sweep_grace_seconds),
        (settings::SWEEP_KINDS, &["--sweep-kinds"], &sweep.sweep_kinds),
        (settings::SWEEP_MAX_DELETES, &["--sweep-max-deletes"], &sweep.sweep_max_deletes),
    ];
    let flag = |name: &str| {
        let mut its = all.iter().filter(|(variable, ..)| *variable == name);
        its.find_map(|&(variable, spellings, value)| {
            Some(Flag { variable, spellings, value: value.as_ref()? })
        })
    };
    // A stack's table and hook have its name.
    let stacks_name =
        |name: &str| variable(STACK).filter(|_| [settings::TABLE, settings::HOOK_NAME].contains(&name));
    let read = Settings::read(|name| {
        let given = flag(name).map(|it| it.setting()).or_else(|| variable(name));
        let given = given.filter(|text| !text.trim().is_empty()).or_else(|| stacks_name(name));
        given.or_else(|| stack?.setting(name).filter(|_| cli.command.uses(name)).map(str::to_owned))
    });
    read.map_err(|error| match &error {
        SettingError::Bad { name, allowed, value } => match flag(name) {
            Some(flag) => flag.refusal(allowed),
            None if stacks_name(name).as_ref() == Some(value) => {
                format!("{STACK} is {value:?}; allowed: {allowed}")
            }
            None if stack.and_then(|it| it.setting(name)) == Some(value) => {
                format!("the stack's {error}; use the command of the stack's release, or set {name}")
            }
            None => error.to_string(),
        },
        SettingError::Missing { .. } => error.to_string(),
    })
}
