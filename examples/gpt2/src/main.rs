//! The command line: starts the ranks, and gives each its part.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, Subcommand, ValueEnum};
use dist_gpt2::{
    Client, Config, Event, Generator, Options, Stage, Updates, follow, hub, log, server,
};
use dist_runtime::topology::Sizes;
use dist_runtime::{DeviceKind, Engine, EngineConfig, Init, Spawn};
use serde::{Deserialize, Serialize};
use serde_json::json;

/// GPT-2, tensor and pipeline parallel. It starts tp × pp ranks, unless a launcher has.
#[derive(Parser, Serialize, Deserialize)]
#[command(name = "gpt2", after_help = "Example: gpt2 generate --tp 2 'The quickest way is'")]
struct Cli {
    /// A name on the Hugging Face hub, or a folder.
    #[arg(long, global = true, default_value = "distilbert/distilgpt2")]
    model: String,
    /// How many ranks share each layer.
    #[arg(long, global = true, default_value_t = 1)]
    tp: usize,
    /// How many pipeline stages the layers are divided into.
    #[arg(long, global = true, default_value_t = 1)]
    pp: usize,
    /// Where the model runs.
    #[arg(long, global = true, value_enum, default_value_t = Device::Cpu)]
    device: Device,
    /// Compute threads on each rank.
    #[arg(long, global = true, default_value = "1")]
    threads: std::num::NonZeroU8,
    /// The most prompts in one step.
    #[arg(long, global = true, default_value = "8")]
    batch: std::num::NonZeroU8,
    #[command(subcommand)]
    action: Action,
}

#[derive(Clone, Copy, ValueEnum, Serialize, Deserialize)]
enum Device {
    /// The processor.
    Cpu,
    /// An NVIDIA GPU for each rank. It needs a build with `--features cuda`.
    Cuda,
}

#[derive(Subcommand, Serialize, Deserialize)]
enum Action {
    /// Continues the prompts, several at once.
    Generate(Generate),
    /// Serves /health, /v1/models and /v1/completions on 127.0.0.1.
    Serve {
        /// 0 picks a free port.
        #[arg(long, default_value_t = 8000)]
        port: u16,
        /// Take new weights from trainers that know WEIGHTS_SECRET, at this HOST:PORT of rank 0.
        #[arg(long, value_name = "ADDRESS")]
        weights_at: Option<String>,
    },
}

#[derive(Args, Serialize, Deserialize)]
struct Generate {
    /// The texts to continue.
    #[arg(required = true)]
    prompts: Vec<String>,
    /// The most tokens to add to each.
    #[arg(long, default_value_t = 32)]
    max_tokens: usize,
    /// 0 takes the likeliest token.
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    /// Makes sampling repeatable.
    #[arg(long)]
    seed: Option<u64>,
    /// Prints a line of JSON for each prompt, with tokens and timings.
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    #[allow(unsafe_code)]
    // SAFETY: no other thread exists yet. Candle has no other way to set its thread count.
    unsafe {
        std::env::set_var("RAYON_NUM_THREADS", cli.threads.to_string());
    }
    dist_runtime::serve_spawned(run_rank);
    match start(cli) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log(format_args!("gpt2: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn start(cli: Cli) -> Result<()> {
    let Cli { tp, pp, .. } = cli;
    let mut config = EngineConfig::new(Sizes::default().attn_tp(tp).pp(pp));
    if let Device::Cuda = cli.device {
        ensure!(
            cfg!(feature = "cuda"),
            "this build has no CUDA support; for --device cuda, build with --features cuda"
        );
        config.device = DeviceKind::Cuda;
    }
    let folder = hub::fetch(&cli.model)?;
    Config::read(&folder)?.check_layout(tp, pp)?;
    let (me, needed) = (Init::new().identity()?, tp * pp);
    if me.launcher.is_none() && needed > 1 {
        let ranks = Spawn::new(needed).raw_output().forward_signals();
        ranks.run_engine(&config, &(cli, folder), run_rank)?;
        return Ok(());
    }
    let size = me.world_size;
    ensure!(size == needed, "{size} ranks were launched, but --tp {tp} --pp {pp} needs {needed}");
    run_rank(&Engine::start(&config)?, (cli, folder))
}

fn run_rank(engine: &Engine, (cli, folder): (Cli, PathBuf)) -> Result<()> {
    let rank = engine.world().rank();
    let stage = Stage::load(&folder, Config::read(&folder)?, engine)
        .with_context(|| format!("cannot load {}", folder.display()))?;
    log(format_args!("rank {rank} loaded {} MiB", stage.loaded_bytes() >> 20));
    let address = match &cli.action {
        Action::Serve { weights_at, .. } => weights_at.clone(),
        Action::Generate(_) => None,
    };
    if rank > 0 {
        return follow(engine, stage, &Updates::start(engine, address, None)?);
    }
    let (client, orders) = Client::new(&folder)?;
    let updates = Updates::start(engine, address, Some(client.clone()))?;
    let generator = Generator::new(engine, stage, updates, cli.batch.get().into())?;
    let run = || generator.run(&client, orders);
    match &cli.action {
        Action::Serve { port, .. } => {
            server::serve(server::listen(*port)?, &cli.model, &client, run)
        }
        Action::Generate(arguments) => thread::scope(|threads| {
            let printing = threads.spawn(|| {
                let outcome = generate(arguments, &client);
                // The other ranks are not to blame for a refused prompt, so they end quietly.
                client.stop(Ok(()));
                outcome
            });
            run()?;
            printing.join().expect("printing does not panic")
        }),
    }
}

fn generate(arguments: &Generate, client: &Client) -> Result<()> {
    let Generate { ref prompts, max_tokens, temperature, seed, json } = *arguments;
    let tokens = prompts.iter().map(|prompt| client.encode(prompt)).collect::<Result<Vec<_>>>()?;
    let (mut out, began, mut generated, mut shown) = (std::io::stdout(), Instant::now(), 0, 0);
    for event in client.generate(&tokens, Options { max_tokens, temperature, seed })? {
        let (index, event) = event?;
        if !json && shown == index {
            write!(out, "{}", prompts[index])?;
            shown += 1;
        }
        let completion = match event {
            Event::Text(_) if json => continue,
            Event::Text(text) => {
                write!(out, "{text}").and_then(|()| out.flush())?;
                continue;
            }
            Event::End(completion) => completion,
        };
        generated += completion.tokens.len();
        let seconds = completion.decoding.as_secs_f64();
        let line = json!({
            "prompt": prompts[index],
            "tokens": completion.tokens,
            "text": completion.text,
            "tokens_per_second": completion.tokens.len().saturating_sub(1) as f64 / seconds,
            "share_in_collectives": completion.in_collectives.as_secs_f64() / seconds,
        });
        if json { writeln!(out, "{line}") } else { writeln!(out) }?;
    }
    eprintln!("{:.1} tokens a second in all", generated as f64 / began.elapsed().as_secs_f64());
    Ok(())
}
