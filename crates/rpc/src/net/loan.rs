//! Memory that a call has lent to its connection.
//!
//! The memory is touched only under its loan's lock, and only while the loan lists it. Dropping the
//! [`Lease`] empties that list. Pages travel in pieces, each a frame, so a loan can end at any time
//! and leave the connection whole: the rest of a piece is then sent from a copy, or read and dropped.
#![allow(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::slice;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use dist_core::DType;
use dist_core::backend::RawBuf;
use dist_core::fork::Owner;
use dist_net::{Stream, attempt};

use super::channel::PeerChannel;
use super::frame::{self, Malformed};
use crate::lock;

/// The most that other frames wait behind, and that is copied when a loan ends early.
const PIECE: usize = 1 << 20;
const PAGES_PER_SYSTEM_CALL: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Direction {
    Send,
    Receive,
}

#[derive(Debug, Default)]
struct State {
    /// What has not been moved yet, counted in bytes. None is empty.
    pages: VecDeque<RawBuf>,
    /// The bytes that have not been moved, even once `pages` has been taken back.
    left: usize,
    /// The connection has failed, or the peer has withdrawn its pages.
    cut_short: bool,
    /// The unsent part of the current piece: these bytes, and then so many from `pages`.
    own: Vec<u8>,
    piece: usize,
}

impl State {
    /// The next `bytes` bytes.
    fn front(&self, mut bytes: usize) -> impl Iterator<Item = RawBuf> {
        self.pages.iter().map_while(move |page| {
            let count = page.count.min(bytes);
            bytes -= count;
            (count > 0).then(|| page.part(0, count))
        })
    }

    fn readable(&self, bytes: usize) -> impl Iterator<Item = &[u8]> {
        // SAFETY: listed pages are lent, and stay listed while `self` is borrowed.
        self.front(bytes).map(|page| unsafe { slice::from_raw_parts(page.ptr, page.count) })
    }

    /// # Safety
    /// The loan must be for receiving, and only 0 and 1 may be written to a page of bools.
    unsafe fn writable(&mut self, bytes: usize) -> impl Iterator<Item = (&mut [u8], DType)> {
        self.front(bytes).map(|page| {
            // SAFETY: as in `readable`, and pages for receiving are lent exclusively.
            (unsafe { slice::from_raw_parts_mut(page.ptr, page.count) }, page.dtype)
        })
    }

    fn advance(&mut self, mut bytes: usize) {
        while let Some(page) = self.pages.front_mut().filter(|_| bytes > 0) {
            let count = page.count.min(bytes);
            *page = page.part(count, page.count - count);
            (bytes, self.left) = (bytes - count, self.left - count);
            if page.count == 0 {
                self.pages.pop_front();
            }
        }
    }
}

/// How far [`Loan::write_piece`] got.
pub(super) enum Written {
    Part,
    Piece,
    LastPiece,
}

#[derive(Debug)]
pub(crate) struct Loan {
    /// The call's id.
    id: u64,
    direction: Direction,
    has_bools: bool,
    state: Mutex<State>,
    ended: Condvar,
}

impl Loan {
    /// Goes on with the current piece, or begins the next. Nothing else may be written to `stream`
    /// after a [part](Written::Part).
    pub(super) fn write_piece(&self, mut stream: &Stream) -> io::Result<Written> {
        let state = &mut *lock(&self.state);
        if state.own.is_empty() && state.piece == 0 {
            if state.pages.is_empty() {
                // An empty piece tells the peer that the rest was withdrawn.
                state.left = 0;
            }
            state.piece = state.left.min(PIECE);
            state.own = frame::piece_head(self.id, state.piece);
        }
        while !state.own.is_empty() || state.piece > 0 {
            let own = Some(&*state.own).filter(|own| !own.is_empty());
            let parts = own.into_iter().chain(state.readable(state.piece));
            let parts: Vec<_> = parts.take(PAGES_PER_SYSTEM_CALL).map(IoSlice::new).collect();
            let Some(sent) = attempt(|| stream.write_vectored(&parts))? else {
                return Ok(Written::Part);
            };
            let from_pages = sent.saturating_sub(state.own.len());
            state.own.drain(..sent - from_pages);
            state.piece -= from_pages;
            state.advance(from_pages);
        }
        Ok(if self.wake_if_moved(state) { Written::LastPiece } else { Written::Piece })
    }

    /// A piece of `bytes` bytes is about to arrive.
    pub(super) fn expect(&self, bytes: usize) -> Result<(), Malformed> {
        if bytes == 0 {
            self.cut_short();
        }
        (bytes <= lock(&self.state).left).then_some(()).ok_or(Malformed)
    }

    /// Reads up to `bytes` bytes straight into the pages. `None` if they must go through
    /// [`fill`](Self::fill).
    pub(super) fn read(&self, mut stream: &Stream, bytes: usize) -> Option<io::Result<usize>> {
        let state = &mut *lock(&self.state);
        if self.direction == Direction::Send || self.has_bools || state.pages.is_empty() {
            return None;
        }
        // SAFETY: it is for receiving, and any bytes are valid in all but bools.
        let pages = unsafe { state.writable(bytes) }.take(PAGES_PER_SYSTEM_CALL);
        let mut parts: Vec<_> = pages.map(|(page, _)| IoSliceMut::new(page)).collect();
        Some(stream.read_vectored(&mut parts).inspect(|&read| {
            state.advance(read);
            self.wake_if_moved(state);
        }))
    }

    /// Copies `bytes` into the pages, unless they have been taken back.
    pub(super) fn fill(&self, bytes: &[u8]) -> Result<(), Malformed> {
        let (state, mut rest) = (&mut *lock(&self.state), bytes);
        if self.direction == Direction::Send {
            return Err(Malformed);
        }
        // SAFETY: it is for receiving, and bools are checked first.
        for (page, dtype) in unsafe { state.writable(bytes.len()) } {
            let taken = rest.split_off(..page.len()).ok_or(Malformed)?;
            if dtype == DType::Bool && taken.iter().any(|&byte| byte > 1) {
                return Err(Malformed);
            }
            page.copy_from_slice(taken);
        }
        state.advance(bytes.len());
        self.wake_if_moved(state);
        Ok(())
    }

    fn cut_short(&self) {
        lock(&self.state).cut_short = true;
        self.ended.notify_all();
    }

    fn wake_if_moved(&self, state: &State) -> bool {
        if state.left == 0 {
            self.ended.notify_all();
        }
        state.left == 0
    }
}

/// One connection's loans. Calls flow one way on it, so their ids do not clash.
#[derive(Default)]
pub(super) struct Loans {
    all: Mutex<HashMap<(u64, Direction), Arc<Loan>>>,
    receiving: AtomicUsize,
}

impl Loans {
    pub(super) fn get(&self, id: u64, direction: Direction) -> Option<Arc<Loan>> {
        lock(&self.all).get(&(id, direction)).cloned()
    }

    pub(super) fn expect_pieces(&self) -> bool {
        self.receiving.load(SeqCst) > 0
    }

    pub(super) fn cut_short(&self) {
        lock(&self.all).values().for_each(|loan| loan.cut_short());
    }
}

/// The lender's side of a loan. Once it is dropped, nothing touches the pages again.
pub(crate) struct Lease {
    owner: Owner,
    channel: Arc<PeerChannel>,
    loan: Arc<Loan>,
}

impl Lease {
    /// Lends `pages` for the call `id`.
    ///
    /// # Safety
    /// Until the lease is dropped, the pages must be host memory that nobody else writes. For
    /// receiving they must be writable and disjoint, and nobody else may read them.
    pub(crate) unsafe fn new(
        channel: &Arc<PeerChannel>,
        id: u64,
        direction: Direction,
        pages: &[RawBuf],
    ) -> Self {
        let as_bytes = |page: &RawBuf| {
            let dtype = if page.dtype == DType::Bool { DType::Bool } else { DType::Bytes };
            RawBuf::host(page.ptr, page.bytes(), dtype)
        };
        let pages: VecDeque<_> = pages.iter().map(as_bytes).filter(|it| it.count > 0).collect();
        let has_bools = pages.iter().any(|page| page.dtype == DType::Bool);
        let left = pages.iter().fold(0, |sum: usize, page| sum.saturating_add(page.count));
        let state = Mutex::new(State { pages, left, ..State::default() });
        let loan = Arc::new(Loan { id, direction, has_bools, state, ended: Condvar::new() });
        let this = Self { owner: Owner::current(), channel: Arc::clone(channel), loan };
        channel.loans.receiving.fetch_add(usize::from(direction == Direction::Receive), SeqCst);
        lock(&channel.loans.all).insert((id, direction), Arc::clone(&this.loan));
        if channel.check().is_err() {
            this.loan.cut_short();
        }
        this
    }

    /// Waits until all has been moved or cannot be. `None` if `time` passes first.
    pub(crate) fn is_moved_within(&self, time: Duration) -> Option<bool> {
        let goes_on = |state: &mut State| state.left > 0 && !state.cut_short;
        let waited = self.loan.ended.wait_timeout_while(lock(&self.loan.state), time, goes_on);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        (!goes_on(&mut state)).then_some(state.left == 0)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A forked child has no thread that could touch its copy of the pages.
        if self.owner.is_inherited() {
            return;
        }
        let Loan { id, direction, state, .. } = &*self.loan;
        {
            let state = &mut *lock(state);
            let (mut own, piece) = (std::mem::take(&mut state.own), state.piece);
            state.readable(piece).for_each(|page| own.extend_from_slice(page));
            state.advance(piece);
            (state.own, state.piece, state.pages) = (own, 0, VecDeque::new());
        }
        let loans = &self.channel.loans;
        lock(&loans.all).remove(&(*id, *direction));
        loans.receiving.fetch_sub(usize::from(*direction == Direction::Receive), SeqCst);
    }
}
