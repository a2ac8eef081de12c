//! CloudWatch's sums of the load balancers' metrics.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Kind, Request, World,
    wire::{Answer, refuse},
};

const MINUTES_KEPT_FOR: i64 = 15 * 24 * 3600;
const MOST_POINTS: usize = 100_800;
const MOST_QUERIES: usize = 500;

#[derive(Debug, Default)]
pub struct Metrics {
    /// By namespace, dimension and name: the first minute's time in seconds, and each minute's sum.
    series: BTreeMap<String, (i64, Vec<u32>)>,
    /// CloudWatch may end a page sooner than it has to.
    pub points_a_page: Option<usize>,
    /// Every query gets this status and no points, in a call that succeeds.
    pub failing_with: Option<&'static str>,
    /// The same for the first page alone.
    pub first_page_failing_with: Option<&'static str>,
}

impl World {
    /// Gives one of the load balancer's metrics a value for each minute from `start`.
    pub fn set_metric(&mut self, balancer: &str, name: &str, start: Timestamp, by_minute: Vec<u32>) {
        let it = self.balancer(balancer);
        let arn = it.balancer_arn();
        let id = arn.split(":loadbalancer/").last().unwrap_or_default();
        let key = match it.kind {
            Kind::Alb => format!("AWS/ApplicationELB LoadBalancer={id} {name}"),
            Kind::Nlb => format!("AWS/NetworkELB LoadBalancer={id} {name}"),
            Kind::Classic => format!("AWS/ELB LoadBalancerName={balancer} {name}"),
        };
        self.metrics.series.insert(key, (start.as_second() / 60 * 60, by_minute));
    }

    pub(super) fn get_metric_data(&self, request: &Request) -> Answer {
        let body = &request.json;
        let queries = body["MetricDataQueries"].as_array().map_or(&[][..], Vec::as_slice);
        let (Some(start), Some(end)) = (body["StartTime"].as_f64(), body["EndTime"].as_f64()) else {
            return refuse("ValidationError", "StartTime and EndTime are required");
        };
        let is_sound = |query: &Value| {
            let id = query["Id"].as_str().unwrap_or_default();
            id.starts_with(|c: char| c.is_ascii_lowercase())
                && id.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
                && query["MetricStat"]["Stat"] == "Sum"
                && query["MetricStat"]["Period"].as_i64().is_some_and(|it| it > 0 && it % 60 == 0)
        };
        if start >= end || !(1..=MOST_QUERIES).contains(&queries.len()) || !queries.iter().all(is_sound) {
            return refuse("ValidationError", "the times or the queries are not valid");
        }
        // The token is how many points earlier pages had.
        let from: usize = body["NextToken"].as_str().and_then(|it| it.parse().ok()).unwrap_or(0);
        let (to, mut seen) = (from + self.metrics.points_a_page.unwrap_or(MOST_POINTS), 0);
        let results = Vec::from_iter(queries.iter().map(|query| {
            let all = self.points(&query["MetricStat"], start as i64, end as i64);
            let page = all.iter().take(to.saturating_sub(seen)).skip(from.saturating_sub(seen));
            let (times, values): (Vec<i64>, Vec<f64>) = page.copied().unzip();
            seen += all.len();
            if let (0, Some(status)) = (from, self.metrics.first_page_failing_with) {
                return json!({"Id": query["Id"], "Timestamps": [], "Values": [], "StatusCode": status});
            }
            let status =
                self.metrics.failing_with.unwrap_or(if seen > to { "PartialData" } else { "Complete" });
            json!({"Id": query["Id"], "Timestamps": times, "Values": values, "StatusCode": status})
        }));
        let mut page = json!({"MetricDataResults": results});
        if seen > to {
            page["NextToken"] = json!(to.to_string());
        }
        Ok(page.to_string())
    }

    /// The newest first, and none for a period whose sum is zero.
    fn points(&self, stat: &Value, start: i64, end: i64) -> Vec<(i64, f64)> {
        let text = |path| stat.pointer(path).and_then(Value::as_str).unwrap_or_default();
        let (name, value) = (text("/Metric/Dimensions/0/Name"), text("/Metric/Dimensions/0/Value"));
        let key = format!("{} {name}={value} {}", text("/Metric/Namespace"), text("/Metric/MetricName"));
        let (period, start) = (stat["Period"].as_i64().unwrap_or(60), start / 60 * 60);
        // The harder reading: a start that is too old for minutes gets none at all.
        let is_kept = period >= 300 || start >= self.now.as_second() - MINUTES_KEPT_FOR;
        let series = self.metrics.series.get(&key).filter(|_| is_kept && self.metrics.failing_with.is_none());
        let mut points = Vec::<(i64, f64)>::new();
        for (time, sum) in series.into_iter().flat_map(|(first, sums)| (*first..).step_by(60).zip(sums)) {
            let bucket = time - (time - start) % period;
            match points.last_mut() {
                _ if *sum == 0 || !(start..end).contains(&time) => {}
                Some((last, total)) if *last == bucket => *total += f64::from(*sum),
                _ => points.push((bucket, f64::from(*sum))),
            }
        }
        points.reverse();
        points
    }
}
