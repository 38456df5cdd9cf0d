//! Sends and receives beyond what every backend promises.

use std::time::Duration;

use dist_core::{Call, ErrorKind, ReduceOp};

use crate::{Layout, ranks_with, set};

const LAYOUTS: [Layout; 3] = [Layout::Shm, Layout::Tcp, Layout::Encrypted];

#[test]
fn threads_share_a_peer_while_collectives_run() {
    for layout in LAYOUTS {
        ranks_with(2, layout, |_, options| set(options, "cpu.chunk_bytes", 1024)).run(|group| {
            let peer = 1 - group.rank();
            let message = |from: usize, tag: u32, round: u32| {
                let len = (round * 7919 + tag * 104_729) % 3000 * (round % 3);
                Vec::from_iter(
                    (0..len).map(|index| index ^ round ^ tag << 16 ^ (from as u32) << 24),
                )
            };
            std::thread::scope(|threads| {
                for tag in 0..3 {
                    threads.spawn(move || {
                        (0..100).for_each(|round| {
                            group.send(&message(1 - peer, tag, round), peer, tag).unwrap()
                        });
                    });
                    threads.spawn(move || {
                        for expected in (0..100).map(|round| message(peer, tag, round)) {
                            let mut got = vec![0_u32; expected.len()];
                            group.recv(&mut got, peer, tag).unwrap();
                            assert_eq!(got, expected);
                        }
                    });
                }
                for round in 0..100_u32 {
                    let mut sum = [round];
                    group.all_reduce(&mut sum, ReduceOp::Sum)?;
                    assert_eq!(sum, [2 * round]);
                }
                Ok(())
            })
        });
    }
}

#[test]
fn a_message_outlives_its_sender_and_then_the_sender_is_named() {
    for (layout, sender) in LAYOUTS.into_iter().flat_map(|layout| [(layout, 0), (layout, 1)]) {
        ranks_with(2, layout, |_, _| {}).run(move |world| {
            let group = world.subgroup("pair", &[0, 1])?;
            if group.rank() == sender {
                group.send(&[7_u8], 1 - sender, 3)?;
                drop(group);
                return world.barrier();
            }
            world.barrier()?;
            let mut got = [0_u8];
            group.recv(&mut got, sender, 3)?;
            assert_eq!(got, [7]);
            let error = group.recv(&mut got, sender, 3).unwrap_err();
            assert_eq!(
                (error.kind(), error.peer()),
                (ErrorKind::PeerLost, Some(sender)),
                "{error}"
            );
            Ok(())
        });
    }
}

#[test]
fn a_message_that_does_not_fit_is_an_error_and_writes_nothing() {
    for layout in LAYOUTS {
        ranks_with(2, layout, |_, _| {}).run(|group| {
            let mut got = [0_i32; 4];
            let error = match group.rank() {
                0 => group.send(&[1.0_f32; 4], 1, 0).and_then(|()| group.barrier()).unwrap_err(),
                _ => group.recv(&mut got, 0, 0).unwrap_err(),
            };
            assert_eq!((error.kind(), got), (ErrorKind::Mismatch, [0; 4]));
            assert!(
                error.message().contains("send (f32, count 4")
                    && error.message().contains("recv (i32"),
                "{error}"
            );
            Ok(())
        });
    }
}

#[test]
fn past_its_credit_a_send_waits_for_its_receive() {
    for layout in LAYOUTS {
        ranks_with(2, layout, |_, options| set(options, "cpu.stash_bytes", 10_000)).run(|group| {
            if group.rank() == 1 {
                group.barrier()?;
                for tag in (0..30).rev() {
                    let mut got = [0; 250];
                    group.recv(&mut got, 0, tag)?;
                    assert_eq!(got, [tag; 250]);
                }
                return Ok(());
            }
            let send = |tag| group.start([tag; 250], |it| Call::send(&*it, 1, tag));
            let pending = (0..30).map(send).collect::<Result<Vec<_>, _>>()?;
            assert!(pending[..8].iter().all(|it| it.wait_timeout(Duration::from_secs(20))));
            assert!(!pending[12].wait_timeout(Duration::from_millis(100)));
            group.barrier()?;
            pending.into_iter().try_for_each(|it| it.wait().map(drop))
        });
    }
}

/// Credit comes back late and in steps, which must never hold up a send that is within it.
#[test]
fn sends_within_their_credit_never_wait_for_a_receive() {
    for layout in LAYOUTS {
        ranks_with(2, layout, |_, options| set(options, "cpu.stash_bytes", 10_000)).run(|world| {
            let group = world.subgroup("messages", &[0, 1])?;
            for round in 0..500_u32 {
                let (count, mut got) = (1 + round % 8, [0; 280]);
                for _ in (0..count).filter(|_| group.rank() == 0) {
                    group.send(&[round; 280], 1, 0)?;
                }
                world.barrier()?;
                for _ in (0..count).filter(|_| group.rank() == 1) {
                    group.recv(&mut got, 0, 0)?;
                    assert_eq!(got, [round; 280]);
                }
                world.barrier()?;
            }
            Ok(())
        });
    }
}

#[test]
fn a_panic_in_a_scope_ends_its_pending_receive() {
    ranks_with(2, Layout::Shm, |_, _| {}).run(|group| {
        let (group, mut got) = (group.with_timeout(Duration::MAX), [0_u8]);
        if group.rank() == 1 {
            let error = group.recv(&mut got, 0, 0).unwrap_err();
            assert_eq!((error.kind(), error.peer()), (ErrorKind::Aborted, Some(0)));
            return Ok(());
        }
        let scope = std::panic::AssertUnwindSafe(|| {
            group.scope::<()>(|scope| {
                std::mem::forget(scope.start(Call::recv(&mut got, 1, 0))?);
                std::panic::resume_unwind(Box::new(()))
            })
        });
        assert!(std::panic::catch_unwind(scope).is_err());
        Ok(())
    });
}

/// Among 9 ranks, 5 has no standing link to 2 or 8, and hears only of the first to leave.
#[test]
fn a_forming_group_misses_members_that_are_no_neighbours() {
    let store = std::sync::Arc::new(dist_core::MemoryStore::new());
    ranks_with(9, Layout::Shm, |_, _| {}).run(move |outer| {
        let options = outer.options().clone();
        let mut world =
            Some(dist_core::Group::connect(crate::cpu(), store.clone(), outer.rank(), 9, options)?);
        for leaver in [4, 8] {
            outer.barrier()?;
            world.take_if(|world| world.rank() == leaver);
            // Until a rank has heard that 4 has left, it would pass on 8's goodbye.
            if let Some(world) = world.as_ref().filter(|_| leaver == 4) {
                assert_eq!(world.subgroup("gone", &[world.rank(), 4]).unwrap_err().peer(), Some(4));
            }
        }
        if let Some(world) = world.as_ref().filter(|world| world.rank() == 5) {
            let error = world.subgroup("far", &[5, 8]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
        }
        outer.barrier()
    });
}
