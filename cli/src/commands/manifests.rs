//! `manifests`.

use offramp_cli_rules::manifests;
use offramp_model::{settings::GATE_TOKEN, token::Token};
use offramp_shared::{
    Error,
    aws::{Fault, Request, SLOW, configure, unless},
};

use crate::{
    Failure,
    args::{Cli, PolicyVersion},
    flags,
    output::note,
    sign_in::sign_in,
};

pub(crate) async fn run(
    cli: &Cli,
    gate_url: Option<&str>,
    policy: Option<PolicyVersion>,
    surge: bool,
) -> Result<String, Failure> {
    let mut text = match gate_url {
        Some(url) => {
            manifests::render(Some(url)).map_err(|bad| Failure::Usage(format!("--gate-url: {bad}")))?
        }
        None => {
            let url = stacks_gate_url(cli).await?;
            manifests::render(url.as_deref()).map_err(|bad| Error::Refused(bad.to_string()))?
        }
    };
    text.extend(policy.map(|version| manifests::stop_delay_policy(version.name())));
    if surge {
        text.push_str(&manifests::surge());
    }
    Ok(text)
}

/// With its token. `None` if the webhook was not asked for, or the stack has no gate.
async fn stacks_gate_url(cli: &Cli) -> Result<Option<String>, Failure> {
    let token = flags::variable(GATE_TOKEN);
    // OFFRAMP_STACK alone may be left in a shell, and the RBAC must not need AWS for that.
    let is_asked_for = cli.global.stack.is_some() || token.is_some();
    let Some(stack) = cli.global.stack().filter(|name| is_asked_for && !name.is_empty()) else {
        return Ok(None);
    };
    flags::settings(cli, None).map_err(Failure::Usage)?;

    let lambda = aws_sdk_lambda::Client::new(&configure(&sign_in(&cli.global).await?, SLOW));
    let call = lambda.get_function_url_config().function_name(format!("{stack}-gate"));
    let request = Request::new("lambda:GetFunctionUrlConfig", format!("read the URL of {stack}'s gate"));
    let config = unless(Fault::Gone, request.send(|| call.clone().send()).await).map_err(Error::from)?;
    let no_gate = format!("the stack {stack} has no gate in this account and region");
    match (config, token) {
        (Some(config), Some(token)) => {
            Ok(Some(format!("{}/{token}", config.function_url().trim_end_matches('/'))))
        }
        (Some(_), None) => Err(Failure::Usage(format!(
            "the stack {stack} has a gate: set {GATE_TOKEN} to its GateToken, which is {}",
            Token::ALLOWED
        ))),
        (None, Some(_)) => Err(Error::Refused(format!("{no_gate}: deploy it with a GateMode first")).into()),
        (None, None) => {
            note(format!("{no_gate}, so there is no webhook to print"));
            Ok(None)
        }
    }
}
