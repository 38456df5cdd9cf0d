//! Prefill hands KV pages to two decode servers under tokio, one of which is killed and restarted.
//! The tokens are checked against the same model in one process.
//!
//! `cargo run -p dist-examples --bin prefill_decode`

use std::env;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dist_rpc::{
    Agent, Credentials, ErrorKind, HandlerError, Method, Pages, Role, Roles, Rpc, Token,
};

type AnyResult<T> = Result<T, HandlerError>;

/// Decode server 1 is added to these.
const ROLES: Roles = Roles::serving(1, 1);
const HOST: &str = "127.0.0.1";
/// Takes the prompt's last token and its pages. Returns the new tokens and the server's pid.
const DECODE: Method<usize, (Vec<usize>, u32)> = Method::new("decode");

const PROMPTS: usize = 4;
const VOCABULARY: usize = 100;
const WIDTH: usize = 32;
/// A page holds a key and a value for each of 16 tokens.
const PAGE: usize = 16 * 2 * WIDTH;
const PROMPT_PAGES: usize = 6;
const NEW_TOKENS: usize = 8;

fn embed(token: usize, salt: usize) -> [f32; WIDTH] {
    std::array::from_fn(|i| ((token * 37 + salt * 11 + 1) as f32 * (i + 1) as f32).sin())
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn key_and_value(token: usize) -> Vec<f32> {
    [embed(token, 1), embed(token, 2)].concat()
}

/// Writes the keys and values of prompt `p` to `pages`, and returns its last token.
fn prefill<'a>(p: usize, pages: impl Iterator<Item = &'a mut [f32]>) -> usize {
    let token = |position: usize| (position * position + 7 * p * position + p) % VOCABULARY;
    for (position, entry) in pages.flat_map(|page| page.chunks_mut(2 * WIDTH)).enumerate() {
        entry.copy_from_slice(&key_and_value(token(position)));
    }
    token(PROMPT_PAGES * 16)
}

/// One head of attention, and the likeliest token each time.
fn decode(mut token: usize, pages: &[&[f32]]) -> Vec<usize> {
    let mut recent = Vec::new();
    let next = |_| {
        recent.extend(key_and_value(token));
        let (query, mut mixed) = (embed(token, 3), [0.0; WIDTH]);
        for entry in pages.iter().chain([&&recent[..]]).flat_map(|page| page.chunks(2 * WIDTH)) {
            let weight = (dot(&query, entry) / (WIDTH as f32).sqrt()).exp();
            mixed.iter_mut().zip(&entry[WIDTH..]).for_each(|(sum, value)| *sum += weight * value);
        }
        let score = |token: &usize| dot(&mixed, &embed(*token, 4));
        token = (0..VOCABULARY).max_by(|a, b| score(a).total_cmp(&score(b))).unwrap_or(0);
        token
    };
    (0..NEW_TOKENS).map(next).collect()
}

/// Receives each prompt into every third page of its cache. Serves until its input is closed.
fn decode_server(rank: usize, port: u16) -> AnyResult<()> {
    let cache = Mutex::new(vec![0_f32; 3 * PROMPT_PAGES * PAGE]);
    let builder = Rpc::builder(Role::Server, rank, ROLES).group("decode").restartable_master();
    let builder = builder.expose(&DECODE, move |call, last| {
        let mut cache = cache.lock().map_err(|_| "an earlier call panicked")?;
        call.receive(cache.chunks_mut(PAGE).step_by(3))?;
        Ok((decode(last, &Vec::from_iter(cache.chunks(PAGE).step_by(3))), std::process::id()))
    });
    let rpc = builder.connect(HOST, port)?;
    std::io::read_to_string(std::io::stdin())?;
    Ok(rpc.leave()?)
}

/// Sends prompt `p`'s pages, which lie between the others' in `cache`, until a server answers.
async fn hand_over(rpc: Agent, mut cache: Arc<Vec<f32>>, p: usize, last: usize) -> AnyResult<()> {
    let began = Instant::now();
    let (tokens, pid) = loop {
        let transfer = rpc.start_with((Role::Server, p % 2), &DECODE, &last, cache, |cache| {
            Pages::new().send(cache.chunks(PAGE).skip(p).step_by(PROMPTS))
        });
        let result;
        (cache, result) = transfer.await;
        match result {
            Err(lost) if lost.kind() == ErrorKind::PeerLost && began.elapsed().as_secs() < 60 => {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            result => break result?,
        }
    };
    let mut alone = vec![0.0; PROMPT_PAGES * PAGE];
    if tokens != decode(prefill(p, alone.chunks_mut(PAGE)), &[&alone]) {
        return Err(format!("prompt {p} got other tokens than in one process").into());
    }
    println!("prompt {p} on pid {pid}: {tokens:?}, the same as in one process");
    Ok(())
}

async fn serve_prompts(rpc: &Rpc) -> AnyResult<()> {
    let mut cache = vec![0.0; PROMPTS * PROMPT_PAGES * PAGE];
    let lasts = [0, 1, 2, 3].map(|p| prefill(p, cache.chunks_mut(PAGE).skip(p).step_by(PROMPTS)));
    let (cache, mut tasks) = (Arc::new(cache), tokio::task::JoinSet::new());
    for (p, last) in lasts.into_iter().enumerate() {
        tasks.spawn(hand_over(rpc.agent(), Arc::clone(&cache), p, last));
    }
    tasks.join_all().await.into_iter().collect()
}

fn main() -> AnyResult<()> {
    if let [rank, port] = &Vec::from_iter(env::args().skip(1))[..] {
        return decode_server(rank.parse()?, port.parse()?);
    }
    let port = std::net::TcpListener::bind((HOST, 0))?.local_addr()?.port();
    let token = Token::generate()?;
    let start = |rank: usize| -> AnyResult<Child> {
        let mut command = Command::new(env::current_exe()?);
        command.args([rank.to_string(), port.to_string()]).stdin(Stdio::piped());
        Ok(command.env("DIST_TOKEN", token.expose()).env("DIST_JOB_ID", "kv").spawn()?)
    };
    let mut servers = [start(0)?, start(1)?];
    let builder = Rpc::builder(Role::Client, 0, ROLES).group("prefill").restartable_master();
    let rpc =
        builder.credentials(Credentials::new("kv", Some(token.clone()))).connect(HOST, port)?;

    let runtime = tokio::runtime::Runtime::new()?;
    runtime.block_on(serve_prompts(&rpc))?;
    servers[0].kill()?;
    servers[0].wait()?;
    servers[0] = start(0)?;
    runtime.block_on(serve_prompts(&rpc))?;
    println!("{} servers are present after the restart", rpc.servers().len());

    rpc.leave()?;
    for mut server in servers {
        server.wait()?.success().then_some(()).ok_or("a decode server failed")?;
    }
    Ok(())
}
