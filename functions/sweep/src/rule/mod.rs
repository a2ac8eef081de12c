//! The orphan rule: which ENIs may be deleted.
//!
//! [`judge`] says `Delete` only for an ENI that passes every veto, whose owner is proved dead, and that
//! an earlier run marked at least the grace ago. Whatever is unknown keeps it. It says `Unmark` only on
//! proof of life, so stacks with different settings never undo each other's marks.

#[cfg(test)]
mod cases;
mod teardown;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fmt,
};

use jiff::Timestamp;
use offramp_model::{
    ec2::{KEEP_TAG, MARK_TAG},
    eni_kind::Kind,
};
use serde::Serialize;
pub use teardown::{Blocker, Outlook, outlook, security_group_blocker};

use offramp_model::{
    ec2::{Eni, EniStatus, InstanceState},
    ids::{EniId, InstanceId},
    settings::Settings,
};

const NO_MANAGE_TAG: &str = "node.k8s.amazonaws.com/no_manage";
const INSTANCE_TAG: &str = "node.k8s.amazonaws.com/instance_id";
const TRUNK_DESCRIPTION: &str = "aws-k8s-trunk-eni";
const TRUNK_TAG: &str = "vpcresources.k8s.aws/trunk-eni-id";

/// Who an ENI was made for. All that are named must be dead.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Owner {
    pub kind: Kind,
    pub instance: Option<InstanceId>,
    pub trunk: Option<EniId>,
}

/// The instance that Cilium made the ENI for. Its tags can be changed, and old ones have none.
fn made_by_cilium(eni: &Eni) -> Option<InstanceId> {
    eni.description.strip_prefix("Cilium-CNI (")?.strip_suffix(')')?.parse().ok()
}

/// The kind comes from the exact description: the CNI tags ENIs that it did not create, too.
pub fn owner(eni: &Eni) -> Result<Owner, Reason> {
    if !matches!(eni.interface_type.as_str(), "interface" | "trunk" | "branch") {
        return Err(Reason::NotTheCnis);
    }
    let described = eni.description.strip_prefix("aws-K8S-").and_then(|id| id.parse::<InstanceId>().ok());
    let described = described.or_else(|| made_by_cilium(eni));
    let kind = match eni.description.as_str() {
        _ if made_by_cilium(eni).is_some() => Kind::Cilium,
        _ if described.is_some() => Kind::Cni,
        TRUNK_DESCRIPTION => Kind::Trunk,
        "aws-k8s-branch-eni" => Kind::Branch,
        "" if eni.tag(INSTANCE_TAG).is_some() => Kind::Primary,
        _ => return Err(Reason::NotTheCnis),
    };
    let tagged = eni.tag(INSTANCE_TAG).map(str::parse).transpose().map_err(|_| Reason::NoOwnerNamed)?;
    let trunk = eni.tag(TRUNK_TAG).and_then(|id| id.parse().ok());
    match (kind, described, tagged, trunk) {
        (_, Some(described), Some(tagged), _) if described != tagged => Err(Reason::OwnersDisagree),
        (Kind::Branch, _, instance, trunk @ Some(_)) => Ok(Owner { kind, instance, trunk }),
        (Kind::Branch, ..) | (_, None, None, _) => Err(Reason::NoOwnerNamed),
        (_, described, tagged, _) => Ok(Owner { kind, instance: described.or(tagged), trunk: None }),
    }
}

pub const OWNERLESS_TRUNK: &str = "it is a trunk with no instance tag, as those made before April 2025 are, so its owner cannot be proved dead";

/// Nothing records which instance such a trunk was detached from. It is kept, and so are its branches.
pub fn is_ownerless_trunk(eni: &Eni) -> bool {
    eni.status == EniStatus::Available
        && eni.description == TRUNK_DESCRIPTION
        && eni.tag(INSTANCE_TAG).is_none()
}

/// The instances to look up before these ENIs can be judged.
pub fn instances_named<'a>(enis: impl IntoIterator<Item = &'a Eni>) -> BTreeSet<InstanceId> {
    let available = enis.into_iter().filter(|eni| eni.status == EniStatus::Available);
    available.filter_map(|eni| owner(eni).ok()?.instance).collect()
}

/// Ordered so that the greatest of several owners decides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Liveness {
    Dead,
    Unknown,
    Alive,
}

/// Successful lookups only. `None` is an instance that EC2 does not show.
pub type Lookups = HashMap<InstanceId, Option<InstanceState>>;

/// What one look at EC2 shows.
pub struct Evidence<'a> {
    account: &'a str,
    lookups: &'a Lookups,
    enis: HashMap<&'a EniId, &'a Eni>,
    with_attachments: HashSet<&'a InstanceId>,
}

impl<'a> Evidence<'a> {
    /// `enis` must be a complete answer: it holds every trunk that a judged ENI names, and every ENI
    /// that is attached to an owner, if they exist.
    pub fn new(account: &'a str, enis: &'a [Eni], lookups: &'a Lookups) -> Self {
        Self {
            account,
            lookups,
            enis: enis.iter().map(|eni| (&eni.id, eni)).collect(),
            with_attachments: enis.iter().filter_map(Eni::instance).collect(),
        }
    }

    pub fn eni(&self, id: &EniId) -> Option<&'a Eni> {
        self.enis.get(id).copied()
    }

    fn of_instance(&self, id: &InstanceId) -> (Liveness, &'static str) {
        match self.lookups.get(id) {
            None => (Liveness::Unknown, "could not be looked up"),
            Some(Some(InstanceState::Terminated)) => (Liveness::Dead, "is terminated"),
            Some(Some(InstanceState::ShuttingDown)) => (Liveness::Unknown, "is still shutting down"),
            Some(Some(InstanceState::Alive)) => (Liveness::Alive, "is alive"),
            // Too new to show, or hidden from us.
            Some(None) if self.with_attachments.contains(id) => {
                (Liveness::Unknown, "is not shown, but has an ENI attached")
            }
            Some(None) => (Liveness::Dead, "no longer exists and has no ENI attached"),
        }
    }

    fn of_trunk(&self, id: &EniId, settings: &Settings) -> (Liveness, &'static str) {
        let Some(trunk) = self.eni(id) else { return (Liveness::Dead, "no longer exists") };
        if trunk.status == EniStatus::InUse {
            return (Liveness::Alive, "is in use");
        }
        let liveness = match owner(trunk) {
            Ok(Owner { kind: Kind::Trunk, instance: Some(instance), .. }) => self.of_instance(&instance).0,
            _ => Liveness::Unknown,
        };
        let vetoed = self.untouchable(trunk).or_else(|| veto(trunk, Kind::Trunk, settings)).is_some();
        match liveness {
            Liveness::Alive => (liveness, "belongs to a live instance"),
            Liveness::Dead if !vetoed && trunk.status == EniStatus::Available => (liveness, "is an orphan"),
            _ => (Liveness::Unknown, "is not proved an orphan"),
        }
    }

    fn of_owner(&self, owner: &Owner, settings: &Settings) -> (Liveness, String) {
        let instance = owner.instance.iter().map(|id| (format!("instance {id}"), self.of_instance(id)));
        let trunk = owner.trunk.iter().map(|id| (format!("trunk {id}"), self.of_trunk(id, settings)));
        let (states, facts): (Vec<_>, Vec<_>) =
            trunk.chain(instance).map(|(who, (state, fact))| (state, format!("{who} {fact}"))).unzip();
        (states.into_iter().max().unwrap_or(Liveness::Unknown), facts.join("; "))
    }

    fn untouchable(&self, eni: &Eni) -> Option<Reason> {
        if eni.account != self.account {
            return Some(Reason::OtherAccount);
        }
        eni.managed.then_some(Reason::Managed)
    }
}

/// A tag by which somebody claims the ENI.
fn exemption(eni: &Eni) -> Option<Reason> {
    let exempts = |key: &&String| {
        matches!(key.as_str(), KEEP_TAG | NO_MANAGE_TAG) || key.starts_with("aws:cloudformation:")
    };
    eni.tags.keys().find(exempts).cloned().map(Reason::Exempt)
}

fn veto(eni: &Eni, kind: Kind, settings: &Settings) -> Option<Reason> {
    if let Some(reason) = exemption(eni) {
        return Some(reason);
    }
    if eni.elastic_ip {
        return Some(Reason::ElasticIp);
    }
    (!settings.sweep_kinds.contains(&kind)).then_some(Reason::KindOff(kind))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Keep,
    Unmark,
    Mark,
    Wait,
    Delete,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Reason {
    #[error("it is in use")]
    InUse,
    #[error("it belongs to another account")]
    OtherAccount,
    #[error("an AWS service manages it")]
    Managed,
    #[error("its description and type are not those of the VPC CNI or Cilium")]
    NotTheCnis,
    #[error("it names no owner that we can look up")]
    NoOwnerNamed,
    #[error("its description and its tag name different instances")]
    OwnersDisagree,
    #[error("{OWNERLESS_TRUNK}")]
    OwnerlessTrunk,
    #[error("it has the tag {0}")]
    Exempt(String),
    #[error("its owner is dead, but it has an Elastic IP")]
    ElasticIp,
    #[error("its owner is dead, but the kind {} is not enabled{}", .0, cause(*.0))]
    KindOff(Kind),
    /// What is known of its owner.
    #[error("{0}")]
    Owner(String),
    #[error("{facts}{}", cause(*.kind))]
    Orphan { kind: Kind, facts: String },
}

fn cause(kind: Kind) -> &'static str {
    match kind {
        Kind::Primary => {
            " (a primary ENI outlives its instance when launched with DeleteOnTermination=false)"
        }
        _ => "",
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Judgement {
    pub verdict: Verdict,
    pub reason: Reason,
    /// When a marked orphan's grace ends.
    pub due: Option<Timestamp>,
}

impl Judgement {
    /// Whether the ENI outlived its owner, and no tag claims it.
    pub fn leaked(&self) -> bool {
        matches!(self.reason, Reason::Orphan { .. }) || self.is_leaked_but_kept()
    }

    /// Whether it has leaked, and only a person will delete it.
    pub fn is_leaked_but_kept(&self) -> bool {
        matches!(self.reason, Reason::KindOff(_) | Reason::ElasticIp)
    }

    /// Whether it is unattached, and nothing says whose it is. It may have leaked.
    pub fn is_unowned(&self) -> bool {
        use Reason::{NoOwnerNamed, NotTheCnis, OwnerlessTrunk, OwnersDisagree};
        matches!(self.reason, NotTheCnis | NoOwnerNamed | OwnersDisagree | OwnerlessTrunk)
    }
}

/// What to do with an ENI of our VPC. Anything unknown keeps it.
pub fn judge(eni: &Eni, evidence: &Evidence, settings: &Settings, now: Timestamp) -> Judgement {
    let keep = |reason| Judgement { verdict: Verdict::Keep, reason, due: None };
    let alive = |reason| match eni.tag(MARK_TAG) {
        Some(_) => Judgement { verdict: Verdict::Unmark, reason, due: None },
        None => keep(reason),
    };
    if let Some(reason) = evidence.untouchable(eni) {
        return keep(reason);
    }
    let owner = match (eni.status, owner(eni)) {
        (EniStatus::InUse, _) => return alive(Reason::InUse),
        (EniStatus::Other, _) => return keep(Reason::InUse),
        (EniStatus::Available, Err(reason)) => {
            let reason = if is_ownerless_trunk(eni) { Reason::OwnerlessTrunk } else { reason };
            return keep(exemption(eni).unwrap_or(reason));
        }
        (EniStatus::Available, Ok(owner)) => owner,
    };
    let reason = match (evidence.of_owner(&owner, settings), veto(eni, owner.kind, settings)) {
        ((Liveness::Alive, facts), _) => return alive(Reason::Owner(facts)),
        ((Liveness::Unknown, facts), _) => return keep(Reason::Owner(facts)),
        ((Liveness::Dead, _), Some(reason)) => return keep(reason),
        ((Liveness::Dead, facts), None) => Reason::Orphan { kind: owner.kind, facts },
    };
    let marked = eni.tag(MARK_TAG).and_then(|mark| mark.parse::<Timestamp>().ok());
    let due = marked.filter(|since| *since <= now).map(|since| since + settings.sweep_grace);
    let verdict = match due {
        Some(due) if due <= now => Verdict::Delete,
        Some(_) => Verdict::Wait,
        None => Verdict::Mark,
    };
    Judgement { verdict, reason, due }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Keep => "keep",
            Self::Unmark => "unmark",
            Self::Mark => "mark",
            Self::Wait => "wait",
            Self::Delete => "delete",
        })
    }
}
