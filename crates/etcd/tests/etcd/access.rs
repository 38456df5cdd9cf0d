//! TLS, logins, tokens, and what a reader of etcd sees.

use dist_core::ErrorKind::{Config, Timeout, Unauthorized};
use dist_core::Store;
use dist_core::auth::Credentials;
use dist_env::Settings;
use dist_etcd::EtcdStore;

use crate::cluster::{Etcd, Place};
use crate::system::succeeds;
use crate::{BRIEF, LONG, assert_fails, connect, connect_as};

/// For a connection that is meant to fail.
const SOON: (&str, &str) = ("timeout", "1");

#[test]
fn a_reader_of_etcd_sees_no_key_name_or_value_and_cannot_move_one() {
    needs_etcd!();
    let etcd = Etcd::single();
    let ours = || Vec::from_iter(etcd.keys().into_iter().filter(|key| key.contains("/keys/")));
    let write = || {
        let store = connect(&etcd.url(), &[]).unwrap();
        for key in ["private one", "private two"] {
            store.set(key, b"private value").unwrap();
        }
        store
    };
    let (first, earlier) = (write(), ours());
    drop(first);
    let (store, paths) = (write(), ours());
    let everything = etcd.ctl(&["get", "", "--prefix"]);
    let everything = String::from_utf8_lossy(&everything);
    assert!(everything.contains("dist/job/") && !everything.contains("the token"));
    assert!(!everything.contains("private"), "{everything}");
    let name = |path: &String| path.rsplit('/').next().unwrap().to_owned();
    assert!(earlier.iter().all(|path| !everything.contains(&name(path))), "names are per run");

    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let mut client = etcd_client::Client::connect(&etcd.endpoints, None).await.unwrap();
        let mut values = Vec::new();
        for path in &paths {
            values.push(client.get(&**path, None).await.unwrap().kvs()[0].value().to_vec());
        }
        assert_ne!(values[0], values[1], "equal values look alike");
        for (path, value) in paths.iter().zip(values.into_iter().rev()) {
            client.put(&**path, value, None).await.unwrap();
        }
    });
    assert_fails(store.get("private one", LONG), Unauthorized, "without the token");
}

#[test]
fn another_token_is_refused_and_another_job_is_kept_apart() {
    needs_etcd!();
    let etcd = Etcd::single();
    let store = connect(&etcd.url(), &BRIEF).unwrap();
    store.set("key", b"ours").unwrap();
    assert_fails(connect_as(&etcd.url(), "job", "guess", &[SOON]), Unauthorized, "DIST_TOKEN");
    for job in ["other", "job/run", ""] {
        let other = connect_as(&etcd.url(), job, "the token", &[]).unwrap();
        assert_eq!(other.lease("key", b"theirs"), Ok(None));
    }
    assert_eq!(store.get("key", LONG).unwrap(), b"ours");
}

#[test]
fn tls_with_client_certificates() {
    needs_etcd!();
    if !succeeds("openssl version") {
        dist_test::skip!("needs openssl");
    }
    let folder = tempfile::tempdir().unwrap();
    let (etcd, plain) = (Etcd::with_tls(folder.path()), Etcd::single());
    let path = |name: &str| folder.path().join(name).display().to_string();
    let with = |etcd: &Etcd, timeout, files: &[&str]| {
        let paths = Vec::from_iter(files.iter().copied().map(path));
        let keys = ["etcd.ca_cert", "etcd.cert", "etcd.key"].into_iter();
        let files = keys.zip(paths.iter().map(String::as_str));
        connect(&etcd.url(), &Vec::from_iter(files.chain([("timeout", timeout)])))
    };
    let good = ["ca.pem", "client.pem", "client.key"];
    assert_eq!(with(&etcd, "60", &good).unwrap().add("count", 1), Ok(1));
    with(&plain, "60", &[]).unwrap();

    assert_fails(with(&etcd, "60", &[]), Config, "set etcd.ca_cert");
    assert_fails(with(&plain, "0.3", &good), Config, "that etcd has TLS");
    for (files, words) in [
        (&["ca.pem"][..], "accepts etcd.cert"),
        (&["ca.pem", "stranger.pem", "stranger.key"], "accepts etcd.cert"),
        (&["stranger.pem", "client.pem", "client.key"], "UnknownIssuer"),
        (&["ca.pem", "client.pem", "server.key"], "the key the certificate's"),
        (&["ca.pem", "client.pem"], "set both"),
        (&["missing.pem"], "cannot read etcd.ca_cert"),
    ] {
        assert_fails(with(&etcd, "0.3", files), Config, words);
    }
}

#[test]
fn a_login_that_may_use_one_jobs_keys() {
    needs_etcd!();
    let flags = ["--bcrypt-cost", "4", "--auth-token-ttl", "1"];
    let etcd = Etcd::start(&[Place::on_loopback()], &flags);
    let log_in = |job, password| {
        let login = [("etcd.user", "ann"), ("etcd.password", password)];
        connect_as(&etcd.url(), job, "the token", &login)
    };
    assert_fails(log_in("job", "s3cret"), Config, "unset etcd.user");
    for command in [
        "user add root:root",
        "user grant-role root root",
        "user add ann:s3cret",
        "role add trainer",
        "role grant-permission trainer --prefix readwrite dist/job/",
        "user grant-role ann trainer",
        "auth enable",
    ] {
        etcd.ctl(&Vec::from_iter(command.split(' ')));
    }
    let store = log_in("job", "s3cret").unwrap();
    assert!(!format!("{store:?}").contains("s3cret"));
    assert_fails(log_in("job", "wrong"), Unauthorized, "etcd.password");
    assert_fails(connect(&etcd.url(), &[]), Unauthorized, "etcd.user");
    assert_fails(log_in("other", "s3cret"), Unauthorized, "readwrite");

    // The login expires meanwhile.
    std::thread::sleep(std::time::Duration::from_millis(2500));
    assert_eq!(store.add("count", 1), Ok(1));
    assert_fails(store.get("never", crate::SHORT), Timeout, "never");
    drop(store);
    assert_eq!(etcd.ctl(&["--user", "root:root", "get", "", "--prefix"]), b"");
}

#[test]
fn bad_settings_and_an_absent_etcd_are_named() {
    // Refused before any connection is made.
    let (remote, open) = ("etcd://etcd.invalid", Credentials::new("job", None));
    assert_fails(connect(remote, &[("etcd.user", "ann")]), Config, "set both");
    let login = [("etcd.user", "ann"), ("etcd.password", "s3cret")];
    assert_fails(connect(remote, &login), Config, "unencrypted");
    assert_fails(EtcdStore::connect(remote, &open, &Settings::default()), Config, "no token");
    assert_fails(connect("tcp://localhost:1", &[]), Config, "etcd://HOST:PORT");

    let absent = format!("etcd://127.0.0.1:{}", Place::on_loopback().ports[0]);
    assert_fails(connect(&absent, &[SOON]), Timeout, "refused");
}
