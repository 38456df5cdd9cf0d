use dist_core::{ErrorKind, Result};
use dist_test::Comparison;

use crate::assert_mentions;
use crate::fake_server::command;

fn compare(first: &str, second: &str) -> Result<()> {
    Comparison::new(command(first, ""), command(second, ""))
        .request("an echo", "/v1/completions", r#"{"prompt": "mine", "echo": true}"#)
        .run()
}

#[test]
fn ids_times_order_and_chunking_may_differ() {
    compare("plain", "reordered").unwrap();
}

#[test]
fn a_difference_in_any_request_is_shown_with_both_settings() {
    let differences = [
        ("renamed", r#""the model list", at answer.data[0].id"#),
        ("text", r#""a text prompt", at answer.choices[0].text"#),
        ("ids", r#""token ids""#),
        ("seeded", r#""seeded sampling""#),
        ("seeded-batch", r#""seeded sampling of several prompts", at answer.choices[2].text"#),
        ("batch", r#""a batch""#),
        ("stream", r#""a streamed batch", at answer.choices[2].text"#),
        ("own", r#""an echo""#),
    ];
    for (behaviour, place) in differences {
        let error = compare("plain", behaviour).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        assert_mentions(
            error.message(),
            &[place, "FAKE=plain sh", &format!("FAKE={behaviour} sh")],
        );
    }
}

#[test]
fn two_servers_that_fail_alike_do_not_pass() {
    let error = compare("broken", "broken").unwrap_err();
    assert_mentions(error.message(), &["a text prompt", "500", "out of memory", "listening as"]);
    assert_mentions(compare("cut", "cut").unwrap_err().message(), &["without `data: [DONE]`"]);
}

#[test]
fn a_malformed_request_is_refused_by_name() {
    let comparison = Comparison::new(command("plain", ""), command("plain", ""));
    let error = comparison.request("mine", "/v1/completions", "[1]").run().unwrap_err();
    assert_mentions(error.message(), &["\"mine\" is no JSON object"]);
}
