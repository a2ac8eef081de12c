//! The table, a sweep and instance types against moto, in case our own simulation shares a mistake with our code.

use aws_sdk_dynamodb::types::{AttributeDefinition, BillingMode, KeySchemaElement};
use offramp_model::{
    drain::{Cause, HookAction, Notice, Previous, Record},
    seconds,
    settings::Mode,
};
use offramp_tests::{
    moto::Moto,
    sim::{dummy_env, dummy_sdk},
    stack::Printed,
    template::TEMPLATE,
};
use serde_json::{Value, json};

#[tokio::test]
async fn the_tables_conditions_hold() {
    let moto = Moto::start().await;
    let schema = &TEMPLATE["Resources"]["Table"]["Properties"];
    let fields = |list: &str, kind: &str| {
        let pair = |it: &Value| ["AttributeName", kind].map(|field| it[field].as_str().unwrap().to_owned());
        Vec::from_iter(schema[list].as_array().unwrap().iter().map(pair))
    };
    let mut create = aws_sdk_dynamodb::Client::new(&dummy_sdk("moto", &moto.endpoint))
        .create_table()
        .table_name("offramp");
    for [name, kind] in fields("AttributeDefinitions", "AttributeType") {
        create = create.attribute_definitions(
            AttributeDefinition::builder()
                .attribute_name(name)
                .attribute_type(kind.as_str().into())
                .build()
                .unwrap(),
        );
    }
    for [name, kind] in fields("KeySchema", "KeyType") {
        create = create.key_schema(
            KeySchemaElement::builder().attribute_name(name).key_type(kind.as_str().into()).build().unwrap(),
        );
    }
    create.billing_mode(BillingMode::PayPerRequest).send().await.unwrap();
    let offramp = moto.offramp(&[("TABLE", "offramp")]);
    let table = offramp.store().unwrap();
    let (lease, notices, records) = (table.lease(), table.notices(), table.records());

    let takes = async |holder, term| lease.take(holder, seconds(term)).await.unwrap().is_some();
    assert!(takes("a", 100).await && takes("a", 100).await && !takes("b", 100).await);
    lease.release("b").await.unwrap();
    lease.probe().await.unwrap();
    assert!(!takes("b", 100).await);
    lease.release("a").await.unwrap();
    assert!(takes("b", 0).await && takes("c", 100).await);

    let cause = Cause::Hook(HookAction { group: "workers".into(), token: Some("token".into()) });
    let notice = Notice::new("i-0123abcd".parse().unwrap(), offramp.clock.now(), cause);
    let repeat = Notice::new(notice.instance.clone(), notice.at + seconds(60), notice.cause.clone());
    notices.store(&notice).await.unwrap();
    notices.store(&repeat).await.unwrap();
    assert_eq!(notices.all().await.unwrap().items, std::slice::from_ref(&notice));
    notices.discard(&repeat).await.unwrap();
    assert_eq!(notices.all().await.unwrap().items, []);

    let record = Record::new(notice.clone(), None, repeat.at);
    let saves = async |writer, loaded, version| records.save(&record, writer, loaded, version).await.unwrap();
    assert!(saves("a", 0, 2).await && saves("a", 0, 2).await && saves("a", 0, 5).await);
    assert!(!saves("a", 0, 3).await && !saves("b", 0, 9).await && !saves("b", 2, 9).await);
    assert!(saves("b", 5, 1).await && !saves("a", 0, 9).await);
    let next = Record::new(notice.clone(), Some(&record.id), repeat.at);
    assert!(records.save(&next, "a", 0, 1).await.unwrap());
    assert!(
        matches!(records.latest(&notice.instance).await.unwrap(), Previous::Record { record, revision: 1 } if *record == next)
    );
    assert_eq!(records.scan(|_, stored| Some(stored)).await.unwrap().len(), 2);
}

#[tokio::test]
async fn a_sweep_deletes_only_the_dead_owners_eni() {
    let moto = Moto::start().await;
    let vpc = moto.ec2("CreateVpc&CidrBlock=10.0.0.0/16", "vpcId").await;
    let subnet = moto.ec2(&format!("CreateSubnet&VpcId={vpc}&CidrBlock=10.0.0.0/24"), "subnetId").await;
    let launch = async || {
        moto.ec2(
            &format!("RunInstances&ImageId=ami-12c6146b&MinCount=1&MaxCount=1&SubnetId={subnet}"),
            "instanceId",
        )
        .await
    };
    let (live, dead) = (launch().await, launch().await);
    let eni = async |description: &str| {
        moto.ec2(
            &format!("CreateNetworkInterface&SubnetId={subnet}&Description={description}"),
            "networkInterfaceId",
        )
        .await
    };
    let enis =
        [eni(&format!("aws-K8S-{live}")).await, eni("standby").await, eni(&format!("aws-K8S-{dead}")).await];
    moto.ec2(&format!("TerminateInstances&InstanceId.1={dead}"), "instanceId").await;

    let offramp = moto.offramp(&[("VPC_ID", &vpc), ("SWEEP_GRACE_SECONDS", "0")]);
    for effects in [json!({"marked": 1}), json!({"deleted": 1})] {
        assert_eq!(
            json!(offramp_sweep::run(&offramp, Mode::Act, None, jiff::Timestamp::MAX).await.unwrap().effects),
            effects
        );
    }
    let left = offramp.ec2.enis_by_id(&enis.each_ref().map(|id| id.parse().unwrap())).await.unwrap();
    assert!(left.len() == 2 && left.iter().all(|eni| eni.id.as_str() != enis[2]));
}

#[tokio::test]
async fn max_pods_reads_real_instance_types() {
    let moto = Moto::start().await;
    for (flags, expected) in [
        ("", [29, 17, 20, 737, 100]),
        ("--custom-networking", [20, 12, 11, 688, 51]),
        ("--pod-eni", [20, 17, 20, 688, 51]),
        ("--custom-networking --pod-eni", [11, 12, 11, 639, 2]),
        ("--prefix-delegation", [434, 242, 20, 11762, 1570]),
        ("--custom-networking --prefix-delegation", [290, 162, 11, 10978, 786]),
    ] {
        let arguments = format!("max-pods m5.large t3.medium m4.large m5.metal p5.48xlarge --json {flags}");
        let printed = Printed::run(&dummy_env("moto", &moto.endpoint), &arguments).await.json();
        assert_eq!(
            Vec::from_iter(printed.as_array().unwrap().iter().map(|it| it["max_pods"].clone())),
            expected,
            "{flags}"
        );
        assert_eq!(
            (&printed[3]["recommended"], &printed[3]["pod_ips"]),
            (&json!(250), &json!(expected[3] - 2))
        );
    }
}
