//! Drain's values and board as the first release had them.

mod action;
mod board;
mod notice;
mod record;

pub use action::{Action, Arrival, Change, Decision, Finished, NodeView, Observation, Refusal, Report};
pub use board::Board;
pub use notice::{Cause, Notice, Trigger};
pub use record::{Previous, Record};

/// The rate limiter's state, indexed by [`crate::drain::Api`].
pub type Budgets = crate::drain::model::RateLimits;

/// Notices and records as the table holds them: gzipped JSON, beside a format number. This writes format 1, and
/// reads what it can carry of any later one.
pub mod stored {
    use super::{Notice, Record};
    use crate::drain::model::stored;
    pub use crate::drain::model::stored::Unreadable;

    pub const FORMAT: u32 = 1;

    pub fn encode_notice(notice: &Notice) -> Vec<u8> {
        stored::encode(notice)
    }

    /// A record that would not fit drops its lists of targets, which only `offramp restore` needs.
    pub fn encode_record(record: &Record) -> Vec<u8> {
        stored::encode_fitting(&record.clone().into(), |it| stored::encode(&Record::from(it.clone())))
    }

    pub fn decode_notice(format: u32, body: &[u8]) -> Result<Notice, Unreadable> {
        stored::decode_notice(format, body).map(Notice::from)
    }

    pub fn decode_record(format: u32, body: &[u8]) -> Result<Record, Unreadable> {
        stored::decode_record(format, body).map(Record::from)
    }
}
