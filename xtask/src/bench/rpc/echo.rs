//! Our side of the benchmark, at default settings and with the method of `peers/torch_rpc.py`.

use std::collections::VecDeque;
use std::env;
use std::error::Error;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use dist_core::auth::{Credentials, Token};
use dist_rpc::{Bytes, Method, Role, Roles, Rpc};
use dist_store::{ClientOptions, ServerOptions, TcpServer, TcpStore};

use super::{Line, Op, SIZES, WINDOW, large, median};
use crate::Outcome;

const ECHO: Method<Option<Bytes>, Option<Bytes>> = Method::new("echo");
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Side {
    Caller,
    Callee,
}

pub(super) fn run(side: Side, time: Duration) -> Outcome {
    if let Side::Callee = side {
        let token = Token::new(env::var("DIST_TOKEN")?);
        join(1, env::var("MASTER_PORT")?.parse()?, token)?.shutdown()?;
        return Ok(ExitCode::SUCCESS);
    }
    let token = Token::generate()?;
    let options = ServerOptions::new(Credentials::new("", Some(token.clone())));
    let server = TcpServer::bind("127.0.0.1", 0, &options)?;
    let port = server.local_addr().port();
    let mut callee = Command::new(env::current_exe()?);
    callee.args(["bench", "rpc", "--side", "callee"]).env("DIST_TOKEN", token.expose());
    let mut callee = callee.env("MASTER_PORT", port.to_string()).spawn()?;

    let rpc = join(0, port, token)?;
    for bytes in SIZES {
        let payload = (bytes > 0).then(|| Bytes::from(Vec::from_iter((0..bytes).map(|i| i as u8))));
        round_trip(&rpc, &payload, Duration::ZERO)?;
        let values = [round_trip(&rpc, &payload, time)?, pipelined(&rpc, &payload, time)?];
        for (op, value) in [Op::RoundTrip, Op::Pipelined].into_iter().zip(values) {
            println!("{}", serde_json::to_string(&Line { op, bytes, value })?);
        }
    }
    for (way, value) in large::measure(&rpc, time)?.into_iter().enumerate() {
        let line = Line { op: Op::OneWay(way), bytes: large::BYTES, value };
        println!("{}", serde_json::to_string(&line)?);
    }
    rpc.shutdown()?;
    Ok(if callee.wait()?.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn join(rank: usize, port: u16, token: Token) -> dist_core::Result<Rpc> {
    let credentials = Credentials::new("", Some(token));
    let options = ClientOptions::new(credentials.clone(), JOIN_TIMEOUT);
    large::expose(Rpc::builder(Role::Worker, rank, Roles::workers(2)))
        .credentials(credentials)
        .join_timeout(JOIN_TIMEOUT)
        .expose(&ECHO, |_, payload| Ok(payload))
        .join(&TcpStore::connect("127.0.0.1", port, &options)?)
}

/// The median, in microseconds, of calls that are each timed alone.
fn round_trip(rpc: &Rpc, payload: &Option<Bytes>, time: Duration) -> Result<f64, Box<dyn Error>> {
    let (mut samples, mut reply, began) = (Vec::new(), None, Instant::now());
    while samples.len() < 20 || began.elapsed() < time {
        let start = Instant::now();
        reply = rpc.call("worker_1", &ECHO, payload)?;
        samples.push(start.elapsed().as_secs_f64() * 1e6);
    }
    if reply != *payload {
        return Err("the echo differs from what was sent".into());
    }
    Ok(median(&samples))
}

/// Calls a second, with a fixed number in flight.
fn pipelined(rpc: &Rpc, payload: &Option<Bytes>, time: Duration) -> dist_core::Result<f64> {
    let (mut pending, mut calls, start) = (VecDeque::new(), 0.0, Instant::now());
    while start.elapsed() < time {
        pending.push_back(rpc.start("worker_1", &ECHO, payload)?);
        calls += 1.0;
        if pending.len() == WINDOW {
            pending.pop_front().map(|reply| reply.wait()).transpose()?;
        }
    }
    pending.into_iter().try_for_each(|reply| reply.wait().map(drop))?;
    Ok(calls / start.elapsed().as_secs_f64())
}
