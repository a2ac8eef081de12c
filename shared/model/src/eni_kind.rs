//! The kinds of ENI that a CNI leaves behind, which the settings name and the sweep tells apart.

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Kind {
    Cni,
    Trunk,
    Branch,
    Primary,
    Cilium,
}
