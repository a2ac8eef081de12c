use offramp_model::{
    cases::instance,
    drain::{Health, Sighting},
    ec2::{Instance, InstanceState, RouteTable, Subnet, Tags, WayOut},
    protection::{Assessment, Shortfall, Verdict, Workload},
    scaling::Group,
};

use super::*;

fn cluster() -> Cluster {
    Cluster {
        name: "prod".into(),
        minor: Some(34),
        endpoint: Endpoint::OpenToAll,
        subnets: Vec::new(),
        security_group: Some("sg-0a".into()),
        only_aws_auth: false,
        egress_mode: None,
        network: None,
        protection: Protection::default(),
        has_gate: false,
    }
}

fn gated() -> Cluster {
    Cluster { protection: Protection { needs_gate: true, ..Protection::default() }, ..cluster() }
}

fn account(cluster: Option<Cluster>) -> Account {
    Account {
        vpc: "vpc-0000aaaa".parse().unwrap(),
        vpc_owner: None,
        cluster,
        unreserved_concurrency: Some(1000),
        groups: Vec::new(),
        other_clusters: Vec::new(),
        leaked_enis: 0,
        is_whole: true,
    }
}

fn target(installer: Installer) -> Target {
    Target {
        stack: "offramp".into(),
        region: "us-east-1".into(),
        profile: None,
        installer,
        is_deployed: false,
    }
}

fn advised(account: &Account) -> Advice {
    advise(account, &target(Installer::Sam))
}

/// Those beside the VPC and the cluster.
fn parameters(advice: &Advice) -> String {
    let others = advice.parameters.iter().filter(|(name, _)| !["VpcId", "ClusterName"].contains(name));
    Vec::from_iter(others.map(|(name, value)| format!("{name}={value}"))).join(" ")
}

fn lacking_a_delay(minor: u32) -> Cluster {
    let row = Assessment {
        workload: Workload { namespace: "shop".into(), kind: None, name: "web".into() },
        balancers: Vec::new(),
        referrers: Vec::new(),
        verdict: Verdict::AtRisk,
        grounds: Vec::new(),
        needs_gate: false,
        could_surge: false,
        shortfall: Some(Shortfall::default()),
    };
    let protection = Protection { workloads: vec![row], ..Protection::default() };
    Cluster { minor: Some(minor), protection, ..cluster() }
}

#[test]
fn it_is_not_needed_only_if_all_was_read_and_nothing_is_left_to_do() {
    let idle = account(Some(cluster()));
    for (account, needed) in [
        (idle.clone(), false),
        (account(None), false),
        (Account { is_whole: false, ..idle.clone() }, true),
        (Account { leaked_enis: 1, ..idle.clone() }, true),
        (Account { groups: vec!["workers".into()], ..idle }, true),
        (account(Some(gated())), true),
        (account(Some(lacking_a_delay(34))), true),
    ] {
        let advice = advised(&account);
        assert_eq!(
            (advice.needed, advice.why[0].contains("would do nothing")),
            (needed, !needed),
            "{account:?}"
        );
    }
}

#[test]
fn the_gate_is_on_only_where_it_is_needed_and_can_work() {
    let egress = |mode: &str| Cluster { egress_mode: Some(mode.into()), ..gated() };
    for (cluster, region, expected, why) in [
        (cluster(), "us-east-1", "", "stays off"),
        (gated(), "us-east-1", "GateMode=act", "public URL"),
        (gated(), "us-gov-west-1", "", "no Lambda function URLs"),
        (Cluster { minor: Some(27), ..gated() }, "us-east-1", "", "1.28"),
        (Cluster { has_gate: true, ..gated() }, "us-east-1", "", "stays as it is"),
        (egress("CUSTOMER_ISOLATED"), "us-east-1", "", "isolated"),
        (egress("CUSTOMER_ROUTED"), "us-east-1", "GateMode=act", "a route out"),
    ] {
        let advice =
            advise(&account(Some(cluster)), &Target { region: region.into(), ..target(Installer::Sam) });
        assert_eq!(parameters(&advice), expected, "{why}");
        assert!(advice.why.concat().contains(why), "{advice:?}");
    }
}

#[test]
fn it_reserves_no_more_than_lambda_allows_and_leaves_half_of_that_to_others() {
    for (unreserved, expected) in [
        (10, "GateMode=act GateReservedConcurrency=none ReapReservedConcurrency=none"),
        (104, "GateMode=act GateReservedConcurrency=none ReapReservedConcurrency=none"),
        (105, "GateMode=act GateReservedConcurrency=none"),
        (205, "GateMode=act GateReservedConcurrency=50"),
        (604, "GateMode=act GateReservedConcurrency=249"),
        (605, "GateMode=act"),
    ] {
        let account = Account { unreserved_concurrency: Some(unreserved), ..account(Some(gated())) };
        assert_eq!(parameters(&advised(&account)), expected, "{unreserved}");
    }
}

#[test]
fn the_functions_run_in_one_subnet_of_each_zone_that_has_a_way_out() {
    let id = |number: u32| format!("subnet-{number:08x}").parse().unwrap();
    let subnet = |number, zone: &str, available| Subnet {
        id: id(number),
        zone: zone.into(),
        cidr: "10.0.0.0/24".parse().unwrap(),
        available,
        reservations: None,
    };
    let subnets = vec![
        subnet(1, "a", 200),
        subnet(2, "a", 100),
        subnet(3, "a", 10),
        subnet(4, "b", 0),
        subnet(5, "b", 9),
    ];
    let public = RouteTable { subnets: vec![id(1)], is_main: false, way_out: Some(WayOut::InternetGateway) };
    for (main, own, expected, needs_endpoints) in [
        (Some(WayOut::Translated), vec![], [2, 5], false),
        (Some(WayOut::Translated), vec![id(1), id(3)], [3, 5], false),
        (None, vec![], [1, 5], true),
    ] {
        let route_tables =
            vec![RouteTable { subnets: Vec::new(), is_main: true, way_out: main }, public.clone()];
        let network = Some(Network { subnets: subnets.clone(), route_tables });
        let advice = advised(&account(Some(Cluster {
            endpoint: Endpoint::Private,
            subnets: own,
            network,
            ..cluster()
        })));
        let [first, second] = expected.map(id);
        assert_eq!(parameters(&advice), format!("SecurityGroupIds=sg-0a SubnetIds={first},{second}"));
        assert_eq!(advice.why.concat().contains("VPC endpoints"), needs_endpoints);
    }
    let unread = advised(&account(Some(Cluster { endpoint: Endpoint::Private, ..cluster() })));
    assert!(parameters(&unread).is_empty() && unread.why.concat().contains("add SubnetIds"));
}

#[test]
fn stop_delays_come_from_the_policy_where_there_is_one_and_otherwise_from_patches() {
    for (minor, by_policy) in [(35, false), (36, true)] {
        let commands = advised(&account(Some(lacking_a_delay(minor)))).commands.concat();
        assert_eq!(
            (commands.contains("--stop-delay-policy"), commands.contains("--patches")),
            (by_policy, !by_policy)
        );
    }
}

#[test]
fn terraform_interpolates_nothing_in_a_name() {
    let account = Account { groups: vec!["${a}%{b}\"\nEND".into()], ..account(None) };
    let file = advise(&account, &target(Installer::Terraform)).commands.remove(0);
    assert!(file.contains(r#"= "$${a}%%{b}\"\nEND" }"#), "{file}");
    assert_eq!(file.lines().filter(|line| *line == "END").count(), 1);
}

#[test]
fn a_plain_group_needs_the_hook_only_for_a_load_balancer_that_it_does_not_drain_itself() {
    let tags = |key: &str, value: &str| Tags::from([(key.to_owned(), value.to_owned())]);
    let (address, balancer) = ([10, 0, 0, 1].into(), "web".to_owned().into());
    let by_id = Sighting {
        instance: Some(instance(1)),
        target: Default::default(),
        health: Health::Healthy,
        starting: false,
        shifted: false,
    };
    let mut by_address = Sighting { instance: None, ..by_id.clone() };
    by_address.target.address = Some(address);
    let anothers = Sighting { instance: Some(instance(2)), ..by_id.clone() };
    for (sighting, is_attached, group_tags, instance_tags, expected) in [
        (&by_id, false, Tags::new(), Tags::new(), 1),
        (&by_address, false, Tags::new(), Tags::new(), 1),
        (&anothers, false, Tags::new(), Tags::new(), 0),
        (&by_id, true, Tags::new(), Tags::new(), 0),
        (&by_id, false, tags("offramp/hook", "none"), Tags::new(), 0),
        (&by_id, false, tags("AmazonECSManaged", ""), Tags::new(), 0),
        (&by_id, false, tags("eks:cluster-name", "prod"), Tags::new(), 0),
        (&by_id, false, Tags::new(), tags("kubernetes.io/cluster/prod", "owned"), 0),
    ] {
        let candidate = Candidate {
            group: Group { name: "workers".into(), tags: group_tags, instances: vec![instance(1)] },
            attached: Vec::from_iter(is_attached.then(|| Clone::clone(&balancer))),
        };
        let member = Instance {
            id: instance(1),
            state: InstanceState::Alive,
            vpc: None,
            addresses: vec![address],
            dns_name: None,
            tags: instance_tags,
        };
        let balancers = [(Clone::clone(&balancer), vec![sighting.clone()])];
        let found = groups_to_hook(std::slice::from_ref(&candidate), &[member], &balancers);
        assert_eq!(found.len(), expected, "{sighting:?} {candidate:?}");
    }
}

#[test]
fn a_lone_replica_is_offered_a_second_one_or_a_surge_and_no_command_grants_that() {
    let mut cluster = lacking_a_delay(34);
    cluster.protection.workloads[0].could_surge = true;
    let advice = advise(&account(Some(cluster)), &target(Installer::Sam));
    assert!(
        advice.why.iter().any(|why| why.contains("a second replica") && why.contains("offramp/surge=true"))
    );
    assert!(advice.commands.iter().all(|command| !command.contains("surge")));
}
