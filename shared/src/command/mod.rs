//! The reads that only the `offramp` command makes, and the settings that drain leaves for it.

mod nodes;
mod status;

pub use nodes::{Selected, resolve, select};
use offramp_core::command::Deployment;
pub use status::Status;

use crate::{Error, Offramp};

/// The functions and the command are released together.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Drain does this every minute.
pub async fn store_settings(offramp: &Offramp) -> Result<(), Error> {
    let variable = |name: &str| std::env::var(name).ok();
    let deployment = Deployment::new(&offramp.settings, variable, VERSION, offramp.clock.now());
    Ok(offramp.store()?.settings().save(&deployment).await?)
}
