//! How a collective waits: in place if its caller blocks, and otherwise until it is next polled.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::future::poll_fn;
use std::task::Poll::{Pending, Ready};
use std::time::Duration;

use smallvec::SmallVec;

use crate::endpoint::State;
use crate::group::Group;
use crate::shm::Bell;
use crate::transport::{RequestId, Transfer};
use crate::wait::{Look, Poll, Stop, Wait};

/// How many steps a started collective makes before other work gets a turn.
const STEPS: u8 = 8;

/// What passes between a started collective and whoever polls it.
#[derive(Clone, Copy, Default)]
pub(super) struct Turn {
    look: Look,
    is_late: bool,
    steps: u8,
    pub(super) has_moved: bool,
}

impl Turn {
    pub(super) fn new(look: Look, is_late: bool) -> Self {
        Self { look, is_late, ..Self::default() }
    }

    /// Whether the collective may have stopped only to let other work have a turn.
    pub(super) fn is_used_up(self) -> bool {
        self.steps == STEPS
    }
}

enum Mode<'a> {
    Blocking(Wait<'a>),
    Started(&'a Cell<Turn>),
}

pub(crate) struct Waiter<'a> {
    pub(crate) group: &'a Group,
    mode: Mode<'a>,
    /// Called before a blocking wait on a board.
    pub(super) note: &'a dyn Fn(),
}

impl<'a> Waiter<'a> {
    #[inline(always)]
    pub(crate) fn blocking(group: &'a Group, timeout: Duration) -> Self {
        Self { group, mode: Mode::Blocking(group.wait(timeout)), note: &|| () }
    }

    pub(super) fn started(group: &'a Group, turn: &'a Cell<Turn>) -> Self {
        Self { group, mode: Mode::Started(turn), note: &|| () }
    }

    /// Blocks until the group's started collectives have ended.
    #[inline(never)]
    pub(super) fn await_turn(&mut self) -> Result<(), Stop> {
        let (group, Mode::Blocking(wait)) = (self.group, &mut self.mode) else { return Ok(()) };
        wait.until(group.endpoint.bell(), |look, _| {
            let (moved, ()) = group.endpoint.drive(look, group, |_| ());
            Ok(Poll::of(group.collectives.queue.is_empty(), moved))
        })
    }

    /// Whether `is_done` holds within a moment. It only reads memory, a little later for a post that `is_long`.
    #[inline(always)]
    pub(crate) fn glance(&self, is_long: bool, mut is_done: impl FnMut() -> bool) -> bool {
        self.is_blocking()
            && self.group.endpoint.pace.glance(!is_long, || is_done().then_some(())).is_some()
    }

    /// Waits until `is_done`, which the ranks on a board make true and then ring `bell` for.
    pub(crate) async fn on_board(
        &mut self,
        bell: &Bell,
        mut is_done: impl FnMut(Look, bool) -> Result<bool, Stop>,
    ) -> Result<(), Stop> {
        let Mode::Started(turn) = &mut self.mode else { return self.block_on_board(bell, is_done) };
        each_turn(turn, |look, is_late| {
            if look == Look::Sleep {
                bell.arm_relay();
            }
            is_done(look, is_late)
        })
        .await
    }

    /// [`on_board`](Self::on_board), for a waiter that blocks.
    #[inline(always)]
    pub(crate) fn block_on_board(
        &mut self,
        bell: &Bell,
        mut is_done: impl FnMut(Look, bool) -> Result<bool, Stop>,
    ) -> Result<(), Stop> {
        let (group, Mode::Blocking(wait)) = (self.group, &mut self.mode) else {
            unreachable!("a started call awaits its rounds")
        };
        (self.note)();
        wait.until(bell, |look, is_late| {
            let is_done = is_done(look, is_late)?;
            group.endpoint.catch_up();
            let has_moved = !is_done && look > Look::Spin && group.endpoint.assist(look, group);
            Ok(Poll::of(is_done, has_moved))
        })
    }

    /// Begins these sends of a collective. Those that are not done at once need a
    /// [`receive`](Self::receive) to end.
    ///
    /// # Safety
    /// Their buffers stay valid and unchanged until then, or until the group has failed.
    #[inline]
    pub(crate) unsafe fn send(
        &mut self,
        sends: impl IntoIterator<Item = Transfer>,
    ) -> Result<Option<RequestId>, Stop> {
        let group = self.group;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.post(sends.into_iter().skip_while(|send| group.try_send(send))) }
    }

    /// Makes these receives of collective number `sequence`, and ends what it is `sending`.
    ///
    /// # Safety
    /// Their buffers stay valid and unused until this returns `Ok`, or the group has failed.
    #[inline]
    pub(crate) async unsafe fn receive(
        &mut self,
        receives: impl IntoIterator<Item = Transfer>,
        sending: Option<RequestId>,
        sequence: u64,
    ) -> Result<(), Stop> {
        let (group, is_free) = (self.group, self.is_blocking() && sending.is_none());
        // SAFETY: the caller's promise is passed on.
        let receiving = unsafe {
            self.post(receives.into_iter().skip_while(|it| is_free && group.try_receive(it)))?
        };
        for request in receiving.into_iter().chain(sending) {
            self.finish(request, sequence).await?;
        }
        Ok(())
    }

    #[inline]
    fn is_blocking(&self) -> bool {
        matches!(self.mode, Mode::Blocking(_))
    }

    /// # Safety
    /// Their buffers stay valid until the request has ended, or the group has failed.
    #[inline]
    unsafe fn post(
        &self,
        transfers: impl Iterator<Item = Transfer>,
    ) -> Result<Option<RequestId>, Stop> {
        let (group, endpoint) = (self.group, &*self.group.endpoint);
        let mut transfers = transfers.peekable();
        let request = transfers.peek().is_some().then(|| {
            let transfers = SmallVec::from_iter(transfers);
            endpoint.act_within(|state| match group.failure() {
                Some(failure) => Err(Stop::Failed(failure)),
                // SAFETY: the caller's promise, and the group is live.
                None => Ok(unsafe { state.transport.post(group.id, transfers, None) }),
            })
        });
        if self.is_blocking() {
            endpoint.catch_up();
        }
        request.transpose()
    }

    async fn finish(&mut self, request: RequestId, sequence: u64) -> Result<(), Stop> {
        let (group, endpoint) = (self.group, &*self.group.endpoint);
        let is_done = |state: &mut State, look, is_late| {
            if state.transport.take_finished(group.id, request) {
                return Ok(true);
            }
            if is_late {
                state.transport.watch_awaited(group.id, request);
            }
            let trouble =
                if look >= Look::Check { group.obstacle(state, sequence) } else { group.failure() };
            trouble.map_or(Ok(false), |error| Err(Stop::Failed(error)))
        };
        match &mut self.mode {
            Mode::Blocking(wait) => wait.until(endpoint.bell(), |look, is_late| {
                let (moved, is_done) =
                    endpoint.drive(look, group, |state| is_done(state, look, is_late));
                Ok(Poll::of(is_done?, moved))
            }),
            Mode::Started(turn) => {
                // Whoever polls this has just pumped the streams, but perhaps before the posting.
                turn.set(Turn { has_moved: true, ..turn.get() });
                each_turn(turn, |look, is_late| {
                    endpoint.act_within(|state| {
                        let is_done = is_done(state, look, is_late)?;
                        if !is_done {
                            state.transport.want_turn(group.id, false);
                        }
                        Ok(is_done)
                    })
                })
                .await
            }
        }
    }
}

fn each_turn(
    cell: &Cell<Turn>,
    mut is_done: impl FnMut(Look, bool) -> Result<bool, Stop>,
) -> impl Future<Output = Result<(), Stop>> {
    poll_fn(move |_| {
        let turn = cell.get();
        if turn.is_used_up() || !is_done(turn.look, turn.is_late)? {
            return Pending;
        }
        cell.set(Turn { steps: turn.steps + 1, has_moved: true, ..turn });
        Ready(Ok(()))
    })
}
