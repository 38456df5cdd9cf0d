use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

use crate::{PROGRAM, complaint};

#[test]
fn a_cut_download_is_an_error_and_is_not_kept() {
    let hub = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", hub.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut stream, _) = hub.accept().unwrap();
        BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n{}").unwrap();
    });
    let cache = tempfile::tempdir().unwrap();
    let mut command = Command::new(PROGRAM);
    command.args(["generate", "--model", "some/model", "Hello"]).env_clear();
    let log = complaint(command.env("HF_ENDPOINT", &endpoint).env("XDG_CACHE_HOME", cache.path()));
    assert!(log.contains(&format!("cannot download {endpoint}/some/model/resolve/main/")), "{log}");
    assert!(!cache.path().join("dist-gpt2/some--model/config.json").exists());
}

#[test]
fn a_path_that_holds_no_model_is_refused() {
    let empty = tempfile::tempdir().unwrap();
    let refusal = |model: &str| dist_gpt2::hub::fetch(model).unwrap_err().to_string();
    assert!(refusal(empty.path().to_str().unwrap()).contains("has no config.json"));
    for model in ["", "../missing", "/missing", "a/b/c", "two words"] {
        assert!(refusal(model).contains("neither a folder nor a hub name"), "{model}");
    }
}
