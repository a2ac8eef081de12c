//! May the node begin to leave, or would that take more pods out of service than their budget allows?
//!
//! Kubernetes counts a tied pod as Ready after its node has left the load balancer, so it cannot answer this.

use offramp_model::drain::DisruptionBudget;

/// `tied`: the node's Ready tied pods under this budget. `taken`: those of the departures that have begun to leave,
/// or came first.
pub(crate) fn has_room(budget: &DisruptionBudget, tied: u32, taken: u32) -> bool {
    let room = budget.room.max(budget.allows_disruption.into());
    let needed = if tied > budget.most_room.max(room) { 1 } else { tied };
    tied == 0 || room >= taken.saturating_add(needed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn needs_room_for_all_its_tied_pods_or_for_one_if_there_never_could_be() {
        for (room, most_room, tied, taken, expected) in [
            (1, 1, 1, 0, true),
            (1, 1, 1, 1, false),
            (0, 1, 1, 0, false),
            (0, 0, 0, 3, true),
            (1, 2, 2, 0, false),
            (2, 2, 2, 0, true),
            (1, 2, 3, 0, true),
            (2, 2, 3, 2, false),
        ] {
            let budget = DisruptionBudget { room, most_room, ..DisruptionBudget::default() };
            assert_eq!(
                has_room(&budget, tied, taken),
                expected,
                "{tied} and {taken} in {room} of {most_room}"
            );
        }
    }
}
