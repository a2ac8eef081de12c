//! Notices, holds and records as the table holds them: gzipped JSON, beside a format number.
//!
//! Format 2 only adds to format 1, so one type reads both. Fields that came later are left out while they are empty.

use std::{
    collections::BTreeSet,
    io::{BufWriter, Read},
};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use jiff::Timestamp;
use serde::{Serialize, de::DeserializeOwned};

use super::{Cause, Hold, Notice, PodEntry, Record, Reserves, Stops};

pub const FORMAT: u32 = 2;

/// Leaves room for the keys under DynamoDB's 400 KB.
const LARGEST_BODY: usize = 380_000;
/// Far above any record of ours. It keeps a damaged one from filling memory.
const LARGEST_TEXT: u64 = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("it has format {0}, and this release reads formats 1 to {FORMAT}")]
    Format(u32),
    #[error("it is damaged: {0}")]
    Damaged(String),
}

/// The oldest format that can hold it. For a quarter of an hour after an upgrade, an invocation of the
/// release before may still be the one that works on every notice.
pub fn notice_format(notice: &Notice) -> u32 {
    match notice.cause {
        Cause::Hook(_) | Cause::Spot { group: Some(_), .. } | Cause::Manual { .. } => 1,
        Cause::Spot { group: None, .. } | Cause::Hold { .. } => 2,
    }
}

pub fn encode_notice(notice: &Notice) -> Vec<u8> {
    encode(notice)
}

pub fn encode_hold(hold: &Hold) -> Vec<u8> {
    encode(hold)
}

pub fn encode_hints(fingerprints: &BTreeSet<u64>) -> Vec<u8> {
    encode(fingerprints)
}

pub fn encode_stops(stops: &Stops) -> Vec<u8> {
    encode(stops)
}

pub fn encode_reserves(reserves: &Reserves) -> Vec<u8> {
    encode(reserves)
}

/// A record that would not fit drops its lists of targets, which only `offramp restore` needs.
pub fn encode_record(record: &Record) -> Vec<u8> {
    let body = encode(record);
    if body.len() <= LARGEST_BODY {
        return body;
    }
    let mut record = record.clone();
    record.balancers.values_mut().for_each(|membership| membership.targets = Box::default());
    record.warnings.insert("too many targets to record; `offramp restore` cannot register them again".into());
    encode(&record)
}

pub fn decode_notice(format: u32, body: &[u8]) -> Result<Notice, Unreadable> {
    let notice: Notice = decode(format, body)?;
    plausible(notice_times(&notice))?;
    Ok(notice)
}

pub fn decode_hold(format: u32, body: &[u8]) -> Result<Hold, Unreadable> {
    let hold: Hold = decode(format, body)?;
    plausible(hold.times())?;
    Ok(hold)
}

pub fn decode_hints(format: u32, body: &[u8]) -> Result<BTreeSet<u64>, Unreadable> {
    decode(format, body)
}

pub fn decode_stops(format: u32, body: &[u8]) -> Result<Stops, Unreadable> {
    decode(format, body)
}

pub fn decode_reserves(format: u32, body: &[u8]) -> Result<Reserves, Unreadable> {
    decode(format, body)
}

pub fn decode_record(format: u32, body: &[u8]) -> Result<Record, Unreadable> {
    let record: Record = decode(format, body)?;
    if record.notices.is_empty() {
        return Err(Unreadable::Damaged("it has no notice".into()));
    }
    plausible(record.notices.iter().flat_map(notice_times))?;
    plausible(record.steps.values().copied().chain([record.deadline]).chain(record.blind_since))?;
    plausible(record.balancers.values().flat_map(|membership| membership.times()))?;
    plausible(record.retired_addresses.values().copied())?;
    plausible(record.pods.values().flat_map(PodEntry::times))?;
    plausible(record.seen.times())?;
    Ok(record)
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut body = Vec::new();
    let writer = BufWriter::new(GzEncoder::new(&mut body, Compression::fast()));
    serde_json::to_writer(writer, value).expect("our own types serialise, and a Vec takes every write");
    body
}

pub(crate) fn decode<T: DeserializeOwned>(format: u32, body: &[u8]) -> Result<T, Unreadable> {
    if !(1..=FORMAT).contains(&format) {
        return Err(Unreadable::Format(format));
    }
    let mut text = Vec::new();
    let unzipped = GzDecoder::new(body).take(LARGEST_TEXT).read_to_end(&mut text);
    unzipped.map_err(|error| Unreadable::Damaged(error.to_string()))?;
    serde_json::from_slice(&text).map_err(|error| Unreadable::Damaged(error.to_string()))
}

fn notice_times(notice: &Notice) -> [Timestamp; 3] {
    let end = match notice.cause {
        Cause::Spot { reclaim_at: end, .. } | Cause::Hold { cap: end, .. } => end,
        _ => notice.at,
    };
    [notice.at, end, notice.pods_end.unwrap_or(end)]
}

/// Adding a delay to a time near the end of its range would panic.
fn plausible(times: impl IntoIterator<Item = Timestamp>) -> Result<(), Unreadable> {
    const YEAR_3000: i64 = 32_503_680_000;
    match times.into_iter().find(|time| !(0..YEAR_3000).contains(&time.as_second())) {
        Some(time) => Err(Unreadable::Damaged(format!("it holds the time {time}"))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::drain::{Outcome, Reason, Target};

    /// Never edit these files: they are what released versions wrote.
    const FORMAT_1: &str = include_str!("../../fixtures/record-format-1.json");
    const FORMAT_2: &str = include_str!("../../fixtures/record-format-2.json");
    const HOLD: &str = include_str!("../../fixtures/hold-format-2.json");

    fn stored(text: &str) -> Vec<u8> {
        encode(&serde_json::from_str::<Value>(text).unwrap())
    }

    #[test]
    fn opens_format_1_whole() {
        let record = decode_record(1, &stored(FORMAT_1)).unwrap();
        assert_eq!(record.outcome, Some(Outcome::Forced));
        for (field, value) in serde_json::from_str::<Value>(FORMAT_1).unwrap().as_object().unwrap() {
            assert_eq!(&serde_json::json!(record)[field], value);
        }
    }

    #[test]
    fn opens_format_2_whole() {
        let record = decode_record(2, &stored(FORMAT_2)).unwrap();
        assert_eq!(record.reason, Some(Reason::Overridden));
        assert_eq!(serde_json::json!(record), serde_json::from_str::<Value>(FORMAT_2).unwrap());
        let hold = decode_hold(2, &stored(HOLD)).unwrap();
        assert_eq!(serde_json::json!(hold), serde_json::from_str::<Value>(HOLD).unwrap());
    }

    #[test]
    fn refuses_a_newer_format_junk_and_impossible_times() {
        assert!(matches!(decode_record(3, &stored(FORMAT_1)), Err(Unreadable::Format(3))));
        assert!(decode_record(1, b"junk").is_err());
        assert!(decode_record(1, &stored(&FORMAT_1.replace("2026-", "9999-"))).is_err());
    }

    #[test]
    fn three_thousand_groups_fit_however_many_targets_each_has() {
        let mut record = decode_record(1, &stored(FORMAT_1)).unwrap();
        let sample = record.balancers.values().next().unwrap().clone();
        let mut state = 1_u64;
        let mut random = || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            state
        };
        for (ports, kept) in [(2, true), (100, false)] {
            record.balancers.clear();
            for _ in 0..3000 {
                let (a, b, c) = (random(), random(), random());
                let arn = format!("arn:aws:elasticloadbalancing:us-east-1:1:targetgroup/{a:x}{b:x}/{c:x}");
                let mut membership = sample.clone();
                let target = |_| Target { port: Some((random() >> 48) as u16), ..Target::default() };
                membership.targets = (0..ports).map(target).collect();
                record.balancers.insert(arn.into(), membership);
            }
            let body = encode_record(&record);
            assert!(body.len() <= LARGEST_BODY, "{}", body.len());
            assert_eq!(decode_record(1, &body).unwrap() == record, kept);
        }
    }
}
