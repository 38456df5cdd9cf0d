//! Addressing, results and errors.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use dist_core::ErrorKind::{InvalidArgument, LimitExceeded, Mismatch, Remote, Timeout};
use dist_rpc::{Among, Bytes, Credentials, Method, Role, Roles, Target, Token, limits};
use serde::{Deserialize, Serialize};

use crate::{BLOCK, Gate, LONG, SHORT, WHO, assert_fails, at_once, eventually, workers, world};

#[test]
fn members_are_called_by_name_role_or_global_rank_as_their_roles_allow() {
    let roles = Roles::serving(2, 1).with_workers(2);
    let all: [_; 5] = world(roles, |builder| builder);
    let names = ["server_0", "server_1", "client_0", "worker_0", "worker_1"];
    assert_eq!(all[4].names(Among::All), names);
    assert_eq!(all[1].names(Among::Role), names[..2]);
    for (from, caller) in all.iter().enumerate() {
        assert_eq!(caller.master_addr(), all[0].master_addr());
        for (to, callee) in all.iter().map(|callee| callee.me()).enumerate() {
            for target in [Target::from(names[to]), (callee.role, callee.rank).into(), to.into()] {
                let answer = caller.call(target, &WHO, &());
                if (from < 3) == (to < 3) {
                    assert_eq!(answer.unwrap(), (names[to].into(), names[from].into()));
                } else {
                    assert_fails(answer, InvalidArgument, &[names[from], "cannot call"]);
                }
            }
        }
    }
    assert_fails(all[0].call("sevrer_0", &WHO, &()), InvalidArgument, &["sevrer_0", "server_RANK"]);
    assert_fails(all[0].call((Role::Client, 1), &WHO, &()), InvalidArgument, &["1 client "]);
    assert_fails(all[0].call(5, &WHO, &()), InvalidArgument, &["global rank 5"]);
}

#[test]
fn clients_are_spread_over_servers() {
    let spread = |clients, servers| -> Vec<_> {
        (0..clients).map(|it| Roles::serving(servers, clients).servers_for(it).unwrap()).collect()
    };
    assert_eq!(spread(2, 4), [0..2, 2..4]);
    assert_eq!(spread(5, 2), [0..1, 1..2, 0..1, 1..2, 0..1]);
    assert_eq!(spread(3, 8), [0..3, 3..6, 6..8]);
    assert_fails(Roles::serving(2, 2).servers_for(2), InvalidArgument, &["client of rank 2"]);
    assert_fails(Roles::serving(0, 2).servers_for(0), InvalidArgument, &["no server"]);
}

#[test]
fn a_handlers_error_or_panic_reaches_the_caller_and_the_callee_lives() {
    const PARSE: Method<String, u8> = Method::new("parse");
    let [a, _b] = workers(|builder| {
        builder.group("my_pool").threads(1).expose(&PARSE, |_, text| match text.as_str() {
            "panic" => panic!("asked to {text}"),
            _ => Ok(text.parse()?),
        })
    });
    let parse = |text: &str| a.call("my_pool_1", &PARSE, &text.to_owned());
    assert_fails(parse("x"), Remote, &["parse failed on my_pool_1", "invalid digit"]);
    assert_fails(parse("panic"), Remote, &["my_pool_1", "panicked: asked to panic"]);
    assert_eq!(parse("x").unwrap_err().peer(), Some(1));

    let unknown = Method::<(), ()>::named("prase");
    assert_fails(a.call(1, &unknown, &()), InvalidArgument, &["prase", "no such handler", "parse"]);
    assert_fails(a.call(1, &Method::<f32, u8>::new("parse"), &1.5), Mismatch, &["arguments"]);
    assert_fails(a.call(1, &Method::<_, Bytes>::new("parse"), &"7"), Mismatch, &["result"]);
    assert_fails(a.expose(&PARSE, |_, _| Ok(0)), InvalidArgument, &["has a handler already"]);
    assert_eq!(parse("7").unwrap(), 7);
}

#[test]
fn a_call_fails_at_its_own_deadline_and_its_late_result_goes_nowhere() {
    let gate = Gate::default();
    let [a, _b] = workers(|builder| gate.guard(builder));
    let patient = a.start(1, &BLOCK, &()).unwrap();
    let start = Instant::now();
    let impatient = a.with_timeout(SHORT).call(1, &BLOCK, &());
    assert_fails(impatient, Timeout, &["worker_1", "did not answer block"]);
    assert!(start.elapsed() >= SHORT && !patient.is_done());
    gate.open();
    patient.wait().unwrap();
    assert_eq!(a.call(1, &WHO, &()).unwrap().0, "worker_1");
}

#[test]
fn a_reply_wakes_whoever_awaits_it() {
    struct Signal(Sender<()>);
    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            _ = self.0.send(());
        }
    }
    let gate = Gate::default();
    let [a, _b] = workers(|builder| gate.guard(builder));
    let (signal, woken) = channel();
    let waker = Waker::from(Arc::new(Signal(signal)));
    let mut reply = a.start(1, &BLOCK, &()).unwrap();
    let mut poll = |waker| Pin::new(&mut reply).poll(&mut Context::from_waker(waker));
    assert!(poll(Waker::noop()).is_pending() && poll(&waker).is_pending());
    gate.open();
    woken.recv_timeout(LONG).unwrap();
    assert_eq!(poll(&waker), Poll::Ready(Ok(())));
}

#[test]
fn the_pool_runs_as_many_handlers_as_it_has_threads() {
    let gate = Gate::default();
    let [a, _b] = workers(|builder| gate.guard(builder));
    let replies: Vec<_> = (0..20)
        .map(|_| {
            // Quick calls in between must not keep the pool from growing.
            (0..40).for_each(|_| drop(a.start(1, &WHO, &()).unwrap()));
            a.start(1, &BLOCK, &()).unwrap()
        })
        .collect();
    eventually(|| gate.arrivals() >= 16);
    std::thread::sleep(SHORT);
    assert_eq!(gate.arrivals(), 16);
    gate.open();
    replies.into_iter().for_each(|reply| reply.wait().unwrap());
}

#[test]
fn nested_calls_never_deadlock_even_with_one_thread_and_full_windows() {
    const BOUNCE: Method<u32, u32> = Method::new("bounce");
    let [a, _b] = workers(|builder| {
        builder.threads(1).expose(&BOUNCE, |call, left| match left {
            0 => Ok(0),
            _ => Ok(1 + call.agent().call(call.caller(), &BOUNCE, &(left - 1))?),
        })
    });
    let many = (0..limits::CALLS_IN_FLIGHT + 50).map(|_| a.start(1, &BOUNCE, &2).unwrap());
    for reply in many.collect::<Vec<_>>() {
        assert_eq!(reply.wait().unwrap(), 2);
    }
    let deepest = limits::DEPTH as u32;
    assert_eq!(a.call(1, &BOUNCE, &deepest).unwrap(), deepest);
    assert_fails(a.call(1, &BOUNCE, &u32::MAX), Remote, &["nested more than 100 deep"]);
}

#[test]
fn buffers_of_any_size_travel_anywhere_in_a_value() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Tree {
        Number(u64),
        Leaf(Bytes),
        Branch(BTreeMap<String, Tree>),
    }
    const ECHO: Method<Tree, Tree> = Method::new("echo");
    let [a, _b] = workers(|builder| builder.expose(&ECHO, |_, tree| Ok(tree)));
    let leaves = [0, 1, 4095, 4096, 65_536, 70_000, (5 << 20) + 1].map(|size: usize| {
        let bytes: Vec<_> = (0..size).map(|i| ((i + size) % 251) as u8).collect();
        (size.to_string(), Tree::Leaf(bytes.into()))
    });
    let tree = Tree::Branch([("inner".into(), Tree::Branch(leaves.into()))].into());
    assert_eq!(a.call(1, &ECHO, &tree).unwrap(), tree);

    let large = Bytes::from(vec![0; 4096]);
    assert_fails(a.call(1, &Method::<_, ()>::new("who"), &large), Mismatch, &[]);
    let deep =
        (0..300).fold(Tree::Number(0), |tree, _| Tree::Branch([(String::new(), tree)].into()));
    assert_fails(a.call(1, &ECHO, &deep), InvalidArgument, &["depth"]);

    let small = Bytes::from(vec![1, 2]);
    assert_eq!(
        serde_json::from_str::<Bytes>(&serde_json::to_string(&small).unwrap()).unwrap(),
        small
    );
}

#[test]
fn a_value_arrives_equal_or_is_an_error() {
    type Subtle = (Option<Option<u8>>, Option<()>, Option<Bytes>, f32);
    const ECHO: Method<Subtle, Subtle> = Method::new("echo");
    let [a, _b] = workers(|builder| builder.expose(&ECHO, |_, value| Ok(value)));
    let value = (Some(None), Some(()), Some(vec![7; 4096].into()), 0.5);
    assert_eq!(a.call(1, &ECHO, &value).unwrap(), value);
    let wider = a.call(1, &Method::<_, Subtle>::new("echo"), &((), (), (), 1e300));
    assert_fails(wider, Mismatch, &["1e300 has no exact f32"]);
}

#[test]
fn a_message_over_the_limit_is_refused_before_it_is_sent() {
    const TAKE: Method<Vec<Bytes>, ()> = Method::new("take");
    const GIVE: Method<(), Vec<Bytes>> = Method::new("give");
    let too_much = || vec![Bytes::from(vec![0; 1 << 20]); (limits::MESSAGE_BYTES >> 20) + 1];
    let [a, _b] = workers(|builder| builder.expose(&GIVE, move |_, ()| Ok(too_much())));
    assert_fails(a.start(1, &TAKE, &too_much()), LimitExceeded, &["1 GiB"]);
    assert_fails(a.call(1, &GIVE, &()), LimitExceeded, &["give failed on worker_1", "1 GiB"]);
    assert!(a.call(1, &WHO, &()).is_ok());
}

#[test]
fn calls_of_all_sizes_share_an_encrypted_connection() {
    const ECHO: Method<String, String> = Method::new("echo");
    let mut credentials = Credentials::new("job", Some(Token::new("secret")));
    credentials.distrusts_loopback = true;
    let [caller, _callee] =
        workers(|it| it.credentials(credentials.clone()).expose(&ECHO, |_, text| Ok(text)));
    at_once([0, 1, 1000, 10_000, 100_000, 1_000_000], |count| {
        let text = String::from_iter((0..count).map(|it| format!("{it} ")));
        (0..3).for_each(|_| assert!(caller.call("worker_1", &ECHO, &text).unwrap() == text));
    });
}
