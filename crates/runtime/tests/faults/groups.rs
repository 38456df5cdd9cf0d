//! Many groups on one endpoint: what they cost, and what one's failure does to the others.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use dist_runtime::ErrorKind::{Aborted, LimitExceeded, Mismatch, PeerLost, Timeout};
use dist_runtime::ReduceOp::Sum;
use dist_runtime::{Call, Group, Init, Result, Store, init};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::process::{descriptors, die, status};
use crate::{LAYOUTS, Layout, PROMPT, SHORT, assert_fails, await_failure, await_ranks, backstage};
use crate::{everywhere, reach, sum};

#[test]
fn groups_with_pending_receives_take_no_threads_and_no_descriptors() {
    for layout in LAYOUTS {
        layout.ranks(4).run_bare(|rank| {
            let threads = status("Threads");
            let world = init()?;
            let others = || (0..4).filter(move |&other| other != rank);
            let form = |index: u32| world.subgroup(&format!("g{index}"), &[0, 1, 2, 3]);
            // More than there is room for boards.
            let groups: Vec<_> = (0..400).map(form).collect::<Result<_>>()?;
            let receive =
                |group: &Group, from| group.start([0_u32; 2], |it| Call::recv(it, from, 0));
            let all =
                groups.iter().flat_map(|group| others().map(move |from| receive(group, from)));
            let pending: Vec<_> = all.collect::<Result<_>>()?;
            groups.iter().try_for_each(|group| sum(group, 3))?;
            assert!(
                status("Threads") <= threads + 4 && descriptors().len() <= 37,
                "{:?}",
                descriptors()
            );
            for (index, group) in (0..400).zip(&groups).collect::<Vec<_>>().into_iter().rev() {
                others().try_for_each(|to| group.send(&[index, rank as u32], to, 0))?;
            }
            let expected =
                (0..400).flat_map(|index| others().map(move |from| Ok([index, from as u32])));
            assert!(pending.into_iter().map(|it| it.wait()).eq(expected));
            Ok(())
        });
    }
}

/// Counts requests, and the roll calls that this rank opens.
#[derive(Debug)]
struct Counting(Arc<dyn Store>, AtomicUsize, AtomicUsize);

macro_rules! count {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {$(
        fn $name(&self, $($argument: $kind),*) -> Result<$result> {
            self.1.fetch_add(1, Relaxed);
            self.0.$name($($argument),*)
        }
    )*};
}

impl Store for Counting {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.1.fetch_add(1, Relaxed);
        self.2.fetch_add(key.ends_with("/open").into(), Relaxed);
        self.0.set(key, value)
    }

    count! {
        get(key: &str, timeout: Duration) -> Vec<u8>;
        try_get(key: &str) -> Option<Vec<u8>>;
        add(key: &str, delta: i64) -> i64;
        compare_set(key: &str, expected: &[u8], desired: &[u8]) -> Option<Vec<u8>>;
        delete(key: &str) -> bool;
    }
}

#[test]
fn init_holds_three_roll_calls_and_a_fourth_with_a_rank_that_connects_by_itself() {
    Layout::Mixed.ranks(3).run_bare(|rank| {
        let store = Arc::new(Counting(backstage()?.store(), 0.into(), 0.into()));
        let init = Init::new().store(store.clone());
        sum(&*init.clone().connect()?, 5)?;
        assert_eq!(store.2.swap(0, Relaxed), if rank == 0 { 3 } else { 0 });
        if rank == 1 {
            let job = init.join()?;
            let cpu =
                dist_runtime::Backends::new(dist_runtime::find_backend("cpu", job.settings())?);
            sum(&dist_runtime::Group::connect(cpu, job.store(), 1, 3, job.options().clone())?, 5)?;
        } else {
            sum(&*init.connect()?, 5)?;
        }
        assert_eq!(store.2.load(Relaxed), if rank == 0 { 4 } else { 0 });
        Ok(())
    });
}

#[test]
fn subgroups_form_with_no_store_request() {
    Layout::Mixed.ranks(4).run_bare(|rank| {
        let store = Arc::new(Counting(backstage()?.store(), 0.into(), 0.into()));
        let world = Init::new().store(store.clone()).connect()?;
        let requests = store.1.load(Relaxed);
        sum(&world.subgroup("all", &[3, 1, 2, 0])?.split("halves", rank as u64 % 2, 0)?, 5)?;
        sum(&world.subgroup("alone", &[rank])?, 5)?;
        assert!(requests > 0 && store.1.load(Relaxed) == requests);
        Ok(())
    });
}

#[test]
fn subgroups_form_after_the_stores_host_has_exited() {
    for layout in LAYOUTS {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let ranks = layout.ranks(4).expendable(0).env("DIST_STORE_HOST", "auto");
        ranks.env("DIST_INIT_METHOD", format!("tcp://{port}")).run_bare(|rank| {
            let world = init()?;
            if rank == 0 {
                std::process::exit(0);
            }
            let gone = world.job().store().get("never set", PROMPT).unwrap_err();
            assert_eq!(gone.kind(), PeerLost, "{gone}");
            Ok(sum(&world.subgroup("rest", &[1, 2, 3])?.split("again", 0, 0)?, 5)?)
        });
    }
}

#[test]
fn another_name_in_a_split_or_another_order_of_members_is_a_mismatch_at_once() {
    everywhere(4, &[], |world| {
        let (is_odd, started) = (world.rank() == 2, Instant::now());
        let outcome = world.split(if is_odd { "dp" } else { "tp" }, 0, 0);
        assert_fails(outcome, Mismatch, 2, &["rank 2: dp", "ranks 0-1, 3: tp"]);
        let outcome = world.subgroup("listed", if is_odd { &[1, 0, 2, 3] } else { &[0, 1, 2, 3] });
        assert_fails(outcome, Mismatch, None, &["the order of the members differs", "rank 2"]);
        assert!(started.elapsed() < PROMPT);
        let colour = world.rank() as u64 / 2;
        Ok(sum(&world.split(&format!("a name for colour {colour}"), colour, 0)?, 1)?)
    });
}

#[test]
fn a_member_that_comes_too_late_is_told_so_and_all_can_try_again() {
    everywhere(3, &[], |world| {
        if world.rank() == 2 {
            await_ranks(world.job(), "gave up", 0..2)?;
        }
        let hurried = world.with_timeout(if world.rank() == 2 { PROMPT } else { SHORT });
        let outcome = hurried.subgroup("all", &[0, 1, 2]).and_then(|group| group.barrier());
        assert_fails(outcome, Timeout, 2, &["rank 2 did not join"]);
        reach(world.job(), "gave up")?;
        Ok(sum(&world.subgroup("all", &[0, 1, 2])?, 1)?)
    });
}

#[test]
fn a_group_that_fails_in_the_middle_of_frames_leaves_the_others_traffic_whole() {
    const LEN: usize = 3 << 18;
    everywhere(2, &[], |world| {
        let other = 1 - world.rank();
        let message = |round: u32, from: usize| {
            Vec::from_iter((0..LEN as u32).map(|it| it ^ round << 24 ^ from as u32))
        };
        let exchange = |group: &Group, sent: Vec<u32>| {
            group.start_batch((sent, vec![0_u32; LEN]), |(sent, got)| {
                vec![
                    Call::send(&*sent, other, 0),
                    Call::send(&sent[..LEN / 4], other, 1),
                    Call::recv(got, other, 0),
                ]
            })
        };
        for round in 0..12 {
            let doomed = world.subgroup("doomed", &[0, 1])?;
            let endless: Vec<_> =
                (0..4).map(|_| exchange(&doomed, vec![u32::MAX; LEN])).collect::<Result<_>>()?;
            let reduce = doomed.start(vec![1_u32; LEN], |it| Call::all_reduce(it, Sum))?;
            let whole = exchange(&world, message(round, world.rank()))?;
            if world.rank() == round as usize % 2 {
                endless[0].wait_timeout(Duration::from_micros(100 << (round / 2)));
                doomed.abort("enough");
            }
            assert!(whole.wait()?.1 == message(round, other));
            let mut quarter = vec![0_u32; LEN / 4];
            world.recv(&mut quarter, other, 1)?;
            assert!(quarter == message(round, other)[..LEN / 4]);
            assert_fails(await_failure(&doomed), Aborted, round as usize % 2, &[]);
            // The buffers come back, and are not touched again.
            let mut back = Vec::from_iter(endless.into_iter().map(|it| it.finish().0.1));
            back.push(reduce.finish().0);
            back.iter_mut().for_each(|buffer| buffer.fill(7));
            sum(&world, LEN / 4)?;
            assert!(back.iter().all(|buffer| *buffer == vec![7; LEN]));
        }
        Ok(())
    });
}

#[test]
fn a_death_fails_the_groups_that_hold_that_rank_and_no_others() {
    everywhere(4, &[3], |world| {
        let pair = world.split("pair", world.rank() as u64 / 2, 0)?;
        reach(world.job(), "formed")?;
        if world.rank() == 3 {
            await_ranks(world.job(), "formed", 0..4).map(|()| die())?;
        }
        assert_fails(await_failure(&world), PeerLost, 3, &["died"]);
        match world.rank() {
            2 => drop(assert_fails(await_failure(&pair), PeerLost, 3, &["died"])),
            _ => sum(&pair.split("again", 0, 0)?, 100_000)?,
        }
        Ok(())
    });
}

#[test]
fn a_rank_that_is_out_of_descriptors_is_named() {
    Layout::Tcp.ranks(8).expendable(5).run_bare(|rank| {
        let world = init()?;
        reach(world.job(), "formed")?;
        await_ranks(world.job(), "formed", 0..8)?;
        if rank == 5 {
            setrlimit(Resource::Nofile, Rlimit { current: Some(3), maximum: Some(3) })?;
        }
        // Ranks three apart have no connection yet.
        let outcome = world.all_to_all(&[0_u8; 8], &mut [0_u8; 8]).and_then(|()| world.barrier());
        assert_fails(outcome, LimitExceeded, 5, &["rank 5 (", "ulimit -n"]);
        if rank == 5 { std::process::exit(0) } else { Ok(()) }
    });
}
