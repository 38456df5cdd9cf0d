use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use dist_core::auth::{Credentials, Token};
use rustls::crypto::{CipherSuiteCommon, CryptoProvider};
use rustls::{SupportedCipherSuite, Tls13CipherSuite};

use super::*;
use crate::{Acceptor, Deadline, Dialer, Keepalive, Options, listen};

const LONG: Duration = Duration::from_secs(30);

/// The sockets block, for a while.
fn negotiate(session: &mut Session, socket: &TcpStream) {
    socket.set_read_timeout(Some(LONG)).unwrap();
    session.negotiate(Socket(socket.as_fd()), &mut 0).unwrap().unwrap();
}

#[test]
fn a_relay_with_a_session_to_each_end_cannot_pass_the_proof_on() {
    let mut credentials = Credentials::new("job", Some(Token::new("secret")));
    credentials.distrusts_loopback = true;
    let options = Options::new(credentials, "test", Keepalive::DEFAULT);
    let (listener, relay) = (listen("127.0.0.1", 0).unwrap(), TcpListener::bind("127.0.0.1:0"));
    let (address, relay) = (listener.local_addr().unwrap(), relay.unwrap());
    let mut dialer = Dialer::connect(relay.local_addr().unwrap(), &options).unwrap();
    let mut acceptor = Acceptor::new(listener, options).unwrap();
    let relay = thread::spawn(move || {
        let sides = [relay.accept().unwrap().0, TcpStream::connect(address).unwrap()];
        for (from, length) in [(0, 57), (1, 17)] {
            io::copy(&mut (&sides[from]).take(length), &mut &sides[1 - from]).unwrap();
        }
        let mut sessions = [false, true].map(|is_dialer| Session::new(is_dialer).unwrap());
        (0..2).for_each(|side| negotiate(&mut sessions[side], &sides[side]));
        for from in 0..2 {
            let (mut proof, [source, sink]) = ([0; 64], [from, 1 - from].map(|it| &sides[it]));
            let length = sessions[from].read(Socket(source.as_fd()), &mut proof).unwrap();
            let proof = [IoSlice::new(&proof[..length])];
            sessions[1 - from].write(Socket(sink.as_fd()), &proof).unwrap();
        }
    });
    let deadline = Deadline::after(LONG);
    let error = loop {
        assert!(acceptor.accept().unwrap().is_empty() && deadline.pause());
        match dialer.advance() {
            Ok(is_done) => assert!(!is_done),
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), io::ErrorKind::PermissionDenied, "{error}");
    relay.join().unwrap();
}

/// With keys that wear out after 50 records, and not after 2^24.
fn short_lived() -> CryptoProvider {
    let provider = config::provider();
    let usual = provider.cipher_suites[0].tls13().unwrap();
    let common = CipherSuiteCommon { confidentiality_limit: 50, ..usual.common };
    let suite = Box::leak(Box::new(Tls13CipherSuite { common, ..*usual }));
    CryptoProvider { cipher_suites: vec![SupportedCipherSuite::Tls13(suite)], ..provider }
}

#[test]
fn a_stream_outlives_its_keys_although_its_writer_never_reads() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let dialled = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let accepted = listener.accept().unwrap().0;
    let message =
        |index: usize| vec![index as u8; if index.is_multiple_of(97) { 200_000 } else { 9 }];
    let writer = thread::spawn(move || {
        let mut session = Session::over(config::client(short_lived()).unwrap());
        negotiate(&mut session, &dialled);
        for bytes in (0..5000).map(message) {
            let written = session.write(Socket(dialled.as_fd()), &[IoSlice::new(&bytes)]);
            assert_eq!(written.unwrap(), bytes.len());
        }
    });
    let mut session = Session::over(config::server(short_lived()).unwrap());
    negotiate(&mut session, &accepted);
    let (mut got, mut bytes) = (Vec::new(), [0; 1 << 16]);
    while let length @ 1.. = session.read(Socket(accepted.as_fd()), &mut bytes).unwrap() {
        got.extend_from_slice(&bytes[..length]);
    }
    assert!(got == Vec::from_iter((0..5000).map(message)).concat());
    writer.join().unwrap();
}
