//! The stores against real sockets, files and processes.

mod contract;
mod file;
mod network;
mod pytorch;
mod tcp;

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use dist_core::auth::{Credentials, Token};
use dist_store::{ClientOptions, ServerOptions, TcpServer, TcpStore};
use rustix::process::{Pid, Signal, kill_process};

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

fn kill(pid: u32) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
}

fn succeeds(command: &str) -> bool {
    let mut words = command.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output();
    output.is_ok_and(|output| output.status.success())
}

fn can_have_own_network() -> bool {
    succeeds("unshare -rn ip link set lo up")
}

/// Runs `test` in a process of its own, in a network namespace that has only loopback.
fn in_own_network(test: impl FnOnce()) {
    dist_test::Ranks::new(1).wrapper(["unshare", "-rn"]).run_bare(|_| {
        assert!(succeeds("ip link set lo up"));
        test();
        Ok(())
    });
}
