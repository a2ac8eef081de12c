//! Was a request at risk? One function answers, from what a departure stored.
//!
//! A route is safe if it closed, and its tail ran out, before its end stopped serving. Each event is known only to lie
//! between two looks, and the judge takes the worse end. What nobody saw proves nothing.

mod between;
mod evidence;
mod findings;
mod foreseen;

use std::collections::BTreeSet;

use jiff::SignedDuration;

use self::{
    between::{Between, Order},
    evidence::Fate,
};
pub use self::{
    evidence::{Evidence, Lags},
    findings::{Gap, Risk},
    foreseen::foresee,
};
use crate::{
    drain::{
        Api, BalancerId, Before, Cover, Listing, Membership, Others, PodEntry, PodService, PodTarget, Role,
        Siblings, Stage, Warning,
    },
    routes::{Coverage, FORWARDED_NEEDS},
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    Clean,
    AtRisk(Vec<Risk>),
    Unproved(Vec<Gap>),
}

pub fn judge(evidence: &Evidence<'_>) -> Verdict {
    let mut found = Findings::default();
    what_was_missed(evidence, &mut found);
    for (id, membership) in &evidence.record.balancers {
        route_to_instance(id, membership, evidence, &mut found);
    }
    for pod in evidence.record.pods.values() {
        if !pod.is_idle && evidence.stops(pod) {
            routes_to_pod(pod, evidence, &mut found);
        }
    }
    if !found.risks.is_empty() {
        Verdict::AtRisk(found.risks.into_iter().collect())
    } else if !found.gaps.is_empty() {
        Verdict::Unproved(found.gaps.into_iter().collect())
    } else {
        Verdict::Clean
    }
}

#[derive(Debug, Default)]
struct Findings {
    risks: BTreeSet<Risk>,
    gaps: BTreeSet<Gap>,
}

impl Findings {
    fn risk(&mut self, risk: Risk) {
        self.risks.insert(risk);
    }

    fn gap(&mut self, gap: Gap) {
        self.gaps.insert(gap);
    }

    fn unless_in_time(
        &mut self,
        order: Order,
        too_late: impl FnOnce() -> Risk,
        unknown: impl FnOnce() -> Gap,
    ) {
        match order {
            Order::InTime => {}
            Order::TooLate => self.risk(too_late()),
            Order::Unknown => self.gap(unknown()),
        }
    }
}

/// Whether there could be routes that the record knows nothing of.
fn what_was_missed(evidence: &Evidence<'_>, found: &mut Findings) {
    let (record, seen) = (evidence.record, &evidence.record.seen);
    match &seen.listing {
        None => found.gap(Gap::ClusterUnread),
        Some(Listing::UnnamedCluster(name)) => found.gap(Gap::UnnamedCluster(name.clone())),
        Some(Listing::NoNode | Listing::ByEarlierHold(_)) => {}
        Some(Listing::Pods { before, .. }) => match before {
            Before::Nobody => {}
            Before::OurLostWork => found.gap(Gap::PodsUnlisted),
            Before::AnotherTool => found.gap(Gap::EvictedBeforeListing),
            Before::HeldTool => found.gap(Gap::SeenLate),
            Before::Newcomer(service) => found.gap(Gap::Newcomer(service.clone())),
        },
    }
    match &seen.siblings {
        None | Some(Siblings::Old) => {}
        Some(Siblings::Unchecked) => found.gap(Gap::CoverUnseen("each load balancer".into())),
        Some(Siblings::TooNew(door)) => found.gap(Gap::CoverUnseen(door.clone())),
    }
    if seen.left_at.is_none() {
        found.gap(Gap::SearchUnfinished);
    }
    if let Some(id) = &seen.left_unseen {
        // Any pod that it has may have been tied to that NLB.
        let stopping = record.pods.values().filter(|pod| !pod.is_idle && pod.has_stopped());
        let mut ends = stopping.map(|pod| evidence.pod_stop(pod)).chain([evidence.instance_end()]);
        if ends.any(|end| evidence.quiet_for_unseen().before(end) != Order::InTime) {
            found.gap(Gap::LeftUnseen(id.clone()));
        }
    }
    found.gaps.extend(seen.unreadable.iter().cloned().map(Gap::Unreadable));
    found.gaps.extend(seen.latecomers.iter().map(|pod| Gap::Latecomer { pod: pod.clone() }));

    // What was found before this beginning stands.
    for warning in &record.noted {
        match warning {
            Warning::Risk(risk) => found.risk(risk.clone()),
            Warning::Gap(gap) => found.gap(gap.clone()),
            Warning::More { at_risk: true } => found.gap(Gap::EarlierWarning),
            _ => {}
        }
    }
}

fn route_to_instance(
    id: &BalancerId,
    membership: &Membership,
    evidence: &Evidence<'_>,
    found: &mut Findings,
) {
    let has_closed = membership.stage != Stage::Registered;
    if has_closed || evidence.fate == Fate::InstanceEnds {
        let order = evidence.quiet_for_instance(membership).before(evidence.instance_end());
        found.unless_in_time(order, || Risk::EndedEarly(id.clone()), || Gap::LifeUnseen);
    }
    if membership.role == Role::Idle || membership.stage == Stage::Deleted {
        return;
    }
    if has_closed && id.api() == Api::Classic {
        match membership.delay {
            Some(0) => found.risk(Risk::NoDraining(id.clone())),
            Some(_) => {}
            None => found.gap(Gap::Unreadable(format!("the attributes of {id}"))),
        }
    }
    if has_closed || membership.cover.after.is_some() {
        balancer_was_covered(id, membership.cover, evidence, found);
    }
}

fn routes_to_pod(pod: &PodEntry, evidence: &Evidence<'_>, found: &mut Findings) {
    let name = || pod.name.clone();
    let stop = evidence.pod_stop(pod);
    let searched = Between { after: None, by: pod.searched_at };
    if pod.tied_to.is_none() || pod.stopped_early || searched.before(stop) != Order::InTime {
        found.gap(Gap::Unwatched { pod: name() });
    }
    let is_late = |(_, membership): &(&BalancerId, &Membership)| {
        membership.role != Role::Idle && evidence.quiet_for_pod(membership).before(stop) != Order::InTime
    };
    let unlisted = if pod.has_more_ties { evidence.record.balancers.iter().find(is_late) } else { None };
    for id in pod.tied_to.iter().flatten().chain(unlisted.map(|(id, _)| id)) {
        route_to_tied_pod(id, pod, evidence, found);
    }
    if pod.has_stopped() {
        for target in pod.live_targets() {
            route_to_ip_target(target, pod, evidence, found);
        }
        for service in &pod.services {
            route_through_service(service, pod, evidence, found);
        }
        return;
    }

    let open_targets = pod.targets.iter().filter(|target| !target.is_out);
    if pod.stays {
        let routes = open_targets.map(|target| target.balancer.to_string());
        for route in routes.chain(pod.services.iter().map(|service| format!("the Service {}", service.name)))
        {
            found.risk(Risk::EndsWithInstance { pod: name(), route });
        }
    } else if open_targets.count() + pod.services.len() > 0 {
        found.gap(Gap::NotSeenOut { pod: name() });
    }
}

fn route_to_tied_pod(id: &BalancerId, pod: &PodEntry, evidence: &Evidence<'_>, found: &mut Findings) {
    let (name, balancer) = (pod.name.clone(), id.clone());
    let quiet = evidence.record.balancers.get(id).map(|membership| evidence.quiet_for_pod(membership));
    let too_late = || {
        if !pod.has_stopped() && evidence.record.is_hold_only() {
            return Risk::LetGoEarly { pod: name.clone(), balancer: balancer.clone() };
        }
        let first = pod.goes_first_for.as_deref() == Some(id.name());
        Risk::StoppedEarly { pod: name.clone(), balancer: Some(id.to_string()), first }
    };
    let order = quiet.unwrap_or_default().before(evidence.pod_stop(pod));
    found.unless_in_time(order, too_late, || Gap::StopUnseen {
        pod: name.clone(),
        balancer: balancer.clone(),
    });
}

fn route_to_ip_target(target: &PodTarget, pod: &PodEntry, evidence: &Evidence<'_>, found: &mut Findings) {
    let (name, balancer, needs) = (|| pod.name.clone(), || target.balancer.clone(), target.needs_seconds);
    balancer_was_covered(&target.balancer, target.cover, evidence, found);
    match target.coverage() {
        Coverage::TooShort { has } => {
            return found.risk(Risk::ShortDelay {
                pod: name(),
                balancer: balancer(),
                has: whole(has),
                needs,
            });
        }
        Coverage::Unknown => found.gap(Gap::UnknownPreStop { pod: name(), needs }),
        Coverage::Enough => {}
    }
    if needs == 0 {
        return;
    }
    let (stop, end) = (evidence.pod_stop(pod), evidence.pod_end(pod));
    let short_life = || Risk::ShortLife { pod: name(), balancer: balancer(), needs };
    found
        .unless_in_time((stop + target.needs()).before(end), short_life, || Gap::DelayUnseen { pod: name() });

    let unseen = || Gap::DrainingUnseen { pod: name(), balancer: balancer() };
    let quiet = Between { after: target.in_at, by: target.out_at } + target.tail();
    let serves_until = stop + target.delay();
    if quiet.before(serves_until) == Order::TooLate {
        found.risk(Risk::DrainedLate { pod: name(), balancer: balancer() });
    } else if quiet.before(serves_until.or_sooner(end)) != Order::InTime
        || target.still_out_at < pod.look_due()
    {
        found.gap(unseen());
    }
}

fn route_through_service(
    service: &PodService,
    pod: &PodEntry,
    evidence: &Evidence<'_>,
    found: &mut Findings,
) {
    let (name, through, needs) = (|| pod.name.clone(), || service.name.clone(), whole(FORWARDED_NEEDS));
    let Cover { before, after, is_prompt, .. } = service.cover;
    let order = others_served(before.map(|look| look.all), after.map(|look| look.all), is_prompt);
    found.unless_in_time(
        order,
        || Risk::LastPod(through()),
        || Gap::CoverUnseen(format!("the Service {}", service.name)),
    );
    match service.coverage() {
        Coverage::TooShort { has } => {
            return found.risk(Risk::ForwardedShortDelay {
                pod: name(),
                service: through(),
                has: whole(has),
                needs,
            });
        }
        Coverage::Unknown => found.gap(Gap::UnknownPreStop { pod: name(), needs }),
        Coverage::Enough => {}
    }
    let order = (evidence.pod_stop(pod) + FORWARDED_NEEDS).before(evidence.pod_end(pod));
    let short_life = || Risk::ForwardedShortLife { pod: name(), service: through(), needs };
    found.unless_in_time(order, short_life, || Gap::DelayUnseen { pod: name() });
}

/// Whether the load balancer, and the instance's zone of it, had something else serving as a route closed.
fn balancer_was_covered(id: &BalancerId, cover: Cover, evidence: &Evidence<'_>, found: &mut Findings) {
    let (seen, unseen) = (&evidence.record.seen, || Gap::CoverUnseen(id.to_string()));
    let Cover { before, after, is_prompt, .. } = cover;
    let in_all = others_served(before.map(|look| look.all), after.map(|look| look.all), is_prompt);
    found.unless_in_time(in_all, || Risk::LastTarget(id.clone()), unseen);

    let in_zone = others_served_the_zone(cover);
    match (seen.crosses_zones.get(id), &seen.zone) {
        _ if in_zone == Order::InTime || in_all == Order::TooLate => {}
        (Some(true), _) => {}
        (Some(false), Some(zone)) => {
            found.unless_in_time(
                in_zone,
                || Risk::LastInZone { balancer: id.clone(), zone: zone.clone() },
                unseen,
            );
        }
        _ => found.gap(unseen()),
    }
}

/// From the looks on either side of a closing.
fn others_served(before: Option<Others>, after: Option<Others>, is_prompt: bool) -> Order {
    match (before, after) {
        (_, Some(Others::Nothing)) => Order::TooLate,
        (Some(Others::Staying), Some(_)) => Order::InTime,
        // Whatever serves now came too close to the closing to say which was first.
        (Some(Others::Nothing), _) => Order::Unknown,
        (_, Some(Others::Staying | Others::Leaving)) if is_prompt => Order::InTime,
        _ => Order::Unknown,
    }
}

fn others_served_the_zone(cover: Cover) -> Order {
    if cover.emptied_zone {
        return Order::TooLate;
    }
    others_served(cover.before.map(|look| look.zone), cover.after.map(|look| look.zone), cover.is_prompt)
}

/// Whether the verdict on that cover turns on the load balancer's crossing zones.
pub fn doubts_the_zone(cover: Cover) -> bool {
    if cover.after.is_some() || cover.emptied_zone {
        return others_served_the_zone(cover) != Order::InTime;
    }
    cover.before.is_some_and(|look| look.zone != Others::Staying)
}

fn whole(time: SignedDuration) -> u32 {
    time.as_secs().try_into().unwrap_or(u32::MAX)
}
