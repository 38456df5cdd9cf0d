//! Newcomers, with threads for ranks and the test in the launcher's place.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use dist_runtime::auth::{Credentials, Token};
use dist_runtime::membership::{Change, alive_key, append};
use dist_runtime::topology::{Axis, Sizes};
use dist_runtime::{
    Engine, EngineConfig, Environment, ErrorKind, Group, Init, PrefixStore, Result,
};
use dist_store::{ClientOptions, ServerOptions, TcpServer, TcpStore};

use crate::assert_says;

const LONG: Duration = Duration::from_secs(60);

struct Launcher(TcpServer);

fn credentials() -> Credentials {
    Credentials::new("job", Some(Token::new("token")))
}

impl Launcher {
    fn new() -> Self {
        Self(TcpServer::bind("127.0.0.1", 0, &ServerOptions::new(credentials())).unwrap())
    }

    /// A rank of a world that began with `size`; those from `size` on are newcomers.
    fn init(&self, rank: usize, size: usize) -> Init {
        let address = self.0.local_addr();
        let mut variables = Environment::default();
        variables.extend([
            ("RANK", rank.to_string()),
            ("WORLD_SIZE", size.max(rank + 1).to_string()),
            ("MASTER_ADDR", address.ip().to_string()),
            ("MASTER_PORT", address.port().to_string()),
            ("DIST_LAUNCHER_STORE", address.to_string()),
        ]);
        variables.extend([
            ("DIST_JOB_ID", "job"),
            ("DIST_TOKEN", "token"),
            ("DIST_LAUNCHER_KEYS", "keys"),
        ]);
        variables.extend((rank >= size).then_some(("DIST_NEWCOMER", "1")));
        Init::new().environment(variables).timeout(LONG)
    }

    fn changes(&self) -> Vec<Change> {
        let options = ClientOptions::new(credentials(), LONG);
        let store = TcpStore::connect("127.0.0.1", self.0.local_addr().port(), &options).unwrap();
        let keys = PrefixStore::new("keys", Arc::new(store));
        (0..).map_while(|index| Change::read(&keys, index, Duration::ZERO).unwrap()).collect()
    }
}

fn on_threads(ranks: usize, body: impl Fn(usize) -> Result<()> + Sync) {
    thread::scope(|threads| {
        let body = &body;
        (0..ranks).for_each(|rank| _ = threads.spawn(move || body(rank).unwrap()));
    });
}

fn await_newcomers(group: &Group) -> Result<()> {
    let began = Instant::now();
    while !group.has_newcomers()? {
        assert!(began.elapsed() < LONG);
        thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

fn grow_to(mut group: Group, size: usize) -> Result<Group> {
    while group.size() < size {
        group = await_newcomers(&group).and_then(|()| group.grow(LONG))?;
    }
    Ok(group)
}

#[test]
fn newcomers_follow_the_members_and_know_that_they_are_new() {
    for first in [1, 3] {
        let launcher = Launcher::new();
        on_threads(first + 3, |rank| {
            let world = launcher.init(rank, first).connect()?;
            assert_eq!(world.job().is_newcomer(), rank >= first);
            let group = grow_to(world.group().clone(), first + 3)?;
            assert_eq!(group.all_gather_value(&rank)?, group.members());
            assert!(group.members().starts_with(&Vec::from_iter(0..first)));
            assert!(!group.has_newcomers()? && group.recent_failures().is_empty());
            Ok(())
        });
        let mut admitted =
            Vec::from_iter(launcher.changes().into_iter().flat_map(|it| it.admitted));
        admitted.sort_unstable();
        admitted.dedup();
        assert_eq!(admitted, Vec::from_iter(first..first + 3));
    }
}

#[test]
fn a_newcomer_that_gave_up_or_has_other_settings_does_not_harm_the_members() {
    let (launcher, gave_up, is_refused) =
        (Launcher::new(), Barrier::new(3), AtomicBool::new(false));
    on_threads(3, |rank| {
        if rank == 2 {
            let impatient = launcher.init(2, 2).timeout(Duration::from_secs(2)).connect();
            assert_eq!(impatient.unwrap_err().kind(), ErrorKind::Timeout);
            gave_up.wait();
            let odd = launcher.init(3, 2).set("deterministic", true).connect();
            is_refused.store(true, Relaxed);
            assert_says(&odd.unwrap_err(), &["configuration differs", "rank 3"]);
            return Ok(());
        }
        let world = launcher.init(rank, 2).connect()?;
        gave_up.wait();
        let mut group = world.group().clone();
        while !group.broadcast_value(Some(&is_refused.load(Relaxed)), 0)? {
            if group.has_newcomers()? {
                group = group.grow(LONG)?;
            }
        }
        assert_eq!(group.all_gather_value(&rank)?, [0, 1]);
        Ok(())
    });
}

#[test]
fn a_newcomer_that_hangs_has_no_vote_and_the_other_is_admitted_next_time() {
    let launcher = Launcher::new();
    on_threads(2, |rank| {
        let world = launcher.init(rank, 1).connect()?;
        if rank == 0 {
            let store = world.job().store();
            // Rank 7 arrives for the first time, and does no more.
            store.lease(&alive_key(7), b"+")?;
            append(&*store, "arrivals", 0, &[7, 0])?;
            store.get("arrivals/1", LONG)?;
            let alone = world.grow(Duration::from_secs(1))?;
            assert_eq!(alone.members(), [0]);
            return grow_to(alone, 2)?.barrier();
        }
        assert_eq!(world.members(), [0, 1]);
        world.barrier()
    });
    assert!(launcher.changes().iter().all(|it| it.admitted == [1] && it.left_out.is_empty()));
}

#[test]
fn the_launchers_hear_of_a_rank_that_is_left_out_and_not_of_one_that_left() {
    let (launcher, formed, over) = (Launcher::new(), Barrier::new(5), Barrier::new(4));
    on_threads(5, |rank| {
        let world = launcher.init(rank, 5).connect()?;
        formed.wait();
        if rank == 4 {
            return Ok(());
        }
        if rank != 1 {
            assert_eq!(world.shrink(Duration::from_secs(2))?.members(), [0, 2, 3]);
        }
        over.wait();
        Ok(())
    });
    assert_eq!(launcher.changes(), [Change { admitted: Vec::new(), left_out: vec![1] }]);
}

#[test]
fn an_engine_is_formed_again_after_a_loss_and_with_a_newcomer() {
    let launcher = Launcher::new();
    let config = |sizes| {
        let mut config = EngineConfig::new(sizes);
        (config.pin, config.min_memory_percent) = (false, Some(0));
        config
    };
    let [four, three] =
        [Sizes::default().pp(2).attn_tp(2), Sizes::default().attn_tp(3)].map(config);
    on_threads(5, |rank| {
        let mut engine = Engine::start_with(&four, launcher.init(rank, 4))?;
        if rank == 1 {
            _ = engine.world().barrier();
            return Ok(());
        }
        if rank < 4 {
            let lost = engine.world().barrier().and(engine.world().barrier());
            assert_eq!(lost.unwrap_err().kind(), ErrorKind::PeerLost);
            let rest = engine.world().shrink(LONG)?;
            assert_eq!(engine.reform(&rest, &four).unwrap_err().kind(), ErrorKind::Config);
            engine = engine.reform(&rest, &three)?;
            assert_eq!(engine.group(Axis::AttnTp)?.all_gather_value(&rank)?, [0, 2, 3]);
            engine = engine.reform(&grow_to(rest, 4)?, &four)?;
        }
        let pair = if rank < 3 { [0, 2] } else { [3, 4] };
        assert_eq!(engine.group(Axis::AttnTp)?.all_gather_value(&rank)?, pair);
        assert_eq!(engine.place().coordinate(Axis::Pp), usize::from(rank >= 3));
        engine.world().barrier()
    });
}
