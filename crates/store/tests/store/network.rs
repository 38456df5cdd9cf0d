//! Addresses beyond loopback and a cut network, in a namespace of the test's own.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use dist_core::{ErrorKind, Store};
use dist_store::{ClientOptions, ServerOptions, TcpServer, TcpStore};

use crate::{LONG, SHORT, can_have_own_network, in_own_network, job, serve, succeeds};

const OWN_ADDRESS: &str = "192.0.2.1";

fn isolated(test: impl FnOnce()) {
    if !can_have_own_network() {
        dist_test::skip!("needs network namespaces (unshare, ip)");
    }
    in_own_network(|| {
        assert!(succeeds(&format!("ip address add {OWN_ADDRESS}/32 dev lo")));
        test();
    });
}

#[test]
fn a_loopback_master_is_served_on_loopback_only() {
    isolated(|| {
        let options = ClientOptions::new(job("", None), LONG);
        for (master, reachable) in [
            ("127.0.0.1", &["127.0.0.1"][..]),
            ("localhost", &["127.0.0.1"]),
            ("[::1]", &["::1"]),
            ("node-0", &["127.0.0.1", "::1", OWN_ADDRESS]),
        ] {
            let server = TcpServer::bind_for_master(master, 0, &ServerOptions::default()).unwrap();
            for host in ["127.0.0.1", "::1", OWN_ADDRESS] {
                let port = server.local_addr().port();
                let store = TcpStore::connect_within(host, port, &options, Duration::ZERO);
                let expected = reachable.contains(&host).then(|| host.parse::<IpAddr>().unwrap());
                assert_eq!(store.ok().map(|store| store.local_ip()), expected, "{master} {host}");
            }
        }
    });
}

#[test]
fn with_a_token_pytorch_clients_beyond_loopback_need_asking_for() {
    isolated(|| {
        for admit in [false, true] {
            let mut options = ServerOptions::new(job("a", Some("secret")));
            options.admit_remote_pytorch = admit;
            let server = TcpServer::bind("", 0, &options).unwrap();
            let answers = |host| {
                let mut stream = TcpStream::connect((host, server.local_addr().port())).unwrap();
                stream.write_all(b"\x00\xce\xf7\x85\x3c\x0d1234").unwrap();
                stream.read_exact(&mut [0; 4]).is_ok()
            };
            assert_eq!(["127.0.0.1", "::1", OWN_ADDRESS].map(answers), [true, true, admit]);
        }
    });
}

#[test]
fn a_cut_network_ends_waits_and_calls_long_before_their_deadlines() {
    isolated(|| {
        let server = serve(&job("", None));
        let mut options = ClientOptions::new(job("", None), LONG);
        options.keepalive = Duration::from_secs(2);
        let port = server.local_addr().port();
        let [waiting, calling] =
            [(); 2].map(|()| TcpStore::connect("127.0.0.1", port, &options).unwrap());
        let wait = thread::spawn(move || waiting.get("never", LONG));
        thread::sleep(options.keepalive + SHORT * 30);
        assert!(!wait.is_finished(), "a quiet server was taken for a lost one");

        let cut = Instant::now();
        assert!(succeeds("ip link set lo down"));
        assert_eq!(calling.add("n", 1).unwrap_err().kind(), ErrorKind::PeerLost);
        assert_eq!(wait.join().unwrap().unwrap_err().kind(), ErrorKind::PeerLost);
        assert!(cut.elapsed() < LONG / 3);
    });
}
