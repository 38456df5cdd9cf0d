use std::time::Duration;

use dist_core::Result;
use dist_env::{Environment, Settings, parse_duration, parse_size};
use proptest::prelude::*;

use crate::{assert_refused, env, seeded};

fn load(file: &str, words: &str) -> Result<Settings> {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("dist.toml");
    std::fs::write(&path, file).unwrap();
    let mut env = env(words);
    env.extend([("DIST_CONFIG", path.to_str().unwrap())]);
    Settings::load(&env)
}

#[test]
fn code_beats_variables_which_beat_the_file_which_beats_defaults() {
    assert_eq!(load("", "").unwrap().timeout(), Duration::from_secs(1800));
    assert_eq!(load("timeout = 5", "DIST_TIMEOUT=").unwrap().timeout(), Duration::from_secs(5));
    let mut settings = load("timeout = 5", "DIST_TIMEOUT=6").unwrap();
    let origin = |s: &Settings| s.iter().find(|s| s.key == "timeout").unwrap().origin.to_owned();
    assert_eq!((settings.timeout().as_secs(), &*origin(&settings)), (6, "DIST_TIMEOUT"));
    settings.set("timeout", "7s").unwrap();
    assert_eq!((settings.timeout().as_secs(), &*origin(&settings)), (7, "code"));
}

#[test]
fn values_as_people_type_them_equal_clean_ones() {
    let clean =
        "timeout = 300\nbackend = 'cpu:gloo,cuda:nccl'\ntransport = 'tcp'\ndeterministic = true";
    let clean = load(clean, "").unwrap().params();
    let windows = "\u{feff}Timeout = \" 5 min\"\r\nbackend = 'CPU:Gloo, CUDA:NCCL'\r\n\r\n\
                   transport = 'TCP ' # why\r\ndeterministic = 1\r\n";
    assert_eq!(load(windows, "").unwrap().params(), clean);
    let variables = Environment::from_iter([
        ("DIST_TIMEOUT", " 5M\r"),
        ("DIST_BACKEND", "cpu:GLOO,cuda:nccl "),
        ("DIST_TRANSPORT", "Tcp"),
        ("DIST_DETERMINISTIC", "YES"),
    ]);
    assert_eq!(Settings::load(&variables).unwrap().params(), clean);
}

#[test]
fn text_that_looks_like_another_type_stays_text() {
    let settings = load("", "DIST_TOKEN=0123 DIST_JOB_ID=007 DIST_ADVERTISE_ADDR=[::1]").unwrap();
    assert_eq!(settings.token().unwrap().expose(), "0123");
    assert_eq!(
        (settings.get("job_id"), settings.get("advertise_addr")),
        (Some("007"), Some("[::1]"))
    );
}

#[test]
fn misspellings_get_a_suggestion() {
    assert_refused(load("timout = 5", ""), &["dist.toml", "timout", "did you mean timeout"]);
    assert_refused(load("[dist]\ntimeout = 5", ""), &["did you mean timeout, above any [table]"]);
    assert_refused(load("transport = 'tpc'", ""), &["transport", "tpc", "did you mean tcp"]);
    assert_refused(load("", "DIST_TIMOUT=5"), &["DIST_TIMOUT", "did you mean DIST_TIMEOUT"]);
    assert_refused(load("", "DIST_TRANSPORT=smh"), &["DIST_TRANSPORT=\"smh\"", "mean shm"]);
    assert!(load("", "DIST_DIR=/out DIST_URL=x").is_ok(), "other programs' variables pass");
}

#[test]
fn bad_values_and_files_name_the_cause() {
    for typed in ["soon", "-5", "1,5", "1 800", "5x", "0", "inf", "99999d"] {
        assert_refused(load(&format!("timeout = '{typed}'"), ""), &["timeout", typed]);
    }
    assert_refused(load("\ntimeout = 30s", ""), &["line 2", "quotes"]);
    assert_refused(load("timeout = 1\nTIMEOUT = 2", ""), &["twice"]);
    assert_refused(load("timeout = [1]", ""), &["one value"]);
    assert_refused(Settings::load(&env("DIST_CONFIG=/no/such.toml")), &["/no/such.toml"]);
}

#[test]
fn secrets_are_never_shown() {
    let settings = load("token = 's3cret'", "DIST_ETCD_PASSWORD=s3cret").unwrap();
    assert_eq!(settings.etcd_password(), Some("s3cret"));
    let rows: Vec<_> = settings.iter().collect();
    let mut shown = format!("{settings:?} {rows:?} {:?}", settings.params());
    shown += &format!("{:?} {:?}", settings.get("token"), env("DIST_TOKEN=s3cret"));
    for (file, words) in [("token = s3cret", ""), ("tokn = 's3cret'", ""), ("", "DIST_TOKN=s3cret")]
    {
        shown += &load(file, words).unwrap_err().to_string();
    }
    for url in ["etcd://me:s3cret@host", "me:s3cret@host", "etcd://host?user=me&password=s3cret"] {
        shown += &load(&format!("init_method = '{url}'"), "").unwrap_err().to_string();
    }
    shown += &dist_env::Endpoint::parse("me:s3cret@host", Some(2379)).unwrap_err().to_string();
    // A certificate's file may hold its key too.
    for key in ["etcd.key", "etcd.cert", "etcd.ca_cert"] {
        let pasted = format!("{key} = '''\n-----BEGIN PRIVATE KEY-----\ns3cret\n'''");
        shown += &format!("{:?}", load(&pasted, ""));
    }
    assert!(!shown.contains("s3cret"), "{shown}");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn units_scale_their_numbers(a in 0..5000u64, b in 0..60u64) {
        prop_assert_eq!(parse_duration(&format!("{a}h {b}m")), Ok(Duration::from_secs(a * 3600 + b * 60)));
        prop_assert_eq!(parse_duration(&format!("{a}ms")), Ok(Duration::from_millis(a)));
        for unit in ["M", "m", "MiB", " MB"] {
            prop_assert_eq!(parse_size(&format!("{a}{unit}")), Ok(a << 20));
        }
    }

    #[test]
    fn any_text_is_read_or_quoted_back(text in "[0-9.msdkİB _-]{0,24}") {
        for error in [parse_duration(&text).err(), parse_size(&text).err()].into_iter().flatten() {
            prop_assert!(error.message().contains(&text));
        }
    }
}
