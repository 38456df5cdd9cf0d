//! What each rank executes.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use clap::builder::BoolishValueParser;
use dist_env::Environment;

#[derive(clap::Args)]
#[group(id = "program")]
pub(super) struct Args {
    /// PROGRAM is a Python module, as for python3 -m
    #[arg(short, long, env = "PET_MODULE", value_parser = BoolishValueParser::new())]
    module: bool,
    /// Never run a .py file through python3
    #[arg(long, alias = "no_python", env = "PET_NO_PYTHON", value_parser = BoolishValueParser::new())]
    no_python: bool,
    /// Run PROGRAM through python3, whatever its name
    #[arg(long, alias = "run_path", env = "PET_RUN_PATH", value_parser = BoolishValueParser::new())]
    run_path: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

impl Args {
    pub(super) fn check(&self) {
        if self.module && self.no_python {
            super::bad_usage("--module needs Python, so leave out --no-python");
        }
    }

    /// As under torchrun, a Python script needs no interpreter in front of it.
    pub(super) fn command(&self, env: &Environment) -> Command {
        let program = Path::new(&self.command[0]);
        let is_python = self.module || self.run_path || !self.no_python && needs_python(program);
        let python = Path::new(env.get("PYTHON_EXEC").unwrap_or("python3"));
        let mut command = Command::new(if is_python { python } else { program });
        command.args(self.module.then_some("-m")).args(&self.command[usize::from(!is_python)..]);
        command
    }
}

/// Whether it is a `.py` file that cannot be executed by this name.
fn needs_python(program: &Path) -> bool {
    let names_interpreter = || {
        let mut start = [0; 2];
        File::open(program).and_then(|mut it| it.read_exact(&mut start)).is_ok() && start == *b"#!"
    };
    program.extension().is_some_and(|it| it == "py")
        && program.metadata().is_ok_and(|file| {
            let is_bare = program.parent() == Some(Path::new(""));
            file.permissions().mode() & 0o111 == 0 || is_bare || !names_interpreter()
        })
}
