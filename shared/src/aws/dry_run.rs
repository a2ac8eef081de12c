//! EC2 calls with `DryRun`, which test a right without using it.

use aws_sdk_ec2::types::Tag;
use offramp_core::{ids::EniId, sweep::MARK_TAG};

use super::{AwsError, Ec2};

impl Ec2 {
    pub(crate) async fn may_mark(&self, eni: &EniId) -> Result<(), AwsError> {
        let call = self.client.create_tags().dry_run(true).resources(eni.as_str());
        let call = call.tags(Tag::builder().key(MARK_TAG).value("").build());
        allowed(
            self.describe("ec2:CreateTags", format!("mark {eni} in a dry run"))
                .send(|| call.clone().send())
                .await,
        )
    }

    pub(crate) async fn may_unmark(&self, eni: &EniId) -> Result<(), AwsError> {
        let call = self.client.delete_tags().dry_run(true).resources(eni.as_str());
        let call = call.tags(Tag::builder().key(MARK_TAG).build());
        allowed(
            self.describe("ec2:DeleteTags", format!("unmark {eni} in a dry run"))
                .send(|| call.clone().send())
                .await,
        )
    }

    pub(crate) async fn may_delete(&self, eni: &EniId) -> Result<(), AwsError> {
        let call = self.client.delete_network_interface().dry_run(true).network_interface_id(eni.as_str());
        let request = self.describe("ec2:DeleteNetworkInterface", format!("delete {eni} in a dry run"));
        allowed(request.send(|| call.clone().send()).await)
    }

    pub(crate) async fn may_read_launch_templates(&self) -> Result<(), AwsError> {
        let call = self.client.describe_launch_templates().dry_run(true);
        let request = self.describe("ec2:DescribeLaunchTemplates", "read launch templates in a dry run");
        allowed(request.send(|| call.clone().send()).await)
    }
}

fn allowed<T>(answer: Result<T, AwsError>) -> Result<(), AwsError> {
    match answer {
        Err(error) if !error.is_dry_run_success() => Err(error),
        _ => Ok(()),
    }
}
