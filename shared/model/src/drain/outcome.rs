//! How a departure ended, and why.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Clean,
    /// We went on, or stopped, without all that `clean` promises. Someone should look.
    Forced,
    /// Something outside cut it short.
    Interrupted,
    /// It ended without us.
    Gone,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Finished,
    Deadline,
    Overridden,
    NodeRefused,
    WrongSetup,
    Unfinished,
    KeptLastTarget,
    SpotReclaim,
    CalledOff,
    Cancelled,
    HoldCapped,
    HoldLapsed,
    LastTarget,
    HalfExcluded,
    ActionEnded,
    TrafficAtRisk,
    Unproved,
}

impl Reason {
    pub fn outcome(self) -> Outcome {
        self.meaning().0
    }

    fn meaning(self) -> (Outcome, &'static str) {
        use Outcome::{Clean, Forced, Gone, Interrupted};
        match self {
            Self::Finished => (Clean, "every step finished"),
            Self::Deadline => (Forced, "the deadline came first"),
            Self::Overridden => (Forced, "a pod was deleted although its eviction was refused"),
            Self::NodeRefused => (Forced, "the Node could not be cordoned, labelled or tainted"),
            Self::WrongSetup => (Forced, "the stack's settings do not fit this instance"),
            Self::Unfinished => (Forced, "it did not finish in time"),
            Self::KeptLastTarget => (Forced, "it stopped, to keep a load balancer's last healthy target"),
            Self::SpotReclaim => (Interrupted, "a spot reclaim left too little time"),
            Self::CalledOff => (Interrupted, "it was called off"),
            Self::Cancelled => (Interrupted, "the command was stopped"),
            Self::HoldCapped => (Interrupted, "the gate's hold reached its cap"),
            Self::HoldLapsed => (Interrupted, "the gate's hold lapsed before drain could renew it"),
            Self::LastTarget => {
                (Interrupted, "the gate let go, so that a last healthy target can be replaced")
            }
            Self::HalfExcluded => (Interrupted, "the gate let go, as the Node could not safely be labelled"),
            Self::TrafficAtRisk => (Interrupted, "every step finished, but requests may have been lost"),
            Self::Unproved => {
                (Interrupted, "every step finished, but not all that `clean` promises could be seen")
            }
            Self::ActionEnded => (Gone, "the lifecycle action ended without us"),
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.meaning().1)
    }
}
