//! Where the settings and the credentials come from.

use super::*;

#[tokio::test]
async fn a_stack_gives_its_vpc_cluster_and_deadline_but_never_its_mode() {
    let (stack, cluster) = stack_with_cluster().await;
    let (instance, node) = cluster.add_node().await;
    stack.set("MAX_DRAIN_SECONDS", 900).set("MODE", "observe").invoke("drain", scheduled()).await.unwrap();
    let in_environment = [("OFFRAMP_MAX_DRAIN_SECONDS".to_owned(), "70".to_owned())];
    for (flags, variables, expected) in [
        ("", &[][..], json!([node, 900])),
        ("", &in_environment, json!([node, 70])),
        ("--max-drain-seconds 10m", &in_environment, json!([node, 600])),
        (&format!("--vpc {VPC}"), &[], json!([null, 1800])),
    ] {
        let env = [&dummy_env("operator", stack.endpoint()), variables].concat();
        let plan =
            Printed::run(&env, &format!("plan {instance} --stack {STACK} --json {flags}")).await.json();
        assert_eq!(json!([plan["node"], plan["deadline_seconds"]]), expected, "{flags}");
    }
    stack.set("MODE", "act").invoke("drain", scheduled()).await.unwrap();
    stack.world().workers().hooks.clear();
    stack.world().workers().tags.insert("eks:cluster-name".into(), "prod".into());
    cluster.set_cni(&[]).await;
    let (drain, restore) = (format!("drain {node}"), format!("restore {node}"));
    for command in ["hooks install", "hooks list", "subnets", "audit", "doctor", "sweep", &drain, &restore] {
        let printed = stack.cli(&format!("{command} --stack {STACK}")).await;
        assert!(printed.code == 0 && !printed.err.contains("--cluster"), "{command}: {printed:#?}");
    }
}

#[tokio::test]
async fn sweep_deletes_no_sooner_and_no_more_than_its_stack_would() {
    let stack = Stack::of_binaries().await;
    let owner = stack.world().forgotten_instance();
    stack.world().add_trunk(&owner);
    stack.set("SWEEP_KINDS", "cni").invoke("drain", scheduled()).await.unwrap();
    // The trunk has leaked, and is kept.
    assert_eq!(stack.cli("sweep --stack offramp --apply").await.code, 1);
    assert_eq!(stack.world().writes(), [""; 0]);
    stack.cli(&format!("sweep --vpc {VPC} --apply")).await;
    assert_eq!(stack.world().writes(), ["ec2:CreateTags"]);
}

#[tokio::test]
async fn a_stack_that_has_stored_no_settings_gets_a_message_that_says_what_to_pass() {
    let stack = Stack::of_binaries().await;
    let printed = stack.cli("audit --stack offramp").await;
    assert_one_error(&printed, 2, "has not run yet");
    assert_has(printed.err, "pass --vpc, and --cluster");
    assert_one_error(&stack.cli("audit --stack ofrramp").await, 2, "no such stack as ofrramp");
    let listed = stack.cli("hooks list --stack offramp").await;
    assert!(listed.code == 0 && listed.err.contains("pass --cluster"), "{listed:#?}");

    stack.world().fail("Query", "", Fault::Denied);
    assert_one_error(&stack.cli("audit --stack offramp").await, 1, "dynamodb:Query");
    stack.world().calls.clear();
    assert_eq!(
        (stack.cli("release --all --stack offramp").await.code, stack.world().count("dynamodb")),
        (0, 0)
    );
}

#[tokio::test]
async fn doctor_compares_versions_and_notes_each_function_that_only_observes() {
    let stack = Stack::of_binaries().await;
    stack.set("SWEEP_MODE", "observe").set("REAP_MODE", "off").set("AUDIT_MODE", "act");
    stack.invoke("drain", scheduled()).await.unwrap();
    let notes = async |flags: &str| {
        let printed = stack.cli(&format!("doctor --stack offramp --json {flags}")).await;
        assert_eq!(printed.code, 0, "{printed:#?}");
        each(&printed.json()["findings"], "subject")
    };
    assert_eq!(notes("").await, ["sweep"]);
    {
        let mut world = stack.world();
        let text = &mut world.table.get_mut(&("settings".into(), "settings".into())).unwrap()["json"]["S"];
        *text = json!(text.as_str().unwrap().replace(env!("CARGO_PKG_VERSION"), "0.0.1"));
    }
    assert_eq!(notes("--ignore observing").await, ["offramp"]);
    assert_has(stack.cli(&format!("doctor {NO_CLUSTER}")).await.out, "it runs Offramp 0.0.1");
}

#[tokio::test]
async fn doctor_passes_an_operator_who_has_only_a_drains_rights_and_its_fixes_can_be_pasted() {
    let stack = Stack::of_binaries().await;
    stack.world().leak();
    stack.invoke("drain", scheduled()).await.unwrap();
    for operation in ["CreateTags", "DescribeSubnets", "DescribeTags"] {
        stack.world().fail(operation, "", Fault::Denied);
    }
    let printed = stack.cli(&format!("doctor {NO_CLUSTER}")).await;
    assert_eq!((printed.code, printed.out.matches("note[iam]").count()), (0, 3), "{printed:#?}");

    stack.world().workers().hooks.clear();
    stack.world().workers().tags.insert("offramp/hook".into(), "ours".into());
    let doctor = async || stack.cli(&format!("doctor --vpc {VPC} --hook-name ours")).await;
    let printed = doctor().await;
    let fix = printed.out.split_once("`offramp ").unwrap().1.split_once('`').unwrap().0;
    assert_eq!([printed.code, stack.cli(fix).await.code, doctor().await.code], [1, 0, 0], "{fix}");
}

#[tokio::test]
async fn max_pods_takes_the_clusters_live_cni_settings() {
    let (stack, cluster) = stack_with_cluster().await;
    cluster.set_cni(&[("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG", "true")]).await;
    stack.invoke("drain", scheduled()).await.unwrap();
    for (flags, pods) in [("", 29), ("--cluster prod", 20), ("--stack offramp", 20)] {
        assert_eq!(
            stack.cli(&format!("max-pods m5.large --json {flags}")).await.json()[0]["max_pods"],
            pods,
            "{flags}"
        );
    }
}

#[tokio::test]
async fn the_profile_flag_wins_over_keys_in_the_environment() {
    let (stack, file) = (Stack::of_binaries().await, tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, "[prod]\naws_access_key_id = from-profile\naws_secret_access_key = dummy\n")
        .unwrap();
    let mut env = dummy_env("from-environment", stack.endpoint());
    env.push(("AWS_SHARED_CREDENTIALS_FILE".into(), file.path().display().to_string()));
    for (flags, role) in [("--profile prod", "from-profile"), ("", "from-environment")] {
        assert_eq!(Printed::run(&env, &format!("max-pods m5.large {flags}")).await.code, 0);
        assert_eq!(stack.world().calls.pop().unwrap().role, role);
    }
    assert_one_error(&Printed::run(&env, "max-pods m5.large --profile prdo").await, 1, "no such profile");
    assert_eq!(stack.world().calls.len(), 0);
}
