//! RPC over real sockets, between threads and between processes.

mod calls;
mod faults;
mod flow;
mod fork;
mod membership;
mod network;
mod pages;
mod restarts;
mod secret;
mod shutdown;
#[path = "../../../store/tests/store/system.rs"]
mod system;
mod together;

use std::fmt::Debug;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use dist_core::auth::{Credentials, Token};
use dist_core::{ErrorKind, MemoryStore, Result};
use dist_rpc::{Builder, Method, Roles, Rpc};
use dist_store::{ClientOptions, ServerOptions, TcpServer, TcpStore};

const LONG: Duration = Duration::from_secs(60);
const SHORT: Duration = Duration::from_millis(50);

/// Answers with the callee's name and the caller's.
const WHO: Method<(), (String, String)> = Method::new("who");
/// Waits until its [`Gate`] opens.
const BLOCK: Method<(), ()> = Method::new("block");

fn credentials() -> Credentials {
    Credentials::new("job", Some(Token::new("secret")))
}

fn member(roles: Roles, global_rank: usize) -> Builder {
    let (role, rank) = roles.locate(global_rank).unwrap();
    Rpc::builder(role, rank, roles)
        .credentials(credentials())
        .join_timeout(LONG)
        .timeout(LONG)
        .expose(&WHO, |call, ()| Ok((call.agent().me().name(), call.caller().name())))
}

/// Runs `action` on every item at once.
fn at_once<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    action: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| action(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// A world in this process, by global rank.
fn world<const N: usize>(roles: Roles, adjust: impl Fn(Builder) -> Builder + Sync) -> [Rpc; N] {
    let store = MemoryStore::new();
    at_once(0..N, |rank| adjust(member(roles, rank)).join(&store).unwrap()).try_into().unwrap()
}

fn workers<const N: usize>(adjust: impl Fn(Builder) -> Builder + Sync) -> [Rpc; N] {
    world(Roles::workers(N), adjust)
}

/// Worker 0 of two, and the process of worker 1.
fn with_peer_process(adjust: impl Fn(Builder) -> Builder) -> (Rpc, u32) {
    let server = TcpServer::bind("127.0.0.1", 0, &ServerOptions::default()).unwrap();
    let join = |rank| {
        let options = ClientOptions::new(Credentials::default(), LONG);
        let store = TcpStore::connect("127.0.0.1", server.local_addr().port(), &options).unwrap();
        adjust(member(Roles::workers(2), rank)).join(&store).unwrap()
    };
    let peer = system::fork(|| {
        let _rpc = join(1);
        thread::sleep(LONG);
    });
    (join(0), peer)
}

#[track_caller]
fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = result.unwrap_err();
    let text = error.to_string();
    assert!(error.kind() == kind && words.iter().all(|word| text.contains(word)), "{error:?}");
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < LONG, "the condition never came to hold");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Holds handlers until it is opened, and counts those that came.
#[derive(Clone, Default)]
struct Gate(Arc<(Mutex<(bool, usize)>, Condvar)>);

impl Gate {
    fn guard(&self, builder: Builder) -> Builder {
        let gate = self.clone();
        builder.expose(&BLOCK, move |_, ()| {
            gate.pass();
            Ok(())
        })
    }

    fn pass(&self) {
        let mut state = self.0.0.lock().unwrap();
        state.1 += 1;
        drop(self.0.1.wait_timeout_while(state, LONG, |(open, _)| !*open));
    }

    fn arrivals(&self) -> usize {
        self.0.0.lock().unwrap().1
    }

    fn open(&self) {
        self.0.0.lock().unwrap().0 = true;
        self.0.1.notify_all();
    }
}
