//! The terminations that went past Auto Scaling, such as Karpenter's.

use aws_config::SdkConfig;
use aws_sdk_cloudtrail::{
    Client,
    primitives::DateTime,
    types::{Event, LookupAttribute, LookupAttributeKey},
};
use offramp_cli_rules::errors::{Departure, Period, TRAIL_EVENTS, departures_in};
use offramp_model::rate::{Budget, Call, Quota, Urgency};
use offramp_shared::{
    Clock,
    aws::{AwsError, Limiter, Request},
};

const PAGE: i32 = 50;

pub(super) struct CloudTrail {
    client: Client,
    limiter: Limiter,
}

impl CloudTrail {
    pub(super) fn new(sdk: &SdkConfig, share_percent: u32, clock: &Clock) -> Self {
        let limiter = Limiter::new(Budget::new(Quota::TRAIL_LOOKUPS, share_percent), clock);
        Self { client: Client::new(sdk), limiter }
    }

    /// Of the whole region, since an event names no VPC. `progress` is told how many events each page had.
    pub(super) async fn departures(
        &self,
        period: Period,
        progress: impl Fn(usize),
    ) -> Result<Vec<Result<Departure, String>>, AwsError> {
        let named = |name| {
            let attribute = LookupAttribute::builder().attribute_key(LookupAttributeKey::EventName);
            attribute.attribute_value(name).build().expect("it has both its fields")
        };
        let call = (self.client.lookup_events().max_results(PAGE))
            .start_time(DateTime::from_secs(period.start().as_second()))
            .end_time(DateTime::from_secs(period.end().as_second()));
        Request::new("cloudtrail:LookupEvents", "read CloudTrail's terminations")
            .limited(&self.limiter, Call::Read, Urgency::Ordinary)
            .patient()
            .batches(
                TRAIL_EVENTS.map(named).into(),
                |name, token| call.clone().lookup_attributes(name).set_next_token(token).send(),
                |page| page.next_token(),
                |page| {
                    progress(page.events().len());
                    page.events().iter().flat_map(departures).collect()
                },
            )
            .await
    }
}

fn departures(event: &Event) -> Vec<Result<Departure, String>> {
    match event.cloud_trail_event().and_then(departures_in) {
        Some(all) => all.into_iter().map(Ok).collect(),
        None => {
            let id = event.event_id().unwrap_or_default();
            vec![Err(format!("cannot read CloudTrail's event {id}: it names no instance or no time"))]
        }
    }
}
