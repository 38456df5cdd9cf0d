//! torchrun's flags that have no counterpart here.

const UNSUPPORTED: &[&str] = &[
    "duplicate-stderr-filters",
    "duplicate-stdout-filters",
    "event-log-handler",
    "local-addr",
    "local-ranks-filter",
    "logs-specs",
    "module",
    "monitor-interval",
    "numa-binding",
    "redirects",
    "role",
    "run-path",
    "signals-to-handle",
    "start-method",
    "virtual-local-rank",
];

/// Hidden flags that fail by name, and so do their `PET_*` variables.
pub(super) struct Unsupported;

impl clap::Args for Unsupported {
    fn augment_args(command: clap::Command) -> clap::Command {
        let flag = |name: &&'static str| {
            let flag = clap::Arg::new(*name).long(*name).hide(true);
            let flag = flag.aliases(name.contains('-').then(|| &*name.replace('-', "_").leak()));
            let flag =
                flag.env(&*variable_of(name).leak()).num_args(0..=1).default_missing_value("");
            if matches!(*name, "module" | "redirects") {
                flag.short(name.chars().next())
            } else {
                flag
            }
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
