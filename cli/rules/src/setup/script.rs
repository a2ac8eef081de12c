//! The commands that `setup` prints. Each name from outside is one quoted word in them.

use offramp_model::shell::shell_word;

use super::{Account, Advice};

/// Drain's first run stores the settings that `--stack` reads, and installs the hooks.
const FIRST_RUN: &str = "sleep 90";
const TOKEN: &str = "OFFRAMP_GATE_TOKEN";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Installer {
    Sam,
    Terraform,
}

/// Where and how to install.
#[derive(Debug, Clone)]
pub struct Target {
    pub stack: String,
    pub region: String,
    pub profile: Option<String>,
    pub installer: Installer,
    /// A stack of that name already looks after this cluster or VPC.
    pub is_deployed: bool,
}

impl Target {
    /// `offramp`, `sam` and `aws` all spell them so.
    fn flags(&self) -> String {
        let region = format!("--region {}", shell_word(&self.region));
        match &self.profile {
            Some(profile) => format!("{region} --profile {}", shell_word(profile)),
            None => region,
        }
    }

    fn offramp(&self, arguments: &str) -> String {
        format!("offramp {arguments} --stack {} {}", shell_word(&self.stack), self.flags())
    }
}

/// Whether CloudFormation takes it, and the names of the functions that are made from it are short enough.
pub fn is_stack_name(name: &str) -> bool {
    (3..=58).contains(&name.len())
        && name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
}

pub(super) fn commands(account: &Account, target: &Target, advice: &Advice) -> Vec<String> {
    let (mut commands, flags) = (Vec::new(), target.flags());
    if let Some(cluster) = &account.cluster {
        // Otherwise kubectl would change whichever cluster it was last used for.
        commands.push(format!("aws eks update-kubeconfig --name {} {flags}", shell_word(&cluster.name)));
        commands.push("offramp manifests | kubectl apply -f -".to_owned());
    }
    // Drain finds a cluster's Auto Scaling groups by itself.
    let groups = if account.cluster.is_none() { account.groups.as_slice() } else { &[] };
    commands.extend(match target.installer {
        Installer::Sam => with_sam(target, advice, groups),
        Installer::Terraform => with_terraform(target, advice, groups),
    });

    let mut doctor = "doctor";
    if let Some(cluster) = &account.cluster {
        if cluster.only_aws_auth {
            commands.push(format!(
                "aws cloudformation describe-stacks --stack-name {} {flags} --output text \
                 --query \"Stacks[0].Outputs[?OutputKey=='AwsAuthMapRoles'].OutputValue\"",
                shell_word(&target.stack)
            ));
            commands.push("kubectl edit configmap aws-auth --namespace kube-system".to_owned());
        }
        if cluster.lacking_delays() > 0 && cluster.takes_policies() {
            commands.push("offramp manifests --stop-delay-policy | kubectl apply -f -".to_owned());
        } else if cluster.lacking_delays() > 0 {
            doctor = "doctor --patches stop-delays";
        }
    }
    commands.extend([FIRST_RUN.to_owned(), target.offramp(doctor)]);
    commands
}

fn with_sam(target: &Target, advice: &Advice, groups: &[String]) -> Vec<String> {
    let (stack, region) = (shell_word(&target.stack), shell_word(&target.region));
    let mut deploy = if target.is_deployed {
        let profile = target.profile.as_ref().map(|profile| format!(" AWS_PROFILE={}", shell_word(profile)));
        format!("AWS_REGION={region}{} ./update-stack {stack}", profile.unwrap_or_default())
    } else {
        let flags = target.flags();
        format!(
            "sam deploy --stack-name {stack} {flags} --resolve-s3 --capabilities CAPABILITY_IAM --parameter-overrides"
        )
    };
    for (name, value) in &advice.parameters {
        deploy.push_str(&format!(" {name}={}", shell_word(value)));
    }
    let mut commands = if advice.adds_gate() {
        vec![
            format!("export {TOKEN}=$(openssl rand -hex 32)"),
            format!("{deploy} GateToken=\"${TOKEN}\""),
            format!("{} | kubectl apply -f -", target.offramp("manifests")),
        ]
    } else {
        vec![deploy]
    };
    commands.extend(
        groups.iter().map(|group| target.offramp(&format!("hooks install --group={}", shell_word(group)))),
    );
    commands
}

fn with_terraform(target: &Target, advice: &Advice, groups: &[String]) -> Vec<String> {
    let stack = &target.stack;
    let mut variables = vec![("name".to_owned(), hcl_text(stack))];
    variables
        .extend(advice.parameters.iter().map(|(name, value)| (snake_case(name), hcl_value(name, value))));
    if !groups.is_empty() {
        let entries = Vec::from_iter(groups.iter().map(|group| format!("{0} = {0}", hcl_text(group))));
        variables.push(("auto_scaling_groups".to_owned(), format!("{{ {} }}", entries.join(", "))));
    }
    let width = variables.iter().map(|(name, _)| name.len()).max().unwrap_or_default();
    let mut file = format!("module \"{stack}\" {{\n  source = \"./offramp/terraform\"\n\n");
    file.extend(variables.iter().map(|(name, value)| format!("  {name:width$} = {value}\n")));
    file.push_str("}\n");

    let mut after = vec!["terraform init".to_owned(), "terraform apply".to_owned()];
    if advice.adds_gate() {
        let output = format!("{stack}_gate_url");
        file.push_str(&format!(
            "\noutput \"{output}\" {{\n  value     = module.{stack}.gate_url\n  sensitive = true\n}}\n"
        ));
        after.push(format!(
            "offramp manifests --gate-url \"$(terraform output -raw {output})\" | kubectl apply -f -"
        ));
    }
    // With -C, a file that is there already is not overwritten.
    [vec![format!("(set -C; cat > {stack}.tf) <<'END'\n{file}END")], after].concat()
}

fn snake_case(name: &str) -> String {
    let mut snake = String::new();
    for letter in name.chars() {
        if letter.is_ascii_uppercase() && !snake.is_empty() {
            snake.push('_');
        }
        snake.push(letter.to_ascii_lowercase());
    }
    snake
}

/// As the module's variable for that parameter is typed.
fn hcl_value(parameter: &str, value: &str) -> String {
    match parameter {
        "SubnetIds" | "SecurityGroupIds" => {
            format!("[{}]", Vec::from_iter(value.split(',').map(hcl_text)).join(", "))
        }
        "ReapReservedConcurrency" | "GateReservedConcurrency" if value == "none" => "null".to_owned(),
        "ReapReservedConcurrency" | "GateReservedConcurrency" | "CreateAccessEntries" => value.to_owned(),
        _ => hcl_text(value),
    }
}

/// A quoted string in which nothing is interpolated.
fn hcl_text(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace("${", "$${").replace("%{", "%%{")
}
