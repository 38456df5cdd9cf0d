//! Both ends of the token handshake, with the fuzzer between them.

use dist_core::auth::{Credentials, Handshake, Token};

/// The first byte picks each end's credentials, and the rest is XORed onto what they send.
pub(crate) fn tamper(bytes: &[u8]) {
    let Some((&choice, mask)) = bytes.split_first() else { return };
    let [ours, theirs] = [choice, choice >> 4].map(|bits| {
        let token = [None, Some("a"), Some("b"), Some("a")][usize::from(bits & 3)];
        Credentials::new(if bits & 4 == 0 { "one" } else { "two" }, token.map(Token::new))
    });
    let (dialer, mut in_flight) = Handshake::dial(&ours, "fuzz").unwrap();
    let mut ends = [Handshake::accept(&theirs, "fuzz").unwrap(), dialer];
    let (mut mask, mut is_intact, mut accepted) = (mask.iter(), true, [false; 2]);
    for end in [0, 1, 0, 1] {
        for (byte, flip) in in_flight.iter_mut().zip(&mut mask) {
            *byte ^= flip;
            is_intact &= *flip == 0;
        }
        let mut unread = std::mem::take(&mut in_flight);
        while (1..=unread.len()).contains(&ends[end].wanted()) {
            let rest = unread.split_off(ends[end].wanted());
            let step = ends[end].feed(&unread);
            in_flight.extend(step.send);
            accepted[end] |= step.outcome == Some(Ok(()));
            unread = rest;
        }
        assert!(!accepted[end] || is_intact, "changed bytes were accepted");
    }
    assert!(accepted == [false; 2] || ours == theirs, "a stranger was accepted");
    assert!(accepted == [true; 2] || ours != theirs || !is_intact, "a member was refused");
}
