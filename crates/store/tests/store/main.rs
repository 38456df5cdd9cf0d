//! The stores against real sockets, files and processes.

mod contract;
mod each;
mod file;
mod fork;
mod load;
mod network;
mod pytorch;
mod system;
mod tcp;

use std::io::Write;
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use dist_core::auth::{Credentials, Token};
use dist_store::{ClientOptions, ServerOptions, TcpServer, TcpStore};
use rustix::process::Signal;
use system::{can_have_own_network, in_own_network, succeeds};

const LONG: Duration = Duration::from_secs(60);
const SHORT: Duration = Duration::from_millis(30);
/// How a PyTorch client begins.
const VALIDATE: &[u8] = b"\x00\xce\xf7\x85\x3c";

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
    system::signal(pid, Signal::KILL);
}

/// A connection on which `bytes` were sent.
fn raw(server: &TcpServer, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(server.local_addr()).unwrap();
    stream.set_read_timeout(Some(LONG)).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

/// A request in PyTorch's protocol.
fn request(opening: &[u8], fields: &[&[u8]]) -> Vec<u8> {
    let field = |field: &&[u8]| [&(field.len() as u64).to_le_bytes(), *field].concat();
    opening.iter().copied().chain(fields.iter().flat_map(field)).collect()
}
