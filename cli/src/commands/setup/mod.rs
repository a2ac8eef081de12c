//! `setup`.

mod read;

use offramp_cli_rules::{
    setup::{self, Advice, Installer, Target, is_stack_name},
    wrap::wrap,
};
use offramp_model::{deployment::Deployment, settings, setup::check_vpc};
use offramp_shared::{Error, Offramp};
use serde_json::json;

use crate::{
    Failure,
    args::Cli,
    flags,
    output::{HEADING, Output, WIDTH, line, styled},
    session::Stack,
    sign_in::sign_in,
};

const USUAL_NAME: &str = "offramp";

pub(crate) async fn run(cli: &Cli, installer: Installer) -> Result<bool, Failure> {
    let typed = flags::settings(cli, None).map_err(Failure::Usage)?;
    let stack = cli.global.stack().unwrap_or_else(|| USUAL_NAME.to_owned());
    if !is_stack_name(&stack) {
        return Err(Failure::Usage(format!(
            "the stack's name is {stack:?}; allowed: 3 to 58 letters, digits or hyphens, starting with a letter"
        )));
    }
    if typed.cluster.is_none() && typed.vpc().is_err() {
        return Err(Failure::Usage("pass --cluster NAME, or --vpc ID for a VPC with no Kubernetes".into()));
    }

    let (sdk, out) = (sign_in(&cli.global).await?, Output::new(cli.global.json));
    out.progress("reading the account");
    let (vpc, mut cluster) = match &typed.cluster {
        Some(name) => {
            let (vpc, cluster) = read::cluster(&sdk, name).await?;
            if let Ok(given) = typed.vpc() {
                check_vpc(format!("the cluster {name}"), Some(&vpc), given).map_err(Error::from)?;
            }
            (vpc, Some(cluster))
        }
        None => (typed.vpc().map_err(Error::from)?.clone(), None),
    };
    let (offramp, mut failures) = (Offramp::new(typed.for_stack(&stack, vpc), &sdk), Vec::new());
    let deployed = deployed(&offramp, &stack, &mut failures).await?;
    if let (Some(cluster), Some(deployed)) = (&mut cluster, &deployed) {
        cluster.has_gate = deployed.gate_mode().is_some();
    }
    let account = read::account(&offramp, &sdk, cluster, &mut failures).await?;

    let region = sdk.region().map(ToString::to_string).unwrap_or_default();
    let (profile, is_deployed) = (cli.global.profile.clone(), deployed.is_some());
    let advice = setup::advise(&account, &Target { stack, region, profile, installer, is_deployed });
    let value = json!({
        "needed": advice.needed, "why": advice.why.join(" "), "parameters": advice.parameters,
        "commands": advice.commands, "failures": failures,
    });
    Ok(out.result(&value, &failures, || print(&advice, installer)))
}

/// The stack of that name, if there is one. Fails if it may look after something else, which would then lose it.
async fn deployed(
    offramp: &Offramp,
    name: &str,
    failures: &mut Vec<String>,
) -> Result<Option<Deployment>, Error> {
    let whose = match Stack::read(offramp).await? {
        Stack::NotRead | Stack::Missing(_) => return Ok(None),
        Stack::Unreadable(error) => {
            failures.push(format!("the name {name} may be taken: {error}"));
            return Ok(None);
        }
        Stack::NothingStored(_) => "has yet to say what it looks after".to_owned(),
        Stack::Stored(stored) => {
            let (cluster, vpc) = (stored.setting(settings::CLUSTER_NAME), stored.setting(settings::VPC_ID));
            if cluster == offramp.settings.cluster.as_deref() && vpc == Some(offramp.settings.vpc()?.as_str())
            {
                return Ok(Some(stored));
            }
            format!("looks after {}", cluster.or(vpc).unwrap_or("something else"))
        }
    };
    Err(Error::Refused(format!(
        "the stack {name} is already here, and {whose}: pass --stack with a new name"
    )))
}

fn print(advice: &Advice, installer: Installer) {
    for sentence in &advice.why {
        for (index, part) in wrap(sentence, WIDTH - 2).iter().enumerate() {
            line(format!("{} {part}", if index == 0 { '-' } else { ' ' }));
        }
    }
    let purpose = if advice.needed { "To install it" } else { "To install it all the same" };
    let place = match installer {
        Installer::Sam => "in the release's folder",
        Installer::Terraform => "with the release unpacked in ./offramp",
    };
    line("");
    styled(HEADING, format!("{purpose}, run these {place}:"));
    line("");
    advice.commands.iter().flat_map(|command| command.lines()).for_each(line);
}
