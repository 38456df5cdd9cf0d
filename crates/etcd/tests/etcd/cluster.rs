//! Real etcd members, for any test that includes this file. It needs only `tempfile`.

#![allow(dead_code, reason = "each test program uses a part")]

use std::fs::File;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

/// What a test that skips says.
pub(crate) const NEEDS: &str = "needs etcd and etcdctl (Debian's etcd-server and etcd-client)";

pub(crate) fn is_installed() -> bool {
    let runs = |program| Command::new(program).arg("--help").output().is_ok();
    runs("etcd") && runs("etcdctl")
}

/// Where a member runs.
pub(crate) struct Place {
    /// The command in front of `etcd`, such as `ip netns exec a`. It must `exec` etcd.
    pub(crate) wrapper: Vec<String>,
    pub(crate) address: String,
    /// For clients, and for peers.
    pub(crate) ports: [u16; 2],
}

impl Place {
    /// In the network namespace of this name, on etcd's usual ports.
    pub(crate) fn in_namespace(name: &str, address: &str) -> Self {
        let wrapper = ["ip", "netns", "exec", name].map(String::from).into();
        Self { wrapper, address: address.into(), ports: [2379, 2380] }
    }

    pub(crate) fn on_loopback() -> Self {
        let free = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = free.map(|listener| listener.local_addr().unwrap().port());
        Self { wrapper: Vec::new(), address: "127.0.0.1".into(), ports }
    }
}

/// A cluster that ends when it is dropped.
pub(crate) struct Etcd {
    members: Vec<Child>,
    /// Each member's `HOST:PORT` for clients.
    pub(crate) endpoints: Vec<String>,
    folder: TempDir,
}

impl Etcd {
    /// One member on loopback.
    pub(crate) fn single() -> Self {
        Self::start(&[Place::on_loopback()], &[])
    }

    /// One that asks for a client's certificate. `openssl` leaves `NAME.pem` and `NAME.key` in
    /// `folder` for `ca`, `server`, `client` and `stranger`.
    pub(crate) fn with_tls(folder: &Path) -> Self {
        let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE \
                      -addext subjectAltName=IP:127.0.0.1";
        for (name, more) in [("ca", ""), ("stranger", ""), ("server", signed), ("client", signed)] {
            let request = format!(
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
                 -keyout {name}.key -out {name}.pem {more}"
            );
            let mut openssl = Command::new("openssl");
            let made =
                openssl.args(request.split_whitespace()).current_dir(folder).output().unwrap();
            assert!(made.status.success(), "{made:?}");
        }
        let path = |name: &str| folder.join(name).display().to_string();
        let [ca, cert, key] = ["ca.pem", "server.pem", "server.key"].map(path);
        let flags = [
            "--client-cert-auth",
            "--trusted-ca-file",
            &ca,
            "--cert-file",
            &cert,
            "--key-file",
            &key,
        ];
        Self::start(&[Place::on_loopback()], &flags)
    }

    /// Returns at once: clients wait for etcd. It has TLS if `flags` has `--cert-file`.
    pub(crate) fn start(places: &[Place], flags: &[&str]) -> Self {
        // In memory, so that a busy disk costs no member its place.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let at = |place: &Place, port: usize| format!("{}:{}", place.address, place.ports[port]);
        let peers = places.iter().enumerate().map(|(i, it)| format!("{i}=http://{}", at(it, 1)));
        let peers = Vec::from_iter(peers).join(",");
        let scheme = if flags.contains(&"--cert-file") { "https" } else { "http" };
        let start = |(index, place): (usize, &Place)| {
            let (client, peer) = (at(place, 0), at(place, 1));
            let own = format!(
                "etcd --name {index} --data-dir {index} --initial-cluster {peers} --pre-vote \
                 --heartbeat-interval 50 --election-timeout 500 \
                 --listen-client-urls {scheme}://{client} --advertise-client-urls {scheme}://{client} \
                 --listen-peer-urls http://{peer} --initial-advertise-peer-urls http://{peer}"
            );
            let mut words = place.wrapper.iter().map(String::as_str).chain(own.split(' '));
            let log = File::create(folder.path().join(format!("{index}.log"))).unwrap();
            let mut command = Command::new(words.next().unwrap());
            command.args(words).args(flags).current_dir(&folder);
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn().unwrap()
        };
        let members = places.iter().enumerate().map(start).collect();
        Self { members, endpoints: places.iter().map(|place| at(place, 0)).collect(), folder }
    }

    pub(crate) fn url(&self) -> String {
        self.url_from(0)
    }

    /// A URL with which a client talks to this member first.
    pub(crate) fn url_from(&self, first: usize) -> String {
        let (before, rest) = self.endpoints.split_at(first);
        format!("etcd://{}", [rest, before].concat().join(","))
    }

    pub(crate) fn kill(&mut self, member: usize) {
        _ = self.members[member].kill();
        _ = self.members[member].wait();
    }

    /// What `etcdctl` prints.
    pub(crate) fn ctl(&self, arguments: &[&str]) -> Vec<u8> {
        let mut command = Command::new("etcdctl");
        command.args(["--endpoints", &self.endpoints.join(","), "--command-timeout", "30s"]);
        let output = command.args(["--dial-timeout", "30s"]).args(arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    /// Every key in etcd.
    pub(crate) fn keys(&self) -> Vec<String> {
        let keys = String::from_utf8(self.ctl(&["get", "", "--prefix", "--keys-only"])).unwrap();
        keys.split_whitespace().map(String::from).collect()
    }

    /// All members must be up, and have a leader.
    pub(crate) fn leader(&self) -> usize {
        let status = String::from_utf8(self.ctl(&["endpoint", "status"])).unwrap();
        let leads = status.lines().find(|line| line.split(", ").nth(4) == Some("true")).unwrap();
        self.endpoints.iter().position(|at| leads.starts_with(&format!("{at},"))).unwrap()
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        for member in 0..self.members.len() {
            self.kill(member);
            if std::thread::panicking() {
                let log = std::fs::read_to_string(self.folder.path().join(format!("{member}.log")));
                let log = log.unwrap_or_default();
                let last = Vec::from_iter(log.lines().rev().take(5));
                eprintln!("the last lines of etcd member {member}, newest first: {last:#?}");
            }
        }
    }
}
