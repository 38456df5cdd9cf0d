//! `cargo xtask bench store`: does a rendezvous cost more per rank as ranks are added?

use std::process::ExitCode;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use dist_core::auth::{Credentials, Token};
use dist_core::{Error, ErrorKind, Result, RollCall};
use dist_store::{ClientOptions, ServerOptions, TcpServer, TcpStore};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Outcome;

const TIMEOUT: Duration = Duration::from_secs(120);
/// Room for noise and cache effects. Quadratic growth from 400 to 4,000 ranks would give 10.
const MOST_GROWTH_PER_RANK: f64 = 1.5;

/// Time a rendezvous of simulated ranks on a real store, and fail if it grows faster than linearly.
///
/// Each rank is a thread with its own connection. It connects, proves the token and takes part in
/// a roll call.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo xtask bench store --ranks 400,4000")]
pub(crate) struct Args {
    /// The world sizes to compare, smallest first
    #[arg(long, value_delimiter = ',', default_value = "400,1000,4000")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    ranks: Vec<u16>,
    /// Runs of each size, interleaved; the median counts
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
}

pub(crate) fn run(args: Args) -> Outcome {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let mut times = vec![Vec::new(); args.ranks.len()];
    for _ in 0..args.repeats {
        for (&ranks, times) in args.ranks.iter().zip(&mut times) {
            times.push(rendezvous(ranks.into())?);
        }
    }
    println!("{:>6} {:>10} {:>12}", "ranks", "total ms", "µs per rank");
    let mut per_rank = Vec::new();
    for (&ranks, times) in args.ranks.iter().zip(&mut times) {
        times.sort();
        let seconds = times[times.len() / 2].as_secs_f64();
        per_rank.push(seconds / f64::from(ranks));
        println!("{ranks:>6} {:>10.1} {:>12.1}", seconds * 1e3, seconds * 1e6 / f64::from(ranks));
    }
    let growth = per_rank[per_rank.len() - 1] / per_rank[0];
    println!("cost per rank, largest over smallest: {growth:.2} (at most {MOST_GROWTH_PER_RANK})");
    Ok(if growth <= MOST_GROWTH_PER_RANK { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The time from the first rank's first connect to the last rank's answer.
fn rendezvous(size: usize) -> Result<Duration> {
    let credentials = Credentials::new("scaling", Some(Token::generate()?));
    let server = TcpServer::bind("127.0.0.1", 0, &ServerOptions::new(credentials.clone()))?;
    let (port, options) = (server.local_addr().port(), ClientOptions::new(credentials, TIMEOUT));
    let all_here = Barrier::new(size);
    let attend = |rank: usize| {
        let start = Instant::now();
        let store = TcpStore::connect("127.0.0.1", port, &options)?;
        let next_cards = |cards: Vec<(_, usize)>| {
            Ok(cards.iter().cycle().skip(1).take(size).map(|(_, card)| *card).collect())
        };
        let call = RollCall::new(&store, rank, size, "simulated", TIMEOUT);
        let (_, answer): (_, usize) = call.run(rank, next_cards)?;
        if answer != (rank + 1) % size {
            return Err(Error::new(ErrorKind::Mismatch, format!("rank {rank} got a wrong answer")));
        }
        Ok((start, Instant::now(), store))
    };
    // The barriers keep the start and end of threads out of the time.
    let simulate = |rank| {
        all_here.wait();
        let attended = attend(rank);
        all_here.wait();
        attended
    };
    let spans = thread::scope(|scope| {
        let ranks: Vec<_> = (0..size).map(|rank| scope.spawn(move || simulate(rank))).collect();
        let results = ranks.into_iter().map(|rank| rank.join().expect("ranks do not panic"));
        results.collect::<Result<Vec<_>>>()
    })?;
    let (first, last) = (spans.iter().map(|s| s.0).min(), spans.iter().map(|s| s.1).max());
    Ok(last.zip(first).map_or(Duration::ZERO, |(last, first)| last - first))
}
