//! What the functions and the command share: the clients for AWS and Kubernetes, the table, doctor and telemetry.

pub mod aws;
mod cause;
pub mod clock;
pub mod cluster;
pub mod deadline;
pub mod doctor;
pub mod error;
pub mod events;
pub mod hooks;
pub mod lambda;
pub mod setup;
pub mod table;
pub mod telemetry;

use aws_config::SdkConfig;
pub use clock::Clock;
pub use error::Error;
use offramp_model::settings::Settings;

use crate::{
    aws::{Ec2, Elb, Scaling},
    cluster::Cluster,
    table::Store,
};

/// The functions and the command are released together.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// All that a job needs. One lasts as long as its process, and so do its rate limiters.
pub struct Offramp {
    pub settings: Settings,
    pub clock: Clock,
    pub ec2: Ec2,
    pub elb: Elb,
    pub scaling: Scaling,
    pub cluster: Option<Cluster>,
    dynamodb: aws_sdk_dynamodb::Client,
}

impl Offramp {
    /// Makes no call. Time comes from `sdk`'s time source.
    pub fn new(settings: Settings, sdk: &SdkConfig) -> Self {
        let clock = Clock::new(sdk.time_source().unwrap_or_default());
        let share = settings.api_share_percent;
        Self {
            ec2: Ec2::new(sdk, share, &clock),
            elb: Elb::new(sdk, share, &clock),
            scaling: Scaling::new(sdk, settings.hook.clone(), share, &clock),
            cluster: settings.cluster.clone().map(|name| Cluster::new(name, sdk, &clock)),
            dynamodb: aws::dynamodb(sdk),
            settings,
            clock,
        }
    }

    pub fn store(&self) -> Result<Store<'_>, Error> {
        Ok(Store::new(&self.dynamodb, self.settings.table()?, &self.clock))
    }
}
