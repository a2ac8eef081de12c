//! Many pods, and the API server that they all go through.

use offramp_tests::load::{Cluster, Load, Measured};

async fn twenty_nodes_with(pods: usize) -> Measured {
    let measured =
        Load { cluster: Cluster::Nodes, pods, ..Load::new(20, 3, 0.0) }.set_up().with_offramp().await;
    assert_eq!((measured.clean, measured.lost), (20, 0), "{measured:?}");
    measured
}

#[tokio::test(start_paused = true)]
async fn calls_to_the_api_server_are_paced_and_grow_no_faster_than_the_pods() {
    let (few, many) = (twenty_nodes_with(10).await, twenty_nodes_with(40).await);
    assert!(many.api_calls <= 4 * few.api_calls, "{few:?} {many:?}");
    assert!(many.busiest_api_second <= 200 && many.seconds < 400.0, "{many:?}");
}
