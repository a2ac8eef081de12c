//! The notices whose departures have not ended.

use jiff::SignedDuration;
use offramp_model::{
    drain::{Notice, stored},
    ids::InstanceId,
};

use super::{Items, Readable, items::open};
use crate::aws::AwsError;

const PK: &str = "notice";
/// Longer than any hook can hold an instance.
const LIFE: SignedDuration = SignedDuration::from_hours(72);

#[derive(Clone, Copy)]
pub struct Notices<'a>(pub(super) Items<'a>);

impl Notices<'_> {
    /// A repeat changes nothing, so the deadline counts from the first delivery.
    pub async fn store(self, notice: &Notice) -> Result<(), AwsError> {
        let body = (stored::notice_format(notice), stored::encode_notice(notice));
        let put =
            self.0.put_body(PK, &notice.key(), body, LIFE).condition_expression("attribute_not_exists(pk)");
        self.0.write(put, &format!("store the notice for {}", notice.instance)).await.map(drop)
    }

    /// The instance of one that cannot be read is adopted, like one whose event was lost.
    pub async fn all(self) -> Result<Readable<Notice>, AwsError> {
        self.0.read_all(PK, |item| open(item, stored::decode_notice)).await
    }

    /// Those that can be read. Every notice's key starts with its instance, so this reads no other's.
    pub async fn of(self, instance: &InstanceId) -> Result<Vec<Notice>, AwsError> {
        let items = self
            .0
            .query_prefix(PK, &format!("{instance}#"), &format!("read the notices for {instance}"))
            .await?;
        Ok(items.iter().filter_map(|item| open(item, stored::decode_notice).ok()).collect())
    }

    pub async fn discard(self, notice: &Notice) -> Result<(), AwsError> {
        self.0
            .delete(self.0.deletion(PK, &notice.key()), &format!("delete the notice for {}", notice.instance))
            .await
    }
}
