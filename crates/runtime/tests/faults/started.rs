//! Many calls in flight, and the ways to wait for them.

use std::future::IntoFuture;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use dist_runtime::ErrorKind::{Aborted, Mismatch, PeerLost, Timeout};
use dist_runtime::ReduceOp::Sum;
use dist_runtime::{Call, DType, Envelope, Result, wait_any};

use crate::process::status;
use crate::{
    LONG, Layout, PROMPT, SHORT, assert_fails, await_failure, await_ranks, everywhere, reach, sum,
};

/// The simplest executor. It polls only when woken, so a lost wake-up is a hang.
fn block_on<F: IntoFuture>(future: F) -> F::Output {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let (mut future, waker) =
        (pin!(future.into_future()), Arc::new(Unpark(thread::current())).into());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

#[test]
fn a_send_does_not_wait_for_the_rest_of_an_earlier_batch() {
    everywhere(2, &[], |world| {
        let mut got = [0_u32];
        if world.rank() == 1 {
            world.recv(&mut got, 0, 0)?;
            world.recv(&mut got, 0, 0)?;
            return Ok(world.send(&got, 0, 1)?);
        }
        world.scope(|scope| {
            scope.start_batch([Call::send(&[1_u32], 1, 0), Call::recv(&mut got, 1, 1)])?;
            world.send(&[2_u32], 1, 0)
        })?;
        assert_eq!(got, [2]);
        Ok(())
    });
}

#[test]
fn sixteen_mebibytes_of_small_sends_return_while_their_receiver_makes_no_call() {
    const COUNT: u64 = (16 << 20) / (2048 + 128);
    everywhere(2, &[], |world| {
        if world.rank() == 1 {
            (0..COUNT).try_for_each(|value| world.send(&[value; 256], 0, 0))?;
            reach(world.job(), "sent")?;
            // Its thread sends the rest.
            return Ok(await_ranks(world.job(), "received", [0])?);
        }
        await_ranks(world.job(), "sent", [1])?;
        let mut got = [0_u64; 256];
        for value in 0..COUNT {
            world.recv(&mut got, 1, 0)?;
            assert_eq!(got, [value; 256]);
        }
        Ok(reach(world.job(), "received")?)
    });
}

#[test]
fn ten_thousand_receives_take_no_thread_and_match_in_any_order() {
    everywhere(2, &[], |world| {
        if world.rank() == 1 {
            world.barrier()?;
            return Ok((0..10_000_u32).rev().try_for_each(|tag| world.send(&[tag], 0, tag))?);
        }
        let threads = status("Threads");
        let start = |tag| world.start([0_u32], |it| Call::recv(it, 1, tag));
        let pending: Vec<_> = (0..10_000).map(start).collect::<Result<_>>()?;
        assert_eq!(status("Threads"), threads);
        world.barrier()?;
        assert!(pending.into_iter().map(|it| it.wait()).eq((0..10_000).map(|tag| Ok([tag]))));
        Ok(())
    });
}

#[test]
fn started_calls_end_while_their_caller_makes_no_call() {
    for len in [1, 1 << 20] {
        everywhere(3, &[], |world| {
            let mut values = vec![1_u32; len];
            if world.rank() > 0 {
                thread::sleep(Duration::from_millis(30));
                world.all_reduce(&mut values, Sum)?;
                world.recv(&mut values, 0, 0)?;
                return Ok(reach(world.job(), "done")?);
            }
            let reduce = world.start(values.clone(), |it| Call::all_reduce(it, Sum))?;
            let sends = world
                .start_batch(values, |it| vec![Call::send(&*it, 1, 0), Call::send(&*it, 2, 0)])?;
            await_ranks(world.job(), "done", 1..3)?;
            assert!(reduce.wait()? == vec![3; len] && sends.wait().is_ok());
            Ok(())
        });
    }
}

#[test]
fn a_started_call_keeps_its_deadline_with_nobody_waiting() {
    for call in 0..2 {
        everywhere(2, &[], |world| {
            let hurried = world.with_timeout(SHORT);
            let start = || {
                hurried.start([0_u8], |it| {
                    [Call::barrier(), Call::recv(it, 1, 0)].into_iter().nth(call).unwrap()
                })
            };
            let pending = (world.rank() == 0).then(start).transpose()?;
            assert_fails(await_failure(&world), Timeout, 1, &["waiting for rank 1"]);
            assert!(pending.is_none_or(|it| it.wait().is_err()));
            Ok(())
        });
    }
}

#[test]
fn pending_calls_are_futures() {
    everywhere(3, &[], |world| {
        let (rank, group) = (world.rank(), world.group());
        Ok(block_on(async {
            for round in 0..200_u64 {
                if round % 50 == rank as u64 {
                    thread::sleep(Duration::from_millis(5));
                }
                let got = group.start([0], |it| Call::recv(it, (rank + 2) % 3, 0))?;
                let [total] = group.start([round], |it| Call::all_reduce(it, Sum))?.await?;
                group.start([total], |it| Call::send(&*it, (rank + 1) % 3, 0))?.await?;
                got.done().await;
                assert_eq!(got.finish(), ([3 * round], Ok(())));
            }
            Result::<()>::Ok(())
        })?)
    });
}

#[test]
fn waits_with_a_timeout_harm_nothing_and_wait_any_finds_the_first() {
    everywhere(2, &[], |world| {
        let groups = [world.subgroup("a", &[0, 1])?, world.subgroup("b", &[0, 1])?];
        if world.rank() == 1 {
            for which in [1, 0] {
                world.barrier()?;
                thread::sleep(Duration::from_millis(20));
                groups[which].send(&[which as u8 + 5], 0, 0)?;
            }
            return Ok(());
        }
        let [first, second] =
            groups.each_ref().map(|it| it.start([0_u8], |it| Call::recv(it, 1, 0)));
        let (first, second) = (first?, second?);
        assert!(!first.wait_timeout(Duration::from_millis(30)));
        assert_eq!(wait_any([&first, &second], Duration::from_millis(30)), None);
        world.barrier()?;
        assert_eq!(wait_any([&first, &second], LONG), Some(1));
        world.barrier()?;
        assert_eq!((first.wait()?, second.wait()?), ([5], [6]));
        Ok(())
    });
}

#[test]
fn a_receive_that_is_dropped_or_cancelled_takes_no_message() {
    everywhere(2, &[], |world| {
        if world.rank() == 1 {
            world.barrier()?;
            return Ok((1..=2_u8).try_for_each(|value| world.send(&[value], 0, 7))?);
        }
        drop(world.start([0_u8], |it| Call::recv(it, 1, 7))?);
        let any = world.start(([9_u8], Envelope::default()), |(it, from)| {
            Call::recv_up_to(it, None, 7, from)
        })?;
        assert!(any.cancel()?);
        let ((buffer, _), outcome) = any.finish();
        assert_fails(outcome, Aborted, None, &["cancelled"]);
        let kept = world.start(buffer, |it| Call::recv(it, 1, 7))?;
        world.barrier()?;
        assert!(kept.wait_timeout(LONG) && !kept.cancel()?);
        assert_eq!(kept.wait()?, [1]);
        assert_eq!(world.start([0_u8], |it| Call::recv(it, 1, 7))?.wait()?, [2]);
        Ok(())
    });
}

#[test]
fn a_receive_from_any_rank_and_a_probe_give_the_sender_and_the_count() {
    const LENS: [usize; 4] = [0, 3, 100_000, 400_000];
    everywhere(4, &[], |world| {
        let (rank, mut buffer) = (world.rank(), vec![0_u32; 400_001]);
        if rank > 0 {
            await_ranks(world.job(), "probed", [0])?;
            LENS.iter().try_for_each(|&len| world.send(&vec![rank as u32; len], 0, 4))?;
            return Ok(world.send(&[1.5_f64; 6], 0, 5)?);
        }
        assert_eq!(world.probe(None, 4, Duration::ZERO)?, None);
        assert_eq!(world.probe(2, 4, Duration::from_millis(20))?, None);
        reach(world.job(), "probed")?;
        assert_eq!(world.probe(3, 4, LONG)?, Some(Envelope::new(3, 0, DType::U32)));
        let mut counts = vec![Vec::new(); 4];
        for _ in 0..12 {
            buffer.fill(0);
            let Envelope { from, count, .. } = world.recv_any(&mut buffer, 4)?;
            assert!(buffer[..count] == vec![from as u32; count] && buffer[count] == 0);
            counts[from].push(count);
        }
        assert_eq!(counts[1..], [LENS; 3]);
        for _ in 1..4 {
            let found = world.probe(None, 5, LONG)?.unwrap();
            assert_eq!(world.recv_up_to(&mut [0_f64; 9], found.from, 5)?, found);
            assert_eq!((found.count, found.dtype), (6, DType::F64));
        }
        assert_fails(world.recv_any(&mut buffer, 4), PeerLost, 1, &["exited"]);
        Ok(())
    });
}

#[test]
fn a_message_that_is_too_long_for_a_receive_up_to_is_a_mismatch() {
    everywhere(2, &[], |world| {
        let outcome = match world.rank() {
            0 => world.send(&[1_u8; 5], 1, 0).and_then(|()| await_failure(&world)),
            _ => world.recv_any(&mut [0_u8; 4], 0).map(drop),
        };
        assert_fails(outcome, Mismatch, 0, &["send (u8, count 5", "count at most 4"]);
        Ok(())
    });
}

#[test]
fn many_buffers_are_reduced_as_one_only_if_their_lengths_agree() {
    everywhere(3, &[], |world| {
        let lens = [0, 1, 700, 5000, 3, 70_000, 2];
        let mut buffers =
            lens.map(|len| Vec::from_iter((0..len).map(|it| it + len * world.rank() as u32)));
        world.all_reduce_many(&mut buffers, Sum)?;
        assert!(buffers == lens.map(|len| Vec::from_iter((0..len).map(|it| 3 * (it + len)))));
        sum(&world, 1)?;
        let mut split = if world.rank() == 1 { [2, 3] } else { [3, 2] }.map(|len| vec![0_f32; len]);
        assert_fails(world.all_reduce_many(&mut split, Sum), Mismatch, 1, &["whose lengths"]);
        Ok(())
    });
}

#[test]
fn ranks_that_both_send_much_before_they_receive_go_on() {
    everywhere(2, &[], |world| {
        let (mut message, other) = (vec![0_u32; 16 << 10], 1 - world.rank());
        for number in 0..640 {
            message.fill(number);
            world.send(&message, other, 0)?;
        }
        for number in 0..640 {
            world.recv(&mut message, other, 0)?;
            assert_eq!([message[0], message[message.len() - 1]], [number; 2]);
        }
        Ok(())
    });
}

#[test]
fn a_rank_with_fewer_buffers_to_reduce_does_not_get_ahead() {
    for (len, counts) in [(1, [0, 1]), (1 << 14, [2, 3])] {
        everywhere(2, &[], |world| {
            let mut buffers = vec![vec![1_u64; len]; counts[world.rank()]];
            let outcome = world.all_reduce_many(&mut buffers, Sum);
            assert_eq!(outcome.unwrap_err().kind(), Mismatch);
            Ok(())
        });
    }
}

/// No keepalive check wakes the thread within the test.
#[test]
fn a_large_send_goes_on_after_its_caller_has_polled_it() {
    Layout::Tcp.ranks(2).env("DIST_KEEPALIVE", "1h").run_bare(|_| {
        let world = dist_runtime::init()?;
        for round in 0..10 {
            let mut message = vec![round; 4 << 20];
            world.barrier()?;
            if world.rank() == 1 {
                thread::sleep(Duration::from_millis(21));
                world.with_timeout(PROMPT).recv(&mut message, 0, 0)?;
                reach(world.job(), &format!("received {round}"))?;
                continue;
            }
            let pending = world.start::<Vec<u64>>(message, |it| Call::send(&*it, 1, 0))?;
            thread::sleep(Duration::from_millis(20));
            let began = Instant::now();
            while began.elapsed() < Duration::from_millis(2) && !pending.is_done() {}
            await_ranks(world.job(), &format!("received {round}"), [1])?;
            pending.wait()?;
        }
        Ok(())
    });
}

/// Once two ranks have exchanged a message, a lone receive is posted late.
#[test]
fn a_lone_started_receive_keeps_its_place_and_its_name() {
    const LARGE: usize = 5 << 20;
    everywhere(2, &[], |world| {
        let peer = 1 - world.rank();
        let receive = || world.start([0_u32], |it| Call::recv(it, peer, 0));
        for round in 0..200_u32 {
            let ended = receive()?;
            world.send(&[round], peer, 0)?;
            assert!(ended.wait_timeout(LONG));

            let withdrawn = receive()?;
            assert!(!ended.cancel()? && withdrawn.cancel()?);
            assert_eq!(ended.wait()?, [round]);
            world.barrier()?;

            let (first, mut second) = (receive()?, [0_u32]);
            (1..=2).try_for_each(|nth| world.send(&[round + nth], peer, 0))?;
            world.recv(&mut second, peer, 0)?;
            assert_eq!([first.wait()?, second], [[round + 1], [round + 2]]);
        }
        if world.rank() == 1 {
            world.send(&vec![7_u8; LARGE], 0, 0)?;
            return Ok(reach(world.job(), "sent")?);
        }
        let large = world.start(vec![0_u8; LARGE], |it| Call::recv(it, 1, 0))?;
        await_ranks(world.job(), "sent", [1])?;
        assert!(large.wait()? == [7].repeat(LARGE));
        Ok(())
    });
}
