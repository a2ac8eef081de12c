//! What every command starts from: its settings, completed from the stack, and its clients.

use aws_config::SdkConfig;
use offramp_drain::fleet::Pool;
use offramp_engine::fleet::Absence;
use offramp_model::{deployment::Deployment, ids::InstanceId, settings::Mode, shell::with_flags};
use offramp_shared::{Error, Offramp, aws::Fault};

use crate::{
    Failure,
    args::{Cli, Command, Nodes},
    flags, nodes,
    output::{Output, note},
    sign_in::sign_in,
};

pub(crate) struct Session {
    pub offramp: Offramp,
    pub sdk: SdkConfig,
    pub out: Output,
    pub stack: Stack,
    /// What a suggested command needs, to reach what this one did.
    flags: String,
    aws_flags: String,
    /// The settings are the stack's, so a cluster that is missing was not forgotten.
    from_stack: bool,
}

/// What the stack's table says of it.
pub(crate) enum Stack {
    NotRead,
    Stored(Deployment),
    NothingStored(String),
    /// It has no table.
    Missing(String),
    Unreadable(Error),
}

impl Stack {
    pub(crate) async fn read(offramp: &Offramp) -> Result<Self, Error> {
        let name = offramp.settings.table()?.to_owned();
        Ok(match offramp.store()?.settings().load().await {
            Ok(Some(deployment)) => Self::Stored(deployment),
            Ok(None) => Self::NothingStored(name),
            Err(Error::Aws(error)) if error.fault == Fault::Gone => Self::Missing(name),
            Err(error) => Self::Unreadable(error),
        })
    }

    pub(crate) fn deployment(&self) -> Option<&Deployment> {
        if let Self::Stored(deployment) = self { Some(deployment) } else { None }
    }

    /// Why its settings are not known, if they were looked for.
    pub(crate) fn why_unknown(&self) -> Option<String> {
        match self {
            Self::NotRead | Self::Stored(_) => None,
            Self::NothingStored(name) => Some(format!(
                "the stack {name} has stored no settings: its drain function has not run yet (it runs every \
                 minute), is off, or is an earlier release"
            )),
            Self::Missing(name) => {
                Some(format!("there is no such stack as {name} in this account and region"))
            }
            Self::Unreadable(error) => Some(error.to_string()),
        }
    }
}

impl Session {
    pub(crate) async fn open(cli: &Cli) -> Result<Self, Failure> {
        let (command, typed) = (&cli.command, flags::settings(cli, None).map_err(Failure::Usage)?);
        let has_table = typed.table().is_ok();
        let has_stack = cli.global.stack().is_some() && has_table;
        let wants_settings = has_stack && typed.vpc().is_err() && command.uses_the_stacks_settings();
        let usage = |problem: &str| Err(Failure::Usage(problem.into()));
        if command.needs_vpc() && typed.vpc().is_err() && !wants_settings {
            return usage(
                "this command needs the VPC: pass --stack or --vpc-id, or set OFFRAMP_STACK or OFFRAMP_VPC_ID",
            );
        }
        if command.needs_table() && !has_table {
            return usage("this command needs the deployed stack: pass --stack, or set OFFRAMP_STACK");
        }
        if command.writes() && typed.mode == Mode::Observe {
            return usage("this command makes changes, and OFFRAMP_MODE is observe");
        }

        let (sdk, out) = (sign_in(&cli.global).await?, Output::new(cli.global.json));
        let (mut offramp, mut stack) = (Offramp::new(typed, &sdk), Stack::NotRead);
        if wants_settings || (command.examines_the_stack() && (has_stack || command.needs_table())) {
            out.progress("reading the stack's settings");
            stack = Stack::read(&offramp).await?;
            out.pause();
        }
        let stored = stack.deployment().filter(|_| wants_settings);
        if let Some(deployment) = stored {
            offramp = Offramp::new(flags::settings(cli, Some(deployment)).map_err(Failure::Usage)?, &sdk);
        }
        let session = Self {
            offramp,
            sdk,
            out,
            from_stack: stored.is_some(),
            stack,
            flags: cli.global.to_paste(),
            aws_flags: cli.global.to_paste_for_aws(),
        };
        if wants_settings {
            session.do_without_the_stacks_settings(command)?;
        }
        Ok(session)
    }

    /// A command that needs no VPC goes on with what it was given.
    fn do_without_the_stacks_settings(&self, command: &Command) -> Result<(), Failure> {
        let Some(why) = self.stack.why_unknown() else { return Ok(()) };
        let advice = format!("{why}; pass --vpc, and --cluster if there is one");
        match &self.stack {
            Stack::Unreadable(_) if command.needs_vpc() => return Err(Error::Refused(advice).into()),
            _ if command.needs_vpc() => return Err(Failure::Usage(advice)),
            _ if command.needs_table() || self.offramp.cluster.is_some() => {}
            _ => note(format!("{why}; if it has a cluster, pass --cluster")),
        }
        Ok(())
    }

    pub(crate) fn may_lack_its_cluster(&self) -> bool {
        self.offramp.cluster.is_none() && !self.from_stack
    }

    pub(crate) fn note_if_no_cluster(&self) {
        if self.may_lack_its_cluster() {
            note("Kubernetes was not checked: pass --cluster");
        }
    }

    /// A command line that can be pasted as it is.
    pub(crate) fn suggest(&self, arguments: impl std::fmt::Display) -> String {
        format!("offramp {arguments} {}", self.flags).trim_end().to_owned()
    }

    /// Advice, with each command that it suggests made ready to paste.
    pub(crate) fn pasteable(&self, advice: &str) -> String {
        let ours = with_flags(advice, "offramp hooks", &self.flags);
        let ours = with_flags(&ours, "offramp doctor", &self.flags);
        with_flags(&ours, "aws", &self.aws_flags)
    }

    pub(crate) async fn instances(&self, nodes: &Nodes) -> Result<Vec<InstanceId>, Error> {
        self.out.progress("looking up the nodes");
        let Some(selector) = &nodes.selector else {
            return nodes::resolve(&self.offramp, &nodes.names).await;
        };
        let selected = nodes::select(&self.offramp, selector).await?;
        for node in selected.skipped {
            self.out.warn(format!("the Node {node} is no EC2 instance, and is left out"));
        }
        Ok(selected.instances)
    }

    /// The nodes to plan or drain. One of several that has gone by itself is left out, and stops no other.
    pub(crate) async fn pool(&self, nodes: &Nodes) -> Result<Pool, Error> {
        let pool = Pool::read(&self.offramp, &self.instances(nodes).await?).await?;
        self.out.pause();
        for (instance, why) in pool.absent() {
            match why {
                Absence::Unknown if nodes.selector.is_none() => {
                    return Err(Error::Refused(format!(
                        "EC2 has no instance {instance} in this account and region"
                    )));
                }
                Absence::Terminated if nodes.is_one() => {
                    return Err(Error::Refused(format!("{instance} {why}")));
                }
                _ if nodes.is_one() => {}
                _ => note_left_out(instance, *why),
            }
        }
        pool.cautions().iter().for_each(|it| self.out.warn(it));
        Ok(if nodes.is_one() { pool.whole() } else { pool })
    }
}

pub(crate) fn note_left_out(instance: &InstanceId, why: Absence) {
    note(format!("left out {instance}, which {why}"));
}
