//! The roles, against the calls that the functions make. An IAM simulator that we did not write judges them.

use std::{
    collections::BTreeSet,
    process::Stdio,
    sync::{Arc, Mutex},
};

use offramp_model::ec2::{KEEP_TAG, MARK_TAG};
use offramp_tests::{
    gate::{Gate, eviction},
    process::{command, tool},
    sim::{ACCOUNT, CLUSTER, Kind, REGION, Request, STACK, VPC, World},
    stack::scheduled,
    template::{self, FUNCTIONS, logical_id},
    until,
};
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, sync::OnceCell};

use super::{deployed::Deployed, gate::GATE_ON};
use crate::{sample, stack_with_cluster};

const OTHER_ACCOUNT: &str = "444455556666";
const IN_SUBNETS: [(&str, &str); 2] = [("SubnetIds", "subnet-0a"), ("SecurityGroupIds", "sg-0a")];

/// A call, as IAM sees it.
#[derive(Debug, Clone, PartialEq)]
struct Call {
    function: String,
    action: String,
    resource: String,
    context: Value,
}

impl Call {
    fn of(request: &Request, world: &World) -> Self {
        let arn = |service, rest: String| format!("arn:aws:{service}:{REGION}:{ACCOUNT}:{rest}");
        let mut context = json!({
            "lambda:SourceFunctionArn": arn("lambda", format!("function:{STACK}-{}", request.role)),
        });
        let field = |name| request.get(name).unwrap_or_else(|| panic!("{} has no {name}", request.action));
        let resource = match (request.action.split(':').next().unwrap(), request.operation.as_str()) {
            ("dynamodb", _) => {
                let keys = ["/Item/pk/S", "/Key/pk/S", "/ExpressionAttributeValues/:pk/S"];
                context["dynamodb:LeadingKeys"] =
                    keys.iter().filter_map(|it| request.json.pointer(it).cloned()).collect();
                arn("dynamodb", format!("table/{STACK}"))
            }
            ("eks", _) => arn("eks", format!("cluster/{CLUSTER}")),
            (_, read) if read.starts_with("Describe") || read.starts_with("Get") => "*".into(),
            (_, "DeregisterTargets") => field("TargetGroupArn").into(),
            ("elasticloadbalancing", _) => {
                arn("elasticloadbalancing", format!("loadbalancer/{}", field("LoadBalancerName")))
            }
            ("autoscaling", _) => {
                let group = field("AutoScalingGroupName");
                arn("autoscaling", format!("autoScalingGroup:1234:autoScalingGroupName/{group}"))
            }
            _ => {
                let id = request.get("NetworkInterfaceId").unwrap_or_else(|| field("ResourceId.1"));
                if let Some(eni) = world.enis.get(id) {
                    context["ec2:Vpc"] = json!(arn("ec2", format!("vpc/{}", eni.vpc)));
                    eni.tags
                        .iter()
                        .for_each(|(key, value)| context[format!("aws:ResourceTag/{key}")] = json!(value));
                }
                if request.get("Tag.1.Key").is_some() {
                    context["aws:TagKeys"] = json!(request.list("Tag", ".Key"));
                }
                arn("ec2", format!("network-interface/{id}"))
            }
        };
        Self { function: request.role.clone(), action: request.action.clone(), resource, context }
    }

    /// `Null` takes the key away.
    fn with(&self, key: &str, value: Value) -> Self {
        let mut call = self.clone();
        call.context[key] = value;
        call.context.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        call
    }

    fn on(&self, old: &str, new: &str) -> Self {
        assert!(self.resource.contains(old), "{self:?}");
        Self { resource: self.resource.replace(old, new), ..self.clone() }
    }

    fn by(&self, function: &str) -> Self {
        let source = format!("arn:aws:lambda:{REGION}:{ACCOUNT}:function:{STACK}-{function}");
        Self { function: function.into(), ..self.with("lambda:SourceFunctionArn", json!(source)) }
    }
}

/// What the functions call in a world that gives each all of its kinds of work, with doctor's probes last.
async fn calls() -> &'static [Call] {
    static CALLS: OnceCell<Vec<Call>> = OnceCell::const_new();
    CALLS.get_or_init(record_calls).await
}

async fn record_calls() -> Vec<Call> {
    let (stack, cluster) = stack_with_cluster().await;
    let ((node, _), (other, others_name)) = (cluster.add_node().await, cluster.add_node().await);
    let calls = Arc::new(Mutex::new(Vec::new()));
    {
        let mut world = stack.world();
        world.add_balancer("web", Kind::Alb, 1).with(&[&node, &other]);
        world.add_balancer("legacy", Kind::Classic, 1).with(&[&node, &other]);
        world.add_group("bare").hooks.clear();
        world.add_group("bare").tags.insert("offramp/hook".into(), STACK.into());
        world.leak();
        world.add_cni_eni(&other).tag(MARK_TAG, "");
        world.primary_eni(&other).delete_on_termination = false;
        world.instance(&other).tags.insert("aws:ec2launchtemplate:id".into(), "lt-0123abcd".into());
        world.scale_in(&node);
        let calls = calls.clone();
        world.intercept(move |world, request| {
            // GetCallerIdentity needs no permission.
            if template::actions(&request.role).is_some() && request.action != "sts:GetCallerIdentity" {
                let (call, mut calls) = (Call::of(request, world), calls.lock().unwrap());
                if !calls.contains(&call) {
                    calls.push(call);
                }
            }
            None
        });
    }
    stack.set("INSTALL_HOOKS", true).set("SWEEP_GRACE_SECONDS", 0);
    for function in [FUNCTIONS, FUNCTIONS].concat() {
        stack.invoke(function, scheduled()).await.unwrap();
    }
    cluster.patch_node(&others_name, json!({"spec": {"unschedulable": true}})).await;
    cluster.add_pod("web", &others_name, json!({})).await;
    assert_eq!(Gate::deploy(&stack, "act").review(&eviction("web")).await["allowed"], false);
    until("drain has let its last healthy target go", async || {
        !stack.logged("finished").iter().all(|it| it["instance"] != other)
    })
    .await;
    stack.invoke("drain", sample("doctor")).await.unwrap();
    calls.lock().unwrap().clone()
}

async fn first(action: &str) -> &'static Call {
    calls().await.iter().find(|call| call.action == action).unwrap()
}

/// Those of the calls that the stack's roles allow, and those that they deny.
async fn judge(parameters: &[(&str, &str)], calls: &[Call]) -> (Vec<Call>, Vec<Call>) {
    let stack = Deployed::with(&[parameters, &GATE_ON].concat());
    let simulation = |call: &Call| {
        let role = logical_id(&call.function, "Role");
        let list = |name| stack.properties(&role)[name].as_array().into_iter().flatten();
        let managed = list("ManagedPolicyArns").map(|id| stack.properties(id.as_str().unwrap()));
        let policies = list("Policies").chain(managed).enumerate();
        let policies =
            policies.map(|(name, it)| json!({"name": name.to_string(), "policy": it["PolicyDocument"]}));
        json!({
            "identityPolicies": Value::from_iter(policies),
            "request": {
                "principal": stack.arn(&role),
                "action": call.action,
                "resource": {"resource": call.resource, "accountId": ACCOUNT},
                "contextVariables": call.context,
            },
        })
    };
    let mut decisions = simulate(calls.iter().map(simulation).collect()).await.into_iter();
    calls.iter().cloned().partition(|_| decisions.next().unwrap())
}

/// Whether each request is allowed.
pub(super) async fn simulate(simulations: Vec<Value>) -> Vec<bool> {
    let mut node = command(tool("iam/bin/node"), &[]);
    let mut node =
        node.arg(tool("iam/simulate.js")).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let input = json!(simulations).to_string();
    node.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    let decisions: Vec<String> =
        serde_json::from_slice(&node.wait_with_output().await.unwrap().stdout).unwrap();
    assert_eq!(decisions.len(), simulations.len());
    decisions.iter().map(|it| it == "Allowed").collect()
}

#[tokio::test]
async fn each_role_names_exactly_the_actions_that_its_function_uses() {
    for function in template::with_the_gate() {
        let used =
            calls().await.iter().filter(|call| call.function == function).map(|call| call.action.clone());
        assert_eq!(Some(&BTreeSet::from_iter(used)), template::actions(function), "{function}");
    }
}

#[test]
fn only_reads_are_allowed_on_everything() {
    for statement in
        template::with_the_gate().flat_map(template::statements).filter(|it| it["Resource"] == "*")
    {
        for action in statement["Action"].as_array().unwrap().iter().map(Value::to_string) {
            assert!(action.contains(":Describe") || action.contains(":Get"), "{action}");
        }
    }
}

#[tokio::test]
async fn every_call_that_the_functions_make_is_allowed() {
    let installs = ("InstallHooks", "true");
    for parameters in [&[installs][..], &[installs, IN_SUBNETS[0], IN_SUBNETS[1]]] {
        assert_eq!(judge(parameters, calls().await).await.1, []);
    }
}

#[tokio::test]
async fn sweep_cannot_delete_an_eni_that_is_kept_unmarked_or_in_another_vpc() {
    let delete = first("ec2:DeleteNetworkInterface").await;
    let calls = [
        delete.clone(),
        delete.with(&format!("aws:ResourceTag/{KEEP_TAG}"), json!("true")),
        delete.with(&format!("aws:ResourceTag/{KEEP_TAG}"), json!("")),
        delete.with("aws:ResourceTag/node.k8s.amazonaws.com/no_manage", json!("true")),
        delete.with(&format!("aws:ResourceTag/{MARK_TAG}"), Value::Null),
        delete.with("ec2:Vpc", vpc(ACCOUNT, "vpc-0fedcba9876543210")),
    ];
    assert_eq!(judge(&[], &calls).await.0, calls[..1]);
}

#[tokio::test]
async fn sweep_can_write_and_erase_no_tag_but_its_mark() {
    let (mark, unmark) = (first("ec2:CreateTags").await, first("ec2:DeleteTags").await);
    let mut calls =
        vec![mark.clone(), unmark.clone(), mark.with("ec2:Vpc", vpc(ACCOUNT, "vpc-0fedcba9876543210"))];
    for call in [mark, unmark] {
        // With no key, DeleteTags erases every tag.
        calls.extend(
            [json!([KEEP_TAG]), json!([MARK_TAG, "Name"]), Value::Null]
                .map(|it| call.with("aws:TagKeys", it)),
        );
        calls.push(call.on("network-interface/eni-", "instance/i-"));
    }
    assert_eq!(judge(&[], &calls).await.0, calls[..2]);
}

#[tokio::test]
async fn in_a_shared_vpc_sweep_is_bound_to_the_owners_vpc() {
    let delete = first("ec2:DeleteNetworkInterface").await;
    let calls = [delete.with("ec2:Vpc", vpc(OTHER_ACCOUNT, VPC)), delete.clone()];
    assert_eq!(judge(&[("VpcOwnerAccountId", OTHER_ACCOUNT)], &calls).await.0, calls[..1]);
}

#[tokio::test]
async fn code_in_a_subnet_does_not_inherit_lambdas_right_to_delete_enis() {
    let delete = first("ec2:DeleteNetworkInterface").await;
    let lambda_itself = delete.by("drain").with("lambda:SourceFunctionArn", Value::Null);
    let calls = [lambda_itself, delete.by("drain"), delete.by("reap"), delete.by("audit")];
    assert_eq!(judge(&IN_SUBNETS, &calls).await.0, calls[..1]);
}

#[tokio::test]
async fn drain_has_no_other_table_or_cluster_and_can_install_no_hook_once_that_is_turned_off() {
    let calls = [
        first("dynamodb:PutItem").await.on(&format!("table/{STACK}"), "table/orders"),
        first("eks:DescribeCluster").await.on(&format!("cluster/{CLUSTER}"), "cluster/staging"),
        first("autoscaling:PutLifecycleHook").await.clone(),
    ];
    assert_eq!(judge(&[("InstallHooks", "false")], &calls).await.0, []);
}

#[tokio::test]
async fn the_gate_writes_only_holds_and_observations_and_reads_only_holds_and_notices() {
    let put = first("dynamodb:PutItem").await.by("gate");
    let call = |action: &str, keys: Value| Call {
        action: format!("dynamodb:{action}"),
        ..put.with("dynamodb:LeadingKeys", keys)
    };
    let mut allowed = vec![first("eks:DescribeCluster").await.by("gate")];
    for action in ["PutItem", "GetItem", "Query"] {
        allowed.push(call(action, json!(["hold"])));
    }
    allowed.push(call("PutItem", json!(["observation"])));
    allowed.extend([call("GetItem", json!(["notice"])), call("Query", json!(["notice"]))]);
    let denied = vec![
        call("PutItem", json!(["notice"])),
        call("PutItem", json!(["hold", "notice"])),
        call("PutItem", Value::Null),
        call("Query", json!(["lease"])),
        call("Query", json!(["observation"])),
        call("DeleteItem", json!(["hold"])),
        call("Scan", Value::Null),
        first("elasticloadbalancing:DeregisterTargets").await.by("gate"),
        first("ec2:DeleteNetworkInterface").await.by("gate"),
    ];
    let calls = [&allowed[..], &denied].concat();
    assert_eq!(judge(&IN_SUBNETS, &calls).await, (allowed, denied));
}

fn vpc(owner: &str, id: &str) -> Value {
    json!(format!("arn:aws:ec2:{REGION}:{owner}:vpc/{id}"))
}
