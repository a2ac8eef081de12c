//! The command line.

use clap::{ArgGroup, Args, Parser, Subcommand};
use offramp_core::{
    doctor::CHECKS,
    ids::{EniId, InstanceId},
    settings::{self, SettingError, Settings},
};

/// Lets an EKS or Auto Scaling node leave without a dropped request or a leaked address.
///
/// Commands only read unless they say otherwise. A setting that has no flag is taken from its OFFRAMP_*
/// variable. The exit status is 0 when all is well, 1 on a finding or failure, and 2 on bad usage.
#[derive(Debug, Parser)]
#[command(name = "offramp", version, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Common options")]
pub struct Global {
    /// The VPC [env: OFFRAMP_VPC_ID]
    #[arg(long, global = true, visible_alias = "vpc", value_name = "ID")]
    vpc_id: Option<String>,
    /// The EKS cluster; without it, Kubernetes is left out [env: OFFRAMP_CLUSTER_NAME]
    #[arg(long, global = true, visible_alias = "cluster", value_name = "NAME")]
    cluster_name: Option<String>,
    /// The deployed stack, which gives the table and the hook their name
    #[arg(long, global = true, value_name = "NAME")]
    stack: Option<String>,
    /// Drain's table, if not the stack's [env: OFFRAMP_TABLE]
    #[arg(long, global = true, value_name = "NAME")]
    table: Option<String>,
    /// Our lifecycle hook, if not the stack's [env: OFFRAMP_HOOK_NAME] [default: offramp]
    #[arg(long, global = true, value_name = "NAME")]
    hook_name: Option<String>,
    /// Our share of AWS's rate limits [env: OFFRAMP_API_SHARE_PERCENT] [default: 50]
    #[arg(long, global = true, value_name = "N")]
    api_share_percent: Option<String>,
    /// The AWS profile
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
pub struct DrainSettings {
    /// A drain's deadline [env: OFFRAMP_MAX_DRAIN_SECONDS] [default: 1800]
    #[arg(long, value_name = "N")]
    max_drain_seconds: Option<String>,
    /// The least wait after leaving an NLB's group [env: OFFRAMP_NLB_SETTLE_SECONDS] [default: 120]
    #[arg(long, value_name = "N")]
    nlb_settle_seconds: Option<String>,
    /// The longest hold for a last healthy target [env: OFFRAMP_LAST_TARGET_WAIT_SECONDS] [default: 300]
    #[arg(long, value_name = "N")]
    last_target_wait_seconds: Option<String>,
}

#[derive(Debug, Default, Args)]
pub struct SweepSettings {
    /// How long an ENI stays marked [env: OFFRAMP_SWEEP_GRACE_SECONDS] [default: 600]
    #[arg(long, value_name = "N")]
    sweep_grace_seconds: Option<String>,
    /// Any of cni, trunk, branch and primary [env: OFFRAMP_SWEEP_KINDS] [default: cni,trunk,branch]
    #[arg(long, value_name = "KINDS")]
    sweep_kinds: Option<String>,
    /// The most deletions in one pass [env: OFFRAMP_SWEEP_MAX_DELETES] [default: 200]
    #[arg(long, value_name = "N")]
    sweep_max_deletes: Option<String>,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show what draining an instance would do, and how long it would take
    #[command(after_help = "Example:\n  offramp plan i-0123456789abcdef0 --vpc vpc-0123abcd --cluster prod")]
    Plan {
        instance: InstanceId,
        #[command(flatten)]
        settings: DrainSettings,
    },
    /// Drain an instance now, without terminating it
    ///
    /// Deregisters it, cordons its Node and evicts its pods. It never deletes a pod against its budget.
    #[command(
        after_help = "Example:\n  offramp drain i-0123456789abcdef0 --stack offramp --vpc vpc-0123abcd --cluster prod"
    )]
    Drain {
        instance: InstanceId,
        #[command(flatten)]
        settings: DrainSettings,
    },
    /// Undo `offramp drain`: remove our marks from the Node, and register its targets again
    #[command(
        after_help = "Example:\n  offramp restore i-0123456789abcdef0 --stack offramp --vpc vpc-0123abcd --cluster prod"
    )]
    Restore { instance: InstanceId },
    /// Show the drains under way and past ones, or one instance's as a timeline
    #[command(
        after_help = "Examples:\n  offramp status --stack offramp\n  offramp status i-0123456789abcdef0 --stack offramp"
    )]
    Status { instance: Option<InstanceId> },
    /// Complete our hook now, so that the instance terminates undrained
    #[command(group(ArgGroup::new("which").required(true)))]
    #[command(
        after_help = "Examples:\n  offramp release i-0123456789abcdef0 --stack offramp\n  offramp release --all --stack offramp"
    )]
    Release {
        #[arg(group = "which")]
        instance: Option<InstanceId>,
        /// Every instance that waits in our hook
        #[arg(long, group = "which")]
        all: bool,
    },
    /// List, install or remove our lifecycle hook
    #[command(after_help = "Example:\n  offramp hooks install --stack offramp --cluster prod")]
    Hooks {
        #[command(subcommand)]
        action: Hooks,
    },
    /// Show each unattached ENI's verdict, and with --apply act on them
    #[command(
        after_help = "Examples:\n  offramp sweep --vpc vpc-0123abcd\n  offramp sweep --apply --wait --vpc vpc-0123abcd"
    )]
    Sweep {
        /// Only this ENI
        eni: Option<EniId>,
        /// Mark orphans, and delete those whose grace has passed
        #[arg(long)]
        apply: bool,
        /// Stay until every orphan is deleted, and list what else would block a teardown
        #[arg(long, requires = "apply")]
        wait: bool,
        #[command(flatten)]
        settings: SweepSettings,
    },
    /// Work out how many pods an instance type has addresses for
    ///
    /// With --cluster, the flags are added to its live CNI settings.
    #[command(after_help = "Example:\n  offramp max-pods m5.large c5.4xlarge --custom-networking")]
    MaxPods {
        #[arg(required = true, value_name = "TYPE")]
        types: Vec<String>,
        /// Pods take addresses from an ENIConfig's subnet, so the primary ENI gives none
        #[arg(long)]
        custom_networking: bool,
        /// ENIs hold /28 prefixes
        #[arg(long)]
        prefix_delegation: bool,
        /// Security groups for pods, whose trunk takes an ENI
        #[arg(long)]
        pod_eni: bool,
        /// The CNI's MAX_ENI
        #[arg(long, value_name = "N")]
        max_eni: Option<u32>,
    },
    /// Show each subnet's free addresses and /28 prefixes, and what blocks them
    #[command(after_help = "Example:\n  offramp subnets --vpc vpc-0123abcd --cluster prod")]
    Subnets,
    /// Find wrong max-pods, ENIs that will leak, bad ENIConfigs and subnets that are running out
    #[command(after_help = "Example:\n  offramp audit --vpc vpc-0123abcd --cluster prod")]
    Audit,
    /// Check your own rights for every job, and all in the set-up that would defeat a drain
    ///
    /// To check a function's role and network instead, invoke it with {"action": "doctor"}.
    #[command(after_help = "Example:\n  offramp doctor --stack offramp --vpc vpc-0123abcd --cluster prod")]
    Doctor {
        /// Leave out these checks' findings, from the output and the exit status
        #[arg(long, value_name = "CHECK", value_delimiter = ',', value_parser = check)]
        ignore: Vec<&'static str>,
        #[command(flatten)]
        settings: DrainSettings,
    },
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(offramp completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Debug, Clone, Copy, Subcommand)]
pub enum Hooks {
    /// Show the groups that have our hook, or should
    List,
    /// Put it on the cluster's groups, and on groups tagged offramp/hook=<hook name>
    Install,
    /// Take it off every group, which releases the instances that wait in it
    Remove,
}

fn check(text: &str) -> Result<&'static str, String> {
    let known = CHECKS.iter().find(|name| text.trim().eq_ignore_ascii_case(name));
    known.copied().ok_or_else(|| format!("the checks are {}", CHECKS.join(", ")))
}

impl Cli {
    /// Flags first, then the environment.
    pub fn settings(&self) -> Result<Settings, SettingError> {
        let (no_drain, no_sweep) = Default::default();
        let (drain, sweep): (&DrainSettings, &SweepSettings) = match &self.command {
            Command::Plan { settings, .. }
            | Command::Drain { settings, .. }
            | Command::Doctor { settings, .. } => (settings, &no_sweep),
            Command::Sweep { settings, .. } => (&no_drain, settings),
            _ => (&no_drain, &no_sweep),
        };
        let global = &self.global;
        Settings::read(|name| {
            let flag = match name {
                settings::VPC_ID => global.vpc_id.as_ref(),
                settings::CLUSTER_NAME => global.cluster_name.as_ref(),
                settings::TABLE => global.table.as_ref().or(global.stack.as_ref()),
                settings::HOOK_NAME => global.hook_name.as_ref().or(global.stack.as_ref()),
                settings::API_SHARE_PERCENT => global.api_share_percent.as_ref(),
                settings::MAX_DRAIN_SECONDS => drain.max_drain_seconds.as_ref(),
                settings::NLB_SETTLE_SECONDS => drain.nlb_settle_seconds.as_ref(),
                settings::LAST_TARGET_WAIT_SECONDS => drain.last_target_wait_seconds.as_ref(),
                settings::SWEEP_GRACE_SECONDS => sweep.sweep_grace_seconds.as_ref(),
                settings::SWEEP_KINDS => sweep.sweep_kinds.as_ref(),
                settings::SWEEP_MAX_DELETES => sweep.sweep_max_deletes.as_ref(),
                _ => None,
            };
            flag.cloned().or_else(|| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
        })
    }
}

impl Command {
    pub fn needs_vpc(&self) -> bool {
        !matches!(
            self,
            Self::Status { .. } | Self::Release { .. } | Self::Hooks { .. } | Self::MaxPods { .. }
        )
    }

    pub fn needs_table(&self) -> bool {
        matches!(self, Self::Status { .. } | Self::Drain { .. } | Self::Restore { .. })
    }

    pub fn writes(&self) -> bool {
        match self {
            Self::Drain { .. } | Self::Restore { .. } | Self::Release { .. } => true,
            Self::Hooks { action } => !matches!(action, Hooks::List),
            Self::Sweep { apply, .. } => *apply,
            _ => false,
        }
    }
}
