//! torchrun's flags that have no counterpart here.

const UNSUPPORTED: &[&str] = &[
    "duplicate-stderr-filters",
    "duplicate-stdout-filters",
    "event-log-handler",
    "logs-specs",
    "numa-binding",
    "signals-to-handle",
    "virtual-local-rank",
];

/// Accepted, with nothing to set: an exit is seen at once, a rank is always a new program, and a
/// launcher stays until the job has ended.
#[derive(clap::Args)]
pub(super) struct Needless {
    #[arg(long, alias = "monitor_interval", hide = true, value_parser = dist_env::parse_duration)]
    monitor_interval: Option<std::time::Duration>,
    #[arg(long, alias = "exit_barrier_timeout", hide = true, value_parser = dist_env::parse_duration)]
    exit_barrier_timeout: Option<std::time::Duration>,
    #[arg(long, alias = "start_method", hide = true, value_parser = ["spawn", "fork", "forkserver"])]
    start_method: Option<String>,
}

/// Hidden flags that fail by name, and so do their `PET_*` variables.
pub(super) struct Unsupported;

impl clap::Args for Unsupported {
    fn augment_args(command: clap::Command) -> clap::Command {
        let flag = |name: &&'static str| {
            let flag = clap::Arg::new(*name).long(*name).hide(true);
            let flag = flag.aliases(name.contains('-').then(|| &*name.replace('-', "_").leak()));
            flag.env(&*variable_of(name).leak()).num_args(0..=1).default_missing_value("")
        };
        let refuse =
            |_: &str| Err::<String, _>("distctl run does not support this flag of torchrun");
        command.args(UNSUPPORTED.iter().map(|name| flag(name).value_parser(refuse)))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Unsupported {
    fn from_arg_matches(_: &clap::ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self)
    }

    fn update_from_arg_matches(&mut self, _: &clap::ArgMatches) -> Result<(), clap::Error> {
        Ok(())
    }
}

fn variable_of(flag: &str) -> String {
    format!("PET_{}", flag.replace('-', "_").to_uppercase())
}
