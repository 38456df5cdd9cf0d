//! Tests that cannot run here say so.

use std::fmt;
use std::io::Write;

/// Leaves the test, and prints the reason even though output is captured.
///
/// It takes `format!` arguments, and works in tests that return `()` or `Result<(), E>`. When
/// the variable `CI` is `true` the test fails instead, because CI is expected to install what
/// its tests need.
#[macro_export]
macro_rules! skip {
    ($($reason:tt)+) => {
        return $crate::__private::skipped_unless_ci(::std::format_args!($($reason)+))
    };
}

/// Leaves the test, with a visible reason, unless this many NVIDIA GPUs (default 1) are visible.
///
/// Unlike [`skip!`], it also skips in CI, which cannot install hardware.
#[macro_export]
macro_rules! skip_without_gpu {
    () => {
        $crate::skip_without_gpu!(1)
    };
    ($count:expr) => {
        if let ::std::option::Option::Some(reason) = $crate::__private::missing_gpus($count) {
            return $crate::__private::skipped(::std::format_args!("{reason}"));
        }
    };
}

/// What a test may return.
pub trait Outcome {
    /// The value of a test that passed.
    fn passed() -> Self;
}

impl Outcome for () {
    fn passed() {}
}

impl<E> Outcome for Result<(), E> {
    fn passed() -> Self {
        Ok(())
    }
}

/// Announces a skip.
pub fn skipped<T: Outcome>(reason: fmt::Arguments<'_>) -> T {
    announce(&format!("{}: {reason}", std::thread::current().name().unwrap_or("test")));
    T::passed()
}

/// What the line about a skip starts with.
pub(crate) const MARK: &str = "SKIPPED ";

pub(crate) fn announce(skip: &str) {
    // The test runner captures `eprintln!`, but not the handle.
    let _ = std::io::stderr().write_all(format!("{MARK}{skip}\n").as_bytes());
}

/// Announces a skip, or fails in CI.
#[track_caller]
pub fn skipped_unless_ci<T: Outcome>(reason: fmt::Arguments<'_>) -> T {
    let in_ci = std::env::var_os("CI").is_some_and(|value| value == "true");
    assert!(!in_ci, "a test may not skip when CI=true, and this one would: {reason}");
    skipped(reason)
}

/// The reason to skip a test that needs `count` GPUs, if there is one.
pub fn missing_gpus(count: usize) -> Option<String> {
    let is_gpu = |name: &str| name.strip_prefix("nvidia").is_some_and(|n| n.parse::<u32>().is_ok());
    let nodes = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    let present = nodes.filter(|node| node.file_name().to_str().is_some_and(is_gpu)).count();
    let listed = std::env::var("CUDA_VISIBLE_DEVICES").map_or(usize::MAX, |list| {
        list.split(',').take_while(|id| !id.trim().is_empty() && id.trim() != "-1").count()
    });
    let found = present.min(listed);
    let plural = if count == 1 { "" } else { "s" };
    (found < count).then(|| format!("needs {count} GPU{plural}, found {found}"))
}
