//! The stores against real sockets, files and processes.

mod contract;
mod file;
mod network;
mod pytorch;
mod tcp;

use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, thread};

use dist_core::auth::{Credentials, Token};
use dist_store::{ClientOptions, ServerOptions, TcpServer, TcpStore};

const LONG: Duration = Duration::from_secs(60);
const SHORT: Duration = Duration::from_millis(30);

fn job(id: &str, token: Option<&str>) -> Credentials {
    Credentials::new(id, token.map(Token::new))
}

fn serve(credentials: &Credentials) -> TcpServer {
    TcpServer::bind("127.0.0.1", 0, &ServerOptions::new(credentials.clone())).unwrap()
}

fn connect(port: u16, credentials: &Credentials) -> dist_core::Result<TcpStore> {
    TcpStore::connect("127.0.0.1", port, &ClientOptions::new(credentials.clone(), LONG))
}

fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < LONG, "the condition never came to hold");
        thread::sleep(Duration::from_millis(2));
    }
}

/// A process that is killed when this is dropped.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// Runs the current test again behind `launcher`, in a process where [`role`] is `role`.
fn rerun(launcher: &[&str], role: &str) -> Process {
    let mut command = Command::new("env");
    command.args(launcher).arg(env::current_exe().unwrap()).env("STORE_TEST_ROLE", role);
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    Process(command.stdout(std::process::Stdio::null()).spawn().unwrap())
}

fn role() -> Option<String> {
    env::var("STORE_TEST_ROLE").ok()
}

fn succeeds(command: &str) -> bool {
    let mut words = command.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output();
    output.is_ok_and(|output| output.status.success())
}

/// Runs `test` in a network namespace that has only loopback, or returns false if it cannot.
fn in_own_network(test: impl FnOnce()) -> bool {
    if role().is_some() {
        assert!(succeeds("ip link set lo up"));
        test();
        return true;
    }
    let possible = succeeds("unshare -rn ip link set lo up");
    assert!(!possible || rerun(&["unshare", "-rn"], "isolated").0.wait().unwrap().success());
    possible
}
