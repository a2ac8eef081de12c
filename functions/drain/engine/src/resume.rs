//! What survives a new beginning. A field that is added to the record does not compile until it is placed here.

use offramp_model::{
    drain::{
        BalancerId, Before, Listing, Membership, PodProgress, Reason, Record, Sightings, Stage, Step, Warning,
    },
    surge::Surged,
    verdict::Risk,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Beginning {
    /// A hook, a spot warning or another hold takes up a hold's record. History stays, and evidence does not:
    /// the node may have served again since.
    AfterHold,
    /// Another departure follows a drain by hand that nobody has undone.
    AfterDrainByHand,
    /// Another writer stored the record first, as `offramp extend` does. What we did is added to its copy.
    Outvoted,
}

/// `new`, with what it may keep of `old`.
pub(crate) fn carry(old: Record, mut new: Record, beginning: Beginning) -> Record {
    let (has_left, had_a_risk) = (old.reached(Step::LeftBalancers), old.has_a_risk());
    let Record {
        id,
        notices,
        steps,
        node,
        balancers,
        blind_since,
        overridden,
        mut warnings,
        mut noted,
        reason,
        pods,
        pods_unlisted_until,
        explained,
        retired_addresses,
        counted,
        risk_counted,
        seen,
        surges,
        // Each beginning has its own.
        instance: _,
        deadline: _,
        terms_pending: _,
        is_teardown: _,
        outcome: _,
        blockers: _,
        // Where the instance is not is only ever known from the search that is under way.
        absent_from: _,
        addresses: _,
    } = old;
    let unjudged = |(id, membership)| (id, Membership { last_healthy: false, removals: 0, ..membership });
    match beginning {
        Beginning::AfterDrainByHand => {
            // An NLB that it left may still be settling.
            new.balancers = balancers.into_iter().map(unjudged).collect();
            for membership in new.balancers.values_mut().filter(|membership| membership.stage == Stage::Gone)
            {
                membership.stage = Stage::Draining;
                membership.ours = false;
            }
            return new;
        }
        Beginning::AfterHold => {
            new.id = id;
            new.node = node;
            new.counted = counted || steps.contains_key(&Step::Completed);
            // The first and the latest: a node can be held again and again.
            new.notices.extend(notices.into_iter().skip(1).next_back());
            new.balancers = balancers.into_iter().map(unjudged).collect();
            new.risk_counted = risk_counted || (steps.contains_key(&Step::Completed) && had_a_risk);
            new.pods = pods;
            // One that failed is tried anew.
            new.surges.extend(surges.into_iter().filter(|(_, state)| *state == Surged::Replaced));
            if has_left {
                // Those that it let go in good order are no longer this departure's concern, unless the node has served again since.
                let is_open = |id: &BalancerId| {
                    new.balancers.get(id).is_some_and(|membership| membership.stage == Stage::Registered)
                };
                new.pods.retain(|_, pod| {
                    if let (false, Some(ids)) = (pod.has_stopped(), &mut pod.tied_to) {
                        ids.retain(is_open);
                    }
                    let is_tied = pod.tied_to.as_ref().is_some_and(|ids| !ids.is_empty());
                    let was_in_doubt =
                        if pod.has_stopped() { reason != Some(Reason::Finished) } else { is_tied };
                    pod.needs_a_stop_delay() || was_in_doubt
                });
            }
            // What the hold could not see is judged anew, from the same sightings and later ones.
            if !seen.is_empty() {
                let is_open = |warning: &Warning| {
                    matches!(warning, Warning::Gap(_) | Warning::Risk(Risk::LetGoEarly { .. }))
                };
                for warning in noted.extract_if(.., is_open) {
                    warnings.remove(&warning.to_string());
                }
            }
            new.seen = Sightings { listing: seen.listing.map(after_hold), ended_by: None, ..seen };
            if let Some(reason) = reason
                && !matches!(reason, Reason::Finished | Reason::TrafficAtRisk | Reason::Unproved)
            {
                new.warn(Warning::EarlierHold(reason));
            }
        }
        Beginning::Outvoted if !notices.iter().any(|notice| new.holds(notice)) => return new,
        Beginning::Outvoted => {
            let steps = steps.into_iter().filter(|(step, _)| *step != Step::Completed);
            new.steps = steps.chain(new.steps).collect();
            new.balancers = balancers.into_iter().chain(new.balancers).collect();
            new.pods.retain(|uid, pod| pod.progress != PodProgress::Running || !pods.contains_key(uid));
            new.pods = pods.into_iter().chain(new.pods).collect();
            new.explained.extend(explained);
            new.surges.extend(surges);
            if seen.viewed_at >= new.seen.viewed_at {
                new.seen = seen;
            }
        }
    }
    // Harm that was done, and waits that may still be running.
    new.overridden.extend(overridden);
    new.warnings.extend(warnings);
    new.noted.extend(noted);
    new.retired_addresses.extend(retired_addresses);
    new.blind_since = new.blind_since.max(blind_since);
    new.pods_unlisted_until = new.pods_unlisted_until.max(pods_unlisted_until);
    new
}

/// A whole list may be outdated by a new cordon or taint. One that missed something has missed it for good.
fn after_hold(listing: Listing) -> Listing {
    match listing {
        Listing::Pods { at, before: Before::Nobody, .. } => Listing::ByEarlierHold(at),
        other => other,
    }
}
