//! What a capture between hosts shows, and ranks that disagree on it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use rustix::net::{AddressFamily, RecvFlags, SocketType, eth, recv, socket, sockopt};

use dist_rpc::{Method, Role, Roles, Rpc};
use dist_runtime::ErrorKind::{Aborted, Mismatch, PeerLost};
use dist_runtime::{Init, init};
use dist_test::Ranks;

use crate::isolation::{BECOME_A_HOST, in_namespaces, nft, unshare};
use crate::{LONG, Layout, assert_fails, await_failure, await_ranks, reach, sum};

const DATA: &str = "a text in a message";
const CONTROL: &str = "a text in the news of a failure";
const STORE: &str = "a text in the store";
const RPC: &str = "a text in a remote call";
const ECHO: Method<String, String> = Method::new("echo");

/// Checks whether the texts cross the bridge as they are, in a job of two hosts with this `setting`.
#[track_caller]
fn assert_readable(setting: &'static str, expected: bool) {
    in_namespaces("ip link add switch up type bridge", || {
        // Only the process that has the bridge reads its capture. The ranks end in `run_bare`.
        let capture = socket(AddressFamily::PACKET, SocketType::RAW, Some(eth::ALL)).unwrap();
        sockopt::set_socket_recv_buffer_size(&capture, 4 << 20).unwrap();
        let hosts = Ranks::new(2).wrapper(unshare("--net", BECOME_A_HOST));
        hosts.env("DIST_ENCRYPT", setting).run_bare(|rank| {
            let init = Init::new().method("tcp://192.0.2.1:29500").set("store_host", "auto");
            let world = init.timeout(LONG).connect()?;
            let job = world.job();
            job.store().set(&format!("text/{rank}"), STORE.as_bytes())?;
            assert_eq!(job.store().get(&format!("text/{}", 1 - rank), LONG)?, STORE.as_bytes());
            assert_eq!(world.all_gather_value(&DATA.to_owned())?, [DATA; 2]);

            let member = Rpc::builder(Role::Worker, rank, Roles::workers(2));
            let member = member.credentials(job.credentials().clone()).address(job.address());
            let rpc = member.expose(&ECHO, |_, text| Ok(text)).join(&*job.store())?;
            assert_eq!(rpc.call((Role::Worker, 1 - rank), &ECHO, &RPC.to_owned())?, RPC);
            rpc.shutdown()?;

            (rank == 0).then(|| world.abort(CONTROL));
            let error = await_failure(&world).unwrap_err();
            assert!(error.kind() == Aborted && error.message().contains(CONTROL), "{error}");
            reach(job, "told")?;
            Ok(await_ranks(job, "told", 0..2)?)
        });
        let (mut packets, mut packet) = (Vec::new(), vec![0; 1 << 16]);
        while let Ok((length, _)) = recv(&capture, &mut packet[..], RecvFlags::DONTWAIT) {
            packets.push(String::from_utf8_lossy(&packet[..length]).into_owned());
        }
        assert!(packets.len() > 50, "{}", packets.len());
        for text in [DATA, CONTROL, STORE, RPC] {
            assert_eq!(packets.iter().any(|packet| packet.contains(text)), expected, "{text}");
        }
    });
}

#[test]
fn a_capture_between_hosts_holds_no_text_by_default() {
    assert_readable("", false);
}

#[test]
fn a_capture_between_hosts_holds_every_text_with_encryption_off() {
    assert_readable("false", true);
}

/// Passes on what `from` sends, with one bit changed in whatever is longer than a handshake.
fn corrupt(mut from: &TcpStream, mut to: &TcpStream) {
    let mut bytes = [0; 1 << 16];
    while let Ok(length @ 1..) = from.read(&mut bytes) {
        bytes[2000] ^= 1;
        _ = to.write_all(&bytes[..length]);
    }
    _ = to.shutdown(Shutdown::Write);
}

/// Puts a corrupting proxy before this host's ports, but for the store's. The listeners then see
/// their own address, so the dialers' wish alone is what encrypts.
fn intercept() {
    let proxy = TcpListener::bind("0.0.0.0:4000").unwrap();
    nft("add table ip f ; add chain ip f in { type nat hook prerouting priority 0 ; }");
    nft("add rule ip f in tcp dport != 29500 redirect to :4000");
    thread::spawn(move || {
        for outer in proxy.incoming().flatten() {
            let inner = TcpStream::connect(sockopt::ip_original_dst(&outer).unwrap()).unwrap();
            let copies = [&outer, &inner].map(|it| it.try_clone().unwrap());
            thread::spawn(move || corrupt(&outer, &inner));
            thread::spawn(move || corrupt(&copies[1], &copies[0]));
        }
    });
}

#[test]
fn a_byte_that_is_changed_between_hosts_is_an_error_and_no_wrong_sum() {
    in_namespaces("ip link add switch up type bridge; nft list ruleset", || {
        Ranks::new(2).wrapper(unshare("--net", BECOME_A_HOST)).run_bare(|_| {
            intercept();
            let init = Init::new().method("tcp://192.0.2.1:29500").set("store_host", "auto");
            let world = init.timeout(LONG).connect()?;
            let error = (0..10).try_for_each(|_| sum(&world, 1000)).unwrap_err();
            assert!(error.kind() == PeerLost && error.message().contains("was changed"), "{error}");
            // The proxy must outlive the news.
            reach(world.job(), "told")?;
            Ok(await_ranks(world.job(), "told", 0..2)?)
        });
    });
}

#[test]
fn ranks_that_disagree_on_encryption_all_get_an_error() {
    Layout::Mixed.ranks(3).env_on(2, "DIST_ENCRYPT", "0").run_bare(|_| {
        assert_fails(init(), Mismatch, 2, &["encrypt (DIST_ENCRYPT)", "false"]);
        Ok(())
    });
}
