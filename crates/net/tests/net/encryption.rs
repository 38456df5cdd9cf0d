//! Encrypted connections through a proxy that records and edits what passes.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};

use dist_net::{Dialer, Options, Stream, attempt};

use crate::{acceptor, options, until};

const TEXT: &[u8] = b"the weights and the prompts";
/// Where a dialer's flags are, and how long its hello and the challenge are.
const FLAGS: usize = 8;
const HELLO: usize = 57;
const CHALLENGE: usize = 17;

/// For an end that takes its peer to be on another host.
fn afar(token: &str) -> Options {
    let mut options = options(token);
    options.credentials.distrusts_loopback = true;
    options
}

/// Index 0 is the dialer's side, and what it sent.
struct Proxy {
    sides: [TcpStream; 2],
    seen: [Vec<u8>; 2],
}

impl Proxy {
    fn take(&mut self, from: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        _ = self.sides[from].read_to_end(&mut bytes);
        self.seen[from].extend(&bytes);
        bytes
    }

    /// `edit` gets each byte with its sender and its place.
    fn forward(&mut self, edit: impl Fn(usize, usize, u8) -> u8) {
        for from in 0..2 {
            let bytes = (self.seen[from].len()..).zip(self.take(from));
            let bytes = Vec::from_iter(bytes.map(|(at, byte)| edit(from, at, byte)));
            _ = self.sides[1 - from].write_all(&bytes);
        }
    }

    fn has_seen(&self, text: &[u8]) -> bool {
        self.seen.iter().any(|seen| seen.windows(text.len()).any(|it| it == text))
    }
}

/// The two streams, or the dialer's error. That is `WouldBlock` if `turns` were not enough.
fn connect_in(
    turns: usize,
    [dialling, accepting]: [Options; 2],
    edit: impl Fn(usize, usize, u8) -> u8,
) -> io::Result<([Stream; 2], Proxy)> {
    let (mut acceptor, address) = acceptor(accepting);
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut dialer = Dialer::connect(listener.local_addr()?, &dialling)?;
    let sides = [listener.accept()?.0, TcpStream::connect(address)?];
    sides.iter().try_for_each(|side| side.set_nonblocking(true).and(side.set_nodelay(true)))?;
    let (mut proxy, mut accepted) = (Proxy { sides, seen: Default::default() }, Vec::new());
    for _ in 0..turns {
        if dialer.advance()? {
            return Ok(([dialer.finish().stream, accepted.pop().unwrap()], proxy));
        }
        proxy.forward(&edit);
        accepted.extend(acceptor.accept()?.into_iter().map(|it| it.stream));
    }
    Err(ErrorKind::WouldBlock.into())
}

fn connect(
    ends: [Options; 2],
    edit: impl Fn(usize, usize, u8) -> u8,
) -> io::Result<([Stream; 2], Proxy)> {
    connect_in(100_000, ends, edit)
}

fn intact(_: usize, _: usize, byte: u8) -> u8 {
    byte
}

/// What arrives before the stream ends or fails, and how it does.
fn read_all(mut stream: &Stream) -> (Vec<u8>, io::Result<usize>) {
    let mut bytes = Vec::new();
    let end = until(|| attempt(|| stream.read_to_end(&mut bytes)).transpose());
    (bytes, end)
}

#[test]
fn either_ends_wish_hides_the_text_and_loopback_stays_plain() {
    let mut off = afar("secret");
    off.credentials.encrypt = false;
    for (ends, is_hidden) in [
        ([afar("secret"), afar("secret")], true),
        ([afar("secret"), options("secret")], true),
        ([options("secret"), afar("secret")], true),
        ([off.clone(), afar("secret")], true),
        ([afar("secret"), off.clone()], true),
        ([off.clone(), off], false),
        ([options("secret"), options("secret")], false),
    ] {
        let (mut streams, mut proxy) = connect(ends, intact).unwrap();
        for from in 0..2 {
            streams[from].write_all(TEXT).unwrap();
            let mut got = Vec::new();
            until(|| {
                proxy.forward(intact);
                _ = streams[1 - from].read_to_end(&mut got);
                (got == TEXT).then_some(())
            });
            assert_eq!(streams[from].is_encrypted(), is_hidden);
        }
        assert_eq!(proxy.has_seen(TEXT), !is_hidden);
    }
}

#[test]
fn another_token_is_refused_inside_the_session() {
    let error = connect([afar("guess"), afar("secret")], intact).err().unwrap();
    assert!(error.to_string().contains("tokens differ"), "{error}");
}

#[test]
fn a_wish_for_encryption_cannot_be_stripped() {
    let from_hello = |from, at, byte| if (from, at) == (0, FLAGS) { byte & !2 } else { byte };
    let error = connect([afar("secret"), options("secret")], from_hello).err().unwrap();
    assert!(error.to_string().contains("request to encrypt was removed"), "{error}");

    // Each end is shown what it would get from a peer that agrees with it.
    let plain = |from, at, byte| if (from, at) == (1, 0) { 7 } else { byte };
    assert!(connect_in(50, [options("secret"), afar("secret")], plain).is_err());
    let both = |from, at, byte| if from == 1 && at == 0 { 8 } else { from_hello(from, at, byte) };
    assert!(connect_in(50, [afar("secret"), options("secret")], both).is_err());
}

#[test]
fn no_byte_of_the_handshake_that_counts_can_be_changed() {
    let ends = || [afar("secret"), afar("secret")];
    let (_, Proxy { seen, .. }) = connect(ends(), intact).unwrap();
    for (sender, start) in [(0, HELLO), (1, CHALLENGE)] {
        // TLS ignores the version in a record's header until the records are encrypted.
        let (mut ignored, mut record) = (Vec::new(), start);
        while let Some(&[kind, _, _, high, low]) = seen[sender][record..].first_chunk() {
            ignored.extend((kind != 23).then_some([record + 1, record + 2]).into_iter().flatten());
            record += 5 + usize::from(u16::from_be_bytes([high, low]));
        }
        for target in (0..seen[sender].len()).filter(|at| !ignored.contains(at)) {
            let flip = |from, at, byte| byte ^ u8::from((from, at) == (sender, target));
            assert!(connect_in(20, ends(), flip).is_err(), "byte {target} of end {sender}");
        }
    }
}

#[test]
fn a_changed_replayed_dropped_or_spliced_record_is_an_error_and_a_cut_one_is_no_data() {
    let recorded = || {
        let (streams, mut proxy) = connect([afar("secret"), afar("secret")], intact).unwrap();
        let records = [0, 0, 0, 1].map(|from| {
            (&streams[from]).write_all(TEXT).unwrap();
            until(|| Some(proxy.take(from)).filter(|it| !it.is_empty()))
        });
        (streams, proxy, records)
    };
    // What the acceptor makes of the first record and then of what `forge` makes of all.
    let outcome = |forge: &dyn Fn(&[Vec<u8>; 4]) -> Vec<u8>| {
        let (streams, mut proxy, records) = recorded();
        proxy.sides[1].write_all(&[records[0].clone(), forge(&records)].concat()).unwrap();
        proxy.sides[1].shutdown(std::net::Shutdown::Write).unwrap();
        let (bytes, end) = read_all(&streams[1]);
        (bytes, end.map(drop).map_err(|cause| cause.kind()))
    };
    assert_eq!(outcome(&|it| it[1..3].concat()), (TEXT.repeat(3), Ok(())));

    let (refused, others) = ((TEXT.to_vec(), Err(ErrorKind::InvalidData)), recorded().2);
    assert_eq!(outcome(&|it| it[0].clone()), refused, "replayed");
    assert_eq!(outcome(&|it| it[2].clone()), refused, "dropped");
    assert_eq!(outcome(&|it| it[3].clone()), refused, "reflected");
    assert_eq!(outcome(&|_| others[1].clone()), refused, "spliced");
    for at in 0..others[1].len() {
        let changed = |records: &[Vec<u8>; 4]| {
            let mut bytes = [&records[1][..], &records[2], &[0; 300]].concat();
            bytes[at] ^= 1;
            bytes
        };
        assert_eq!(outcome(&changed), refused, "byte {at}");
        assert_eq!(outcome(&|it| it[1][..at].to_vec()), (TEXT.to_vec(), Ok(())), "cut at {at}");
    }
}

#[test]
fn what_counts_as_written_arrives_although_the_writer_does_no_more() {
    let (mut acceptor, address) = acceptor(afar("secret"));
    let (mut dialer, mut accepted) = (Dialer::connect(address, &afar("secret")).unwrap(), None);
    until(|| {
        accepted = acceptor.accept().unwrap().pop().or(accepted.take());
        dialer.advance().unwrap().then_some(())
    });
    let (mut writer, mut reader) = (dialer.finish().stream, accepted.unwrap().stream);
    socket2::SockRef::from(&writer).set_send_buffer_size(8 << 10).unwrap();
    let bytes = Vec::from_iter((0..3_000_000_u32).map(|it| (it % 251) as u8));
    for length in [1, 2, 40, 16_384, 16_385, 98_304, 98_305, 700_001, bytes.len()] {
        let (mut rest, mut got, mut short_writes) = (&bytes[..length], Vec::new(), 0);
        // The reader takes its turn only when the socket is full.
        while !rest.is_empty() {
            let (head, body) = rest.split_at(rest.len().min(32));
            match attempt(|| writer.write_vectored(&[head, body].map(IoSlice::new))).unwrap() {
                Some(written) => rest = &rest[written..],
                None => _ = reader.read_to_end(&mut got),
            }
            short_writes += usize::from(!rest.is_empty());
        }
        until(|| {
            _ = reader.read_to_end(&mut got);
            (got.len() >= length).then_some(())
        });
        assert!(got == bytes[..length], "{length}");
        assert!(short_writes > 0 || length < bytes.len());
    }

    writer.write_all(b"ab").unwrap();
    for is_left in [true, false] {
        until(|| attempt(|| reader.read(&mut [0])).unwrap());
        assert_eq!(reader.has_buffered_input(), is_left);
    }
}
