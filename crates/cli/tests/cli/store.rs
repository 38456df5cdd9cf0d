use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use dist_core::auth::{Credentials, Token};
use dist_core::{ErrorKind, Store};
use dist_store::{ClientOptions, TcpStore};

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn serve(listen: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_distctl"));
    command.args(["store", "serve", "--listen", listen]).env("DIST_TOKEN", "secret");
    command
}

fn start() -> (Server, SocketAddr) {
    let mut server = Server(serve("127.0.0.1:0").stdout(Stdio::piped()).spawn().unwrap());
    let first_line = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap();
    (server, first_line.unwrap().parse().unwrap())
}

#[test]
fn it_prints_its_address_and_serves_those_who_have_the_token() {
    let (_server, address) = start();
    let connect = |token: Option<&str>| {
        let credentials = Credentials::new("any job", token.map(Token::new));
        let options = ClientOptions::new(credentials, Duration::from_secs(60));
        TcpStore::connect(&address.ip().to_string(), address.port(), &options)
    };
    for count in 1..=2 {
        assert_eq!(connect(Some("secret")).unwrap().add("count", 1).unwrap(), count);
    }
    assert_eq!(connect(None).unwrap_err().kind(), ErrorKind::Unauthorized);

    let second = serve(&address.to_string()).output().unwrap();
    let said = String::from_utf8_lossy(&second.stderr);
    assert_eq!(second.status.code(), Some(1));
    assert!(said.contains(&format!("port {} is in use", address.port())), "{said}");
    assert_eq!(serve("no-port").output().unwrap().status.code(), Some(2));
}

#[test]
fn pytorchs_clients_meet_through_it() {
    let python = |script| {
        let mut command = Command::new("python3");
        command.args(["-c", script]);
        command
    };
    if !python("import torch").output().is_ok_and(|output| output.status.success()) {
        dist_test::skip!("needs python3 with PyTorch");
    }
    let (_server, address) = start();
    let script = "import sys, datetime, torch.distributed as d
a, b = (d.TCPStore('127.0.0.1', int(sys.argv[1]), timeout=datetime.timedelta(0, 60)) for _ in 'ab')
a.set('key', 'value')
print(b.get('key').decode(), a.add('count', 2), b.add('count', 3))";
    let output = python(script).arg(address.port().to_string()).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "value 2 5\n", "{output:?}");
}
