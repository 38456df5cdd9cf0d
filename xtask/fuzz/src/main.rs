//! One fuzzer for all parsers. The variable `FUZZ_TARGET` picks one; `xtask/fuzz/run` builds and runs it.
#![no_main]

mod flight;
mod handshake;
mod text;
mod values;

use std::sync::LazyLock;

type Target = fn(&[u8]);

const TARGETS: &[(&str, Target)] = &[
    ("store", dist_store::fuzz_server),
    ("handshake", handshake::tamper),
    ("cpu_frames", dist_cpu::fuzz_frames),
    ("cpu_protocol", dist_cpu::fuzz_protocol),
    ("cpu_stream", dist_cpu::fuzz_stream),
    ("rpc_frames", dist_rpc::fuzz_frames),
    ("step_messages", dist_runtime::fuzz_step_messages),
    ("values", values::decode),
    ("flight_records", flight::records),
    ("statuses", flight::statuses),
    ("arguments", dist_cli::fuzz_arguments),
    ("host_list", text::host_list),
    ("device_list", text::device_list),
    ("cpu_list", text::cpu_list),
    ("mesh", text::mesh),
    ("settings", text::settings),
    ("launchers", text::launchers),
];

static CHOSEN: LazyLock<Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.iter().find(|(known, _)| *known == name);
    found.map(|&(_, target)| target).unwrap_or_else(|| {
        if name != "list" {
            eprintln!("FUZZ_TARGET is {name:?}; set it to one of these:");
        }
        TARGETS.iter().for_each(|(name, _)| println!("{name}"));
        std::process::exit(if name == "list" { 0 } else { 2 })
    })
});

libfuzzer_sys::fuzz_target!(init: LazyLock::force(&CHOSEN), |bytes: &[u8]| CHOSEN(bytes));
