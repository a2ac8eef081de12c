//! `max-pods`, `subnets` and `audit`.

use std::collections::HashMap;

use offramp_audit::rules::{
    Block, Capacity, Cni, Inventory, Networking, Report, SubnetReport, audit as judge,
};
use offramp_model::{
    ec2::InstanceType,
    finding::{Finding, Severity},
    ids::EniId,
};
use offramp_shared::{Error, Offramp};
use serde_json::{Value, json};

use crate::{
    output::{BAD, GOOD, HEADING, NOTE, Output, labelled, line, note, styled, table},
    session::Session,
};

const BLOCKS_A_LINE: usize = 64;
const BLOCKING_SHOWN: usize = 5;

pub(crate) async fn max_pods(
    offramp: &Offramp,
    out: &Output,
    names: &[String],
    flags: Networking,
) -> Result<bool, Error> {
    let cni = match &offramp.cluster {
        Some(cluster) => Some(offramp_audit::cni(offramp, cluster).await?),
        None => None,
    };
    let live = cni.as_ref().map(|cni| cni.networking).unwrap_or_default();
    let networking = Networking {
        custom: flags.custom || live.custom,
        prefixes: flags.prefixes || live.prefixes,
        pod_eni: flags.pod_eni || live.pod_eni,
        max_eni: flags.max_eni.or(live.max_eni),
    };
    let names: Vec<String> = names.iter().map(|name| name.trim().to_lowercase()).collect();
    let known = offramp.ec2.instance_types(&names).await?;
    let (mut capacities, mut unknown) = (Vec::new(), Vec::new());
    for name in &names {
        match known.iter().find(|kind| kind.name == *name) {
            Some(kind) => capacities.push(Capacity::of(kind, networking, kind.likely_takes_trunk())),
            None => unknown.push(format!("EC2 offers no instance type {name:?} in this region")),
        }
    }
    if capacities.is_empty() {
        return Err(Error::Partial(unknown));
    }
    cni.iter().for_each(|cni| note_exceptions(cni, &known, networking));
    if networking.pod_eni && cni.as_ref().is_none_or(Cni::may_keep_a_trunk_slot) {
        for kind in known.iter().filter(|kind| !kind.likely_takes_trunk()) {
            let pods = Capacity::of(kind, networking, true).max_pods;
            note(format!(
                "{} takes no trunk, but with a CNI from before late 2025, {pods} pods may be its limit",
                kind.name
            ));
        }
    }
    Ok(out.result(&capacities, &unknown, || {
        let rows = capacities.iter().map(|it| {
            [
                it.instance_type.clone(),
                it.pod_ips.to_string(),
                it.max_pods.to_string(),
                it.recommended.to_string(),
                it.arithmetic.clone(),
            ]
        });
        table(["TYPE", "POD IPS", "MAX PODS", "RECOMMENDED", "ARITHMETIC"], rows);
    }))
}

/// Where a cluster's nodes differ from the table.
fn note_exceptions(cni: &Cni, types: &[InstanceType], networking: Networking) {
    if cni.ipv6 {
        note("this cluster uses IPv6, where addresses set no limit on pods; these figures are for IPv4");
    } else if !networking.custom && !cni.excluded_subnets().is_empty() {
        let subnets = Vec::from_iter(cni.excluded_subnets().iter().map(|id| id.as_str())).join(", ");
        let capacity = |kind: &InstanceType| {
            let pods = Capacity::in_excluded_subnet(kind, networking, kind.likely_takes_trunk()).max_pods;
            format!("{} {pods}", kind.name)
        };
        let figures = Vec::from_iter(types.iter().map(capacity)).join(", ");
        note(format!("in {subnets}, tagged kubernetes.io/role/cni=0, a node holds fewer pods: {figures}"));
    }
}

/// The function passes over a cluster that is gone. Someone who types its name may have mistyped it.
async fn read(offramp: &Offramp, count_pods: bool) -> Result<(Inventory, Vec<String>), Error> {
    let (inventory, mut failures) = offramp_audit::read(offramp, count_pods).await?;
    if let Some(cluster) = &offramp.cluster {
        failures.extend(cluster.reach().await.err().map(|error| error.to_string()));
    }
    Ok((inventory, failures))
}

pub(crate) async fn subnets(session @ Session { offramp, out, .. }: &Session) -> Result<bool, Error> {
    out.progress("reading subnets and ENIs");
    let (inventory, failures) = read(offramp, true).await?;
    let (report, users) = (judge(&inventory), inventory.users());
    let entry = |subnet: &SubnetReport| {
        let mut entry = json!(subnet);
        entry["zone_fit"] = json!(report.zones.iter().find(|fit| fit.zone == subnet.zone));
        entry["partial"] = json!(!failures.is_empty());
        for (index, it) in subnet.blocking_enis.iter().enumerate() {
            entry["blocking_enis"][index]["in_use"] = json!(users.contains_key(&it.eni));
            entry["blocking_enis"][index]["used_by"] = json!(users.get(&it.eni));
        }
        entry
    };
    let whole = out.result(&Vec::from_iter(report.subnets.iter().map(entry)), &failures, || {
        show_subnets(&report, &users)
    });
    if !report.zones.is_empty() && inventory.cluster.as_ref().is_some_and(|it| it.cni.is_none()) {
        note(
            "the VPC CNI was not found, and another CNI may use prefixes otherwise than these figures assume",
        );
    }
    session.note_if_no_cluster();
    Ok(whole)
}

fn show_subnets(Report { subnets, zones, .. }: &Report, users: &HashMap<&EniId, Option<&str>>) {
    for subnet in subnets {
        let SubnetReport {
            subnet_id, zone, cidr, free_addresses, free_prefixes, free_prefixes_at_least, ..
        } = subnet;
        let prefixes = match free_prefixes_at_least == free_prefixes {
            true => free_prefixes.to_string(),
            false => format!("{free_prefixes_at_least} to {free_prefixes}"),
        };
        styled(
            HEADING,
            format!("{subnet_id}  {zone}  {cidr}  {free_addresses} free addresses, {prefixes} free prefixes"),
        );
        for blocks in subnet.blocks.chunks(BLOCKS_A_LINE) {
            line(format!("  {}", String::from_iter(blocks.iter().map(symbol))));
        }
        if subnet.hidden_addresses > 0 {
            line(format!(
                "  {} addresses are in use by ENIs that we cannot see, as in a shared subnet",
                subnet.hidden_addresses
            ));
        }
        for eni in subnet.blocking_enis.iter().take(BLOCKING_SHOWN) {
            let leaked = if eni.leaked { "  LEAKED" } else { "" };
            let prefixes = if eni.blocks == 1 { "prefix" } else { "prefixes" };
            let state = match users.get(&eni.eni) {
                Some(Some(user)) => format!("it is in use by {user}"),
                Some(None) => "it is in use".to_owned(),
                None if eni.alone == 0 => "deleting it alone frees none".to_owned(),
                None => format!("deleting it alone frees {}", eni.alone),
            };
            let cost = format!("is in {} {prefixes}; {state}", eni.blocks);
            line(format!("  {} {cost}{leaked}  {}", eni.eni, eni.description).trim_end());
        }
        line("");
    }
    line("Each mark is a /28:  . free   x fragmented   P assigned prefix   r reserved");
    line("");
    if zones.is_empty() {
        return line(
            "Whether today's pods would fit with prefix delegation needs a cluster whose nodes run the VPC CNI.",
        );
    }
    let rows = zones.iter().map(|it| {
        let fits = if it.fits { "yes" } else { "no" };
        [
            it.zone.clone(),
            it.pods.to_string(),
            it.prefixes_needed.to_string(),
            it.prefixes_free.to_string(),
            fits.to_owned(),
        ]
    });
    table(["ZONE", "PODS", "PREFIXES NEEDED", "FREE", "FITS PREFIX DELEGATION"], rows);
}

fn symbol(block: &Block) -> char {
    match block {
        Block::Free => '.',
        Block::Fragmented => 'x',
        Block::Prefix => 'P',
        Block::Reserved => 'r',
    }
}

pub(crate) async fn audit(session @ Session { offramp, out, .. }: &Session) -> Result<bool, Error> {
    out.progress("reading nodes, subnets and ENIs");
    let (inventory, failures) = read(offramp, false).await?;
    let report = judge(&inventory);
    let value = json!({"findings": report.findings, "failures": failures});
    Ok(findings(session, &value, &report.findings, &failures))
}

/// Prints them, and says whether all is well.
fn findings(session: &Session, value: &Value, findings: &[Finding], failures: &[String]) -> bool {
    let sound = findings.iter().all(|finding| finding.severity == Severity::Note);
    let whole = session.out.result(value, failures, || {
        findings.iter().for_each(print_finding);
        if sound && failures.is_empty() {
            print_no_problem(findings);
        }
    });
    session.note_if_no_cluster();
    whole && sound
}

pub(crate) fn print_finding(Finding { severity, check, subject, detail, fix }: &Finding) {
    let (style, label) = if *severity == Severity::Problem { (BAD, "problem") } else { (NOTE, "note") };
    labelled(style, &format!("{label}[{check}]"), format!("{subject}: {detail}"));
    labelled(GOOD, "  fix:", fix);
}

pub(crate) fn print_no_problem(notes: &[Finding]) {
    let is_whole = notes.iter().all(|finding| finding.check != Finding::NOT_CHECKED);
    styled(GOOD, if is_whole { "No problem found." } else { "No problem found in what was checked." });
}
