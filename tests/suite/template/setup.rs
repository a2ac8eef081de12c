//! What `offramp setup` prints, as a real shell reads it and as the template takes it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::PermissionsExt,
};

use offramp_tests::{
    kubernetes::{Kubernetes, sample_workloads},
    process::{self, free_port, repository},
    sim::{Fault, Kind, OTHER_VPC, VPC, dummy_env},
    stack::{Printed, Stack, scheduled},
};
use regex_lite::Regex;
use serde_json::{Value, json};

use super::deployed::Deployed;
use crate::{assert_has, stack_with_cluster};

const AWKWARD_NAME: &str = "-a b'$(touch${IFS}ran)`touch ran`;\"%{c}";

/// The commands of one `setup --json`, run with stand-ins that only note their arguments.
struct Installed {
    answer: Value,
    calls: Vec<Vec<String>>,
    terraform: String,
}

impl Installed {
    async fn by(stack: &Stack, flags: &str) -> Self {
        let printed = stack.cli(&format!("setup {flags} --json")).await;
        assert_eq!((printed.code, stack.world().writes()), (0, vec![]), "{printed:#?}");
        let (answer, folder) = (printed.json(), tempfile::tempdir().unwrap());
        for program in ["aws", "kubectl", "offramp", "openssl", "sam", "sleep", "terraform", "update-stack"] {
            let script =
                format!("#!/bin/sh\nIFS='|'; echo \"{program}|$*\" >>calls; echo {}\n", "f".repeat(64));
            fs::write(folder.path().join(program), script).unwrap();
            fs::set_permissions(folder.path().join(program), fs::Permissions::from_mode(0o755)).unwrap();
        }
        let commands: Vec<String> = serde_json::from_value(answer["commands"].clone()).unwrap();
        let path = [("PATH".to_owned(), format!("{}:/usr/bin:/bin", folder.path().display()))];
        let ran = Printed::of(
            process::command("/bin/sh", &path).args(["-ec", &commands.join("\n")]).current_dir(&folder),
        )
        .await;
        assert!(ran.code == 0 && !folder.path().join("ran").exists(), "{ran:?} {commands:#?}");

        let read = |name| fs::read_to_string(folder.path().join(name)).unwrap_or_default();
        let calls = read("calls").lines().map(|call| call.split('|').map(str::to_owned).collect()).collect();
        Self { answer, calls, terraform: read("offramp.tf") }
    }

    /// The arguments of the first call that has this word.
    fn call(&self, word: &str) -> Option<&[String]> {
        self.calls.iter().find(|call| call.iter().any(|own| own == word)).map(|call| &call[1..])
    }

    /// What SAM is given beside the VPC and the cluster. The template takes all of it, and the JSON has the same.
    fn parameters(&self) -> Value {
        let overrides = self.call("sam").unwrap().iter().skip_while(|word| *word != "--parameter-overrides");
        let given = Vec::from_iter(overrides.skip(1).map(|word| word.split_once('=').unwrap()));
        assert_eq!(Deployed::with(&[&[("ClusterName", "")], &given[..]].concat()).refusals(), [""; 0]);
        let mut given = BTreeMap::from_iter(given);
        given.remove("GateToken");
        assert_eq!(json!(given), self.answer["parameters"]);
        assert_eq!(given.remove("VpcId"), Some(VPC));
        assert!(given.remove("ClusterName").is_none_or(|name| name == "prod"));
        json!(given)
    }
}

async fn new_account() -> (Stack, Kubernetes) {
    let (stack, cluster) = stack_with_cluster().await;
    stack.world().has_no_stack = true;
    stack.world().workers().hooks.clear();
    (stack, cluster)
}

/// With two nodes, and `ip` targets that have their stop delay.
async fn karpenters_account() -> (Stack, Kubernetes, Vec<(String, String)>) {
    let (stack, cluster) = new_account().await;
    let labels = json!({"metadata": {"labels": {"karpenter.sh/nodepool": "default"}}});
    let nodes = vec![cluster.add_node_with(labels.clone()).await, cluster.add_node_with(labels).await];
    nodes.iter().for_each(|(instance, _)| stack.world().instance(instance).group = None);
    stack.world().groups.clear();
    let addresses =
        sample_workloads::add_replicas(&cluster, "store", &nodes, sample_workloads::app(15)).await;
    stack.world().add_balancer("store", Kind::Alb, 30).with(&[&addresses[0], &addresses[1]]);
    (stack, cluster, nodes)
}

#[test]
fn the_check_of_parameters_refuses_what_the_template_does() {
    let bad = [("DrainMode", "on"), ("SubnetIds", "private"), ("GateMode", "act")];
    let expected = ["DrainMode", "SubnetIds", "GateNeedsTokenAndCluster", "SubnetsNeedSecurityGroups"];
    assert_eq!(BTreeSet::from_iter(Deployed::with(&bad).refusals()), expected.map(String::from).into());
}

#[tokio::test]
async fn a_public_endpoint_needs_only_the_vpc_and_the_cluster_and_each_obstacle_adds_its_parameter() {
    let (stack, _cluster) = new_account().await;
    let public = Installed::by(&stack, "--cluster prod").await;
    assert_eq!((public.parameters(), &public.answer["needed"]), (json!({}), &json!(true)));
    assert_eq!(public.answer["parameters"]["ClusterName"], "prod");
    assert_eq!(
        public.calls[0],
        ["aws", "eks", "update-kubeconfig", "--name", "prod", "--region", "us-east-1"]
    );
    assert_has(&public.answer["why"], "drain the instances of workers");
    let text = stack.cli("setup --cluster prod").await.out;
    assert!(text.split("\n\n").next().unwrap().lines().all(|line| line.len() <= 80), "{text}");
    assert!(text.ends_with("offramp doctor --stack offramp --region us-east-1\n"), "{text}");

    stack.world().cluster.as_mut().unwrap().only_aws_auth = true;
    stack.world().lambda.unreserved_concurrency = 10;
    stack.world().vpc_owner = Some("444455556666");
    let awkward = Installed::by(&stack, "--cluster prod").await;
    assert_eq!(
        awkward.parameters(),
        json!({"CreateAccessEntries": "false", "ReapReservedConcurrency": "none", "VpcOwnerAccountId": "444455556666"})
    );
    assert!(awkward.call("aws-auth").is_some() && public.call("aws-auth").is_none());
}

#[tokio::test]
async fn a_private_or_restricted_endpoint_gets_the_subnets_behind_nat_and_the_clusters_security_group() {
    let (stack, _cluster) = new_account().await;
    let private = {
        let mut world = stack.world();
        let private = ["us-east-1a", "us-east-1b"].map(|zone| world.add_subnet("10.1.0.0/24", zone));
        world.add_route_table(&[], Some("igw-0a"));
        world.add_route_table(&[&private[0], &private[1]], Some("nat-0a"));
        private
    };
    for (public, has_private) in
        [(vec![], true), (vec!["203.0.113.0/24"], true), (vec!["203.0.113.0/24"], false)]
    {
        let mut described = stack.world().cluster.clone().unwrap();
        (described.public_access, described.private_access) = (Some(public), has_private);
        stack.world().cluster = Some(described);
        let installed = Installed::by(&stack, "--cluster prod").await;
        assert_eq!(
            installed.parameters(),
            json!({"SubnetIds": private.join(","), "SecurityGroupIds": "sg-0c1a57e2"})
        );
        assert_eq!(installed.answer["why"].to_string().contains("publicAccessCidrs"), !has_private);
    }

    // From outside the VPC, all but the workloads can still be worked out.
    stack.world().cluster.as_mut().unwrap().endpoint = format!("https://127.0.0.1:{}", free_port());
    let outside = stack.cli("setup --cluster prod --json").await;
    assert_eq!((outside.code, &outside.json()["parameters"]["SubnetIds"]), (1, &json!(private.join(","))));
    assert_has(&outside.json()["failures"], "unreachable");
}

#[tokio::test]
async fn karpenter_gets_the_gate_only_if_its_nodes_are_targets() {
    let (stack, cluster, nodes) = karpenters_account().await;
    let idle = Installed::by(&stack, "--cluster prod").await;
    assert_eq!((idle.parameters(), &idle.answer["needed"]), (json!({}), &json!(false)));
    assert_has(&idle.answer["why"], "would do nothing");

    sample_workloads::add(&stack, &cluster, &nodes[..1]).await;
    let gated = Installed::by(&stack, "--cluster prod").await;
    assert_eq!((gated.parameters(), &gated.answer["needed"]), (json!({"GateMode": "act"}), &json!(true)));
    assert_has(&gated.answer["why"], "default/deployment/ingress-nginx-controller");
    assert!(
        gated
            .calls
            .iter()
            .any(|call| call.starts_with(&["offramp", "manifests", "--stack"].map(String::from)))
    );
    assert!(gated.call("--patches").is_some());

    stack.world().lambda.unreserved_concurrency = 10;
    assert_eq!(
        Installed::by(&stack, "--cluster prod").await.parameters(),
        json!({"GateMode": "act", "GateReservedConcurrency": "none", "ReapReservedConcurrency": "none"})
    );
    let terraform = Installed::by(&stack, "--cluster prod --terraform").await;
    assert!(terraform.call("--gate-url").is_some() && terraform.call("sam").is_none());
    let assignment = Regex::new(r"(?m)^  (\w+) += (.*)$").unwrap();
    let module = terraform.terraform.split("\noutput").next().unwrap();
    let variables =
        Vec::from_iter(assignment.captures_iter(module).skip(1).map(|found| found.extract::<2>().1));
    assert!(
        variables.contains(&["gate_mode", "\"act\""])
            && variables.contains(&["gate_reserved_concurrency", "null"])
    );
    let declared = ["parameters", "variables"]
        .map(|file| fs::read_to_string(repository().join(format!("terraform/{file}.tf"))).unwrap())
        .concat();
    assert!(
        variables.iter().all(|[name, _]| declared.contains(&format!("variable \"{name}\""))),
        "{variables:?}"
    );
}

#[tokio::test]
async fn with_no_kubernetes_it_hooks_the_groups_that_do_not_drain_themselves_and_their_names_stay_text() {
    let stack = Stack::of_binaries().await;
    stack.world().has_no_stack = true;
    let instance = stack.world().launch();
    stack.world().add_group(AWKWARD_NAME);
    stack.world().instance(&instance).group = Some((AWKWARD_NAME.into(), "InService"));
    let arn = stack.world().add_balancer("web", Kind::Alb, 30).with(&[&instance]).arn();
    stack.world().add_group(AWKWARD_NAME).attached = vec![arn];
    let idle = Installed::by(&stack, &format!("--vpc {VPC}")).await;
    assert!(idle.answer["needed"] == false && idle.call("hooks").is_none(), "{}", idle.answer);

    stack.world().add_balancer("api", Kind::Nlb, 30).with(&[&instance]);
    let installed = Installed::by(&stack, &format!("--vpc {VPC}")).await;
    assert_eq!(
        (installed.parameters(), &installed.answer["parameters"]),
        (json!({}), &json!({"VpcId": VPC}))
    );
    assert!(installed.answer["needed"] == true && installed.call("kubectl").is_none());
    let terraform = Installed::by(&stack, &format!("--vpc {VPC} --terraform")).await.terraform;
    assert!(terraform.contains(r#"= "-a b'$(touch$${IFS}ran)`touch ran`;\"%%{c}" }"#), "{terraform}");

    stack.world().has_no_stack = false;
    stack.world().add_group(AWKWARD_NAME).hooks.clear();
    let mut command = process::command(process::built("offramp"), &dummy_env("operator", stack.endpoint()));
    let hooked = Printed::of(command.args(installed.call("hooks").unwrap()).arg("--json")).await;
    assert_eq!(hooked.json(), json!({"installed": [AWKWARD_NAME]}));
}

#[tokio::test]
async fn it_never_deploys_over_a_stack_that_looks_after_something_else() {
    let (stack, _cluster) = stack_with_cluster().await;
    let refusal = async |flags: &str, code: i32, why: &str| {
        let printed = stack.cli(&format!("setup {flags}")).await;
        assert!(printed.code == code && printed.out.is_empty() && printed.err.contains(why), "{printed:#?}");
    };
    refusal("--cluster prod", 1, "--stack with a new name").await;
    stack.invoke("drain", scheduled()).await.unwrap();
    stack.world().calls.clear();
    refusal(&format!("--vpc {VPC}"), 1, "looks after prod").await;
    let again = Installed::by(&stack, "--cluster prod").await;
    assert!(again.call("update-stack").is_some() && again.call("sam").is_none());
    let beside = Installed::by(&stack, "--cluster prod --stack offramp-2").await;
    assert!(beside.call("sam").unwrap().contains(&"offramp-2".into()));

    refusal("", 2, "--cluster NAME").await;
    refusal("--cluster prod --stack my_stack", 2, "my_stack").await;
    refusal("--cluster pord", 1, "no cluster named pord").await;
    refusal(&format!("--cluster prod --vpc {OTHER_VPC}"), 1, VPC).await;
}

#[tokio::test]
async fn it_needs_the_read_rights_that_the_docs_list_and_names_each_that_it_lacks() {
    let (stack, _cluster, nodes) = karpenters_account().await;
    stack.world().cluster.as_mut().unwrap().public_access = Some(Vec::new());
    stack.world().add_group("workers").tags.insert("eks:cluster-name".into(), "prod".into());
    stack.world().add_balancer("legacy", Kind::Classic, 30).with(&[&nodes[0].0]);
    stack.world().leak();
    Installed::by(&stack, "--cluster prod").await;
    let called = BTreeSet::from_iter(stack.world().calls.iter().map(|call| call.action.clone()));
    let page = fs::read_to_string(repository().join("docs/security.md")).unwrap();
    let policy = page.split_once("### `setup`").unwrap().1.split("```").nth(1).unwrap();
    let action = Regex::new(r"[a-z0-9]+:[A-Z]\w+").unwrap();
    assert_eq!(called, action.find_iter(policy).map(|found| found.as_str().to_owned()).collect());

    for action in called {
        let operation = action.split_once(':').unwrap().1.to_owned();
        stack.world().heal();
        stack.world().intercept(move |_, request| (request.operation == operation).then_some(Fault::Denied));
        let printed = stack.cli("setup --cluster prod").await;
        assert!(printed.code == 1 && printed.err.contains(&action), "{action}: {printed:#?}");
    }
}
