use dist_core::auth::{Credentials, Handshake, Token};
use dist_core::{ErrorKind, Result};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn credentials(job: &str, token: Option<&str>) -> Credentials {
    Credentials::new(job, token.map(Token::new))
}

/// Both ends' outcomes, and all bytes that passed. `tamper` may change each byte on its way.
fn converse(
    dialer: (&Credentials, &str),
    acceptor: (&Credentials, &str),
    tamper: impl Fn(usize, u8) -> u8,
) -> ([Option<Result<()>>; 2], Vec<u8>) {
    let (dialling, mut in_flight) = Handshake::dial(dialer.0, dialer.1).unwrap();
    let mut ends = [dialling, Handshake::accept(acceptor.0, acceptor.1).unwrap()];
    let (mut outcomes, mut wire, mut listener) = ([None, None], Vec::new(), 1);
    while !in_flight.is_empty() && outcomes[listener].is_none() {
        let start = wire.len();
        let bytes = in_flight.drain(..ends[listener].wanted()).zip(start..);
        wire.extend(bytes.map(|(byte, at)| tamper(at, byte)));
        let step = ends[listener].feed(&wire[start..]);
        outcomes[listener] = step.outcome;
        if !step.send.is_empty() {
            (in_flight, listener) = (step.send, 1 - listener);
        }
    }
    (outcomes, wire)
}

#[test]
fn members_get_in_and_the_token_never_travels() {
    let member = credentials("job", Some("open sesame"));
    for acceptor in [&member, &credentials("", Some("open sesame"))] {
        let (outcomes, wire) = converse((&member, "store"), (acceptor, "store"), |_, byte| byte);
        assert_eq!(outcomes, [Some(Ok(())), Some(Ok(()))]);
        assert!(!wire.windows(6).any(|bytes| bytes == b"sesame"));
    }
    assert!(!format!("{member:?}").contains("sesame"));
}

#[test]
fn strangers_are_told_why_not() {
    let (guarded, open) = (credentials("job", Some("a")), credentials("job", None));
    for (dialer, purpose, acceptor, reason) in [
        (&credentials("job", Some("b")), "store", &guarded, "tokens differ"),
        (&credentials("other", Some("a")), "store", &guarded, "another job"),
        (&open, "store", &guarded, "set DIST_TOKEN to that token"),
        (&guarded, "store", &open, "has no token"),
        (&guarded, "rpc", &guarded, "another service"),
    ] {
        let (outcomes, _) = converse((dialer, purpose), (acceptor, "store"), |_, byte| byte);
        for error in outcomes.map(|outcome| outcome.unwrap().unwrap_err()) {
            assert_eq!(error.kind(), ErrorKind::Unauthorized);
            assert!(error.message().contains(reason), "{error}");
        }
    }
}

#[test]
fn no_byte_can_be_changed_unnoticed_and_no_proof_replayed() {
    let member = (&credentials("job", Some("a")), "store");
    let (_, recorded) = converse(member, member, |_, byte| byte);
    for target in 0..recorded.len() {
        let (outcomes, _) = converse(member, member, |at, byte| byte ^ u8::from(at == target));
        assert_ne!(outcomes[0], Some(Ok(())), "byte {target}");
    }
    let challenge = 57..74;
    let replay = |at, byte| if challenge.contains(&at) { byte } else { recorded[at] };
    let ([_, acceptor], _) = converse(member, member, replay);
    assert!(acceptor.unwrap().is_err());
}

#[test]
fn a_peer_of_the_first_release_is_named_as_that() {
    for token in [None, Some("a")] {
        let member = (&credentials("job", token), "store");
        // Its hello has no flag but the token's, and it takes any flag for that one.
        let ([_, acceptor], _) =
            converse(member, member, |at, it| if at == 8 { it & 1 } else { it });
        let verdict = if token.is_some() { 0 } else { 4 };
        let ([dialer, _], _) =
            converse(member, member, |at, it| if at == 57 { verdict } else { it });
        for error in [acceptor, dialer].map(|outcome| outcome.unwrap().unwrap_err()) {
            assert!(error.message().contains("runs dist 0.1.0"), "{error}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn noise_is_refused(pieces: Vec<Vec<u8>>) {
        let mut acceptor = Handshake::accept(&credentials("job", Some("a")), "store").unwrap();
        for piece in pieces {
            prop_assert_ne!(acceptor.feed(&piece).outcome, Some(Ok(())));
        }
    }
}
