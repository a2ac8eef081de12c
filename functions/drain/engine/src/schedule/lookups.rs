//! When to read the table's hints, Auto Scaling, EC2 and Kubernetes. One answer serves every departure.

use crate::{action::Action, departure::Context, inventory::Query, wait::Need};

/// Each lookup is made if anybody's need for it is unmet, and then asks about all that anybody needs.
pub(super) fn due<'a>(needs: impl Iterator<Item = &'a Need>, cx: &Context<'_>) -> Vec<Action> {
    let mut lookups: Vec<(Query, bool)> = Vec::new();
    for need in needs {
        let Need::Lookup(query, oldest) = need else { continue };
        if query.is_for_the_cluster() && !cx.inventory.nodes.has_cluster() {
            continue;
        }
        let call = cx.inventory.call(query);
        let is_due = call.is_none_or(|call| call.is_free(cx.now) && !call.succeeded_since(*oldest));
        match lookups.iter_mut().find(|(other, _)| other.goes_with(query)) {
            Some((shared, is_any_due)) => {
                shared.widen(query);
                *is_any_due |= is_due;
            }
            None => lookups.push((query.clone(), is_due)),
        }
    }
    lookups.into_iter().filter(|(_, is_due)| *is_due).map(|(query, _)| Action::Look(query)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cases::{at, instance},
        departure::fixture::Scene,
        inventory::Reply,
    };

    #[test]
    fn one_listing_serves_all_who_want_it_and_is_made_again_only_for_one_that_needs_it_fresher() {
        let mut scene = Scene::new(&[]);
        let mut calls = |oldest: [u32; 2], reply: Option<Reply>, second| {
            if let Some(reply) = reply {
                scene.reply(reply, second);
            }
            let needs = oldest.map(|oldest| Need::Lookup(Query::Budgets, at(oldest)));
            let calls = due(needs.iter(), &scene.at(second));
            calls.iter().for_each(|call| scene.inventory.start(call));
            calls.len()
        };
        assert_eq!(calls([0, 0], None, 1), 0);
        assert_eq!([calls([0, 2], None, 2), calls([0, 2], None, 3)], [1, 0]);
        let failed = Some(Reply::Budgets(Err("denied".into())));
        assert_eq!([calls([1, 2], failed, 4), calls([1, 2], None, 5)], [0, 1]);
        assert_eq!(calls([1, 2], Some(Reply::Budgets(Ok(Vec::new()))), 6), 0);
    }

    #[test]
    fn one_call_asks_ec2_about_every_instance() {
        let needs = [1, 2].map(|number| Need::Lookup(Query::Instances([instance(number)].into()), at(0)));
        let calls = due(needs.iter(), &Scene::new(&[]).at(0));
        assert!(matches!(&calls[..], [Action::Look(Query::Instances(both))] if both.len() == 2), "{calls:?}");
    }
}
