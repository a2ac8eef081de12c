//! The addresses that `ip` groups are searched for.

use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;
use offramp_model::drain::Addresses;

use super::Journal;
use crate::{
    recurring::Recurring,
    rules::addresses::{self, Host, Witness},
};

#[derive(Debug, Default)]
pub(crate) struct InstanceAddresses {
    /// EC2's answer, and when we asked.
    addresses: Addresses,
    read_at: Option<Timestamp>,
}

impl InstanceAddresses {
    pub(super) fn read_at(&self) -> Option<Timestamp> {
        self.read_at
    }

    pub(crate) fn on_read(&mut self, addresses: Addresses, began: Timestamp) {
        self.addresses = addresses;
        self.read_at = Some(began);
    }

    /// Brings the record's addresses up to date, and says whether any is new. The pods' do not wait for EC2's answer:
    /// until then the `ip` groups must count as unread, and a pod that goes must leave its address behind.
    pub(super) fn claim(
        &self,
        host: Host<'_>,
        traffic_moved: bool,
        journal: &mut Journal,
        now: Timestamp,
    ) -> bool {
        let before = journal.record().addresses.clone();
        let mut claims = addresses::claims(&self.addresses, host);
        if self.read_at.is_none() {
            claims.extend(&before);
        }
        for address in addresses::lost(&before, &claims, host, traffic_moved) {
            if !journal.record().retired_addresses.contains_key(&address) {
                journal.retire_address(address, now);
            }
        }
        claims.extend(journal.record().retired_addresses.keys().map(|address| IpNet::from(*address)));
        let has_new = !claims.is_subset(&before);
        if claims != before {
            journal.claim_addresses(claims);
        }
        has_new
    }

    pub(super) fn witness(&self, address: IpAddr, host: Host<'_>) -> Option<Witness> {
        self.read_at?;
        addresses::witness(address, &self.addresses, host)
    }

    /// Whether the instance is known to have had the address at `read` or later.
    pub(crate) fn had(
        &self,
        address: IpAddr,
        read: Timestamp,
        host: Host<'_>,
        inspection: &Recurring,
    ) -> bool {
        match self.witness(address, host) {
            Some(Witness::Ec2) => self.read_at() >= Some(read),
            Some(Witness::Cluster) => inspection.succeeded_since(read),
            None => false,
        }
    }
}
