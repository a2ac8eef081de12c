//! Every `offramp` command that the README, the docs and the alarms show works as it is typed.

use std::collections::BTreeSet;

use offramp_tests::{
    process::{self, repository},
    sim::{Kind, REGION, STACK, VPC, dummy_env},
    stack::{Printed, scheduled},
    template::TEMPLATE,
};
use regex_lite::Regex;
use serde_json::json;

use crate::stack_with_cluster;

const ZONE: &str = "topology.kubernetes.io/zone=us-east-1b";
/// These need a drain under way, and are tested with one elsewhere. Each is said only once the node has been found.
const NO_SUCH_DRAIN: [&str; 4] =
    ["no drain to extend", "its drain has ended", "is not waiting in the hook", "no drain by hand to undo"];

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Shown {
    arguments: String,
    /// What the lines above it in its block have exported.
    exported: Vec<(String, String)>,
}

/// The arguments of the line's `offramp`, up to what the shell would take for itself.
fn arguments(line: &str) -> Option<String> {
    let command = Regex::new(r"(?:^|<\()(?:\./)?offramp +((?:<\w+>|[^|#>)])+)").unwrap();
    Some(command.captures(line.trim().trim_start_matches("$ "))?[1].trim().to_owned())
}

fn in_page(page: &str) -> Vec<Shown> {
    let (span, mut shown) = (Regex::new(r"(?i)(run\s)?`(offramp [^`]+)`").unwrap(), Vec::new());
    for (index, part) in page.replace("\\\n", " ").split("```").enumerate() {
        let mut exported = Vec::new();
        if index % 2 == 0 {
            for found in span.captures_iter(part) {
                let arguments = arguments(&found[2].replace('\n', " ")).unwrap();
                // One word only names a command, unless the reader is told to run it.
                let is_a_name = found.get(1).is_none() && !arguments.contains(' ');
                let arguments = if is_a_name { format!("{arguments} --help") } else { arguments };
                shown.push(Shown { arguments, exported: Vec::new() });
            }
            continue;
        }
        let is_typed = |line: &&str| part.starts_with("sh\n") || line.trim_start().starts_with("$ ");
        for line in part.lines().filter(is_typed) {
            let export = line.trim().strip_prefix("export ").and_then(|rest| rest.split_once('='));
            exported.extend(export.map(|(name, value)| (name.to_owned(), value.to_owned())));
            shown.extend(arguments(line).map(|arguments| Shown { arguments, exported: exported.clone() }));
        }
    }
    shown
}

fn all_shown() -> BTreeSet<Shown> {
    let docs = std::fs::read_dir(repository().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.is_file()).chain([repository().join("README.md")]);
    let mut shown =
        BTreeSet::from_iter(pages.flat_map(|path| in_page(&std::fs::read_to_string(path).unwrap())));
    for resource in TEMPLATE["Resources"].as_object().unwrap().values() {
        let description = &resource["Properties"]["AlarmDescription"];
        let text = description.as_str().or(description["!Sub"].as_str()).unwrap_or_default();
        let text = text.replace("${AWS::StackName}", STACK).replace("${AWS::Region}", REGION);
        let commands = text.split('`').skip(1).step_by(2).filter_map(arguments);
        shown.extend(commands.map(|arguments| Shown { arguments, exported: Vec::new() }));
    }
    shown
}

#[tokio::test]
async fn every_command_that_is_shown_runs_with_nothing_but_aws_credentials() {
    let (stack, cluster) = stack_with_cluster().await;
    let labels = json!({"pool": "old", "topology.kubernetes.io/zone": "us-east-1b"});
    let (_, node) = cluster.add_node_with(json!({"metadata": {"labels": labels}})).await;
    let (staying, _) = cluster.add_node().await;
    cluster.set_cni(&[]).await;
    stack.world().add_balancer("web", Kind::Alb, 0).with(&[&staying]);
    stack.invoke("drain", scheduled()).await.unwrap();

    // What a reader puts their own in place of.
    let token = "t".repeat(32);
    let placeholders = [
        (r"vpc-0123\w+", VPC),
        (r"<node>|\bNODE\b|ip-10-[\w.-]+|i-0123\w+", &node),
        (r"<token>|<new>|\$\(openssl rand -hex 32\)", &token),
        (r"\$zone", ZONE),
        (r"--group NAME", "--group workers"),
    ]
    .map(|(pattern, value)| (Regex::new(pattern).unwrap(), value));
    let filled = |text: &str| {
        placeholders
            .iter()
            .fold(text.to_owned(), |text, (pattern, value)| pattern.replace_all(&text, *value).into())
    };

    let (shown, folder, mut broken) = (all_shown(), tempfile::tempdir().unwrap(), Vec::new());
    assert!(shown.len() > 30, "{shown:#?}");
    for Shown { arguments, exported } in shown {
        let mut env = dummy_env("operator", stack.endpoint());
        env.extend(exported.iter().map(|(name, value)| (name.clone(), filled(value))));
        stack.world().lambda.urls.clear();
        if exported.iter().any(|(name, _)| name == "OFFRAMP_GATE_TOKEN") {
            stack.world().lambda.urls.insert("offramp-gate".into(), "https://gate.invalid/".into());
        }
        let mut command = process::command(process::built("offramp"), &env);
        let words = shlex::split(&filled(&arguments)).unwrap();
        let Printed { code, err, .. } = Printed::of(command.args(words).current_dir(&folder)).await;
        let is_finding =
            code == 1 && (!err.contains("error:") || NO_SUCH_DRAIN.iter().any(|why| err.contains(why)));
        if code != 0 && !is_finding {
            broken.push(format!("offramp {arguments}: status {code}: {err}"));
        }
    }
    assert!(broken.is_empty(), "{}", broken.join("\n"));
}
