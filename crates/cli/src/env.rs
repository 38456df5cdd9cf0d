//! `distctl env`: what this process's environment resolves to.

use std::process::ExitCode;

use dist_env::{Environment, Identity, Launcher, Rendezvous, Secret, Settings, StoreHost};
use serde_json::{Value, json};

use crate::{Outcome, print};

/// Show who this process would be in a job, its settings, and where each value came from.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  srun -N 2 -n 4 distctl env --json")]
pub(crate) struct Args {
    /// Print the identity as one line of JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Outcome {
    let env = Environment::current();
    let settings = Settings::load(&env)?;
    let me = Identity::detect(&env, &settings)?;
    let rendezvous = Rendezvous::resolve(&env, &settings, &me)?;
    let mut fields = vec![
        ("launcher", json!(me.launcher.map(Launcher::name))),
        ("rank", json!(me.rank)),
        ("world_size", json!(me.world_size)),
        ("local_rank", json!(me.local_rank)),
        ("local_world_size", json!(me.local_world_size)),
        ("node_rank", json!(me.node_rank)),
        ("nnodes", json!(me.nnodes)),
        ("master_addr", json!(me.master_addr)),
        ("master_port", json!(me.master_port)),
    ];
    if me.launcher == Some(Launcher::Slurm) {
        fields.push(("hosts", json!(me.hosts)));
    }
    let text = if args.json {
        format!("{}\n", Value::from_iter(fields))
    } else {
        table(&fields, &me, &rendezvous, &describe_secret(&env, &settings), &settings)
    };
    // One write, so that the ranks of a job do not tear each other's lines.
    print::result(text)?;
    Ok(ExitCode::SUCCESS)
}

fn table(
    fields: &[(&str, Value)],
    me: &Identity,
    rendezvous: &Rendezvous,
    secret: &str,
    settings: &Settings,
) -> String {
    let row = |name: &str, value: &str, origin: &str| {
        format!("{}\n", format!("{name:<24} {value:<24} {origin}").trim_end())
    };
    let mut text = row("IDENTITY", "VALUE", "FROM");
    for (name, value) in fields {
        text += &row(name, &plain(value), me.origin(name).unwrap_or_default());
    }
    text += &row("rendezvous", &describe(rendezvous), "");
    text += &row("secret", secret, "");
    text += "\n";
    text += &row("SETTING", "VALUE", "FROM");
    for setting in settings.iter() {
        text += &row(setting.key, setting.value.unwrap_or("-"), setting.origin);
    }
    text
}

fn plain(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

/// Neither makes nor reads the user's secret.
fn describe_secret(env: &Environment, settings: &Settings) -> String {
    match Secret::path(env, settings) {
        _ if settings.token().is_some() => "the token".into(),
        _ if settings.is_on("insecure") => "none: anyone can join".into(),
        Some(path) => format!("{}, unless the launcher makes a token", path.display()),
        None => "nowhere to keep one; beyond loopback, set DIST_TOKEN".into(),
    }
}

fn describe(rendezvous: &Rendezvous) -> String {
    match rendezvous {
        Rendezvous::Alone => "none: this process runs alone".into(),
        Rendezvous::Tcp(at, StoreHost::Rank0) => format!("tcp://{at}, served by rank 0"),
        Rendezvous::Tcp(at, StoreHost::Torch) => format!("tcp://{at}, served by PyTorch"),
        Rendezvous::Tcp(at, _) => format!("tcp://{at}, served by distctl"),
        Rendezvous::File(path) => format!("file://{}", path.display()),
        Rendezvous::Etcd(members) => {
            format!("etcd://{}", Vec::from_iter(members.iter().map(ToString::to_string)).join(","))
        }
        Rendezvous::ThisNode => "on this node; no address is needed".into(),
        _ => "over MPI; in a build without the mpi feature, set MASTER_ADDR".into(),
    }
}
