//! `--help` and shell completions.

use std::process::Command;

const DISTCTL: &str = env!("CARGO_BIN_EXE_distctl");

#[track_caller]
fn printed_by(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Every command from `path` down, such as `distctl store serve`, with its help.
fn helps_from(path: &str) -> Vec<(String, String)> {
    let help = printed_by(Command::new(DISTCTL).args(path.split(' ').skip(1)).arg("--help"));
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listed.map_while(|line| line.split_whitespace().next()).filter(|it| *it != "help");
    let below: Vec<_> = names.flat_map(|name| helps_from(&format!("{path} {name}"))).collect();
    [vec![(path.to_owned(), help)], below].concat()
}

#[test]
fn every_command_shows_an_example_of_itself() {
    let helps = helps_from("distctl");
    assert!(helps.iter().any(|(path, _)| path == "distctl store serve"), "{helps:#?}");
    for (path, help) in helps {
        let examples = help.split_once("\nExample").map_or("", |(_, examples)| examples);
        assert!(examples.contains(&format!("{path} ")), "{path} has no example:\n{help}");
    }
}

#[test]
fn each_shell_is_offered_the_flags_that_work_and_no_others() {
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let script = printed_by(Command::new(DISTCTL).args(["completions", shell]));
        assert!(script.contains("max-restarts") && !script.contains("start-method"), "{shell}");
    }
    let unknown = Command::new(DISTCTL).args(["completions", "csh"]).output().unwrap();
    assert_eq!(unknown.status.code(), Some(2));
}

#[test]
fn bash_completes_a_flag() {
    let script = r#"eval "$("$0" completions bash)"
        COMP_WORDS=(distctl store serve --li) COMP_CWORD=3
        _distctl distctl --li serve
        echo "${COMPREPLY[@]}""#;
    assert_eq!(printed_by(Command::new("bash").args(["-c", script, DISTCTL])), "--listen\n");
}
