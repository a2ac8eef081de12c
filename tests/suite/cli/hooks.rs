//! `hooks`.

use super::*;

#[tokio::test]
async fn hooks_are_listed_installed_and_removed() {
    let stack = Stack::of_binaries().await;
    stack.world().workers().hooks = [("theirs".into(), offramp_tests::sim::Hook::SOUND)].into();
    assert_one_error(&stack.cli("hooks install").await, 1, "tag a group offramp/hook=offramp");
    stack.world().workers().tags.insert("eks:cluster-name".into(), "prod".into());
    let listed = stack.cli("hooks list --cluster prod").await;
    assert!(listed.code == 1 && listed.out.contains("hook-missing"));
    assert_eq!(
        stack.cli("hooks install --cluster prod --json").await.json(),
        json!({"installed": ["workers"]})
    );
    assert_eq!(stack.cli("hooks list").await.code, 0);
    // At teardown the cluster may be gone already.
    assert_eq!(stack.cli("hooks remove").await.code, 0);
    assert_eq!(Vec::from_iter(stack.world().workers().hooks.keys().cloned()), ["theirs"]);
}

#[tokio::test]
async fn installing_the_hook_of_a_stack_that_does_not_exist_warns_and_a_terminal_asks() {
    let stack = Stack::of_binaries().await;
    stack.world().workers().tags.insert("eks:cluster-name".into(), "prod".into());
    let (install, is_installed) = ("hooks install --stack ofrramp --cluster prod", || {
        stack.world().workers().hooks.contains_key("ofrramp")
    });
    let declined = on_a_terminal(&stack, install, "n\n").await;
    assert!(
        declined.code == 1 && declined.out.contains("Install it anyway?") && !is_installed(),
        "{declined:#?}"
    );
    let piped = stack.cli(install).await;
    assert!(
        piped.code == 0 && piped.err.contains("no such stack as ofrramp") && is_installed(),
        "{piped:#?}"
    );
    assert_eq!(stack.cli("hooks install --stack offramp --cluster prod").await.err, "");
}
