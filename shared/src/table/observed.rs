//! What observe mode would have done, kept for 30 days.
//!
//! Every release takes an item for a record only if its `pk` is an instance id, so none takes these for drains.

use jiff::SignedDuration;
use offramp_model::observed::Observed;

use super::{Items, Readable, items::open};
use crate::aws::AwsError;

const PK: &str = "observation";
const LIFE: SignedDuration = SignedDuration::from_hours(30 * 24);

#[derive(Clone, Copy)]
pub struct Observations<'a>(pub(super) Items<'a>);

impl Observations<'_> {
    pub async fn save(self, observed: &Observed) -> Result<(), AwsError> {
        let put = self.0.put_body(PK, &observed.key(), (Observed::FORMAT, observed.encode()), LIFE);
        self.0.write(put, &format!("store what was observed of {}", observed.instance)).await.map(drop)
    }

    /// Newest first.
    pub async fn all(self) -> Result<Readable<Observed>, AwsError> {
        let mut all = self.0.read_all(PK, |item| open(item, Observed::decode)).await?;
        all.items.sort_by_key(|observed| std::cmp::Reverse(observed.at));
        Ok(all)
    }
}
