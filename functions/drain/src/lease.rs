//! The lease, which makes one invocation the worker for all departures.
//!
//! It saves API calls and nothing else: no step depends on it for safety. Two holders at once each make
//! their own calls, until one fails to renew or to store a record.
//!
//! No notice is missed. An invocation stores its notice before it tries for the lease, and a holder releases
//! the lease before it looks for notices a last time, so one of the two sees the other's write.

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use offramp_engine::{
    action::{Finished, Report},
    board::Board,
};
use offramp_model::{seconds, settings::Mode};
use offramp_shared::{Error, Offramp, clock::sleep, deadline::within, lambda::closing_time, table::Lease};
use tracing::{info, warn};

use crate::{
    inbox::Inbox,
    plans,
    runner::Runner,
    worker::{LOOK_FOR_NOTICES, Worker},
};

/// With the minute's wait for an invocation, a killed holder costs 80 s at most.
const TERM: SignedDuration = seconds(20);
const RENEW_EVERY: SignedDuration = seconds(5);
/// Keeps a notice that cannot be deleted from making a tight loop.
const PAUSE_BEFORE_RETAKING: SignedDuration = seconds(1);

/// Works until nothing is left or `deadline` is near, unless another invocation is at it.
pub(super) async fn work(offramp: &Offramp, deadline: Timestamp) -> Result<Vec<Finished>, Error> {
    let (store, clock) = (offramp.store()?, &offramp.clock);
    let closing = closing_time(clock.now(), deadline);
    // A call that hangs fails by itself: the work's in time to release the lease, and the lease's in time to say so.
    let [last_work, last_call] = [4, 8].map(|part| deadline - deadline.duration_since(closing) / part);
    let holder = format!("{:016x}", fastrand::u64(..));
    let mut finished = Vec::new();

    let shifts = async {
        let mut inbox = Inbox::read(store).await?;
        while !inbox.for_the_function().is_empty()
            && clock.now() < closing
            && let Some(handed_over) = store.lease().take(&holder, TERM).await?
        {
            let mut board = Board::new(offramp.settings.clone());
            board.take_over(handed_over, clock.now());
            let shift = async {
                match offramp.settings.mode {
                    Mode::Act => serve(offramp, &holder, &mut board, &inbox, closing, &mut finished).await,
                    Mode::Observe => plans::observe(offramp, inbox.for_the_function(), closing).await,
                }
            };
            let result = tokio::select! {
                biased;
                () = keep(store.lease(), &holder) => {
                    info!("another invocation has the lease");
                    break;
                }
                result = within(clock, last_work, shift) => result,
            };
            let released = match board.hand_over(clock.now()) {
                Some(reserves) => store.lease().hand_over(&holder, &reserves).await,
                None => store.lease().release(&holder).await,
            };
            if let Err(error) = released {
                warn!(%error, "the lease is left to expire");
            }
            result?;
            if clock.now() >= closing {
                break;
            }
            inbox = Inbox::read(store).await?;
            if !inbox.for_the_function().is_empty() {
                sleep(PAUSE_BEFORE_RETAKING).await;
            }
        }
        Error::if_any(inbox.unreadable().to_vec())
    };
    within(clock, last_call, shifts).await?;
    Ok(finished)
}

/// Works on the table's notices until none is left, or until `closing`; then stores what it knows.
async fn serve(
    offramp: &Offramp,
    holder: &str,
    board: &mut Board,
    first: &Inbox,
    closing: Timestamp,
    finished: &mut Vec<Finished>,
) -> Result<(), Error> {
    let store = offramp.store()?;
    let later = stream::repeat(()).filter_map(move |()| async move {
        sleep(LOOK_FOR_NOTICES).await;
        let inbox =
            Inbox::read(store).await.inspect_err(|error| warn!(%error, "cannot look for notices")).ok()?;
        Some(inbox.observation(inbox.for_the_function()))
    });
    let watch = |_: &Board, reports: Vec<Report>| {
        for report in reports {
            if let Report::Finished(departure) = report {
                finished.push(departure);
            }
        }
    };
    let runner = Runner::new(offramp, holder)?;
    Worker::new(&runner, closing).run(board, first.observation(first.for_the_function()), later, watch).await
}

/// Returns only when another holder has the lease. Not knowing is no reason to stop heartbeating hooks.
async fn keep(lease: Lease<'_>, holder: &str) {
    loop {
        sleep(RENEW_EVERY).await;
        match lease.take(holder, TERM).await {
            Ok(Some(_)) => {}
            Ok(None) => return,
            Err(error) => warn!(%error, "cannot renew the lease"),
        }
    }
}
