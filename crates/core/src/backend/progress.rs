//! What a backend adds if it can advance many calls at once, with no thread for each.

use std::sync::Weak;
use std::task::Waker;
use std::time::Duration;

use super::{Completion, Context, Op};
use crate::{Envelope, Result};

/// A communicator's own way to start calls. Without it, the group runs each on a thread.
///
/// A backend that has this also takes receives with an [`envelope`](Op::envelope).
///
/// # Safety
/// [`Communicator`](super::Communicator)'s promises about buffers hold for a started call from the
/// moment that its [`Completion`] is finished or dropped.
pub unsafe trait Progress: Send + Sync {
    /// Posts `ops` without waiting, and returns a number by which to [`cancel`](Self::cancel) them.
    ///
    /// Posting order is matching order, for [`run`](super::Communicator::run) too. The timeout
    /// counts from now. The call advances even if nobody waits, and any error ends the group.
    ///
    /// # Safety
    /// As for `run`, and all that `ops` point to stays valid until `completion` is finished.
    unsafe fn start(&self, ops: &[Op<'_>], context: Context, completion: Completion) -> u64;

    /// Does all of the send `op` if that takes no waiting, and otherwise nothing. It spares the
    /// call its completion.
    ///
    /// # Safety
    /// As for `run`.
    unsafe fn try_send(&self, op: &Op<'_>) -> bool {
        let _ = op;
        false
    }

    /// Runs the small collective `op` as `run` does, or returns `None` and does nothing. It calls
    /// `note` before it waits for more than a moment, and before it fails. A call that does neither
    /// enters the flight record in one step, when it has ended.
    ///
    /// # Safety
    /// As for `run`.
    unsafe fn try_run(&self, op: &Op<'_>, context: Context, note: &dyn Fn()) -> Option<Result<()>> {
        let _ = (op, context, note);
        None
    }

    /// Advances the world's pending calls until `is_done`, which one of their completions makes true, and
    /// says whether that happened within `timeout`. With a zero timeout it advances them once.
    fn wait(&self, is_done: &dyn Fn() -> bool, timeout: Duration) -> bool;

    /// Says that the caller will now sleep until a completion wakes it.
    fn hand_over(&self);

    /// Withdraws the receives of a started call that have matched no message yet, and says whether
    /// there were any. The completion is then [cancelled](Completion::cancel).
    fn cancel(&self, request: u64) -> bool;

    /// The oldest message with `tag` that no receive has matched, if one comes within `wait`.
    fn probe(&self, from: Option<usize>, tag: u32, wait: Duration) -> Result<Option<Envelope>>;

    /// Wakes `waker`, while it lives, when the group fails and, for `departures`, when a member leaves.
    fn subscribe(&self, waker: Weak<Waker>, departures: bool);
}

/// How a communicator's started calls run.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Background {
    /// By its own [`Progress`].
    Native,
    /// On the group's threads.
    OnThreads,
    /// They are refused.
    Never,
}
