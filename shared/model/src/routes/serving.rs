//! Which of a load balancer's targets get its requests.

use crate::{
    drain::{Api, Balancer, Health, Sighting},
    node::Pod,
};

/// What one read of a load balancer shows of where it sends new requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Serving {
    /// To the healthy targets that no zonal shift has moved traffic away from. There is at least one.
    Healthy,
    /// It is a target group with no healthy target, so it sends to the unhealthy ones.
    FailsOpen,
    Nothing,
}

impl Serving {
    /// `targets` are all of the load balancer's.
    pub fn of(balancer: &Balancer, targets: &[Sighting]) -> Self {
        let has_healthy = targets.iter().any(|target| target.health == Health::Healthy);
        if !balancer.attached {
            Self::Nothing
        } else if targets.iter().any(gets_requests_as_healthy) {
            Self::Healthy
        } else if balancer.id.api() == Api::V2
            && !has_healthy
            && targets.iter().any(gets_requests_as_unhealthy)
        {
            Self::FailsOpen
        } else {
            Self::Nothing
        }
    }

    /// Whether the target answers new requests. `pods` are those that it leads to, if we know.
    pub fn serves(self, target: &Sighting, pods: Option<&[&Pod]>) -> bool {
        match self {
            Self::Healthy => gets_requests_as_healthy(target),
            Self::FailsOpen => {
                gets_requests_as_unhealthy(target) && pods.is_none_or(|pods| pods.iter().any(|pod| pod.ready))
            }
            Self::Nothing => false,
        }
    }

    /// Whether requests already go elsewhere, so that the target needs only the lag and not the whole delay.
    pub fn passes_over(self, target: &Sighting) -> bool {
        self == Self::Healthy && target.health == Health::Registered
    }
}

fn gets_requests_as_healthy(target: &Sighting) -> bool {
    target.health == Health::Healthy && !target.shifted
}

fn gets_requests_as_unhealthy(target: &Sighting) -> bool {
    target.health == Health::Registered && !target.starting && !target.shifted
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::drain::{Target, TargetType};

    fn balancer(id: &str, attached: bool) -> Balancer {
        let (id, targets) = (id.to_owned().into(), TargetType::Instance);
        Balancer { id, targets, settles: false, ports: Vec::new(), attached, in_other_vpc: false }
    }

    /// `h`ealthy, `u`nhealthy, `i`nitial or `d`raining; in capitals, under a zonal shift.
    fn target(letter: char) -> Sighting {
        let health = match letter.to_ascii_lowercase() {
            'h' => Health::Healthy,
            'd' => Health::Draining,
            _ => Health::Registered,
        };
        let (starting, shifted) = (letter == 'i', letter.is_ascii_uppercase());
        Sighting { instance: None, target: Target::default(), health, starting, shifted }
    }

    #[test]
    fn healthy_targets_serve_or_else_a_target_group_fails_open() {
        for (id, attached, letters, serves, passed_over) in [
            ("arn:web", true, "hHuid", "h", "ui"),
            ("arn:web", true, "uUid", "u", ""),
            ("arn:web", true, "Hu", "", ""),
            ("arn:web", true, "id", "", ""),
            ("arn:web", false, "hu", "", ""),
            ("classic", true, "hu", "h", "u"),
            ("classic", true, "uu", "", ""),
        ] {
            let serving = Serving::of(&balancer(id, attached), &Vec::from_iter(letters.chars().map(target)));
            let found = String::from_iter(letters.chars().filter(|c| serving.serves(&target(*c), None)));
            assert_eq!(found, serves, "{id} {letters}");
            let found = String::from_iter(letters.chars().filter(|c| serving.passes_over(&target(*c))));
            assert_eq!(found, passed_over, "{id} {letters}");
        }
    }

    #[test]
    fn a_target_that_fails_open_serves_only_if_a_ready_pod_may_be_behind_it() {
        let (ready, unready) = (Pod { ready: true, ..Pod::default() }, Pod::default());
        let serves = |pods: &[&Pod]| Serving::FailsOpen.serves(&target('u'), Some(pods));
        assert_eq!([serves(&[&unready, &ready]), serves(&[&unready]), serves(&[])], [true, false, false]);
    }
}
