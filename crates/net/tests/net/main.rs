//! The acceptor and the dialer over real sockets.

#![allow(unsafe_code)]

mod encryption;

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use dist_core::auth::{Credentials, Handshake, Token};
use dist_net::{Acceptor, CloseOnFork, Connection, Deadline, Dialer, Keepalive, Options, listen};
use rustix::process::{Resource, Rlimit, setrlimit};

const LONG: Duration = Duration::from_secs(30);

fn options(token: &str) -> Options {
    Options::new(Credentials::new("job", Some(Token::new(token))), "test", Keepalive::DEFAULT)
}

fn acceptor(options: Options) -> (Acceptor, SocketAddr) {
    let listener = listen("127.0.0.1", 0).unwrap();
    let address = listener.local_addr().unwrap();
    (Acceptor::new(listener, options).unwrap(), address)
}

fn until<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let deadline = Deadline::after(LONG);
    loop {
        match step() {
            Some(result) => return result,
            None => assert!(deadline.pause(), "it never happened"),
        }
    }
}

/// Dials, and calls `meanwhile` between steps.
fn dial(address: SocketAddr, token: &str, mut meanwhile: impl FnMut()) -> io::Result<Connection> {
    let mut dialer = Dialer::connect(address, &options(token))?;
    until(|| {
        meanwhile();
        dialer.advance().map(|done| done.then_some(())).transpose()
    })?;
    Ok(dialer.finish())
}

/// Says whether `body` held in a forked child.
fn in_child(body: impl FnOnce() -> bool + std::panic::UnwindSafe) -> bool {
    let mut status = -1;
    // SAFETY: the child never returns into the test.
    unsafe {
        match libc::fork() {
            0 => libc::_exit((!std::panic::catch_unwind(body).unwrap_or(false)).into()),
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    status == 0
}

#[test]
fn a_dialer_tells_refusal_hangup_and_a_wrong_token_apart() {
    let (mut acceptor, address) = acceptor(options("secret"));
    let wrong = dial(address, "guess", || assert!(acceptor.accept().unwrap().is_empty()));
    let wrong = wrong.unwrap_err();
    assert_eq!(wrong.kind(), ErrorKind::PermissionDenied);
    assert!(wrong.downcast::<dist_core::Error>().unwrap().message().contains("tokens differ"));

    let rude = TcpListener::bind("127.0.0.2:0").unwrap();
    let address = rude.local_addr().unwrap();
    let rude = thread::spawn(move || drop(rude.accept()));
    assert!(dist_net::is_hangup(&dial(address, "secret", || {}).unwrap_err()));
    rude.join().unwrap();
    let nobody = listen("127.0.0.2", 0).unwrap();
    let address = nobody.local_addr().unwrap();
    drop(Acceptor::new(nobody, options("secret")));
    assert_eq!(dial(address, "secret", || {}).unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn a_port_that_another_service_has_taken_counts_as_closed() {
    let mut other = options("secret");
    other.purpose = "other".into();
    let (mut acceptor, address) = acceptor(other);
    let error = dial(address, "secret", || assert!(acceptor.accept().unwrap().is_empty()));
    assert_eq!(error.unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn what_follows_the_handshake_is_left_unread() {
    let options = options("secret");
    let (mut handshake, hello) = Handshake::dial(&options.credentials, &options.purpose).unwrap();
    let (mut acceptor, address) = acceptor(options);
    let accepted = thread::spawn(move || until(|| acceptor.accept().unwrap().pop()));
    let (mut stream, mut challenge) = (TcpStream::connect(address).unwrap(), [0; 17]);
    stream.write_all(&hello).unwrap();
    stream.read_exact(&mut challenge).unwrap();
    stream.write_all(&[&handshake.feed(&challenge).send[..], b"after"].concat()).unwrap();
    let mut rest = [0; 5];
    accepted.join().unwrap().stream.read_exact(&mut rest).unwrap();
    assert_eq!(&rest, b"after");
}

#[test]
fn a_preamble_gives_no_way_around_the_proof() {
    let mut options = options("secret");
    options.preamble = Some([b"ours", b"yes"]);
    let (mut acceptor, address) = acceptor(options);
    let mut streams = [&b"ours, with no proof"[..], b"out"].map(|opening| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(opening).unwrap();
        stream
    });
    let accepted = until(|| Some(acceptor.accept().unwrap()).filter(|it| !it.is_empty()));
    assert_eq!(Vec::from_iter(accepted.into_iter().map(|it| it.foreign)), [Some(b"out".to_vec())]);
    assert_eq!(acceptor.next_timeout(), None);
    let mut answer = Vec::new();
    _ = streams[0].read_to_end(&mut answer);
    assert_eq!(answer, b"yes");
}

#[test]
fn an_acceptor_out_of_descriptors_says_so_rests_and_recovers() {
    assert!(in_child(|| {
        let (mut acceptor, address) = acceptor(options("secret"));
        let mut dialer = Dialer::connect(address, &options("secret")).unwrap();
        setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(128) }).unwrap();
        let fill = || Vec::from_iter(std::iter::from_fn(|| std::fs::File::open("/").ok()));
        let (_silent, _files) = (TcpStream::connect(address).unwrap(), fill());
        // The soft limit is raised for the two that wait, and the silent one makes way for a third.
        until(|| dialer.advance().ok().and(acceptor.accept().unwrap().pop()));
        let [mut third, mut fourth] =
            [(); 2].map(|()| Dialer::connect(address, &options("secret")).unwrap());
        let files = fill();
        let _third = until(|| third.advance().ok().and(acceptor.accept().unwrap().pop()));

        assert!(dist_net::is_exhaustion(&until(|| acceptor.accept().err())));
        until(|| acceptor.accept().err().filter(|_| !acceptor.is_due()));
        drop(files);
        until(|| fourth.advance().ok().and(acceptor.accept().unwrap().pop()));
        true
    }));
}

#[test]
fn a_fork_keeps_no_wrapped_descriptor_and_all_others_while_threads_open_and_close() {
    let links = || {
        let entries = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
        Vec::from_iter(entries.filter_map(|entry| std::fs::read_link(entry.path()).ok()))
    };
    let done = AtomicBool::new(false);
    let forks = thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                drop(CloseOnFork::open(|| std::fs::File::open("/dev/zero")));
            }
        });
        let forks = (0..100).all(|_| {
            // It often takes a number that a wrapper has just had.
            let _plain = std::fs::File::open("/dev/full");
            in_child(|| {
                ["/dev/zero", "/dev/full"].map(|path| links().contains(&path.into()))
                    == [false, true]
            })
        });
        done.store(true, SeqCst);
        forks
    });
    assert!(forks);
}
