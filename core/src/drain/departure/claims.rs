//! The addresses that `ip` groups are searched for.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use jiff::Timestamp;

use super::{Context, Journal, Search};
use crate::drain::{
    model::{Addresses, Recurring},
    rules::addresses::{self, Host, Witness},
};

#[derive(Debug, Default)]
pub(crate) struct Claims {
    /// EC2's answer, and when we asked.
    read: Option<(Addresses, Timestamp)>,
}

impl Claims {
    pub fn read_at(&self) -> Option<Timestamp> {
        self.read.as_ref().map(|(_, at)| *at)
    }

    pub fn take(&mut self, addresses: Addresses, began: Timestamp) {
        self.read = Some((addresses, began));
    }

    /// Adds the addresses of the pods that stay, and says whether any is new. This does not wait for EC2's answer:
    /// until then the `ip` groups must count as unread, and a pod that goes must leave its address behind.
    pub fn add_pods(
        staying: &BTreeSet<IpAddr>,
        search: &mut Search,
        journal: &mut Journal,
        cx: &Context<'_>,
    ) -> bool {
        let claims = BTreeSet::from_iter(staying.iter().copied().map(IpNet::from));
        let has_new = !claims.is_subset(&journal.record().addresses);
        if has_new {
            search.search_addresses_again(journal, &cx.inventory.balancers, cx.now);
            journal.edit().addresses.extend(claims);
        }
        has_new
    }

    /// Brings the record's addresses up to date. `host` is `None` for an instance outside the VPC, whose
    /// addresses may be another's inside it.
    pub fn update(
        &self,
        host: Option<Host<'_>>,
        traffic_moved: bool,
        search: &mut Search,
        journal: &mut Journal,
        cx: &Context<'_>,
    ) {
        let Some((addresses, _)) = &self.read else { return };
        let mut claims = host.map(|host| addresses::claims(addresses, host)).unwrap_or_default();
        let lost =
            host.map(|host| addresses::lost(&journal.record().addresses, &claims, host, traffic_moved));
        for address in lost.into_iter().flatten() {
            if !journal.record().retired_addresses.contains_key(&address) {
                journal.edit().retired_addresses.insert(address, cx.now);
            }
        }
        claims.extend(journal.record().retired_addresses.keys().map(|address| IpNet::from(*address)));
        if !search.knows_addresses() {
            search.outdate_addresses(cx.now);
        }
        if !claims.is_subset(&journal.record().addresses) {
            search.search_addresses_again(journal, &cx.inventory.balancers, cx.now);
        }
        if claims != journal.record().addresses {
            journal.edit().addresses = claims;
        }
    }

    pub fn witness(&self, address: IpAddr, host: Host<'_>) -> Option<Witness> {
        addresses::witness(address, &self.read.as_ref()?.0, host)
    }

    /// Whether the instance is known to have had the address at `read` or later.
    pub fn had(&self, address: IpAddr, read: Timestamp, host: Host<'_>, inspection: &Recurring) -> bool {
        match self.witness(address, host) {
            Some(Witness::Ec2) => self.read_at() >= Some(read),
            Some(Witness::Cluster) => inspection.since(read),
            None => false,
        }
    }
}
