//! The load balancers in which earlier drains found a node. Losing them costs only time.

use std::collections::BTreeSet;

use jiff::SignedDuration;
use offramp_model::drain::stored;

use super::{Items, items::open};
use crate::aws::AwsError;

const KEY: &str = "hints";
const LIFE: SignedDuration = SignedDuration::from_hours(90 * 24);

#[derive(Clone, Copy)]
pub struct Hints<'a>(pub(super) Items<'a>);

impl Hints<'_> {
    /// Hints that cannot be read are as good as none.
    pub async fn load(self) -> Result<BTreeSet<u64>, AwsError> {
        let items = self.0.query(KEY, Some(1), "read the hints").await?;
        Ok(items.first().and_then(|item| open(item, stored::decode_hints).ok()).unwrap_or_default())
    }

    pub async fn save(self, fingerprints: &BTreeSet<u64>) -> Result<(), AwsError> {
        let put = self.0.put_body(KEY, KEY, (stored::FORMAT, stored::encode_hints(fingerprints)), LIFE);
        self.0.write(put, "store the hints").await.map(drop)
    }
}
