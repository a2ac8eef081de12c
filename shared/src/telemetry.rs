//! JSON logs, and metrics in CloudWatch's embedded format.

use std::sync::LazyLock;

use jiff::Timestamp;
use serde_json::json;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    filter::{Targets, filter_fn},
    fmt,
    prelude::*,
};

const METRICS: &str = "metrics";

pub fn init() {
    // The libraries' own lines would repeat each failure, without saying what it was for.
    let ours = Targets::new().with_target("offramp", LevelFilter::INFO);
    let logs =
        fmt::layer().json().flatten_event(true).with_span_list(false).with_target(false).with_filter(ours);
    // CloudWatch silently ignores a metric that is wrapped in anything.
    let bare = fmt::layer().without_time().with_level(false).with_target(false).with_ansi(false);
    let metrics = bare.with_filter(filter_fn(|event| event.target() == METRICS));
    tracing_subscriber::registry().with(logs).with(metrics).init();
}

/// The unit is seconds for a name that ends in `Seconds`, and a count otherwise.
pub fn metrics(now: Timestamp, values: &[(&str, f64)]) {
    static FUNCTION: LazyLock<String> =
        LazyLock::new(|| std::env::var("AWS_LAMBDA_FUNCTION_NAME").unwrap_or_else(|_| "offramp".into()));
    let unit = |name: &str| if name.ends_with("Seconds") { "Seconds" } else { "Count" };
    let declared: Vec<_> = values.iter().map(|(name, _)| json!({"Name": name, "Unit": unit(name)})).collect();
    let mut line = json!({
        "_aws": {
            "Timestamp": now.as_millisecond(),
            "CloudWatchMetrics": [{"Namespace": "Offramp", "Dimensions": [["Function"]], "Metrics": declared}],
        },
        "Function": *FUNCTION,
    });
    for (name, value) in values {
        line[name] = json!(value);
    }
    tracing::info!(target: METRICS, "{line}");
}

pub fn count(now: Timestamp, name: &str) {
    metrics(now, &[(name, 1.0)]);
}
