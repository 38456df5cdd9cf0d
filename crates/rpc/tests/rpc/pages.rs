//! Calls that move pages between their users' own memory.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use dist_core::ErrorKind::{Aborted, Mismatch, PeerLost, Remote, Timeout, Unsupported};
use dist_core::backend::RawBuf;
use dist_core::{Device, bf16};
use dist_rpc::{Buf, BufMut, Builder, Bytes, DType, Method, Pages};
use rustix::process::Signal;

use crate::system::signal;
use crate::{Gate, SHORT, WHO, assert_fails, at_once, eventually, with_peer_process, workers};

/// Receives so many `u32`s, and sends each back with its bits inverted.
const INVERT: Method<usize, ()> = Method::new("invert");
/// Sends so many sevens.
const SEVENS: Method<usize, ()> = Method::new("sevens");
/// So many `u32`s that a transfer is stopped long before its end. Most are never touched.
const MANY: usize = 256 << 20;

struct Counting;
static ALLOCATED: AtomicUsize = AtomicUsize::new(0);
#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.fetch_add(layout.size(), SeqCst);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.fetch_add(layout.size(), SeqCst);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        ALLOCATED.fetch_add(size.saturating_sub(layout.size()), SeqCst);
        // SAFETY: as above.
        unsafe { System.realloc(memory, layout, size) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn inverting(builder: Builder) -> Builder {
    builder.expose(&INVERT, |call, count| {
        let mut numbers = vec![0_u32; count];
        call.receive(numbers.chunks_mut(999))?;
        numbers.iter_mut().for_each(|number| *number = !*number);
        Ok(call.send(numbers.chunks(70_001))?)
    })
}

fn encrypted(builder: Builder) -> Builder {
    let mut credentials = crate::credentials();
    credentials.distrusts_loopback = true;
    builder.credentials(credentials)
}

const PLAIN_AND_ENCRYPTED: [fn(Builder) -> Builder; 2] = [|builder| builder, encrypted];

#[test]
fn scattered_pages_arrive_in_order_beside_other_calls_and_their_neighbours_stay() {
    for secure in PLAIN_AND_ENCRYPTED {
        let [a, _b] = workers(|builder| inverting(secure(builder)));
        at_once([(1, 3000), (1000, 0), (1000, 700), (400_000, 2)], |(page, pages): (usize, _)| {
            let from = Vec::from_iter(0..(2 * page * pages) as u32);
            let mut into = vec![5; from.len()];
            let sent = Pages::new().send(from.chunks(page).step_by(2));
            let both = sent.receive(into.chunks_mut(page).skip(1).step_by(2));
            a.call_with(1, &INVERT, &(page * pages), both).unwrap();
            let expected = |i: usize| if i / page % 2 == 1 { !((i - page) as u32) } else { 5 };
            assert!(into.into_iter().enumerate().all(|(i, number)| number == expected(i)));
            assert_eq!(a.call(1, &WHO, &()).unwrap().0, "worker_1");
        });
    }
}

#[test]
fn pages_take_no_allocation_of_their_size_on_either_side() {
    const SWAP: Method<(), ()> = Method::new("swap");
    const ECHO: Method<Bytes, Bytes> = Method::new("echo");
    const BYTES: usize = 16 << 20;
    dist_test::isolated(|| {
        let cache = Arc::new(Mutex::new(vec![0_u8; 2 * BYTES]));
        let [a, _b] = workers(|builder| {
            let cache = Arc::clone(&cache);
            builder.expose(&ECHO, |_, bytes| Ok(bytes)).expose(&SWAP, move |call, ()| {
                let mut cache = cache.lock().unwrap();
                call.receive(cache.chunks_mut(1 << 16).step_by(2))?;
                Ok(call.send(cache.chunks(1 << 16).step_by(2))?)
            })
        });
        let (from, mut into) = (Bytes::from(vec![9; BYTES]), vec![0_u8; BYTES]);
        a.call(1, &WHO, &())?;
        let before = ALLOCATED.load(SeqCst);
        let pages = Pages::new().send(from.chunks(1 << 17)).receive(into.chunks_mut(1 << 18));
        a.call_with(1, &SWAP, &(), pages)?;
        let with_pages = ALLOCATED.load(SeqCst) - before;
        assert!(into == *from && with_pages < BYTES / 32, "{with_pages} bytes were allocated");
        a.call(1, &ECHO, &from)?;
        assert!(ALLOCATED.load(SeqCst) - before > 2 * BYTES, "the count misses buffers");
        Ok(())
    });
}

#[test]
fn dtypes_mix_and_a_bool_is_never_invalid() {
    const MIXED: Method<(), (Vec<u8>, f32, Vec<bool>)> = Method::new("mixed");
    let seen = Arc::new(AtomicUsize::new(0));
    let [a, _b] = workers(|builder| {
        let seen = Arc::clone(&seen);
        builder.expose(&MIXED, move |call, ()| {
            let (mut keys, mut scale, mut mask) = (vec![0; 3], [bf16::ZERO], vec![false; 2]);
            let received = call.receive([
                BufMut::from_bytes(&mut keys, DType::F8E4M3)?,
                BufMut::from(&mut scale).untyped(),
                BufMut::from(&mut mask).untyped(),
            ]);
            // SAFETY: a bool is a byte.
            let bytes = unsafe { mask.as_ptr().cast::<[u8; 2]>().read() };
            seen.store(1 + usize::from(bytes[0].max(bytes[1])), SeqCst);
            Ok(received.map(|()| (keys, scale[0].to_f32(), mask))?)
        })
    });
    let call = |mask: Buf<'_>| {
        let keys = Buf::from_bytes(&[1, 2, 3], DType::F8E4M3).unwrap();
        a.call_with(1, &MIXED, &(), Pages::new().send([keys]).send([&[bf16::ONE]]).send([mask]))
    };
    let good = || call(Buf::from(&[true, false]).untyped());
    assert_eq!(good().unwrap(), (vec![1, 2, 3], 1.0, vec![true, false]));

    seen.store(0, SeqCst);
    let mut bytes = [1, 7];
    let raw = RawBuf::host(bytes.as_mut_ptr(), 2, DType::Bool);
    // SAFETY: these stand for a faulty peer's bools, and a sender reads them only as bytes.
    let [bad, on_gpu] =
        [raw, raw.on(Device::Cuda(0), raw.stream)].map(|it| unsafe { Buf::from_raw(it) });
    assert_fails(call(bad), PeerLost, &["worker_1"]);
    eventually(|| seen.load(SeqCst) > 0);
    assert!(seen.load(SeqCst) <= 2);
    assert_fails(call(on_gpu), Unsupported, &["cuda:0"]);
    good().unwrap();
}

#[test]
fn pages_that_differ_or_are_left_out_are_a_mismatch_that_names_both_sides() {
    const PANIC: Method<(), ()> = Method::new("panic");
    let [a, _b] = workers(|builder| inverting(builder).expose(&PANIC, |_, ()| panic!("early")));
    let invert = |pages| a.call_with(1, &INVERT, &4, pages);
    let (four, mut five) = ([0_u32; 4], [3_u32; 5]);
    let differs = |result, words| assert_fails(result, Mismatch, &[words]);
    differs(invert(Pages::new().send([&[0_f32; 4]])), "0 sends 4 f32, but worker_1 receives 4 u32");
    differs(invert(Pages::new().send([&five])), "0 sends 5 u32, but worker_1 receives 4 u32");
    differs(a.call(1, &INVERT, &4), "worker_0 sends nothing, but worker_1 receives 4 u32");
    let longer = a.call_with(1, &INVERT, &4, Pages::new().send([&four]).receive([&mut five]));
    differs(longer, "worker_0 receives 5 u32, but worker_1 sends 4 u32");
    let ignored = a.call_with(1, &WHO, &(), Pages::new().receive([&mut five])).map(drop);
    differs(ignored, "worker_0 receives 5 u32, but worker_1 sends nothing");
    assert_fails(a.call_with(1, &PANIC, &(), Pages::new().send([&four])), Remote, &["early"]);
    assert_eq!(five, [3; 5]);
}

#[test]
fn a_dropped_transfer_withdraws_its_pages_and_a_forgotten_one_keeps_them() {
    const SUM: Method<(), ()> = Method::new("sum");
    let (gate, (tell, told)) = (Gate::default(), mpsc::channel());
    let [a, _b] = workers(|builder| {
        let (gate, tell) = (gate.clone(), tell.clone());
        builder.threads(1).expose(&SUM, move |call, ()| {
            gate.pass();
            let mut numbers = [0_u64; 3];
            Ok(tell.send(call.receive([&mut numbers]).map(|()| numbers.iter().sum::<u64>()))?)
        })
    });
    let numbers = Arc::new([1_u64, 2, 3]);
    let start = || a.start_with(1, &SUM, &(), numbers.clone(), |it| Pages::new().send([&**it]));
    drop(start());
    assert_eq!(Arc::strong_count(&numbers), 1);
    std::mem::forget(start());
    gate.open();
    assert_fails(told.recv().unwrap(), Aborted, &["pages of worker_0 were withdrawn"]);
    assert_eq!((told.recv().unwrap(), Arc::strong_count(&numbers)), (Ok(6), 2));
}

/// Returns once the first of `numbers`, which another thread is writing, has arrived.
fn await_first(numbers: *const u32) {
    // SAFETY: the memory is alive, and aligned.
    eventually(|| unsafe { numbers.read_volatile() } != 0);
}

/// The numbers that have been written, from the front, over zeros.
fn written(numbers: &[u32]) -> usize {
    numbers.partition_point(|&number| number != 0)
}

#[test]
fn a_transfer_that_ends_halfway_leaves_its_pages_alone_and_the_connection_whole() {
    const PAUSE: Method<(), ()> = Method::new("pause");
    const CHECK: Method<(), bool> = Method::new("check");
    dist_test::isolated(|| {
        for secure in PLAIN_AND_ENCRYPTED {
            let (rpc, peer) = with_peer_process(|builder| {
                let cache = Arc::new(Mutex::new(vec![0_u32; MANY]));
                let (checked, stop) = (Arc::clone(&cache), || signal_self(Signal::STOP));
                let builder = inverting(secure(builder)).expose(&PAUSE, move |call, ()| {
                    let mut cache = cache.lock().unwrap();
                    let first = cache.as_ptr().expose_provenance();
                    thread::spawn(move || (await_first(first as *const u32), stop()));
                    Ok(call.receive(cache.chunks_mut(5000))?)
                });
                let builder = builder.expose(&CHECK, move |_, ()| {
                    let cache = checked.lock().unwrap();
                    Ok(cache[..written(&cache)].iter().all(|&number| number == 1))
                });
                builder.expose(&SEVENS, |call, count| {
                    Ok(call.send(std::iter::repeat_n(&[7_u32; 4096], count / 4096))?)
                })
            });

            // The callee stops while it receives. What the caller writes later must not reach it.
            let mut page = vec![1_u32; 4096];
            let hasty = rpc.with_timeout(30 * SHORT);
            let pages = Pages::new().send(std::iter::repeat_n(&page, MANY / 4096));
            assert_fails(hasty.call_with(1, &PAUSE, &(), pages), Timeout, &[]);
            page.fill(2);
            signal(peer, Signal::CONT);
            assert!(rpc.call(1, &CHECK, &())?);

            // The callee stops while it sends. What it sends later must not reach the caller.
            let halfway = |agent: &dist_rpc::Agent, pages: Vec<u32>| {
                let first = pages.as_ptr();
                let transfer = agent.start_with(1, &SEVENS, &MANY, pages, |pages| {
                    Pages::new().receive(pages.chunks_mut(3000))
                });
                await_first(first);
                signal(peer, Signal::STOP);
                transfer
            };
            let (mut pages, result) = halfway(&hasty, vec![0; MANY]).wait();
            assert_fails(result, Timeout, &[]);
            let arrived = written(&pages);
            pages[..arrived].fill(0);
            signal(peer, Signal::CONT);
            let mut one = [0_u32];
            rpc.call_with(1, &INVERT, &1, Pages::new().send([&[1_u32]]).receive([&mut one]))?;
            assert!(one == [!1] && pages[..arrived + 4096] == vec![0; arrived + 4096]);

            let transfer = halfway(&rpc, pages);
            signal(peer, Signal::KILL);
            let (pages, result) = transfer.wait();
            assert_fails(result, PeerLost, &["worker_1"]);
            assert_eq!((pages.len(), pages[0]), (MANY, 7));
        }
        Ok(())
    });
}

fn signal_self(signal: Signal) {
    rustix::process::kill_process(rustix::process::getpid(), signal).unwrap();
}
