//! The command line.

use clap::{ArgAction, ArgGroup, Args, Parser, Subcommand};
use jiff::SignedDuration;
use offramp_cli_rules::{
    names::NodeName,
    times::{self, When},
};
use offramp_engine::{
    consent::Consent,
    fleet::{Amount, Pace},
};
use offramp_model::{
    deployment::Deployment,
    drain::State,
    ids::{BadId, EniId},
    settings,
};
use offramp_shared::doctor::checks;

use crate::flags::{DrainSettings, Global, SweepSettings};

/// What `--keep-healthy` is for several nodes.
const HALF: Amount = Amount::Percent(50);

/// Lets an EKS or Auto Scaling node leave without a dropped request or a leaked address.
///
/// With --stack, the VPC, the cluster and the waits are the stack's own. Other flags and OFFRAMP_* variables
/// override them. Commands only read unless they say otherwise. The exit status is 0 when all is well, 1 on a
/// finding or failure, and 2 on bad usage.
#[derive(Debug, Parser)]
#[command(name = "offramp", version, max_term_width = 110)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Debug, Args)]
#[group(required = true, multiple = false)]
pub(crate) struct Nodes {
    /// An instance id, a Node's name, node/NAME, a provider id or a private address
    #[arg(value_name = "NODE")]
    pub names: Vec<NodeName>,
    /// Every Node with these labels, as for kubectl
    #[arg(short = 'l', long, value_name = "SELECTOR", value_parser = not_blank)]
    pub selector: Option<String>,
}

impl Nodes {
    /// Whether one node was named, rather than one happening to match.
    pub(crate) fn is_one(&self) -> bool {
        self.names.len() == 1
    }
}

#[derive(Debug, Args)]
pub(crate) struct Pacing {
    /// The most nodes under way at once. A percentage of the nodes rounds down, to at least 1
    #[arg(long, value_name = "N|N%", allow_hyphen_values = true)]
    max_unavailable: Option<Amount>,
    /// The healthy targets that must stay in each load balancer. A node that would leave fewer waits, then stays.
    /// A percentage is of those before any drain by hand, and rounds up [default: 50% for several nodes]
    #[arg(long, value_name = "N|N%", allow_hyphen_values = true)]
    keep_healthy: Option<Amount>,
    /// Never take out a load balancer's last healthy target. With false, --keep-healthy has no default either
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set, ignore_case = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub keep_last: bool,
}

impl Pacing {
    pub(crate) fn pace(&self, nodes: &Nodes) -> Pace {
        let usual = (self.keep_last && !nodes.is_one()).then_some(HALF);
        Pace::new(self.max_unavailable, self.keep_healthy.or(usual))
    }
}

#[derive(Debug, Args)]
pub(crate) struct Strictness {
    /// Exit with 1 for anything but a clean drain, or a plan that foresees one. With false, it is enough that every step is taken
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set, ignore_case = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub strict: bool,
}

/// What `drain` does only when it is told to.
#[derive(Debug, Args)]
pub(crate) struct Permits {
    /// Evict pods that have no controller, or that are marked not to be disrupted
    #[arg(long)]
    force: bool,
    /// Evict pods that keep data in an emptyDir volume
    #[arg(long)]
    delete_emptydir_data: bool,
    /// Do not ask first
    #[arg(short, long)]
    pub yes: bool,
}

impl Permits {
    pub(crate) fn consent(&self) -> Consent {
        Consent { force: self.force, delete_emptydir_data: self.delete_emptydir_data }
    }
}

#[derive(Debug, Args)]
pub(crate) struct StatusQuery {
    /// Only this node's drains, each as a timeline
    pub node: Option<NodeName>,
    /// Only drains under way at or after this: 14:00 (UTC), 2026-12-01T14:00+02:00, or 2h for two hours ago
    #[arg(long, value_name = "TIME")]
    pub since: Option<When>,
    /// Only drains under way at or before this
    #[arg(long, value_name = "TIME")]
    pub until: Option<When>,
    /// Only drains of a node in this target group or Classic ELB
    #[arg(long, value_name = "NAME", value_parser = not_blank)]
    pub balancer: Option<String>,
    /// Only these: clean, forced, interrupted, gone, unfinished or running
    #[arg(long, value_name = "OUTCOME", value_delimiter = ',')]
    pub outcome: Vec<State>,
    /// The most past drains to show [default: 30, or all with a node, --since or --json]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub limit: Option<usize>,
    /// Show what observe mode would have done, in place of drains
    #[arg(long, conflicts_with = "outcome")]
    pub observed: bool,
}

#[derive(Debug, Args)]
pub(crate) struct ErrorsQuery {
    /// From this time, at most 15 days ago: 7d, or 2026-12-01 [default: 14 days before --until]
    #[arg(long, value_name = "TIME")]
    pub since: Option<When>,
    /// Up to this time [default: now]
    #[arg(long, value_name = "TIME")]
    pub until: Option<When>,
    /// Only this load balancer, by its name, its ARN or one of its target groups
    #[arg(long, value_name = "NAME", value_parser = not_blank)]
    pub balancer: Option<String>,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Show whether load balancers' errors follow the departures of instances
    ///
    /// It needs only a VPC and the right to read. With --stack, it also compares the departures that Offramp
    /// drained. The exit status is 1 if errors follow any.
    #[command(after_help = "Examples:\n  offramp errors --vpc vpc-0123abcd\n  \
                            offramp errors --since 7d --balancer web --stack offramp")]
    Errors(ErrorsQuery),
    /// Print the commands that install Offramp for a cluster, or for a VPC with no Kubernetes
    ///
    /// It only reads. It works out the stack's parameters, and says so if Offramp would do nothing there. --stack
    /// names the new stack, which is otherwise offramp.
    #[command(after_help = "Examples:\n  offramp setup --cluster prod\n  \
                            offramp setup --vpc vpc-0123abcd --terraform")]
    Setup {
        /// For the Terraform module, in place of SAM
        #[arg(long)]
        terraform: bool,
    },
    /// Show what draining a node would do, and how long it would take
    #[command(after_help = "Examples:\n  offramp plan ip-10-0-1-17.ec2.internal --stack offramp\n  \
                            offramp plan -l pool=old --stack offramp")]
    Plan {
        #[command(flatten)]
        nodes: Nodes,
        #[command(flatten)]
        pacing: Pacing,
        #[command(flatten)]
        strictness: Strictness,
        #[command(flatten)]
        settings: DrainSettings,
    },
    /// Drain nodes now, without terminating them
    ///
    /// Cordons each Node, takes it out of its load balancers, waits for them, and evicts its pods. It never
    /// deletes a pod whose eviction is refused. It refuses to empty a load balancer, or to destroy a pod or its
    /// data. On a terminal it shows the plan and asks first.
    #[command(after_help = "Examples:\n  offramp drain ip-10-0-1-17.ec2.internal --stack offramp\n  \
                            offramp drain -l pool=old --stack offramp --max-unavailable 10%")]
    Drain {
        #[command(flatten)]
        nodes: Nodes,
        #[command(flatten)]
        pacing: Pacing,
        #[command(flatten)]
        permits: Permits,
        #[command(flatten)]
        strictness: Strictness,
        #[command(flatten)]
        settings: DrainSettings,
    },
    /// Undo `offramp drain`: stop it, uncordon the Node, and put it back in its load balancers
    #[command(after_help = "Examples:\n  offramp restore ip-10-0-1-17.ec2.internal --stack offramp\n  \
                            offramp restore -l pool=old --stack offramp")]
    Restore {
        #[command(flatten)]
        nodes: Nodes,
    },
    /// Show the drains under way and what they wait for, and past ones
    #[command(after_help = "Examples:\n  offramp status --stack offramp\n  \
                            offramp status ip-10-0-1-17.ec2.internal --stack offramp\n  \
                            offramp status --balancer web --since 14:00 --until 14:30 --stack offramp")]
    Status(StatusQuery),
    /// Give a running drain more time, as far as its lifecycle hook allows
    #[command(after_help = "Example:\n  offramp extend ip-10-0-1-17.ec2.internal 10m --stack offramp")]
    Extend {
        /// An instance id, a Node's name, node/NAME, a provider id or a private address
        node: NodeName,
        /// How much later its deadline is to be: 90, 90s, 10m or 1h
        #[arg(value_parser = some_time, allow_negative_numbers = true)]
        duration: SignedDuration,
    },
    /// Stop waiting for a drain: the instance terminates now, or the gate lets its evictions through
    #[command(group(ArgGroup::new("which").required(true)))]
    #[command(after_help = "Examples:\n  offramp release i-0123456789abcdef0 --stack offramp\n  \
                            offramp release --all --stack offramp")]
    Release {
        /// An instance id, a Node's name, node/NAME, a provider id or a private address
        #[arg(group = "which")]
        node: Option<NodeName>,
        /// Every instance that waits in our lifecycle hook. The gate's holds stay
        #[arg(long, group = "which")]
        all: bool,
    },
    /// List, install or remove our lifecycle hook
    #[command(after_help = "Examples:\n  offramp hooks install --stack offramp\n  \
                            offramp hooks install --group workers --stack offramp")]
    Hooks {
        #[command(subcommand)]
        action: Hooks,
    },
    /// Show each unattached ENI's verdict, and with --apply act on them
    #[command(
        after_help = "Examples:\n  offramp sweep --stack offramp\n  offramp sweep --apply --wait --vpc vpc-0123abcd"
    )]
    Sweep {
        /// Only this ENI
        #[arg(value_parser = eni)]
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
    /// With --cluster or --stack, the flags are added to the cluster's live CNI settings.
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
        #[arg(long, value_name = "N", allow_negative_numbers = true)]
        max_eni: Option<u32>,
    },
    /// Show each subnet's free addresses and /28 prefixes, and what blocks them
    #[command(after_help = "Example:\n  offramp subnets --stack offramp")]
    Subnets,
    /// Find wrong max-pods, ENIs that will leak, bad ENIConfigs and subnets that are running out
    #[command(after_help = "Example:\n  offramp audit --stack offramp")]
    Audit,
    /// Say what happens to each workload's requests when its node leaves, and check your rights and the set-up
    ///
    /// To check a function's role and network instead, invoke it with {"action": "doctor"}.
    #[command(
        after_help = "Examples:\n  offramp doctor --stack offramp\n  offramp doctor --stack offramp --patches stop-delays"
    )]
    Doctor {
        /// Leave out these checks' findings, from the output and the exit status
        #[arg(long, value_name = "CHECK", value_delimiter = ',', value_parser = check)]
        ignore: Vec<&'static str>,
        /// Write a Kustomize component here, which gives each workload the stop delay that it lacks
        #[arg(long, value_name = "DIR")]
        patches: Option<std::path::PathBuf>,
        #[command(flatten)]
        settings: DrainSettings,
    },
    /// Print what to apply to the cluster: the functions' RBAC, the gate's webhook, and our admission policies
    ///
    /// With --stack it adds the webhook of that stack's gate, whose token it takes from OFFRAMP_GATE_TOKEN.
    #[command(after_help = "Examples:\n  offramp manifests | kubectl apply -f -\n  \
                            offramp manifests --stack offramp | kubectl apply -f -\n  \
                            offramp manifests --stop-delay-policy | kubectl apply -f -")]
    Manifests {
        /// The stack's output GateUrl, followed by its GateToken. AWS is then not asked
        #[arg(long, value_name = "URL")]
        gate_url: Option<String>,
        /// Add the policy that gives new pods a preStop delay, in namespaces labelled offramp/stop-delay=SECONDS.
        /// VERSION is of its API: v1, the default, from Kubernetes 1.36
        #[arg(long, value_name = "VERSION", num_args = 0..=1, default_missing_value = "v1", ignore_case = true)]
        stop_delay_policy: Option<PolicyVersion>,
        /// Add the right to start a lone pod's replacement first, in namespaces labelled offramp/surge=true, and the
        /// policy that narrows that right
        #[arg(long)]
        surge: bool,
    },
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(offramp completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub(crate) enum PolicyVersion {
    V1,
    V1beta1,
}

impl PolicyVersion {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::V1 => "v1",
            Self::V1beta1 => "v1beta1",
        }
    }
}

#[derive(Debug, Subcommand)]
pub(crate) enum Hooks {
    /// Show the Auto Scaling groups that have our hook, or should
    List,
    /// Put it on the cluster's Auto Scaling groups, and on those tagged offramp/hook=<hook name>
    Install {
        /// Only this Auto Scaling group, which also gets that tag
        #[arg(long, value_name = "NAME", value_parser = not_blank)]
        group: Option<String>,
        /// Do not ask, even if there is no such stack
        #[arg(short, long)]
        yes: bool,
    },
    /// Take it off every Auto Scaling group, which releases the instances that wait in it
    Remove,
}

fn check(text: &str) -> Result<&'static str, String> {
    let all = [checks::CHECKS, Deployment::CHECKS, offramp_gate_rules::CHECKS].concat();
    let known = all.iter().find(|name| text.trim().eq_ignore_ascii_case(name));
    known.copied().ok_or_else(|| format!("the checks are {}", all.join(", ")))
}

fn eni(text: &str) -> Result<EniId, BadId> {
    text.trim().to_ascii_lowercase().parse()
}

/// An empty selector matches every Node, and is what a script passes when its variable is unset.
fn not_blank(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty()).ok_or("it is empty")
}

fn some_time(text: &str) -> Result<SignedDuration, String> {
    let length = times::duration(text).map_err(|bad| bad.to_string())?;
    if length.is_zero() { Err("it must be a second or more".into()) } else { Ok(length) }
}

impl Command {
    pub(crate) fn needs_vpc(&self) -> bool {
        !matches!(
            self,
            Self::Status(_)
                | Self::Extend { .. }
                | Self::Release { .. }
                | Self::Hooks { .. }
                | Self::MaxPods { .. }
        )
    }

    pub(crate) fn needs_table(&self) -> bool {
        matches!(self, Self::Status(_) | Self::Drain { .. } | Self::Restore { .. } | Self::Extend { .. })
    }

    /// Whether the stack's VPC, cluster or waits could change what it does.
    pub(crate) fn uses_the_stacks_settings(&self) -> bool {
        match self {
            // The way out when drain or its table is broken, so it waits for neither.
            Self::Release { node, .. } => node.as_ref().is_some_and(|it| it.instance().is_none()),
            Self::Hooks { action } => !matches!(action, Hooks::Remove),
            _ => true,
        }
    }

    /// Whether a setting could change what it does. One that a later stack has stored may be unreadable.
    pub(crate) fn uses(&self, variable: &str) -> bool {
        match variable {
            settings::VPC_ID | settings::CLUSTER_NAME | settings::HOOK_NAME | settings::API_SHARE_PERCENT => {
                true
            }
            _ if variable.starts_with("OFFRAMP_SWEEP_") => matches!(self, Self::Sweep { .. }),
            _ => matches!(
                self,
                Self::Plan { .. } | Self::Drain { .. } | Self::Doctor { .. } | Self::Restore { .. }
            ),
        }
    }

    /// Whether it has something to say of the stack itself, whatever else it is given.
    pub(crate) fn examines_the_stack(&self) -> bool {
        matches!(self, Self::Status(_) | Self::Doctor { .. } | Self::Hooks { action: Hooks::Install { .. } })
    }

    pub(crate) fn writes(&self) -> bool {
        match self {
            Self::Drain { .. } | Self::Restore { .. } | Self::Release { .. } | Self::Extend { .. } => true,
            Self::Hooks { action } => !matches!(action, Hooks::List),
            Self::Sweep { apply, .. } => *apply,
            _ => false,
        }
    }
}
