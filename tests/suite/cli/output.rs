//! Errors, help, and what is printed with no AWS.

use super::*;

#[tokio::test]
async fn each_failure_gets_one_clear_message_and_what_could_be_read_is_shown_as_partial() {
    let stack = Stack::of_binaries().await;
    let node = stack.world().launch();
    stack.world().add_balancer("web", Kind::Alb, 30).with(&[&node]);
    for (missing, cause) in [("AWS_ACCESS_KEY_ID", "no AWS credentials"), ("AWS_REGION", "no AWS region")] {
        let mut env = dummy_env("operator", stack.endpoint());
        env.retain(|(name, _)| name != missing);
        assert_one_error(&Printed::run(&env, "max-pods m5.large").await, 1, cause);
    }
    for (arguments, code, cause) in [
        ("plan i-nope", 2, "not an instance id"),
        ("subnets", 2, "--vpc-id"),
        ("status", 2, "--stack"),
        ("release", 2, "--all"),
        ("sweep --wait", 2, "--apply"),
        (&format!("sweep --vpc {VPC} --sweep-kinds all"), 2, "OFFRAMP_SWEEP_KINDS"),
        (&format!("plan i-0000ffff --vpc {VPC}"), 1, "EC2 has no instance i-0000ffff"),
        (&format!("sweep eni-0000ffff --vpc {VPC}"), 1, "has no ENI eni-0000ffff"),
        ("status i-0000ffff --stack offramp", 1, "no drain on record"),
        ("status --stack other", 1, "in the table other"),
        ("audit --vpc vpc-0000ffff", 1, "does not exist"),
        ("max-pods m5.*", 1, "no instance type"),
    ] {
        assert_one_error(&stack.cli(arguments).await, code, cause);
    }
    let assert_partial = async |arguments: &str, shown: &str, cause: &str| {
        let printed = stack.cli(arguments).await;
        assert_one_error(&printed, 1, cause);
        assert!(printed.out.contains(shown) && printed.out.contains("This is partial"), "{printed:#?}");
    };
    assert_partial("max-pods m5.large m9.huge --custom-networking", "= 20", "m9.huge").await;

    let [authority, ..] = offramp_tests::kubernetes::certificates().unwrap();
    let endpoint = format!("https://127.0.0.1:{}", offramp_tests::process::free_port());
    stack.world().cluster =
        Some(offramp_tests::sim::EksCluster { endpoint, authority, ..Default::default() });
    assert_partial(&format!("plan {node} {ALL}"), "web", "the cluster is unreachable").await;
    assert_partial(&format!("subnets {ALL}"), "10.0.0.0/16", "the cluster is unreachable").await;
    assert_one_error(&stack.cli(&format!("drain {node} {ALL}")).await, 1, "the cluster is unreachable");
    assert_partial(&format!("plan {node} --vpc {VPC} --cluster typo"), "web", "no cluster named typo").await;

    stack.world().fail("DescribeLoadBalancers", "", Fault::Denied);
    assert_partial(
        &format!("plan {node} --vpc {VPC}"),
        "web",
        "needs elasticloadbalancing:DescribeLoadBalancers",
    )
    .await;
    assert_eq!(stack.world().balancer("web").removals(&node), 0);
}

#[tokio::test]
async fn every_command_has_an_example_and_a_completion_with_no_aws_settings() {
    let completions = Printed::run(&[], "completions bash").await.out;
    for command in [
        "plan",
        "drain",
        "restore",
        "status",
        "extend",
        "manifests",
        "release",
        "hooks",
        "sweep",
        "max-pods",
        "subnets",
        "audit",
        "doctor",
    ] {
        assert_has(
            Printed::run(&[], &format!("{command} --help")).await.out,
            &format!("  offramp {command}"),
        );
        assert!(completions.contains(command));
    }
}

#[tokio::test]
async fn says_when_kubernetes_was_left_out() {
    let stack = Stack::of_binaries().await;
    let plan = format!("plan {}", stack.world().launch());
    for command in ["audit", "doctor", "audit --json", &plan] {
        let printed = stack.cli(&format!("{command} --vpc {VPC}")).await;
        assert!(
            printed.code == 0 && printed.err.contains("Kubernetes was not checked: pass --cluster"),
            "{printed:?}"
        );
    }
}

#[tokio::test]
async fn a_full_disk_is_a_message_and_a_closed_pipe_is_quiet() {
    let stack = Stack::of_binaries().await;
    for arguments in ["max-pods m5.large", "max-pods m5.large --json", "completions bash", "--help"] {
        let run = async |stdout: std::process::Stdio| {
            let mut command =
                process::command(process::built("offramp"), &dummy_env("operator", stack.endpoint()));
            command.args(arguments.split(' ')).stdout(stdout).stderr(std::process::Stdio::piped());
            let output = command.spawn().unwrap().wait_with_output().await.unwrap();
            Printed {
                code: output.status.code().unwrap(),
                out: String::new(),
                err: String::from_utf8(output.stderr).unwrap(),
            }
        };
        let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
        assert_one_error(&run(full.into()).await, 1, "cannot write the output: No space left");
        let closed = std::io::pipe().unwrap().1;
        assert_eq!(run(closed.into()).await.err, "");
    }
}

#[tokio::test]
async fn an_error_names_the_flag_that_was_typed() {
    for (arguments, cause) in [
        ("audit --vpc nope", "--vpc ("),
        ("audit --vpc-id=nope", "--vpc-id ("),
        ("status --stack a*", "--stack ("),
        ("plan i-0000ffff --stack offramp --timeout soon", "--timeout ("),
        ("plan i-0000ffff --stack offramp --max-drain-seconds 0s", "--max-drain-seconds ("),
        ("extend i-0000ffff 0 --stack offramp", "<DURATION>"),
    ] {
        assert_one_error(&Printed::run(&[], arguments).await, 2, cause);
    }
}

#[tokio::test]
async fn manifests_prints_the_rbac_with_no_stack_and_no_credentials() {
    let rbac = std::fs::read_to_string(process::repository().join("deploy/rbac.yaml")).unwrap();
    let printed = Printed::run(&[], "manifests").await;
    assert_eq!((printed.code, printed.out), (0, rbac));
}
