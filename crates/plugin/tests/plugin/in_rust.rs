//! Everything crosses the boundary unchanged, and a panic does not cross it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use dist_core::auth::{Credentials, Token};
use dist_core::backend::{Communicator, Connect, Context, Derivation, FailureWatch, Op, RawBuf};
use dist_core::{Backend, DType, Device, Error, ErrorKind, GroupOptions, MemoryStore};
use dist_core::{OpKind, ReduceOp, Result};
use dist_plugin::{Bootstrap, Plugin};

use crate::{assert_says, load, unruly_file};

fn unruly() -> Plugin {
    load(&unruly_file()).unwrap()
}

fn request(params: &[(&str, &str)]) -> Connect {
    let mut options = GroupOptions::default();
    options.params.extend(params.iter().map(|&(key, value)| (key.into(), value.into())));
    let request = Connect::new("tp", 1, [4, 9].into(), Arc::new(MemoryStore::new()), options);
    request.store.set("given", b"\0\xff").unwrap();
    request.store.set("empty", b"").unwrap();
    request
}

fn run(communicator: &dyn Communicator, ops: &[Op<'_>], context: Context) -> Error {
    // SAFETY: this plugin touches no buffer.
    unsafe { communicator.run(ops, context) }.unwrap_err()
}

fn barrier(communicator: &dyn Communicator) -> Error {
    let nothing = RawBuf::host(std::ptr::dangling_mut(), 0, DType::Bytes);
    run(communicator, &[Op::new(OpKind::Barrier, nothing, nothing)], Context::new(1, Duration::MAX))
}

#[test]
fn options_arrive_whole() {
    let plugin = unruly();
    assert_eq!((plugin.name(), plugin.is_device_backend()), ("unruly", true));
    let mut options = GroupOptions::default();
    assert_eq!(plugin.probe(&options).unwrap(), format!("{options:?} None"));
    (options.timeout, options.device) = (Duration::MAX, Device::Cuda(5));
    (options.deterministic, options.host) = (true, "größe".into());
    options.credentials = Credentials::new("job", Some(Token::new("secret")));
    (options.address, options.flight_dir) = ("::1".parse().unwrap(), Some("/a b".into()));
    options.params = [("a.b".into(), String::new()), ("c".into(), "x\0y".into())].into();
    assert_eq!(plugin.probe(&options).unwrap(), format!("{options:?} Some(\"secret\")"));
}

#[test]
fn the_wish_for_no_encryption_arrives() {
    let mut options = GroupOptions::default();
    options.credentials.encrypt = false;
    assert!(unruly().probe(&options).unwrap().contains("encrypt: false"));
}

#[test]
fn ops_derivations_and_bootstraps_arrive_whole() {
    let (plugin, request) = (unruly(), request(&[]));
    let communicator = plugin.connect(&request).unwrap();
    let buffer = |at: usize, count| {
        RawBuf::host(at as *mut u8, count, DType::BF16).on(Device::Cuda(2), 0x30 as *mut _)
    };
    let plain = Op::new(OpKind::AllToAll, buffer(0x10, 1 << 33), buffer(0x20, 7));
    let mut full = plain;
    (full.reduce, full.peer, full.tag, full.rows) = (Some(ReduceOp::Avg), 1, u32::MAX, 3);
    (full.label, full.in_place) = (1 << 33, true);
    (full.input_counts, full.output_counts) = (Some(&[1, 2][..]), Some(&[7, 0][..]));
    let context = Context::new(41, Duration::from_nanos(1_000_000_001));
    for ops in [&[full][..], &[plain, full, plain]] {
        assert_eq!(run(&*communicator, ops, context).message(), format!("{ops:?} {context:?}"));
    }
    for how in [Derivation::Split { colour: 3 }, Derivation::Shrink { lost: &[0, 5] }] {
        assert_eq!(communicator.derive(how, &request).unwrap_err().message(), format!("{how:?}"));
    }
    assert_eq!([0, 1].map(|rank| communicator.departure(rank).is_some()), [false, true]);
    assert_eq!(communicator.waited(), Duration::from_micros(7));
    assert_eq!(plugin.identify(Duration::from_secs(8)).unwrap(), (3, 8));
    assert_eq!(plugin.broadcast(b"abc", Duration::MAX).unwrap(), b"cba");
}

#[test]
fn the_store_is_the_hosts_and_only_while_connecting() {
    let mut request = request(&[("use_store_late", "")]);
    request.world_failure = FailureWatch::new(|| Some(Error::new(ErrorKind::Io, "earlier")));
    let communicator = unruly().connect(&request).unwrap();
    let seen = String::from_utf8(request.store.try_get("seen").unwrap().unwrap()).unwrap();
    let expected = "((\"tp\", 1, [4, 9], Some(Io: earlier)), \
        (Ok([0, 255]), Ok(Some([])), Ok(None)), Err(Timeout), (Ok(-3), Ok(9223372036854775804)), \
        (Ok(None), Ok(Some([122]))), (Ok(true), Ok(false)))";
    assert_eq!(seen, expected);
    drop(request);
    assert_says(&barrier(&*communicator), &["used its store after connecting"]);
}

#[test]
fn errors_go_there_and_back_through_the_watches() {
    let reported = Arc::new(Mutex::new(None));
    let (asked, told, mut request) = (reported.clone(), reported.clone(), request(&[]));
    request.host_failure = FailureWatch::new(move || asked.lock().unwrap().clone())
        .with_report(move |cause| *told.lock().unwrap() = Some(cause.clone()));
    let communicator = unruly().connect(&request).unwrap();
    drop(request);
    assert_eq!(communicator.failure(), None);
    let bare = Error::new(ErrorKind::PeerLost, "");
    let zeroes = bare.clone().with_peer(0).with_vendor_code(0).with_group("").with_call("", None);
    let full = Error::new(ErrorKind::Remote, "a\nb").with_peer(9).with_vendor_code(-2);
    for error in [bare, zeroes, full.with_group("tp").with_call("gather", Some(41))] {
        communicator.abort(&error);
        assert_eq!(communicator.failure(), Some(error));
    }
    drop(communicator);
    assert_eq!(Arc::strong_count(&reported), 1, "the watches were leaked");
}

#[test]
fn shared_memory_outlives_its_communicator_and_is_never_too_short() {
    let communicator = unruly().connect(&request(&[])).unwrap();
    // SAFETY: no other collective runs.
    let alloc = |bytes| unsafe { communicator.alloc_shared(bytes, Context::new(1, Duration::MAX)) };
    let mut memory = alloc(12).unwrap().unwrap();
    assert_eq!(alloc(17).unwrap_err().kind(), ErrorKind::Backend);
    drop(communicator);
    memory[11] = 1;
    assert_eq!(**memory, [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1]);
}

/// What `work` logs at `warn` and above on this thread.
fn log_of(work: impl FnOnce()) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_writer(file.reopen().unwrap());
    let subscriber = subscriber.with_max_level(tracing::Level::WARN).finish();
    // With one subscriber alive, tracing lets any other thread's lack of one mute a call site.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    tracing::subscriber::with_default(subscriber, work);
    std::fs::read_to_string(file).unwrap()
}

#[test]
fn logs_reach_the_hosts_subscriber_at_its_level() {
    let log = log_of(|| drop(unruly().probe(&GroupOptions::default())));
    assert!(log.contains("WARN") && log.contains("dist_unruly_plugin: probing answer=42"), "{log}");
    assert!(!log.contains("too fine"), "{log}");
}

#[test]
fn with_no_subscriber_warnings_reach_standard_error() {
    if std::env::var_os("PROBE").is_some() {
        return drop(unruly().probe(&GroupOptions::default()));
    }
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    again.args(["--exact", std::thread::current().name().unwrap()]).env("PROBE", "1");
    let log = String::from_utf8(again.output().unwrap().stderr).unwrap();
    assert_eq!(log, "WARN dist_plugin: dist_unruly_plugin: probing answer=42\n");
}

#[test]
fn a_panic_anywhere_is_an_error_or_a_log_line_and_the_host_lives() {
    let plugin = unruly();
    let connect = |place| plugin.connect(&request(&[("panic", place)]));
    let outcomes: [(_, Result<()>); 4] = [
        ("probe", plugin.probe(&request(&[("panic", "probe")]).options).map(drop)),
        ("connect", connect("connect").map(drop)),
        ("run", Err(barrier(&*connect("run").unwrap()))),
        ("failure", connect("failure").unwrap().failure().map_or(Ok(()), Err)),
    ];
    let words = |place| format!("the plugin unruly panicked: asked to in {place}");
    for (place, outcome) in outcomes {
        assert_eq!(outcome, Err(Error::new(ErrorKind::Backend, words(place))));
    }
    for place in ["abort", "waited", "drop"] {
        let log = log_of(|| {
            let communicator = connect(place).unwrap();
            communicator.abort(&Error::new(ErrorKind::Aborted, "stop"));
            communicator.waited();
        });
        assert!(log.contains(&words(place)), "{log}");
    }
}
