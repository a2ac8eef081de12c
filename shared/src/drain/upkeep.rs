//! The minute's chores: our hook on the groups, and our marks on the Nodes.

use offramp_core::{
    marks::{self, Fate, Marks, Why},
    node::Node,
    reap::successor,
    scaling::Lifecycle,
    settings::Mode,
};
use tracing::info;

use super::nodes::counted;
use crate::{
    Error, Offramp,
    cluster::{Cluster, unless_gone},
    error::note,
    hooks,
};

pub(super) async fn run(offramp: &Offramp, failures: &mut Vec<String>) {
    let settings = &offramp.settings;
    if settings.install_hooks {
        hooks::install(offramp, failures).await;
    }
    let Some(cluster) = &offramp.cluster else { return };
    let listed = if settings.exclude_cordoned { cluster.nodes().await } else { cluster.marked_nodes().await };
    // An unreachable cluster has an alarm of its own.
    let Ok(Some(nodes)) = counted(offramp, unless_gone(listed)) else { return };

    let mut changes: Vec<_> =
        (marks::exclude_cordoned(&nodes, settings.exclude_cordoned, offramp.clock.now()).into_iter())
            .map(|(node, wanted)| (node, wanted, "following its cordon"))
            .collect();
    let outlived = note(failures, outlived(offramp, &nodes).await).unwrap_or_default();
    changes.extend(
        outlived.into_iter().map(|node| (node, node.unmarked(), "undoing our marks: it is in service")),
    );
    for (node, wanted, reason) in changes {
        info!(node = node.name, instance = node.instance.as_ref().map(|it| it.as_str()), mode = %settings.mode, "{reason}");
        if settings.mode == Mode::Act {
            note(failures, apply(cluster, node, &wanted).await);
        }
    }
}

/// A Node that has changed since it was judged is left for the next minute.
async fn apply(cluster: &Cluster, node: &Node, wanted: &Node) -> Result<(), Error> {
    let change = |now: &Node| if now == node { wanted.clone() } else { now.clone() };
    Ok(cluster.change_node(node, change).await?)
}

/// The Nodes were read first, so a mark seen there is older than the states that are read here.
async fn outlived<'a>(offramp: &Offramp, nodes: &'a [Node]) -> Result<Vec<&'a Node>, Error> {
    let of_departure = |node: &'a Node| Some((node, node.marks().filter(|it| it.why != Why::Cordoned)?));
    let mut marked: Vec<(&Node, Marks)> = nodes.iter().filter_map(of_departure).collect();
    if marked.is_empty() {
        return Ok(Vec::new());
    }
    let notices = offramp.table()?.notices().await?;
    marked
        .retain(|(_, marks)| !notices.iter().any(|notice| Some(&notice.instance) == marks.instance.as_ref()));
    let instances: Vec<_> = marked.iter().filter_map(|(_, marks)| marks.instance.clone()).collect();
    let members = offramp.scaling.members(&instances).await?;

    let mut outlived = Vec::new();
    for (node, marks) in marked {
        let Some(instance) = &marks.instance else { continue };
        let fate = match members.iter().find(|member| member.instance == *instance).map(|member| member.state)
        {
            Some(Lifecycle::InService) => Fate::InService,
            None | Some(Lifecycle::Released) => {
                let others = offramp.ec2.instances_at(node, offramp.settings.vpc()?).await?;
                successor(node, instance, &others).map_or(Fate::Other, |_| Fate::Replaced)
            }
            Some(_) => Fate::Other,
        };
        if marks::outlived(node, &marks, fate, offramp.clock.now()) {
            outlived.push(node);
        }
    }
    Ok(outlived)
}
