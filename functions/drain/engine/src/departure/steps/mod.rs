//! A departure's steps, in their order. Each can be repeated, by this invocation or the next.

pub(super) mod backstop;
pub(super) mod evict;
pub(super) mod guard;
pub(super) mod label;
pub(super) mod leave;
pub(super) mod retire;
pub(super) mod search;
mod sighting;
pub(super) mod targets;
pub(super) mod turn;
mod unsearched;
pub(super) mod volumes;

/// Or why the whole departure ends here.
pub(crate) type Advance = Result<Progress, offramp_model::drain::Reason>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    Done,
    Wait,
}
