use dist_test::{Ranks, deny_warnings};

use crate::assert_mentions;

#[test]
fn quiet_code_passes_and_gives_its_value() {
    tracing::warn!("before the scope");
    let value = deny_warnings(|| {
        tracing::info!("routine");
        7
    });
    assert_eq!(value, 7);
}

#[test]
#[should_panic(expected = "the disk is slow millis=900")]
fn a_warning_fails_the_test_even_if_another_thread_met_it_first() {
    let warn = || tracing::warn!(millis = 900, "the disk is slow");
    deny_warnings(|| {
        std::thread::spawn(warn).join().unwrap();
        warn();
    });
}

#[test]
fn in_a_process_of_its_own_every_thread_counts() {
    let outcome = Ranks::new(1).try_run_bare(|_| {
        deny_warnings(|| ());
        tracing::warn!("between the scopes");
        deny_warnings(|| std::thread::spawn(|| tracing::error!("from afar")).join().unwrap());
        Ok(())
    });
    let error = outcome.unwrap_err();
    assert_mentions(error.message(), &["ERROR at", "from afar"]);
    assert!(!error.message().contains("between"), "{error}");
}
