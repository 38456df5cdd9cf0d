//! The lock-free hand-offs under loom, which tries the interleavings and the stale reads that the
//! memory model allows. A data race or a lost wake-up fails these tests.
#![allow(unsafe_code)]

#[allow(dead_code, reason = "the models do not need all of it")]
#[path = "../src/shm/protocol.rs"]
mod protocol;

#[path = "../src/endpoint/activity.rs"]
mod activity;

/// Loom's atomics, and a futex that never wakes by itself, so that a lost wake-up is a deadlock.
mod sync {
    use std::time::Duration;

    pub(super) use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering, fence};
    use loom::sync::{Condvar, Mutex};

    #[derive(Debug, Default)]
    pub(super) struct AtomicU32 {
        word: loom::sync::atomic::AtomicU32,
        queue: Mutex<()>,
        woken: Condvar,
    }

    impl std::ops::Deref for AtomicU32 {
        type Target = loom::sync::atomic::AtomicU32;

        fn deref(&self) -> &Self::Target {
            &self.word
        }
    }

    pub(super) fn futex_wait(futex: &AtomicU32, expected: u32, _: Duration) {
        let queue = futex.queue.lock().unwrap();
        if futex.load(Ordering::Relaxed) == expected {
            drop(futex.woken.wait(queue).unwrap());
        }
    }

    pub(super) fn futex_wake(futex: &AtomicU32) {
        let _queue = futex.queue.lock().unwrap();
        futex.woken.notify_all();
    }
}

use std::sync::Arc;
use std::time::Duration;

use Waiting::{Sleep, Spin};
use activity::Activity;
use loom::cell::UnsafeCell;
use protocol::{Bell, Credit, Cursor, Holders, PipeShape, Record, Rounds, Stamp};
use sync::{AtomicU64, Ordering};

/// Plain memory, on which loom reports any unordered access.
#[derive(Default)]
struct Plain(UnsafeCell<usize>);

// SAFETY: loom runs one thread at a time, and panics on an access that would be a race.
unsafe impl Sync for Plain {}

impl Plain {
    fn get(&self) -> usize {
        // SAFETY: see above.
        self.0.with(|value| unsafe { *value })
    }

    fn set(&self, new: usize) {
        // SAFETY: see above.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

/// Bells multiply the interleavings, and their fences could hide a missing ordering elsewhere.
/// So the long models spin, and short ones sleep.
#[derive(Clone, Copy)]
enum Waiting {
    Spin,
    Sleep,
}

impl Waiting {
    /// Sleeping follows `Wait::sit_out`: arm, look, sleep. Spinning gives up, as on a
    /// timeout, because loom cannot explore endless loops.
    fn until<T>(self, bell: &Bell, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        if let Spin = self {
            return look().or_else(|| {
                loom::thread::yield_now();
                look()
            });
        }
        loop {
            let armed = bell.arm();
            match look() {
                None => bell.sleep(armed, Duration::MAX),
                found => return found,
            }
        }
    }

    fn ring(self, bell: &Bell) {
        if let Sleep = self {
            let _ = bell.ring();
        }
    }
}

fn check<S: Send + Sync + 'static>(
    threads: usize,
    preemptions: usize,
    shared: fn() -> S,
    run: fn(&S, usize),
) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let shared = Arc::new(shared());
        let spawn = |index| {
            let shared = shared.clone();
            loom::thread::spawn(move || run(&shared, index))
        };
        let others: Vec<_> = (1..threads).map(spawn).collect();
        run(&shared, 0);
        others.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[derive(Default)]
struct Board {
    slots: [(Stamp, Plain); 6],
    bell: Bell,
}

fn play_rounds(board: &Board, rank: usize, size: usize, count: usize, waiting: Waiting) {
    let mut rounds = Rounds::new(rank, size, size == 2);
    for round in 1..=count {
        let (stamp, payload) = &board.slots[rounds.next_slot()];
        payload.set(10 * round + rank);
        rounds.publish(stamp);
        let Some(()) = waiting
            .until(&board.bell, || rounds.is_complete(|slot| &board.slots[slot].0).then_some(()))
        else {
            return;
        };
        waiting.ring(&board.bell);
        for other in (0..size).filter(|&other| other != rank) {
            assert_eq!(board.slots[rounds.slot_of(other)].1.get(), 10 * round + other);
        }
    }
}

#[test]
fn two_ranks_swap_their_slots_safely() {
    check(2, 3, Board::default, |board, rank| play_rounds(board, rank, 2, 3, Spin));
}

#[test]
fn no_rank_sleeps_through_the_end_of_a_round() {
    check(2, 2, Board::default, |board, rank| play_rounds(board, rank, 2, 2, Sleep));
    check(3, 1, Board::default, |board, rank| play_rounds(board, rank, 3, 1, Sleep));
}

#[test]
fn three_ranks_reuse_their_slots_safely() {
    check(3, 1, Board::default, |board, rank| play_rounds(board, rank, 3, 3, Spin));
}

#[derive(Default)]
struct Pipe {
    cells: [(Stamp, Plain); 8],
    /// One for each cache line of the bulk ring.
    bulk: [Plain; 4],
    credit: Credit,
    bells: [Bell; 2],
}

impl Pipe {
    fn contents(&self, record: Record) -> &Plain {
        if record.bulk == 0 { &self.cells[record.cell].1 } else { &self.bulk[record.offset / 64] }
    }
}

fn stream(pipe: &Pipe, end: usize, cells: usize, lengths: &[usize], waiting: Waiting) {
    let mut cursor = Cursor::new(PipeShape { cells, bulk_bytes: 256 });
    for (index, &len) in lengths.iter().enumerate() {
        if end == 0 {
            let Some(record) =
                waiting.until(&pipe.bells[0], || cursor.reserve(&pipe.credit, 0, len))
            else {
                return;
            };
            pipe.contents(record).set(index + 1);
            cursor.commit(&pipe.cells[record.cell].0, record);
            cursor.upcoming_lines().for_each(|offset| pipe.bulk[offset / 64].set(0));
        } else {
            let Some(record) =
                waiting.until(&pipe.bells[1], || cursor.peek(&pipe.cells[cursor.cell()].0))
            else {
                return;
            };
            assert_eq!((record.len(), pipe.contents(record).get()), (len, index + 1));
            if !cursor.release(&pipe.credit, record) {
                continue;
            }
        }
        waiting.ring(&pipe.bells[1 - end]);
    }
}

#[test]
fn a_pipe_reuses_a_cell_only_after_it_is_read() {
    check(2, 3, Pipe::default, |pipe, end| stream(pipe, end, 2, &[8, 64, 56], Spin));
}

#[test]
fn neither_end_of_a_pipe_sleeps_through_its_turn() {
    check(2, 2, Pipe::default, |pipe, end| stream(pipe, end, 1, &[8, 8], Sleep));
}

#[test]
fn a_reader_that_keeps_room_back_never_starves_the_writer() {
    check(2, 0, Pipe::default, |pipe, end| stream(pipe, end, 8, &[8; 10], Sleep));
}

#[test]
fn a_pipe_wraps_around_its_bulk_ring() {
    check(2, 1, Pipe::default, |pipe, end| stream(pipe, end, 8, &[64; 5], Spin));
}

/// A failure must wake every sleeper, though they share the bell with each other.
#[test]
fn one_ring_wakes_all_sleepers() {
    check(3, 2, <(Bell, AtomicU64)>::default, |(bell, failed), thread| {
        if thread == 0 {
            failed.store(1, Ordering::Relaxed);
            let _ = bell.ring();
        } else {
            Sleep.until(bell, || (failed.load(Ordering::Relaxed) == 1).then_some(()));
        }
    });
}

/// The endpoint's thread sleeps in `epoll`, for which a second bell stands.
#[test]
fn a_ring_is_relayed_to_the_thread_while_a_caller_sleeps_too() {
    check(3, 2, <(Bell, Bell, AtomicU64)>::default, |(bell, epoll, sent), thread| {
        let look = || (sent.load(Ordering::Relaxed) == 1).then_some(());
        match thread {
            0 => {
                sent.store(1, Ordering::Relaxed);
                if bell.ring() {
                    Sleep.ring(epoll);
                }
            }
            1 => _ = Sleep.until(bell, look),
            _ => {
                Sleep.until(epoll, || {
                    bell.arm_relay();
                    look()
                });
            }
        }
    });
}

#[test]
fn a_board_is_reused_only_after_its_last_reader() {
    let handed_out = || {
        let board = <(Holders, Plain)>::default();
        board.0.hand_to(2);
        board
    };
    check(3, 3, handed_out, |(holders, slot), thread| {
        if thread > 0 {
            assert_eq!(slot.get(), 0);
            holders.release();
        } else if holders.is_free() {
            slot.set(1);
        }
    });
}

/// The waker of the endpoint's thread, which remembers a wake that comes before the sleep.
#[derive(Default)]
struct EventFd(sync::AtomicU32);

impl EventFd {
    fn wake(&self) {
        self.0.swap(1, Ordering::Release);
        sync::futex_wake(&self.0);
    }

    fn sleep(&self) {
        while self.0.swap(0, Ordering::Acquire) == 0 {
            sync::futex_wait(&self.0, 0, Duration::MAX);
        }
    }
}

/// Each caller starts a call, and the second also waits in another. As in `endpoint::thread`, the
/// thread looks for work before it asks whether it may park, and not after.
#[test]
fn no_started_call_is_left_with_a_parked_thread() {
    type Shared = (Activity, AtomicU64, EventFd);
    fn run<const CALLERS: u64>((activity, started, waker): &Shared, thread: usize) {
        if thread > 0 {
            started.fetch_add(1, Ordering::Relaxed);
            if activity.post() {
                waker.wake();
            }
            if thread == 2 {
                activity.drive();
                activity.hand_over();
                waker.wake();
            }
            return;
        }
        while let seen = started.load(Ordering::Relaxed)
            && seen < CALLERS
        {
            if activity.may_park(seen > 0) {
                waker.sleep();
            }
        }
    }
    check(2, 4, Shared::default, run::<1>);
    check(3, 2, Shared::default, run::<2>);
}
