//! The lease, which makes one invocation the worker for all departures.
//!
//! It saves API calls and nothing else: no step depends on it for safety. Two holders at once each make
//! their own calls, until one fails to renew or to store a record.
//!
//! No notice is missed. An invocation stores its notice before it tries for the lease, and a holder releases
//! the lease before it looks for notices a last time, so one of the two sees the other's write.

use jiff::{SignedDuration, Timestamp};
use offramp_core::{drain::Finished, seconds, settings::Mode};
use tracing::{info, warn};

use super::{preview, worker::Worker};
use crate::{Error, Offramp, aws::Table, clock::sleep, lambda::closing_time};

/// With the minute's wait for an invocation, a killed holder costs 80 s at most.
const TERM: SignedDuration = seconds(20);
const RENEW_EVERY: SignedDuration = seconds(5);
/// Keeps a notice that cannot be deleted from making a tight loop.
const PAUSE_BEFORE_RETAKING: SignedDuration = seconds(1);

/// Works until nothing is left or `deadline` is near, unless another invocation is at it.
pub(super) async fn work(offramp: &Offramp, deadline: Timestamp) -> Result<Vec<Finished>, Error> {
    let closing = closing_time(offramp.clock.now(), deadline);
    let mut finished = Vec::new();
    // A table that hangs must not run the invocation into its timeout. The lease then expires by itself.
    let last_moment = deadline - deadline.duration_since(closing) / 8;
    offramp
        .clock
        .before(last_moment, take_shifts(offramp, closing, deadline, &mut finished))
        .await
        .transpose()?;
    Ok(finished)
}

async fn take_shifts(
    offramp: &Offramp,
    closing: Timestamp,
    deadline: Timestamp,
    finished: &mut Vec<Finished>,
) -> Result<(), Error> {
    let (table, clock) = (offramp.table()?, &offramp.clock);
    let holder = format!("{:016x}", fastrand::u64(..));
    let mut notices = table.notices().await?;
    while !notices.is_empty() && clock.now() < closing && table.take_lease(&holder, TERM).await? {
        let shift = async {
            match offramp.settings.mode {
                Mode::Act => Worker::new(offramp, &holder)?.serve(notices, closing, deadline, finished).await,
                Mode::Observe => {
                    clock.before(closing, preview::observe(offramp, notices)).await.unwrap_or(Ok(()))
                }
            }
        };
        let result = tokio::select! {
            biased;
            () = keep(table, &holder) => {
                info!("another invocation has the lease");
                break;
            }
            result = shift => result,
        };
        if let Err(error) = table.release_lease(&holder).await {
            warn!(%error, "the lease is left to expire");
        }
        result?;
        if clock.now() >= closing {
            break;
        }
        notices = table.notices().await?;
        if !notices.is_empty() {
            sleep(PAUSE_BEFORE_RETAKING).await;
        }
    }
    Ok(())
}

/// Returns only when another holder has the lease. Not knowing is no reason to stop heartbeating hooks.
async fn keep(table: Table<'_>, holder: &str) {
    loop {
        sleep(RENEW_EVERY).await;
        match table.take_lease(holder, TERM).await {
            Ok(true) => {}
            Ok(false) => return,
            Err(error) => warn!(%error, "cannot renew the lease"),
        }
    }
}
