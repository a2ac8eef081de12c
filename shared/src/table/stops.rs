//! The pods that departures have stopped lately. Losing them can only make a later departure `unproved`.

use jiff::SignedDuration;
use offramp_model::drain::{Stops, stored};

use super::{Items, items::open};
use crate::aws::AwsError;

const KEY: &str = "stops";
const LIFE: SignedDuration = SignedDuration::from_hours(24);

#[derive(Clone, Copy)]
pub struct RecentStops<'a>(pub(super) Items<'a>);

impl RecentStops<'_> {
    /// Those that cannot be read are as good as none.
    pub async fn load(self) -> Result<Stops, AwsError> {
        let items = self.0.query(KEY, Some(1), "read the recent stops").await?;
        Ok(items.first().and_then(|item| open(item, stored::decode_stops).ok()).unwrap_or_default())
    }

    pub async fn add(self, stops: &Stops) -> Result<(), AwsError> {
        let all = self.load().await?.merged(stops, self.0.now());
        let put = self.0.put_body(KEY, KEY, (stored::FORMAT, stored::encode_stops(&all)), LIFE);
        self.0.write(put, "store the recent stops").await.map(drop)
    }
}
