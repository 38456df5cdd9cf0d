//! 3 MiB to another process in each way that RPC has, beside a plain loopback TCP socket.

use std::error::Error;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use dist_rpc::{Builder, Bytes, Method, Pages, Rpc};

use super::median;

pub(super) const BYTES: usize = 3 << 20;
/// Each way, and how many times as long as the socket it may take. The socket is first.
pub(super) const WAYS: [(&str, f64); 5] =
    [("TCP socket", 1.0), ("Vec<u8>", 15.0), ("Vec<f32>", 15.0), ("Bytes", 1.5), ("pages", 1.5)];
/// In `f32`s: 16 KiB. Every other page of a cache is used.
const PAGE: usize = 4096;

// Each answers with the last element.
const U8S: Method<Vec<u8>, Option<u8>> = Method::new("u8s");
const F32S: Method<Vec<f32>, Option<f32>> = Method::new("f32s");
const SHARED: Method<Bytes, Option<u8>> = Method::new("bytes");
const PAGES: Method<(), f32> = Method::new("pages");
/// Connects to this port, and answers every `BYTES` there until it is closed.
const DRAIN: Method<u16, ()> = Method::new("drain");

pub(super) fn expose(builder: Builder) -> Builder {
    let cache = Mutex::new(vec![0_f32; BYTES / 2]);
    builder
        .expose(&U8S, |_, all| Ok(all.last().copied()))
        .expose(&F32S, |_, all| Ok(all.last().copied()))
        .expose(&SHARED, |_, all| Ok(all.last().copied()))
        .expose(&PAGES, move |call, ()| {
            let mut cache = cache.lock().map_err(|_| "an earlier call panicked")?;
            call.receive(cache.chunks_mut(PAGE).skip(1).step_by(2))?;
            Ok(cache[cache.len() - 1])
        })
        .expose(&DRAIN, |_, port| {
            let (mut socket, mut all) = (TcpStream::connect(("127.0.0.1", port))?, vec![0; BYTES]);
            socket.set_nodelay(true)?;
            while socket.read_exact(&mut all).is_ok() {
                socket.write_all(&all[BYTES - 1..])?;
            }
            Ok(())
        })
}

/// The median microseconds of each of [`WAYS`].
pub(super) fn measure(rpc: &Rpc, time: Duration) -> Result<Vec<f64>, Box<dyn Error>> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let drained = rpc.start(1, &DRAIN, &listener.local_addr()?.port())?;
    let (mut socket, _) = listener.accept()?;
    socket.set_nodelay(true)?;
    let (u8s, f32s, cache) = (vec![7; BYTES], vec![7.0; BYTES / 4], vec![7_f32; BYTES / 2]);
    let (shared, mut medians) = (Bytes::from(u8s.clone()), Vec::new());
    for (way, _) in WAYS {
        let (mut samples, began) = (Vec::new(), Instant::now());
        while samples.len() < 20 || began.elapsed() < time {
            let start = Instant::now();
            let arrived = match way {
                "Vec<u8>" => rpc.call(1, &U8S, &u8s)? == Some(7),
                "Vec<f32>" => rpc.call(1, &F32S, &f32s)? == Some(7.0),
                "Bytes" => rpc.call(1, &SHARED, &shared)? == Some(7),
                "pages" => {
                    let pages = Pages::new().send(cache.chunks(PAGE).step_by(2));
                    rpc.call_with(1, &PAGES, &(), pages)? == 7.0
                }
                _ => {
                    let mut last = [0];
                    socket.write_all(&u8s)?;
                    socket.read_exact(&mut last).map(|()| last == [7])?
                }
            };
            samples.push(start.elapsed().as_secs_f64() * 1e6);
            arrived.then_some(()).ok_or("the answer differs from what was sent")?;
        }
        medians.push(median(&samples));
    }
    drop(socket);
    drained.wait()?;
    Ok(medians)
}

/// Says whether every target was met.
pub(super) fn print_table(times: &[f64]) -> bool {
    println!(
        "\n{:<20}{:>9}{:>11}{:>19}  target",
        "one way (us)", "bytes", "time", "times the socket's"
    );
    println!("{:<20}{BYTES:>9}{:>11.1}", WAYS[0].0, times[0]);
    let mut all_met = true;
    for (&(way, target), time) in WAYS.iter().zip(times).skip(1) {
        let ratio = time / times[0];
        let verdict = if ratio <= target { "met" } else { "MISSED" };
        println!("{way:<20}{BYTES:>9}{time:>11.1}{ratio:>19.2}  {target}, {verdict}");
        all_met &= ratio <= target;
    }
    all_met
}
