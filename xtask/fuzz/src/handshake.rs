//! Both ends of the token handshake, with the fuzzer between them.

use dist_core::auth::{Credentials, Handshake, Token};

/// The first byte picks each end's credentials and wish to encrypt, and the rest is XORed onto
/// what they send.
pub(crate) fn tamper(bytes: &[u8]) {
    let Some((&choice, mask)) = bytes.split_first() else { return };
    let [ours, theirs] = [choice, choice >> 4].map(|bits| {
        let token = [None, Some("a"), Some("b"), Some("a")][usize::from(bits & 3)];
        Credentials::new(if bits & 4 == 0 { "one" } else { "two" }, token.map(Token::new))
    });
    let mut ends = [(&theirs, 0x80), (&ours, 8)].map(|(credentials, wish)| {
        let mut end = Handshake::accept(credentials, "fuzz").unwrap();
        (choice & wish != 0).then(|| end.want_encryption());
        end
    });
    let (mut in_flight, mut bound) = (ends[1].greet(), [false; 2]);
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
        if ends[end].awaits_session() {
            in_flight.extend(ends[end].bind(&[7; 32]).send);
            bound[end] = true;
        }
        assert!(!accepted[end] || bound[end] == (choice & 0x88 != 0), "a wish was not kept");
        assert!(!accepted[end] || is_intact, "changed bytes were accepted");
    }
    assert!(accepted == [false; 2] || ours == theirs, "a stranger was accepted");
    assert!(accepted == [true; 2] || ours != theirs || !is_intact, "a member was refused");
}
