use dist_gpt2::server::http::{Request, parse};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

prop_compose! {
    /// A request, and one way to send it.
    fn request()(
        method in "GET|POST|PUT",
        path in "(/[a-z0-9.]{0,6}){1,3}",
        query in r"(\?[a-z=&?]{0,8})?",
        others in "(X-[a-z]{1,8}: [!-~]{0,12}\r\n){0,4}",
        length in "(?i-u)content-length: {0,2}",
        body in vec(any::<u8>(), 0..40),
    ) -> (Request, Vec<u8>) {
        let head = format!("{method} {path}{query} HTTP/1.1\r\n{others}{length}{}\r\n\r\n", body.len());
        let bytes = [head.as_bytes(), &body].concat();
        (Request { method, path, body }, bytes)
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_request_is_read_once_it_is_whole_and_no_further(
        (request, bytes) in request(),
        extra in vec(any::<u8>(), 0..8),
    ) {
        for end in 0..bytes.len() {
            prop_assert_eq!(parse(&bytes[..end]), Ok(None));
        }
        prop_assert_eq!(parse(&[bytes, extra].concat()), Ok(Some(request)));
    }

    #[test]
    fn a_damaged_request_gets_one_verdict_however_it_is_cut(
        (_, mut bytes) in request(),
        damage in vec((any::<Index>(), prop_oneof![any::<u8>(), b'0'..=b'9'], 1..24_usize), 1..4),
    ) {
        for (at, byte, times) in damage {
            let at = at.index(bytes.len());
            bytes.splice(at..=at, std::iter::repeat_n(byte, times));
        }
        let verdict = |end| parse(&bytes[..end]).map_err(|refusal| refusal.status).transpose();
        let first = (0..=bytes.len()).find_map(verdict);
        prop_assert_eq!(&first, &verdict(bytes.len()));
        prop_assert!(matches!(first, None | Some(Ok(_) | Err(400 | 411 | 413))), "{first:?}");
    }
}
