//! What a departure saw that belongs to no one pod or load balancer. The [judge](crate::verdict) reads it.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::BalancerId;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sightings {
    /// `None` until the cluster has answered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listing: Option<Listing>,
    /// When the latest view of its pods was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub viewed_at: Option<Timestamp>,
    /// By when the search was complete, and every wait in a load balancer was over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub left_at: Option<Timestamp>,
    /// The latest time that the instance is known to have run, and the first by which it had ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alive_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended_by: Option<Timestamp>,
    /// An NLB's target group that it may have left before our first read, by the record's `blind_since`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub left_unseen: Option<BalancerId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// For the load balancers in which its zone may have had nothing else.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub crosses_zones: BTreeMap<BalancerId, bool>,
    /// What could hold a route to its pods, and cannot be read.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub unreadable: BTreeSet<String>,
    /// Pods that came after eviction began, and were Ready behind a Service with a route.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub latecomers: BTreeSet<String>,
    /// `None` unless a controller may have taken the node out before we first saw it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub siblings: Option<Siblings>,
}

impl Sightings {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn times(&self) -> impl Iterator<Item = Timestamp> {
        let listed = match self.listing {
            Some(Listing::Pods { at, .. } | Listing::ByEarlierHold(at)) => Some(at),
            _ => None,
        };
        let signed = self.listing.as_ref().and_then(Listing::signed_at);
        [listed, signed, self.viewed_at, self.left_at, self.alive_at, self.ended_by].into_iter().flatten()
    }
}

/// What the first look for its pods found.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Listing {
    NoNode,
    /// Its tags name this cluster, and the stack names none.
    UnnamedCluster(String),
    /// `signed_at`: since when another tool's cordon or taint had been on the Node, if that says.
    Pods {
        at: Timestamp,
        signed_at: Option<Timestamp>,
        before: Before,
    },
    /// A hold listed them then and missed nothing. What follows it has yet to look.
    ByEarlierHold(Timestamp),
}

impl Listing {
    pub fn signed_at(&self) -> Option<Timestamp> {
        match self {
            Self::Pods { signed_at, .. } => *signed_at,
            _ => None,
        }
    }
}

/// Whether anybody could have evicted a pod before the first listing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Before {
    Nobody,
    /// An earlier invocation, which stored no list.
    OurLostWork,
    /// A tool that no gate held.
    AnotherTool,
    /// A tool that the gate stands before. Only new pods elsewhere can show whether an eviction got past it.
    HeldTool,
    /// They show that one may have: this Service or host port has a pod that is newer than the cordon or taint.
    Newcomer(String),
}

/// Whether each tied pod has a like one on a node that stays, and old enough to have served when this node was taken out.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Siblings {
    Unchecked,
    Old,
    /// This Service or host port has none.
    TooNew(String),
}

/// What else served a load balancer, a zone of it, or a Service.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Others {
    /// Something that nobody is draining.
    #[default]
    Staying,
    Leaving,
    /// An instance whose zone we do not know.
    Unplaced,
    Nothing,
}

impl Others {
    fn is_staying(&self) -> bool {
        *self == Self::Staying
    }
}

/// One look at what else serves.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Look {
    pub all: Others,
    /// In the instance's own zone.
    #[serde(skip_serializing_if = "Others::is_staying")]
    pub zone: Others,
}

impl Look {
    pub const COVERED: Self = Self { all: Others::Staying, zone: Others::Staying };
}

/// The looks on either side of a route's closing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cover {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<Look>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<Look>,
    /// The look after came too soon for an outage to have begun and ended unseen.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_prompt: bool,
    /// The route closed once before, which left the instance's zone with nothing.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub emptied_zone: bool,
}

impl Cover {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// A look that showed the route open. An outage that an earlier closing left is not forgotten.
    pub fn on_open(&mut self, look: Look) {
        if self.after.is_none_or(|after| after.all != Others::Nothing) {
            let emptied_zone =
                self.emptied_zone || self.after.is_some_and(|after| after.zone == Others::Nothing);
            *self = Self { before: Some(look), after: None, is_prompt: false, emptied_zone };
        }
    }

    /// Only the first look after the closing counts: what happens later is another departure's doing.
    pub fn on_closed(&mut self, look: Look, is_prompt: bool) {
        if self.after.is_none() {
            self.after = Some(look);
            self.is_prompt = is_prompt;
        }
    }

    /// The route closed, and may have opened again with no look between. The look before is all that we know of it.
    pub fn on_closed_unseen(&mut self) {
        if let Some(before) = self.before {
            self.on_closed(before, false);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reopened_after(closing: Look) -> Cover {
        let mut cover = Cover::default();
        cover.on_closed(closing, true);
        cover.on_open(Look::COVERED);
        cover.on_closed(Look::COVERED, true);
        cover.on_open(Look::COVERED);
        cover
    }

    #[test]
    fn a_route_that_opens_again_forgets_its_closing_but_no_outage_that_it_left() {
        assert_eq!(reopened_after(Look::COVERED), Cover { before: Some(Look::COVERED), ..Cover::default() });
        assert!(reopened_after(Look { zone: Others::Nothing, ..Look::COVERED }).emptied_zone);
        let dark = Look { all: Others::Nothing, zone: Others::Nothing };
        assert_eq!(reopened_after(dark).after, Some(dark));
    }
}
