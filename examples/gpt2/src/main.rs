//! The command line: starts the ranks, and gives each its part.

use std::io::Write;
use std::ops::ControlFlow;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, Subcommand};
use dist_gpt2::{Config, Generator, Options, Stage, follow, hub, server};
use dist_launch::Launch;
use dist_runtime::topology::Sizes;
use dist_runtime::{Engine, EngineConfig, Init};
use serde_json::json;

/// GPT-2, tensor and pipeline parallel. It starts tp × pp ranks, unless a launcher has.
#[derive(Parser)]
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
    /// Compute threads on each rank.
    #[arg(long, global = true, default_value = "1")]
    threads: std::num::NonZeroU8,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Continues each prompt.
    Generate(Generate),
    /// Serves /health, /v1/models and /v1/completions on 127.0.0.1.
    Serve {
        /// 0 picks a free port.
        #[arg(long, default_value_t = 8000)]
        port: u16,
    },
}

#[derive(Args)]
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
    run(&cli).unwrap_or_else(|error| {
        eprintln!("gpt2: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(cli: &Cli) -> Result<ExitCode> {
    let Cli { tp, pp, .. } = *cli;
    let folder = hub::fetch(&cli.model)?;
    let config = Config::read(&folder)?;
    config.check_layout(tp, pp)?;
    let me = Init::new().identity()?;
    if me.launcher.is_none() && tp * pp > 1 {
        return launch(tp * pp);
    }
    let size = me.world_size;
    ensure!(
        size == tp * pp,
        "{size} ranks were launched, but --tp {tp} --pp {pp} needs {}",
        tp * pp
    );

    let engine = Engine::start(&EngineConfig::new(Sizes::default().attn_tp(tp).pp(pp)))?;
    let world = engine.world();
    let stage = Stage::load(&folder, config, &engine)
        .with_context(|| format!("cannot load {}", folder.display()))?;
    let loaded = format!("rank {} loaded {} MiB\n", world.rank(), stage.loaded_bytes() >> 20);
    eprint!("{loaded}");
    if world.rank() > 0 {
        follow(world, stage)?;
        return Ok(ExitCode::SUCCESS);
    }
    let generator = Generator::new(world, stage, &folder)?;
    match &cli.action {
        Action::Generate(arguments) => generate(arguments, generator)?,
        Action::Serve { port } => {
            server::serve(server::listen(*port)?, &cli.model, generator, world)?
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs this command again on `size` ranks.
fn launch(size: usize) -> Result<ExitCode> {
    let program = std::env::current_exe()?;
    let mut launch = Launch::new(size);
    (launch.output.raw, launch.forward_signals, launch.route_stdin) = (true, true, false);
    let outcome = launch.run(|_| {
        let mut command = Command::new(&program);
        command.args(std::env::args_os().skip(1));
        command
    })?;
    if !outcome.failures.is_empty() {
        eprintln!("gpt2: {outcome}");
    }
    Ok(outcome.exit_code().into())
}

fn generate(arguments: &Generate, mut generator: Generator) -> Result<()> {
    let outcome =
        arguments.prompts.iter().try_for_each(|prompt| complete(prompt, arguments, &mut generator));
    // The other ranks are not to blame for a refused prompt, so they end quietly either way.
    outcome.and(generator.finish())
}

fn complete(prompt: &str, arguments: &Generate, generator: &mut Generator) -> Result<()> {
    let Generate { max_tokens, temperature, seed, json, .. } = *arguments;
    let (tokens, options) = (generator.encode(prompt)?, Options { max_tokens, temperature, seed });
    generator.check(&tokens, options)?;
    let mut out = std::io::stdout();
    let mut show =
        |text: &str| match json || write!(out, "{text}").and_then(|()| out.flush()).is_ok() {
            true => ControlFlow::Continue(()),
            false => ControlFlow::Break(()),
        };
    let _ = show(prompt);
    let completion = generator.generate(&tokens, options, show)?;

    let seconds = completion.decoding.as_secs_f64();
    let speed = completion.tokens.len().saturating_sub(1) as f64 / seconds;
    let share = completion.in_collectives.as_secs_f64() / seconds;
    if json {
        let line = json!({
            "prompt": prompt,
            "tokens": completion.tokens,
            "text": completion.text,
            "tokens_per_second": speed,
            "share_in_collectives": share,
        });
        return Ok(writeln!(out, "{line}")?);
    }
    writeln!(out)?;
    if seconds > 0.0 {
        eprintln!("{speed:.1} tokens a second, {:.1}% of the time in collectives", share * 100.0);
    }
    Ok(())
}
