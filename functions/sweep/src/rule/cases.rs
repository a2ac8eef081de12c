//! The orphan rule, case by case.

use Verdict::{Delete, Keep, Mark, Unmark, Wait};
use offramp_model::ec2::Attachment;

use super::*;

const NOW: &str = "2026-01-01T12:00:00Z";
const A_GRACE_AGO: &str = "2026-01-01T11:50:00Z";
const ALIVE: &str = "i-00000001";
const DYING: &str = "i-00000002";
const DEAD: &str = "i-00000003";
const FORGOTTEN: &str = "i-00000004";
const UNREAD: &str = "i-00000005";
const TRUNK: &str = "eni-00000002";

fn lookups() -> Lookups {
    use InstanceState::{Alive, ShuttingDown, Terminated};
    let states =
        [(ALIVE, Some(Alive)), (DYING, Some(ShuttingDown)), (DEAD, Some(Terminated)), (FORGOTTEN, None)];
    states.map(|(id, state)| (id.parse().unwrap(), state)).into()
}

fn eni(description: &str, tags: &[(&str, &str)]) -> Eni {
    Eni {
        id: "eni-00000001".parse().unwrap(),
        subnet: None,
        account: "us".into(),
        description: description.into(),
        interface_type: "interface".into(),
        status: EniStatus::Available,
        managed: false,
        elastic_ip: false,
        attachment: None,
        primary_address: None,
        addresses: vec![],
        prefixes: vec![],
        security_groups: vec![],
        tags: tags.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect(),
    }
}

fn cni(owner: &str, tags: &[(&str, &str)]) -> Eni {
    eni(&format!("aws-K8S-{owner}"), tags)
}

fn trunk(tags: &[(&str, &str)]) -> Eni {
    Eni { id: TRUNK.parse().unwrap(), ..eni(TRUNK_DESCRIPTION, tags) }
}

fn attached(eni: Eni, to: &str, delete_on_termination: bool) -> Eni {
    let attachment = Some(Attachment { instance: to.parse().ok(), primary: false, delete_on_termination });
    Eni { status: EniStatus::InUse, attachment, ..eni }
}

/// Judges the first.
fn judged(enis: &[Eni]) -> Judgement {
    let settings = Settings::read(|_| None).unwrap();
    judge(&enis[0], &Evidence::new("us", enis, &lookups()), &settings, NOW.parse().unwrap())
}

#[test]
fn the_owner_and_the_mark_decide() {
    for (owner, mark, expected) in [
        (ALIVE, None, Keep),
        (ALIVE, Some(A_GRACE_AGO), Unmark),
        (DYING, Some(A_GRACE_AGO), Keep),
        (UNREAD, Some(A_GRACE_AGO), Keep),
        (DEAD, None, Mark),
        (DEAD, Some("junk"), Mark),
        (DEAD, Some("2026-01-01T12:00:01Z"), Mark),
        (DEAD, Some("2026-01-01T11:50:01Z"), Wait),
        (DEAD, Some(A_GRACE_AGO), Delete),
        (FORGOTTEN, Some(A_GRACE_AGO), Delete),
    ] {
        let eni = cni(owner, mark.map(|mark| (MARK_TAG, mark)).as_slice());
        assert_eq!(judged(&[eni]).verdict, expected, "{owner} {mark:?}");
    }
}

#[test]
fn each_doubt_keeps_a_dead_owners_eni() {
    let orphan = || cni(DEAD, &[]);
    for (enis, reason) in [
        (vec![Eni { account: "them".into(), ..orphan() }], "another account"),
        (vec![Eni { managed: true, ..orphan() }], "manages it"),
        (vec![Eni { elastic_ip: true, ..orphan() }], "Elastic IP"),
        (vec![Eni { status: EniStatus::Other, ..orphan() }], "in use"),
        (vec![Eni { interface_type: "efa".into(), ..orphan() }], "not those of the VPC CNI"),
        (vec![eni("standby", &[(INSTANCE_TAG, DEAD)])], "not those of the VPC CNI"),
        (vec![eni("", &[(INSTANCE_TAG, DEAD)])], "primary is not enabled"),
        (vec![cni(DEAD, &[(KEEP_TAG, "")])], KEEP_TAG),
        (vec![cni(DEAD, &[(NO_MANAGE_TAG, "true")])], NO_MANAGE_TAG),
        (vec![cni(DEAD, &[("aws:cloudformation:stack-id", "")])], "cloudformation"),
        (vec![cni(DEAD, &[(INSTANCE_TAG, FORGOTTEN)])], "different instances"),
        (vec![cni(FORGOTTEN, &[]), attached(trunk(&[]), FORGOTTEN, true)], "has an ENI attached"),
        (vec![trunk(&[(MARK_TAG, A_GRACE_AGO)])], "before April 2025"),
    ] {
        let judgement = judged(&enis);
        assert!(judgement.verdict == Keep && judgement.reason.to_string().contains(reason), "{judgement:?}");
    }
}

#[test]
fn a_branch_follows_its_trunk() {
    for (trunk, expected) in [
        (None, Mark),
        (Some(trunk(&[(INSTANCE_TAG, DEAD)])), Mark),
        (Some(trunk(&[(INSTANCE_TAG, DEAD), (KEEP_TAG, "")])), Keep),
        (Some(trunk(&[(INSTANCE_TAG, ALIVE)])), Keep),
        (Some(trunk(&[])), Keep),
        (Some(attached(trunk(&[]), ALIVE, true)), Keep),
    ] {
        let enis =
            Vec::from_iter([eni("aws-k8s-branch-eni", &[(TRUNK_TAG, TRUNK)])].into_iter().chain(trunk));
        assert_eq!(judged(&enis).verdict, expected, "{enis:?}");
    }
}

#[test]
fn the_outlook_looks_past_a_shutdown() {
    for (eni, deletable, blockers) in [
        (cni(DYING, &[]), 1, 0),
        (attached(cni(DYING, &[]), DYING, false), 1, 0),
        (attached(cni(DYING, &[]), DYING, true), 0, 0),
        (attached(cni(ALIVE, &[]), ALIVE, false), 0, 1),
        (cni(DYING, &[(KEEP_TAG, "")]), 0, 1),
    ] {
        let settings = Settings::read(|_| None).unwrap();
        let found = outlook("us", std::slice::from_ref(&eni), &lookups(), &settings, NOW.parse().unwrap());
        assert_eq!((found.deletable.len(), found.blockers.len()), (deletable, blockers), "{eni:?}");
    }
}

#[test]
fn an_eni_of_ciliums_is_deleted_by_default_and_only_as_its_own_kind() {
    let cilium = |owner: &str, tags| eni(&format!("Cilium-CNI ({owner})"), tags);
    let marked = &[(MARK_TAG, A_GRACE_AGO)][..];
    for (eni, kinds, verdict, leaked) in [
        (cilium(DEAD, marked), "", Delete, true),
        (cilium(DEAD, marked), "cni", Keep, true),
        (cilium(DEAD, marked), "cni, Cilium", Delete, true),
        (cilium(DEAD, &[("io.cilium/cilium-managed", "true")]), "cilium", Mark, true),
        (cni(DEAD, marked), "cilium", Keep, true),
        (cilium(ALIVE, marked), "cilium", Unmark, false),
        (cilium(UNREAD, marked), "cilium", Keep, false),
        (cilium(DEAD, &[(KEEP_TAG, "")]), "cilium", Keep, false),
        (cilium(DEAD, &[(INSTANCE_TAG, ALIVE)]), "cilium", Keep, false),
        (cilium(&format!("{DEAD}) copy ("), marked), "cilium", Keep, false),
        (eni("mine", &[("io.cilium/cilium-managed", "true")]), "cilium", Keep, false),
    ] {
        let settings =
            Settings::read(|name| (name == offramp_model::settings::SWEEP_KINDS).then(|| kinds.into()))
                .unwrap();
        let (enis, lookups) = ([eni], lookups());
        let it = judge(&enis[0], &Evidence::new("us", &enis, &lookups), &settings, NOW.parse().unwrap());
        assert_eq!((it.verdict, it.leaked()), (verdict, leaked), "{enis:?} {kinds}");
    }
}
