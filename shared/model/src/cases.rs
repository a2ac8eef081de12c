//! Short ways to write values, for every crate's tests.

use jiff::Timestamp;

use crate::{
    drain::{Cause, HookAction, Notice},
    ids::InstanceId,
    node::Sign,
    seconds,
    settings::Settings,
};

pub fn at(second: u32) -> Timestamp {
    Timestamp::UNIX_EPOCH + seconds(second)
}

pub fn instance(number: u32) -> InstanceId {
    format!("i-{number:08x}").parse().unwrap()
}

pub fn settings() -> Settings {
    Settings::read(|name| (name == crate::settings::VPC_ID).then(|| "vpc-0000aaaa".into())).unwrap()
}

pub fn hook(token: &str, second: u32) -> Notice {
    let token = Some(token.to_owned()).filter(|token| !token.is_empty());
    Notice::new(instance(1), at(second), Cause::Hook(HookAction { group: "workers".into(), token }))
}

pub fn spot(second: u32) -> Notice {
    Notice::new(
        instance(1),
        at(second),
        Cause::Spot { group: Some("workers".into()), reclaim_at: at(second + 120) },
    )
}

pub fn by_hand(second: u32) -> Notice {
    Notice::new(instance(1), at(second), Cause::Manual { group: None })
}

pub fn hold(sign: Sign, second: u32) -> Notice {
    Notice::new(instance(1), at(second), Cause::Hold { sign, cap: at(second + 420) })
}
