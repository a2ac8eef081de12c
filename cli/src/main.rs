//! `offramp`: previews, drains by hand, and reports, on the same decisions that the functions use.

mod args;
mod commands;
mod output;

use std::process::ExitCode;

use aws_config::{Region, SdkConfig};
use aws_credential_types::provider::ProvideCredentials;
use clap::{CommandFactory, Parser};
use offramp_core::{
    audit::Networking,
    settings::{Mode, Settings},
};
use offramp_shared::{Error, Offramp};

use crate::{
    args::{Cli, Command, Global},
    commands::{audit, drain, hooks, status, sweep},
    output::Output,
};

const BAD_USAGE: u8 = 2;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let status = match Cli::try_parse() {
        Ok(cli) => execute(cli).await,
        Err(usage) if usage.use_stderr() => usage.exit(),
        Err(help) => {
            output::wrote(help.print());
            ExitCode::SUCCESS
        }
    };
    let Some(error) = output::failure() else { return status };
    output::error(format!("cannot write the output: {error}"));
    ExitCode::FAILURE
}

async fn execute(cli: Cli) -> ExitCode {
    if let Command::Completions { shell } = cli.command {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Cli::command(), "offramp", &mut script);
        output::to_stdout(format_args!("{}", String::from_utf8_lossy(&script).trim_end()));
        return ExitCode::SUCCESS;
    }
    let settings = match settings(&cli) {
        Ok(settings) => settings,
        Err(problem) => {
            output::error(problem);
            return ExitCode::from(BAD_USAGE);
        }
    };
    match run(cli, settings).await {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            output::error(error);
            ExitCode::FAILURE
        }
    }
}

fn settings(cli: &Cli) -> Result<Settings, String> {
    let settings = cli.settings().map_err(|error| error.to_string())?;
    if cli.command.needs_vpc() && settings.vpc().is_err() {
        return Err("this command needs the VPC: pass --vpc-id, or set OFFRAMP_VPC_ID".into());
    }
    if cli.command.needs_table() && settings.table().is_err() {
        return Err("this command needs the deployed stack: pass --stack, or set OFFRAMP_TABLE".into());
    }
    if cli.command.writes() && settings.mode == Mode::Observe {
        return Err("this command makes changes, and OFFRAMP_MODE is observe".into());
    }
    Ok(settings)
}

/// Checked once here, so that no command has to say it for each of its calls.
async fn sign_in(global: &Global) -> Result<SdkConfig, Error> {
    let mut loader = aws_config::from_env();
    if let Some(profile) = &global.profile {
        loader = loader.profile_name(profile);
    }
    if let Some(region) = &global.region {
        loader = loader.region(Region::new(region.clone()));
    }
    let sdk = loader.load().await;
    if sdk.region().is_none() {
        return Err(Error::Refused("no AWS region is set: pass --region, or set AWS_REGION".into()));
    }
    if let Some(provider) = sdk.credentials_provider()
        && let Err(error) = provider.provide_credentials().await
    {
        let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
        let cause = cause.lines().next().unwrap_or_default();
        return Err(Error::Refused(format!(
            "no AWS credentials ({cause}): pass --profile, or run `aws sso login`"
        )));
    }
    Ok(sdk)
}

/// Says whether all is well.
async fn run(cli: Cli, settings: Settings) -> Result<bool, Error> {
    let offramp = &Offramp::new(settings, &sign_in(&cli.global).await?);
    let out = &Output::new(cli.global.json);
    match cli.command {
        Command::Plan { instance, .. } => drain::plan(offramp, out, &instance).await,
        Command::Drain { instance, .. } => drain::drain(offramp, out, &instance).await,
        Command::Restore { instance } => drain::restore(offramp, out, &instance).await,
        Command::Status { instance } => status::show(offramp, out, instance.as_ref()).await,
        Command::Release { instance, .. } => hooks::release(offramp, out, instance).await,
        Command::Hooks { action } => hooks::run(offramp, out, action).await,
        Command::Sweep { eni, apply, wait, .. } => sweep::run(offramp, out, eni.as_ref(), apply, wait).await,
        Command::MaxPods { types, custom_networking, prefix_delegation, pod_eni, max_eni } => {
            let networking =
                Networking { custom: custom_networking, prefixes: prefix_delegation, pod_eni, max_eni };
            audit::max_pods(offramp, out, &types, networking).await
        }
        Command::Subnets => audit::subnets(offramp, out).await,
        Command::Audit => audit::audit(offramp, out).await,
        Command::Doctor { ignore, .. } => audit::doctor(offramp, out, &ignore).await,
        Command::Completions { .. } => Ok(true),
    }
}
