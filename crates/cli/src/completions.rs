//! `distctl completions`: a script that completes subcommands and flags.

use std::process::ExitCode;

use clap::{Command, CommandFactory};
use clap_complete::Shell;

use crate::{Cli, Outcome, print};

/// Print a script that completes distctl's subcommands and flags in your shell.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(distctl completions bash)
  distctl completions zsh > ~/.zfunc/_distctl
  distctl completions fish > ~/.config/fish/completions/distctl.fish")]
pub(crate) struct Args {
    /// The shell to write the script for
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub(crate) fn run(args: Args) -> Outcome {
    // The generator panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    let mut distctl = without_hidden_flags(&Cli::command()).version(env!("CARGO_PKG_VERSION"));
    clap_complete::generate(args.shell, &mut distctl, "distctl", &mut script);
    print::result(script)?;
    Ok(ExitCode::SUCCESS)
}

/// The generator offers hidden flags too, and most of ours exist only to be refused.
fn without_hidden_flags(command: &Command) -> Command {
    Command::new(&*command.get_name().to_owned().leak())
        .about(command.get_about().cloned().unwrap_or_default())
        .args(command.get_arguments().filter(|flag| !flag.is_hide_set()))
        .groups(command.get_groups().map(|group| clap::ArgGroup::new(group.get_id())))
        .subcommands(
            command.get_subcommands().filter(|it| !it.is_hide_set()).map(without_hidden_flags),
        )
}
