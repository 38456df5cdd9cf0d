//! Writes that are sent again, because the first request or its reply is held up.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use dist_core::Store;
use dist_etcd::EtcdStore;

use crate::cluster::Etcd;
use crate::{SHORT, connect};

/// While it is locked, a relay holds up all from the first bytes that name a client's key. Every
/// request does, and of the replies those to writes.
pub(crate) type Gate = Arc<Mutex<()>>;

/// Passes the bytes on in the pieces in which they came.
pub(crate) fn relay(mut from: TcpStream, mut to: TcpStream, gate: Gate) {
    let (pieces, queue) = mpsc::channel::<Vec<u8>>();
    thread::spawn(move || {
        let mut bytes = vec![0; 4096];
        while let Ok(length @ 1..) = from.read(&mut bytes) {
            _ = pieces.send(bytes[..length].into());
        }
    });
    thread::spawn(move || {
        for piece in queue {
            let is_held = piece.windows(9).any(|it| it == b"/clients/") && gate.try_lock().is_err();
            is_held.then(|| drop(gate.lock()));
            _ = to.write_all(&piece);
            // The client's cancellation comes next, and is to be too late.
            is_held.then(|| thread::sleep(3 * SHORT));
        }
    });
}

/// A client whose first member is a relay to `etcd`, and the gates for requests and replies.
fn through_a_relay(etcd: &Etcd) -> (EtcdStore, [Gate; 2]) {
    let (listener, gates) = (TcpListener::bind("127.0.0.1:0").unwrap(), <[Gate; 2]>::default());
    let (member, [requests, replies]) = (etcd.endpoints[0].clone(), gates.clone());
    let url = format!("etcd://{},{member}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let (client, server) = (listener.accept().unwrap().0, TcpStream::connect(member).unwrap());
        client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
        relay(client.try_clone().unwrap(), server.try_clone().unwrap(), requests);
        relay(server, client, replies);
    });
    let store = connect(&url, &[]).unwrap();
    // The first renewal of its leases is not what is to be held up.
    thread::sleep(3 * SHORT);
    (store, gates)
}

#[test]
fn a_write_whose_reply_is_lost_takes_effect_once() {
    needs_etcd!();
    let etcd = Etcd::single();
    let other = connect(&etcd.url(), &[]).unwrap();
    let calls: [fn(&EtcdStore); 3] = [
        |store| assert_eq!(store.add("key", 1), Ok(1)),
        |store| assert_eq!(store.delete("key"), Ok(true)),
        |store| assert_eq!(store.lease("key", b""), Ok(None)),
    ];
    for call in calls {
        let (store, [_, replies]) = through_a_relay(&etcd);
        let lost = replies.lock();
        call(&store);
        drop(lost);
    }
    assert_eq!(other.try_get("key"), Ok(None));
}

#[test]
fn a_write_that_arrives_late_does_not_undo_a_later_one() {
    needs_etcd!();
    let etcd = Etcd::single();
    let other = connect(&etcd.url(), &[]).unwrap();
    let (store, [requests, _]) = through_a_relay(&etcd);
    let held = requests.lock();
    store.set("key", b"old").unwrap();
    other.set("key", b"new").unwrap();
    drop(held);
    thread::sleep(10 * SHORT);
    assert_eq!(other.try_get("key").unwrap().unwrap(), b"new");
}
