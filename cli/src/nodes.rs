//! From what an operator calls a node to its instance.

use offramp_cli_rules::names::NodeName;
use offramp_model::{ids::InstanceId, node::Node};
use offramp_shared::{Error, Offramp};
use tokio::sync::OnceCell;

/// In the order given, each instance once. An instance id is taken as it is, with no call.
pub(crate) async fn resolve(offramp: &Offramp, names: &[NodeName]) -> Result<Vec<InstanceId>, Error> {
    let (finder, mut instances) = (Finder { offramp, nodes: OnceCell::new() }, Vec::new());
    for name in names {
        let instance = finder.find(name).await?.ok_or_else(|| unknown(offramp, name))?;
        if !instances.contains(&instance) {
            instances.push(instance);
        }
    }
    Ok(instances)
}

struct Finder<'a> {
    offramp: &'a Offramp,
    nodes: OnceCell<Vec<Node>>,
}

impl Finder<'_> {
    /// The cluster knows whose a name is. EC2 knows whose an address is now: a dead Node may still show it.
    async fn find(&self, name: &NodeName) -> Result<Option<InstanceId>, Error> {
        match name {
            NodeName::Instance(id) => Ok(Some(id.clone())),
            NodeName::Address(address) => {
                match self.in_ec2(name, Node { addresses: vec![*address], ..Node::default() }).await? {
                    None => self.in_cluster(name).await,
                    found => Ok(found),
                }
            }
            _ => match self.in_cluster(name).await? {
                None => self.in_ec2(name, Node { name: name.to_string(), ..Node::default() }).await,
                found => Ok(found),
            },
        }
    }

    async fn in_cluster(&self, name: &NodeName) -> Result<Option<InstanceId>, Error> {
        let Some(cluster) = &self.offramp.cluster else { return Ok(None) };
        name.among(self.nodes.get_or_try_init(|| cluster.nodes(None)).await?).map_err(refused)
    }

    /// Private names and addresses repeat from one VPC to the next, so with no VPC there is no answer.
    async fn in_ec2(&self, name: &NodeName, like: Node) -> Result<Option<InstanceId>, Error> {
        let Ok(vpc) = self.offramp.settings.vpc() else { return Ok(None) };
        let found = self.offramp.ec2.instances_at(&like, vpc).await?;
        name.one_of(found.into_iter().filter(|it| it.vpc.is_some()).map(|it| it.id)).map_err(refused)
    }
}

fn refused(why: impl ToString) -> Error {
    Error::Refused(why.to_string())
}

fn unknown(offramp: &Offramp, name: &NodeName) -> Error {
    refused(match (&offramp.cluster, offramp.settings.vpc()) {
        (Some(cluster), _) => format!("the cluster {} has no Node {name}", cluster.name()),
        (None, Ok(vpc)) => format!("{vpc} has no instance {name}; for a Node's name, pass --cluster"),
        (None, Err(_)) => {
            format!("cannot look up {name}: pass --stack, --cluster or --vpc, or its instance id")
        }
    })
}

#[derive(Debug, Default)]
pub(crate) struct Selected {
    /// In the order of their Nodes' names.
    pub instances: Vec<InstanceId>,
    /// The Nodes that match, and are no EC2 instance.
    pub skipped: Vec<String>,
}

/// The Nodes that a label selector matches. None at all is an error, as a typing mistake is the likely cause.
pub(crate) async fn select(offramp: &Offramp, selector: &str) -> Result<Selected, Error> {
    let cluster =
        offramp.cluster.as_ref().ok_or_else(|| refused("a selector needs the cluster: pass --cluster"))?;
    let mut selected = Selected::default();
    let listed = cluster.nodes(Some(selector)).await.map_err(|error| match error.code() {
        Some(400) => refused(format!("--selector is {selector:?}: {error}")),
        _ => error.into(),
    });
    for node in listed? {
        match node.instance {
            Some(instance) if selected.instances.contains(&instance) => {}
            Some(instance) => selected.instances.push(instance),
            None => selected.skipped.push(node.name),
        }
    }
    if selected.instances.is_empty() {
        return Err(refused(format!("no EC2 Node of the cluster {} matches {selector}", cluster.name())));
    }
    Ok(selected)
}
