//! AWS, one module a service. SDK types stop here: what comes out is `offramp-model`'s.

mod classic;
mod ec2;
mod elb;
mod error;
mod limiter;
mod request;
mod scaling;

use std::time::Duration;

use aws_config::{SdkConfig, retry::RetryConfig, timeout::TimeoutConfig};
use aws_sdk_dynamodb::config::retry::RetryPartition;
pub use ec2::Ec2;
pub use elb::Elb;
pub use error::unless;
pub use error::{AwsError, Fault};
pub use scaling::{Listed, Scaling};

pub use self::{limiter::Limiter, request::Request};

/// For calls with small answers, on which a hook or the lease may depend.
pub(crate) const QUICK: Duration = Duration::from_secs(5);
/// For a page of target groups.
const STEADY: Duration = Duration::from_secs(10);
/// For a page of 1,000 ENIs.
pub const SLOW: Duration = Duration::from_secs(30);

/// The largest page of either kind of load balancer.
pub const BALANCERS_PAGE: i32 = 400;

/// The SDK's own retries would bypass our rate limiter, so [`Request`] makes them.
pub fn configure(sdk: &SdkConfig, timeout: Duration) -> SdkConfig {
    let timeouts = TimeoutConfig::builder().operation_timeout(timeout).build();
    sdk.to_builder().retry_config(RetryConfig::disabled()).timeout_config(timeouts).build()
}

/// This client alone makes quick retries whatever [`configure`] says. No limiter covers the table, and they keep holds
/// from lapsing. Their budget would be the whole process's, so that one client's failures would starve another.
pub(crate) fn dynamodb(sdk: &SdkConfig) -> aws_sdk_dynamodb::Client {
    let config = aws_sdk_dynamodb::config::Builder::from(&configure(sdk, QUICK));
    aws_sdk_dynamodb::Client::from_conf(
        config.retry_partition(RetryPartition::custom("table").build()).build(),
    )
}

/// A count from the SDK, which types them all as signed.
fn count(number: Option<i32>) -> u32 {
    number.and_then(|number| number.try_into().ok()).unwrap_or(0)
}
