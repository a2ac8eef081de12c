//! Code that was written against the first release's types.

use offramp_core::drain::{Outcome, Previous, Report, Step, Trigger};
use offramp_shared::drain::{manual, preview};
use offramp_tests::sim::Kind;

use super::two_nodes;

#[tokio::test(start_paused = true)]
async fn plans_drains_and_restores_a_node_through_the_released_functions() {
    let (stack, node, other) = two_nodes();
    stack.world().add_balancer("web", Kind::Alb, 30).with(&[&node, &other]);
    let (offramp, instance) = (stack.offramp("operator"), node.parse().unwrap());

    let notice = manual::notice(&offramp, &instance).await.unwrap();
    let plans = preview::plans(&offramp, &[notice], drop).await.unwrap();
    assert_eq!(plans[0].balancers.len(), 1);

    let mut reports: Vec<Report> = Vec::new();
    let record = manual::drain(&offramp, &instance, |_, new| reports.extend(new)).await.unwrap();
    assert_eq!((record.trigger(), record.outcome), (Trigger::Manual, Some(Outcome::Clean)));
    assert!(record.reached(Step::LeftBalancers) && !reports.is_empty(), "{record:#?}");
    let history = offramp.table().unwrap().history(None).await.unwrap();
    assert!(matches!(&history[..], [(_, Previous::Record { record: stored, .. })] if **stored == record));

    assert_eq!(manual::restore(&offramp, &instance).await.unwrap().balancers, ["web"]);
}
