//! A load balancer's errors by the minute.

use std::collections::BTreeMap;

use aws_config::SdkConfig;
use aws_sdk_cloudwatch::{
    Client,
    primitives::DateTime,
    types::{Dimension, Metric, MetricDataQuery, MetricStat, StatusCode},
};
use jiff::Timestamp;
use offramp_cli_rules::errors::{ErrorCounts, LoadBalancer, Metrics, Period};
use offramp_model::rate::{Budget, Call, Quota, Urgency};
use offramp_shared::{
    Clock,
    aws::{AwsError, Limiter, Request},
};

const MINUTE: i32 = 60;
/// Traffic only has to show that there was some as an instance left.
const TRAFFIC_MINUTES: u8 = 5;
const TRAFFIC: &str = "traffic";

pub(super) struct CloudWatch {
    client: Client,
    limiter: Limiter,
}

impl CloudWatch {
    pub(super) fn new(sdk: &SdkConfig, share_percent: u32, clock: &Clock) -> Self {
        let limiter = Limiter::new(Budget::new(Quota::METRIC_READS, share_percent), clock);
        Self { client: Client::new(sdk), limiter }
    }

    pub(super) async fn errors(
        &self,
        balancer: &LoadBalancer,
        period: Period,
    ) -> Result<ErrorCounts, AwsError> {
        let metrics = balancer.metrics();
        let errors = metrics.errors.iter().map(|name| query(&metrics, &name.to_lowercase(), name, MINUTE));
        let traffic = query(&metrics, TRAFFIC, metrics.traffic, i32::from(TRAFFIC_MINUTES) * MINUTE);
        let queries = Vec::from_iter(errors.chain([traffic]));
        let mut statuses = BTreeMap::from_iter(queries.iter().map(|it| (it.id.clone(), None)));
        let call = (self.client.get_metric_data().set_metric_data_queries(Some(queries)))
            .start_time(DateTime::from_secs(period.start().as_second()))
            .end_time(DateTime::from_secs(period.end().as_second()));
        let request =
            Request::new("cloudwatch:GetMetricData", format!("read the metrics of {}", balancer.name))
                .limited(&self.limiter, Call::Read, Urgency::Ordinary)
                .patient();
        let results = request.pages(
            |token| call.clone().set_next_token(token).send(),
            |page| page.next_token(),
            |page| page.metric_data_results.unwrap_or_default(),
        );
        let mut counts = ErrorCounts::new(period);
        for result in results.await? {
            for (time, value) in result.timestamps().iter().zip(result.values()) {
                let Ok(time) = Timestamp::from_second(time.secs()) else { continue };
                if result.id() == Some(TRAFFIC) {
                    counts.add_traffic(time, TRAFFIC_MINUTES.into(), *value);
                } else {
                    counts.add(time, *value);
                }
            }
            // A later page completes one that was partial, and never one that failed.
            let status = statuses.entry(result.id).or_default();
            if matches!(status, None | Some(StatusCode::PartialData | StatusCode::Complete)) {
                *status = result.status_code;
            }
        }
        // A call can succeed while a query in it fails, and what that left out would read as no errors.
        match statuses.into_values().find(|status| *status != Some(StatusCode::Complete)) {
            Some(status) => {
                let status = status.as_ref().map_or("nothing", StatusCode::as_str);
                Err(request.incomplete(&format!("CloudWatch answered a query with {status}")))
            }
            None => Ok(counts),
        }
    }
}

fn query(
    Metrics { namespace, dimension, .. }: &Metrics<'_>,
    id: &str,
    name: &str,
    seconds: i32,
) -> MetricDataQuery {
    let dimension = Dimension::builder().name(dimension.0).value(dimension.1).build();
    let metric = Metric::builder().namespace(*namespace).metric_name(name).dimensions(dimension).build();
    let sums = MetricStat::builder().metric(metric).period(seconds).stat("Sum").build();
    MetricDataQuery::builder().id(id).metric_stat(sums).build()
}
