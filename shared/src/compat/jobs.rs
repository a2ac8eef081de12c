//! The released faces of the audit and the doctor.

use jiff::Timestamp;
use offramp_core::audit::{Cni, Finding};
use serde::Serialize;

use crate::{
    Error, Offramp, audit,
    cluster::{Cluster, Permission},
    doctor::{Examination, Job, examine_for, rights},
};

/// What no drain can do without. [`crate::doctor::Job::permissions`] has all that `deploy/rbac.yaml` grants.
pub const DRAIN_PERMISSIONS: [Permission; 10] = rights::TO_DRAIN;

/// An [`Examination`], without the rights that were not proved.
#[derive(Debug, Default, Serialize)]
pub struct Diagnosis {
    pub findings: Vec<Finding>,
    /// Checks that could not be made.
    pub failures: Vec<String>,
}

/// Checks what drain needs, and stops at `closing` with what it has.
pub async fn examine(offramp: &Offramp, closing: Timestamp) -> Result<Diagnosis, Error> {
    let Examination { findings, failures, .. } = examine_for(offramp, &[Job::Drain], closing).await?;
    Ok(Diagnosis { findings, failures })
}

impl Cluster {
    /// `None` in a cluster that does not run the VPC CNI.
    pub async fn cni(&self) -> Result<Option<Cni>, Error> {
        audit::live_cni(self).await
    }
}
