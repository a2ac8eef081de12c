//! `offramp`: previews, drains by hand, and reports, on the same decisions that the functions use.

mod args;
mod commands;
mod flags;
mod interrupt;
mod nodes;
mod output;
mod session;
mod sign_in;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use offramp_audit::rules::Networking;
use offramp_cli_rules::setup::Installer;
use offramp_model::drain::Outcome;
use offramp_shared::Error;

use crate::{
    args::{Cli, Command, Strictness},
    commands::{audit, doctor, drain, errors, hooks, manifests, plan, restore, setup, status, sweep},
    session::Session,
};

const BAD_USAGE: u8 = 2;

/// Why a command has no result.
enum Failure {
    Usage(String),
    Failed(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let result = match Cli::try_parse() {
        Ok(cli) => run(cli).await,
        Err(usage) if usage.use_stderr() => usage.exit(),
        Err(help) => {
            output::wrote(help.print());
            Ok(true)
        }
    };
    let status = match result {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(Failure::Failed(error)) => {
            output::error(error);
            ExitCode::FAILURE
        }
        Err(Failure::Usage(problem)) => {
            output::error(problem);
            ExitCode::from(BAD_USAGE)
        }
    };
    interrupt::pass_on();
    let Some(error) = output::failure() else { return status };
    output::error(format!("cannot write the output: {error}"));
    ExitCode::FAILURE
}

/// Says whether all is well.
async fn run(cli: Cli) -> Result<bool, Failure> {
    if let Some(text) = plain_text(&cli).await? {
        output::to_stdout(format_args!("{}", text.trim_end()));
        return Ok(true);
    }
    if let Command::Setup { terraform } = cli.command {
        return setup::run(&cli, if terraform { Installer::Terraform } else { Installer::Sam }).await;
    }
    let session @ Session { offramp, out, .. } = &Session::open(&cli).await?;
    Ok(match cli.command {
        Command::Plan { nodes, pacing, strictness: Strictness { strict }, .. } => {
            plan::run(session, &nodes, pacing.pace(&nodes), strict).await?
        }
        Command::Drain { nodes, pacing, permits, strictness: Strictness { strict }, .. } => {
            let records = drain::run(session, &nodes, &pacing, &permits).await?;
            records
                .iter()
                .all(|it| it.outcome == Some(Outcome::Clean) || (!strict && drain::has_finished(it)))
        }
        Command::Restore { nodes } => restore::run(session, &nodes).await?,
        Command::Status(query) => status::run(session, query).await?,
        Command::Errors(query) => errors::run(session, query).await?,
        Command::Extend { node, duration } => drain::extend(session, node, duration).await?,
        Command::Release { node, .. } => hooks::release(offramp, out, node).await?,
        Command::Hooks { action } => hooks::run(session, action).await?,
        Command::Sweep { eni, apply, wait, .. } => {
            sweep::run(offramp, out, eni.as_ref(), apply, wait).await?
        }
        Command::MaxPods { types, custom_networking, prefix_delegation, pod_eni, max_eni } => {
            let networking =
                Networking { custom: custom_networking, prefixes: prefix_delegation, pod_eni, max_eni };
            audit::max_pods(offramp, out, &types, networking).await?
        }
        Command::Subnets => audit::subnets(session).await?,
        Command::Audit => audit::audit(session).await?,
        Command::Doctor { ignore, patches, .. } => doctor::run(session, &ignore, patches.as_deref()).await?,
        Command::Setup { .. } | Command::Manifests { .. } | Command::Completions { .. } => true,
    })
}

/// What a command prints, if it needs no session.
async fn plain_text(cli: &Cli) -> Result<Option<String>, Failure> {
    match &cli.command {
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "offramp", &mut script);
            Ok(Some(String::from_utf8_lossy(&script).into_owned()))
        }
        Command::Manifests { .. } if cli.global.json => {
            Err(Failure::Usage("manifests prints YAML: leave out --json".into()))
        }
        Command::Manifests { gate_url, stop_delay_policy, surge } => {
            manifests::run(cli, gate_url.as_deref(), *stop_delay_policy, *surge).await.map(Some)
        }
        _ => Ok(None),
    }
}
