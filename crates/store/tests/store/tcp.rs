//! Our server and client: who gets in, and what happens when either side goes.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use dist_core::{ErrorKind, Store};
use dist_net::{UNPROVED_CONNECTIONS, UNPROVED_TIMEOUT};
use dist_store::{ClientOptions, Credentials, ServerOptions, TcpServer, TcpStore};
use dist_test::Ranks;

use crate::{LONG, SHORT, VALIDATE, connect, eventually, job, kill, raw, request, serve};

fn assert_closed(mut stream: TcpStream) {
    match stream.read(&mut [0]) {
        Ok(length) => assert_eq!(length, 0),
        Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset),
    }
}

#[test]
fn another_job_is_told_why_it_is_refused() {
    let (open, protected) = (serve(&job("a", None)), serve(&job("a", Some("secret"))));
    for (server, stranger, reason) in [
        (&open, job("b", None), "another job"),
        (&open, job("a", Some("secret")), "has no token"),
        (&protected, job("a", None), "set DIST_TOKEN"),
        (&protected, job("a", Some("guess")), "tokens differ"),
    ] {
        let error = connect(server.local_addr().port(), &stranger).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unauthorized);
        let text = error.to_string();
        assert!(text.contains(reason) && text.contains(&server.local_addr().to_string()), "{text}");
        assert!(!text.contains("secret") && !text.contains("guess"));
    }
}

#[test]
fn silent_slow_and_foreign_clients_block_nobody() {
    let server = serve(&job("", None));
    let store = connect(server.local_addr().port(), &job("", None)).unwrap();
    store.set("big", &vec![1; 1 << 20]).unwrap();
    let get = request(&[3], &[b"/big"]);

    let _silent = raw(&server, b"");
    let _half_a_request = raw(&server, &[VALIDATE, &get[..6]].concat());
    let mut never_reads = raw(&server, &[VALIDATE, &get.repeat(40)].concat());
    assert_closed(raw(&server, b"GET / HTTP/1.1\r\n\r\n"));
    assert_closed(raw(&server, &[VALIDATE, &[3], &u64::MAX.to_le_bytes()].concat()));
    assert_eq!(store.add("alive", 1).unwrap(), 1);

    never_reads.shutdown(std::net::Shutdown::Write).unwrap();
    let replies = std::io::copy(&mut never_reads, &mut std::io::sink()).unwrap();
    assert_eq!(replies, 40 * (8 + (1 << 20)));
}

#[test]
fn a_crowd_of_silent_connections_displaces_only_its_own() {
    let mut files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    files.current = files.maximum.map(|most| most.min(8192)).max(files.current);
    rustix::process::setrlimit(rustix::process::Resource::Nofile, files).unwrap();

    let credentials = job("a", Some("secret"));
    let server = serve(&credentials);
    let early = connect(server.local_addr().port(), &credentials).unwrap();
    let start = Instant::now();
    let mut crowd: Vec<_> = (0..=UNPROVED_CONNECTIONS).map(|_| raw(&server, b"")).collect();
    assert_closed(crowd.remove(0));
    assert!(start.elapsed() < UNPROVED_TIMEOUT, "it only timed out");
    let late = connect(server.local_addr().port(), &credentials).unwrap();
    assert_eq!((early.add("n", 1).unwrap(), late.add("n", 1).unwrap()), (1, 2));

    assert_closed(crowd.pop().unwrap());
    assert_eq!(early.add("n", 1).unwrap(), 3);
}

#[test]
fn a_full_store_refuses_writes_and_recovers() {
    let mut options = ServerOptions::default();
    options.capacity_bytes = 10_000;
    let server = TcpServer::bind("127.0.0.1", 0, &options).unwrap();
    let store = connect(server.local_addr().port(), &job("", None)).unwrap();
    store.set("a", &[1; 9_850]).unwrap();
    let refusals = [
        store.set("b", b"").unwrap_err(),
        store.add("b", 1).unwrap_err(),
        store.compare_set("b", b"", b"x").unwrap_err(),
        store.lease("b", b"x").unwrap_err(),
    ];
    assert!(refusals.iter().all(|error| error.kind() == ErrorKind::LimitExceeded));
    assert_eq!(store.get("b", SHORT).unwrap_err().kind(), ErrorKind::Timeout);
    assert!(store.delete("a").unwrap());
    store.set("b", &[2; 9_850]).unwrap();
}

#[test]
fn a_port_held_by_another_program_is_named_on_both_sides() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let error = TcpServer::bind("127.0.0.1", port, &ServerOptions::default()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.message().contains(&format!("port {port} is in use")), "{error}");

    thread::scope(|scope| {
        let banner = scope.spawn(|| {
            let (mut stream, _) = listener.accept().unwrap();
            stream.write_all(b"SSH-2.0-OpenSSH\r\n").unwrap();
            stream
        });
        let error = connect(port, &job("", None)).unwrap_err();
        assert!(error.message().contains("no store (it said \"SSH-\")"), "{error}");
        banner.join().unwrap();
    });
    let impatient = ClientOptions::new(job("", None), Duration::from_millis(300));
    let error = TcpStore::connect("127.0.0.1", port, &impatient).unwrap_err();
    assert!(error.message().contains("no store (it keeps silent)"), "{error}");
}

#[test]
fn a_client_waits_for_its_server_until_the_deadline() {
    // Other tests pick free ports on 127.0.0.1, so this one cannot be taken in between.
    let host = if cfg!(target_os = "linux") { "127.0.0.2" } else { "127.0.0.1" };
    let bind = |port| TcpServer::bind(host, port, &ServerOptions::default()).unwrap();
    let port = bind(0).local_addr().port();
    let options = ClientOptions::new(job("", None), LONG);
    let error = TcpStore::connect_within(host, port, &options, SHORT).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert!(error.message().contains(&format!("{host}:{port}")), "{error}");

    let client = thread::spawn(move || TcpStore::connect(host, port, &options)?.add("n", 1));
    thread::sleep(SHORT);
    let _server = bind(port);
    assert_eq!(client.join().unwrap().unwrap(), 1);
}

#[test]
fn a_lost_server_ends_waits_and_its_successor_is_not_taken_for_it() {
    let server = serve(&job("", None));
    let port = server.local_addr().port();
    let [waiting, idle] = [(); 2].map(|()| connect(port, &job("", None)).unwrap());
    let wait = thread::spawn(move || waiting.get("never", Duration::MAX));
    thread::sleep(SHORT);
    drop(server);
    let _successor = TcpServer::bind("127.0.0.1", port, &ServerOptions::default()).unwrap();
    assert_eq!(wait.join().unwrap().unwrap_err().kind(), ErrorKind::PeerLost);
    for _ in 0..2 {
        let error = idle.set("k", b"").unwrap_err();
        assert!(
            error.message().contains(&format!("lost the store at 127.0.0.1:{port}")),
            "{error}"
        );
    }
}

#[test]
fn a_hosting_client_lingers_for_holders_only() {
    let server = serve(&job("", None));
    let port = server.local_addr().port();
    let host =
        TcpStore::hosting(server, &ClientOptions::new(job("", None), Duration::MAX)).unwrap();
    let [holder, other] = [(); 2].map(|()| connect(port, &job("", None)).unwrap());
    host.hold().unwrap();
    holder.hold().unwrap();
    let leaving = thread::spawn(move || drop(host));
    thread::sleep(Duration::from_millis(1500));
    assert_eq!(connect(port, &job("", None)).unwrap().add("n", 1).unwrap(), 1);
    assert_eq!(holder.add("n", 1).unwrap(), 2);
    drop(holder);
    leaving.join().unwrap();
    assert_eq!(other.add("n", 1).unwrap_err().kind(), ErrorKind::PeerLost);
    TcpServer::bind("127.0.0.1", port, &ServerOptions::default()).unwrap();
}

#[test]
fn lingering_ends_at_the_timeout() {
    let server = serve(&job("", None));
    let holder = connect(server.local_addr().port(), &job("", None)).unwrap();
    holder.hold().unwrap();
    assert_eq!(server.shutdown(SHORT).unwrap_err().kind(), ErrorKind::Timeout);
}

#[test]
fn a_killed_process_gives_up_its_hold_and_leases() {
    Ranks::new(2).expendable(1).run(|world| {
        let server = (world.rank() == 0).then(|| serve(&job("", None)));
        let port = server.as_ref().map(|server| server.local_addr().port());
        let store = connect(world.broadcast_value(port.as_ref(), 0)?, &job("", None))?;
        let Some(server) = server else {
            store.hold()?;
            for key in ["rewritten", "seat"] {
                assert_eq!(store.lease(key, b"victim")?, None);
            }
            store.add("victim's pid", std::process::id().into())?;
            thread::sleep(LONG);
            return Ok(());
        };
        let victim = String::from_utf8(store.get("victim's pid", LONG)?)?.parse()?;
        assert_eq!(store.lease("seat", b"heir")?.unwrap(), b"victim");
        store.set("rewritten", b"heir")?;
        kill(victim);
        eventually(|| store.lease("seat", b"heir").unwrap().is_none());
        assert_eq!(store.try_get("rewritten")?.unwrap(), b"heir");
        drop(store);
        Ok(server.shutdown(LONG)?)
    });
}

#[test]
fn writes_of_a_client_that_left_with_replies_unread_still_count() {
    let server = serve(&job("", None));
    let store = connect(server.local_addr().port(), &job("", None)).unwrap();
    store.set("big", &vec![1; 8 << 20]).unwrap();
    let mut client = raw(&server, &[VALIDATE, &request(&[3], &[b"/big"]).repeat(2)].concat());
    client.read_exact(&mut [0]).unwrap();
    client.set_nodelay(true).unwrap();
    client.write_all(&request(&[1], &[b"/last", b"word"])).unwrap();
    drop(client);
    assert_eq!(store.get("last", LONG / 6).unwrap(), b"word");
}

/// For a client that takes the server to be on another host.
fn afar() -> Credentials {
    let mut credentials = job("job", Some("secret"));
    credentials.distrusts_loopback = true;
    credentials
}

#[test]
fn large_values_cross_an_encrypted_connection_whole() {
    let server = serve(&afar());
    let store = connect(server.local_addr().port(), &afar()).unwrap();
    for length in [1, 16_384, 8 << 20] {
        let value = Vec::from_iter((0..length).map(|it: u32| (it % 251) as u8));
        store.set("key", &value).unwrap();
        assert!(store.get("key", LONG).unwrap() == value, "{length}");
    }
}

#[test]
fn posing_as_pytorch_gets_no_plain_connection_unless_that_is_allowed() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let echo_pings = thread::spawn(move || {
        [(); 2].map(|()| {
            let (mut stream, mut opening) = (listener.accept().unwrap().0, [0; 10]);
            stream.read_exact(&mut opening).and(stream.write_all(&opening[6..])).unwrap();
            stream
        })
    });
    let mut options = ClientOptions::new(afar(), LONG);
    let error = TcpStore::connect("127.0.0.1", port, &options).unwrap_err();
    assert!(error.message().contains("allow_remote_pytorch"), "{error}");
    options.allow_remote_pytorch = true;
    assert!(TcpStore::connect("127.0.0.1", port, &options).unwrap().is_pytorch());
    echo_pings.join().unwrap();
}
