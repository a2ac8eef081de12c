//! Free /28 prefixes. Prefix delegation needs a whole aligned block of 16 addresses, so a subnet can be
//! half empty and still have none. The work is linear in the subnet's size and its ENIs' addresses.

use std::collections::{BTreeSet, HashMap, HashSet};

use ipnet::{IpNet, Ipv4Net};
use offramp_model::{
    ec2::{Eni, Reservation, Subnet},
    ids::{EniId, SubnetId},
};
use serde::Serialize;

const BLOCK: usize = 16;
/// AWS keeps a subnet's first four addresses, and its last.
const RESERVED_AT_START: usize = 4;
const MOST_BLOCKING: usize = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Block {
    Free,
    /// By AWS, or by an explicit reservation.
    Reserved,
    /// Assigned whole, as a prefix.
    Prefix,
    /// Single addresses keep it from being a prefix.
    Fragmented,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Blocking {
    pub eni: EniId,
    pub description: String,
    /// The blocks that it has an address or a prefix in.
    pub blocks: usize,
    /// Those that would be free without it.
    pub alone: usize,
    pub leaked: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct SubnetReport {
    pub subnet_id: SubnetId,
    pub zone: String,
    pub cidr: Ipv4Net,
    pub free_addresses: u32,
    pub free_prefixes: u32,
    /// Lower than `free_prefixes` when addresses are hidden from us: each may spoil a block.
    pub free_prefixes_at_least: u32,
    /// Addresses that EC2 counts as used, but that no ENI or reservation we can see explains.
    pub hidden_addresses: u32,
    pub blocking_enis: Vec<Blocking>,
    #[serde(skip)]
    pub blocks: Vec<Block>,
}

/// The positions of a network's addresses within this subnet.
fn span(subnet: &Subnet, network: Ipv4Net) -> std::ops::Range<usize> {
    let start = u32::from(subnet.cidr.network());
    let from = u32::from(network.network()).max(start);
    let to = u32::from(network.broadcast()).min(u32::from(subnet.cidr.broadcast()));
    if from > to { 0..0 } else { (from - start) as usize..(to - start) as usize + 1 }
}

/// `enis` are those in this subnet.
pub(super) fn report(subnet: &Subnet, enis: &[&Eni], leaked: &HashSet<EniId>) -> SubnetReport {
    let size = span(subnet, subnet.cidr).len();
    let mut used = vec![false; size];
    let mut blocks = vec![Block::Free; size.div_ceil(BLOCK)];
    let mut holders: Vec<BTreeSet<usize>> = vec![BTreeSet::new(); blocks.len()];
    for (index, eni) in enis.iter().enumerate() {
        for network in eni.networks() {
            let IpNet::V4(network) = network else { continue };
            for position in span(subnet, network) {
                used[position] = true;
                holders[position / BLOCK].insert(index);
                blocks[position / BLOCK] =
                    if network.prefix_len() == 32 { Block::Fragmented } else { Block::Prefix };
            }
        }
    }
    for position in (0..RESERVED_AT_START.min(size)).chain([size - 1]) {
        used[position] = true;
        blocks[position / BLOCK] = Block::Reserved;
    }

    let counted_used = size.saturating_sub(subnet.available as usize);
    let mut hidden = counted_used.saturating_sub(used.iter().filter(|used| **used).count());
    for reservation in subnet.reservations.iter().flatten() {
        let (Reservation::Prefix(network) | Reservation::Explicit(network)) = *reservation;
        // EC2 is reported to count a reservation as used even while it is empty. If the count leaves
        // no room for that, it does not.
        let empty = span(subnet, network).filter(|position| !used[*position]).count();
        hidden = hidden.checked_sub(empty).unwrap_or(hidden);
        if matches!(reservation, Reservation::Explicit(_)) {
            span(subnet, network).for_each(|position| blocks[position / BLOCK] = Block::Reserved);
        }
    }

    let mut tally: HashMap<usize, (usize, usize)> = HashMap::new();
    for (block, holders) in blocks.iter().zip(&holders) {
        // A live ENI's prefix is doing what prefixes are for.
        let blocks =
            |eni: &Eni| *block == Block::Fragmented || (*block == Block::Prefix && leaked.contains(&eni.id));
        for &index in holders.iter().filter(|index| blocks(enis[**index])) {
            let (touched, alone) = tally.entry(index).or_default();
            *touched += 1;
            *alone += usize::from(holders.len() == 1);
        }
    }
    let mut blocking_enis: Vec<_> = (tally.into_iter())
        .map(|(index, (blocks, alone))| {
            let Eni { id, description, .. } = enis[index];
            Blocking {
                eni: id.clone(),
                description: description.clone(),
                blocks,
                alone,
                leaked: leaked.contains(id),
            }
        })
        .collect();
    blocking_enis
        .sort_by(|a, b| (b.alone, b.blocks, b.leaked, &a.eni).cmp(&(a.alone, a.blocks, a.leaked, &b.eni)));
    blocking_enis.truncate(MOST_BLOCKING);

    let free = blocks.iter().filter(|block| **block == Block::Free).count();
    SubnetReport {
        subnet_id: subnet.id.clone(),
        zone: subnet.zone.clone(),
        cidr: subnet.cidr,
        free_addresses: subnet.available,
        free_prefixes: free as u32,
        // One unread reservation could cover them all.
        free_prefixes_at_least: subnet
            .reservations
            .as_ref()
            .map_or(0, |_| free.saturating_sub(hidden) as u32),
        hidden_addresses: hidden as u32,
        blocking_enis,
        blocks,
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use offramp_model::ec2::EniStatus;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn at(position: u32, length: u8) -> Ipv4Net {
        Ipv4Net::new(Ipv4Addr::from(0x0a00_0000 + position), length).unwrap().trunc()
    }

    fn eni(index: usize, network: Ipv4Net) -> Eni {
        let single = network.prefix_len() == 32;
        Eni {
            id: format!("eni-{index:08x}").parse().unwrap(),
            subnet: None,
            account: String::new(),
            description: String::new(),
            interface_type: String::new(),
            status: EniStatus::InUse,
            managed: false,
            elastic_ip: false,
            attachment: None,
            primary_address: None,
            addresses: single.then(|| network.addr().into()).into_iter().collect(),
            prefixes: (!single).then(|| network.into()).into_iter().collect(),
            security_groups: vec![],
            tags: Default::default(),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(28), failure_persistence: None, ..Default::default() })]

        #[test]
        fn free_prefixes_agree_with_a_brute_force_count(
            length in 22_u8..=28,
            held in vec((0_u32..1024, prop_oneof![Just(32_u8), Just(28)]), 0..40),
            reserved in vec((0_u32..1024, 26_u8..=32, any::<bool>()), 0..4),
            hidden in vec(0_u32..1024, 0..4),
        ) {
            let cidr = at(0, length);
            let held: Vec<_> = held.into_iter().map(|(position, length)| at(position, length)).collect();
            let reserved: Vec<_> = reserved.into_iter().map(|(p, l, explicit)| (at(p, l), explicit)).collect();
            let size = 1_u32 << (32 - length);
            let within = |network: &Ipv4Net, position| network.contains(&at(position, 32));
            let seen = |p: u32| p < 4 || p == size - 1 || held.iter().any(|it| within(it, p));
            let blocked = |p: u32| seen(p) || reserved.iter().any(|(it, explicit)| *explicit && within(it, p));
            let free = |taken: &dyn Fn(u32) -> bool| (0..size / 16).filter(|b| !(b * 16..b * 16 + 16).any(taken)).count() as u32;
            // Hidden addresses are drawn only without reservations, which EC2's count may or may not include.
            let unseen = |p: u32| reserved.is_empty() && hidden.contains(&p);

            let reservations = reserved.iter().map(|&(it, explicit)| if explicit { Reservation::Explicit(it) } else { Reservation::Prefix(it) });
            let subnet = Subnet {
                id: "subnet-00000001".parse().unwrap(),
                zone: String::new(),
                cidr,
                available: (0..size).filter(|p| !seen(*p) && !unseen(*p)).count() as u32,
                reservations: Some(reservations.collect()),
            };
            let enis: Vec<_> = held.iter().enumerate().map(|(index, it)| eni(index, *it)).collect();
            let report = report(&subnet, &enis.iter().collect::<Vec<_>>(), &HashSet::new());
            prop_assert_eq!(report.free_prefixes, free(&blocked));
            let truth = free(&|p| blocked(p) || unseen(p));
            prop_assert!((report.free_prefixes_at_least..=report.free_prefixes).contains(&truth));
        }
    }
}
