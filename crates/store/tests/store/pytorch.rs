//! Our client against PyTorch's server, and PyTorch's client against ours.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use dist_core::{ErrorKind, Store};

use crate::{LONG, can_have_own_network, connect, contract, in_own_network, job, serve};

fn with_pytorch(test: fn()) {
    let probe = "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))";
    let found = Command::new("python3").args(["-c", probe]).output();
    if !found.is_ok_and(|output| output.status.success()) {
        dist_test::skip!("needs a python3 with torch");
    }
    // PyTorch's server listens on every interface.
    if can_have_own_network() {
        return in_own_network(test);
    }
    dist_test::isolated(|| {
        test();
        Ok(())
    });
}

fn peer(arguments: &[String]) -> Child {
    let mut command = Command::new("python3");
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/store/pytorch_peer.py"));
    command.args(arguments).stdout(Stdio::piped()).spawn().unwrap()
}

#[test]
fn our_client_works_against_its_server() {
    with_pytorch(|| {
        let mut server = peer(&["serve".into(), "29500".into(), "1".into()]);
        let mut said = BufReader::new(server.stdout.take().unwrap()).lines();
        let [a, b] = [None, Some("secret")].map(|token| connect(29500, &job("a", token)).unwrap());
        assert!(a.is_pytorch() && b.is_pytorch());
        a.announce_to_pytorch_host().unwrap();
        assert_eq!(a.get("from python", LONG).unwrap(), b"hello");
        b.set("from rust", b"hello back").unwrap();
        assert_eq!(said.next().unwrap().unwrap(), "hello back");

        a.hold().unwrap();
        assert_eq!(a.lease("k", b"").unwrap_err().kind(), ErrorKind::Unsupported);
        contract::check(&a, &b);
        contract::check_limits(&a, dist_store::limits::VALUE_BYTES);
        server.kill().and_then(|()| server.wait()).unwrap();
        assert_eq!(a.get("never set", LONG).unwrap_err().kind(), ErrorKind::PeerLost);
    });
}

/// That one hangs up on a `MULTI_GET` of an absent key.
#[test]
fn our_client_reads_absent_keys_from_its_server_without_libuv() {
    with_pytorch(|| {
        let mut server = peer(&["serve".into(), "29500".into(), "0".into()]);
        let store = connect(29500, &job("a", None)).unwrap();
        store.announce_to_pytorch_host().unwrap();
        store.get("from python", LONG).unwrap();
        let values = store.multi_get(&["absent".into(), "from python".into()]);
        server.kill().and_then(|()| server.wait()).unwrap();
        assert_eq!(values.unwrap(), [&b""[..], b"hello"]);
    });
}

#[test]
fn its_client_works_against_our_server() {
    with_pytorch(|| {
        let jobs = [job("a", None), job("a", Some("secret"))];
        let servers = jobs.each_ref().map(serve);
        let ports = servers.each_ref().map(|server| server.local_addr().port());
        let [open, protected] = [0, 1].map(|i| connect(ports[i], &jobs[i]).unwrap());
        for store in [&open, &protected] {
            store.set("from rust", b"hello").unwrap();
        }
        let mut client = peer(&["use".into(), ports[0].to_string(), ports[1].to_string()]);
        assert!(client.wait().unwrap().success());
        assert_eq!(open.try_get("from python").unwrap().unwrap(), b"hello back");
        assert_eq!(protected.try_get("from python").unwrap(), None);

        for store in [&open, &protected] {
            store.clear_pytorch_keys().unwrap();
            assert_eq!(store.try_get("from python").unwrap(), None);
            assert_eq!(store.try_get("from rust").unwrap().unwrap(), b"hello");
        }
    });
}
