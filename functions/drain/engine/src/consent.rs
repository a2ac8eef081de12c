//! The pods that a drain by hand destroys only when it is told to, as `kubectl drain` has it.
//!
//! Unlike `kubectl`, it also respects the annotations by which Karpenter and Cluster Autoscaler leave a pod alone.

use offramp_model::node::{Pod, PodState};

/// More names than this say nothing new.
const MOST_NAMED: usize = 10;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Consent {
    /// `--force`.
    pub force: bool,
    /// `--delete-emptydir-data`.
    pub delete_emptydir_data: bool,
}

impl Consent {
    pub const TO_ALL: Self = Self { force: true, delete_emptydir_data: true };

    /// Why these pods may not all be evicted, with the flags that would allow it.
    pub fn refusal(self, pods: &[Pod]) -> Option<String> {
        let mut causes = Vec::new();
        if !self.force {
            causes.extend(cause(pods, |pod| pod.uncontrolled, "nothing would start again", "--force"));
            causes.extend(cause(pods, |pod| pod.do_not_disrupt, "are marked not to be disrupted", "--force"));
        }
        if !self.delete_emptydir_data {
            let flag = "--delete-emptydir-data";
            causes.extend(cause(pods, |pod| pod.local_data, "would lose their emptyDir data", flag));
        }
        (!causes.is_empty()).then(|| causes.join("; "))
    }
}

fn cause(pods: &[Pod], applies: fn(&Pod) -> bool, harm: &str, flag: &str) -> Option<String> {
    let at_stake =
        pods.iter().filter(|pod| pod.is_evictable() && pod.state == PodState::Live && applies(pod));
    let mut names = Vec::from_iter(at_stake.map(|pod| pod.id.to_string()));
    if names.len() > MOST_NAMED {
        let more = names.split_off(MOST_NAMED).len();
        names.push(format!("and {more} more"));
    }
    (!names.is_empty()).then(|| format!("pods that {harm} need {flag}: {}", names.join(", ")))
}

#[cfg(test)]
mod tests {
    use offramp_model::node::PodKind;

    use super::*;

    #[test]
    fn each_flag_allows_its_own_harm_and_no_other() {
        let bare = Pod { uncontrolled: true, ..Pod::default() };
        let marked = Pod { do_not_disrupt: true, ..Pod::default() };
        let cache = Pod { local_data: true, ..Pod::default() };
        let forced = Consent { force: true, ..Consent::default() };
        let deletes = Consent { delete_emptydir_data: true, ..Consent::default() };
        for (pod, allows, refuses) in
            [(bare, forced, deletes), (marked, forced, deletes), (cache, deletes, forced)]
        {
            let pods = [pod];
            assert_eq!(allows.refusal(&pods), None);
            assert!(refuses.refusal(&pods).is_some() && Consent::default().refusal(&pods).is_some());
        }
    }

    #[test]
    fn a_pod_that_the_drain_would_not_end_needs_no_flag() {
        let pod = Pod { uncontrolled: true, local_data: true, ..Pod::default() };
        let pods = [
            Pod { kind: PodKind::DaemonSet, ..pod.clone() },
            Pod { kind: PodKind::Mirror, ..pod.clone() },
            Pod { state: PodState::Finished, ..pod.clone() },
            Pod { state: PodState::Terminating, ..pod },
        ];
        assert_eq!(Consent::default().refusal(&pods), None);
    }

    #[test]
    fn many_pods_are_counted() {
        let pods = vec![Pod { uncontrolled: true, ..Pod::default() }; 25];
        assert!(Consent::default().refusal(&pods).unwrap().ends_with("and 15 more"));
    }
}
