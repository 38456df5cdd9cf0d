//! The `distctl` program.

fn main() -> std::process::ExitCode {
    dist_cli::main(1)
}
