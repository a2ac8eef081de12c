//! The stack's settings and version, which drain stores for the command.

use aws_sdk_dynamodb::types::AttributeValue::{N, S};
use offramp_model::deployment::Deployment;

use super::{
    Items,
    items::{number, text},
};
use crate::{Error, aws::AwsError};

const KEY: &str = "settings";

#[derive(Clone, Copy)]
pub struct StackSettings<'a>(pub(super) Items<'a>);

impl StackSettings<'_> {
    /// `None` until drain has run on its schedule.
    pub async fn load(self) -> Result<Option<Deployment>, Error> {
        let items = self.0.query(KEY, Some(1), "read the stack's settings").await?;
        let opened =
            items.first().map(|item| Deployment::decode(number(item, "format")?, text(item, "json")));
        opened.transpose().map_err(|why| Error::Refused(format!("cannot read the stack's settings: {why}")))
    }

    /// They never expire: that they are old is what shows that drain has stopped.
    pub async fn save(self, deployment: &Deployment) -> Result<(), AwsError> {
        let put = self.0.put(KEY, KEY).item("format", N(Deployment::FORMAT.to_string()));
        self.0.write(put.item("json", S(deployment.encode())), "store the stack's settings").await.map(drop)
    }
}
