//! Bounded queues, and strangers.

use std::io::{Read, Write};
use std::net::TcpStream;

use dist_core::ErrorKind::Timeout;
use dist_rpc::{Bytes, Method, limits};

use crate::{BLOCK, Gate, LONG, SHORT, WHO, assert_fails, workers};

#[test]
fn a_fast_caller_waits_at_the_limit_of_calls() {
    let gate = Gate::default();
    let [a, _b] = workers(|builder| gate.guard(builder));
    // Neither a dropped reply nor a passed deadline makes room: the callee still has the call.
    let hasty = a.with_timeout(SHORT);
    (0..limits::CALLS_IN_FLIGHT).for_each(|_| drop(hasty.start(1, &BLOCK, &()).unwrap()));
    assert_fails(hasty.start(1, &BLOCK, &()), Timeout, &["worker_1", "no room"]);
    assert!(a.call(0, &WHO, &()).is_ok());
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| a.call(1, &WHO, &()));
        std::thread::sleep(SHORT);
        gate.open();
        assert!(waiting.join().unwrap().is_ok());
    });
}

#[test]
fn a_fast_caller_waits_at_the_limit_of_bytes() {
    const TAKE: Method<Bytes, usize> = Method::new("take");
    let gate = Gate::default();
    let [a, _b] = workers(|builder| {
        let gate = gate.clone();
        builder.expose(&TAKE, move |_, bytes| {
            gate.pass();
            Ok(bytes.len())
        })
    });
    let part = Bytes::from(vec![0; limits::BYTES_IN_FLIGHT / 3]);
    let replies = [(); 2].map(|()| a.start(1, &TAKE, &part).unwrap());
    assert_fails(a.with_timeout(SHORT).start(1, &TAKE, &part), Timeout, &["no room"]);
    gate.open();
    assert_eq!(replies.map(|reply| reply.wait().unwrap()), [part.len(); 2]);
    let larger_than_the_window = Bytes::from(vec![0; limits::BYTES_IN_FLIGHT + 1]);
    assert_eq!(a.call(1, &TAKE, &larger_than_the_window).unwrap(), limits::BYTES_IN_FLIGHT + 1);
}

#[test]
fn strangers_are_dropped_and_block_nobody() {
    let [a, b] = workers(|builder| builder);
    let _silent = TcpStream::connect(a.master_addr()).unwrap();
    let mut foreign = TcpStream::connect(a.master_addr()).unwrap();
    foreign.set_read_timeout(Some(LONG)).unwrap();
    foreign.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let read = foreign.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(read, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{read:?}");
    assert!(b.call(0, &WHO, &()).is_ok());
}
