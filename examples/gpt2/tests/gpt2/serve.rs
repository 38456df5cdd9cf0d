use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use dist_runtime::ErrorKind;
use dist_test::{Comparison, Server, ServerCommand};
use serde_json::{Value, json};

use crate::{MODEL, PROGRAM, model_or_skip, reference, variant};

fn server(tp: &str) -> ServerCommand {
    ServerCommand::new(PROGRAM).args(["serve", "--model", MODEL, "--tp", tp])
}

fn post(server: &Server, body: &str) -> (u16, impl BufRead + use<>) {
    let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
    let client = ureq::Agent::from(config.timeout_global(Some(Duration::from_secs(240))).build());
    let response = client.post(server.url("/v1/completions")).send(body).unwrap();
    (response.status().as_u16(), BufReader::new(response.into_body().into_reader()))
}

fn complete(server: &Server, body: &Value) -> (u16, Value) {
    let (status, reader) = post(server, &body.to_string());
    (status, serde_json::from_reader(reader).unwrap())
}

fn events(server: &Server, body: &Value) -> impl Iterator<Item = String> + use<> {
    let lines = post(server, &body.to_string()).1.lines().map(Result::unwrap);
    lines.filter_map(|line| Some(line.strip_prefix("data: ")?.to_owned()))
}

#[test]
fn tp_1_and_tp_2_answer_alike() {
    model_or_skip!();
    Comparison::new(server("1"), server("2"))
        .request(
            "lists of ids",
            "/v1/completions",
            r#"{"prompt": [[464], [50256, 40]], "seed": 3}"#,
        )
        .run()
        .unwrap();
}

#[test]
fn a_model_that_lacks_a_layer_answers_differently() {
    let folder = model_or_skip!();
    // The same name, so that only the answers can differ.
    let (shorter, name) =
        (variant(&folder, "n_layer", json!(5)), "dist-gpt2/distilbert--distilgpt2");
    let cache = tempfile::tempdir().unwrap();
    std::fs::create_dir(cache.path().join("dist-gpt2")).unwrap();
    std::os::unix::fs::symlink(shorter.path(), cache.path().join(name)).unwrap();
    let other = server("2").env("XDG_CACHE_HOME", cache.path());
    let error = Comparison::new(server("1"), other).max_tokens(6).run().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
    for part in ["answer.choices[0].text", "--tp 1", "--tp 2"] {
        assert!(error.message().contains(part), "{error}");
    }
}

#[test]
fn the_server_streams_samples_and_refuses() {
    model_or_skip!();
    let server = server("2").start().unwrap();
    bad_requests_are_refused(&server);

    // A client that leaves in mid-stream does no harm.
    let long = json!({"prompt": "Once", "max_tokens": 1000, "temperature": 0, "stream": true});
    assert_eq!(events(&server, &long).take(2).count(), 2);

    // This text has characters that span several tokens.
    let (reference, mut text) = (reference(), String::new());
    let case = &reference["cases"][2];
    let body = json!({"prompt": case["prompt"], "max_tokens": reference["max_tokens"], "temperature": 0, "stream": true});
    let mut events: Vec<_> = events(&server, &body).collect();
    assert_eq!(events.pop().unwrap(), "[DONE]");
    for event in &events {
        text +=
            serde_json::from_str::<Value>(event).unwrap()["choices"][0]["text"].as_str().unwrap();
    }
    assert_eq!(text, case["text"]);
    assert!(events.last().unwrap().contains(r#""finish_reason":"length""#));

    let sample = |seed| {
        let body =
            json!({"prompt": "Once upon", "max_tokens": 6, "seed": seed, "n": 1, "top_p": 1.0});
        let (status, answer) = complete(&server, &body);
        assert_eq!((status, &answer["usage"]["total_tokens"]), (200, &json!(8)), "{answer}");
        answer["choices"][0]["text"].clone()
    };
    assert_eq!(sample(1), sample(1));
    assert_ne!(sample(1), sample(-2));
}

#[test]
fn a_request_is_answered_while_a_longer_one_streams() {
    model_or_skip!();
    let (server, reference) = (server("1").args(["--pp", "2"]).start().unwrap(), reference());
    let long = json!({"prompt": "Once", "max_tokens": 1000, "temperature": 0, "stream": true});
    let mut long = events(&server, &long);
    assert!(long.next().unwrap().contains("choices"));
    let case = &reference["cases"][0];
    let body =
        json!({"prompt": case["prompt"], "max_tokens": reference["max_tokens"], "temperature": 0});
    assert_eq!(complete(&server, &body).1["choices"][0]["text"], case["text"]);
    // Had the long one been served first, it would have been whole by now.
    kill_rank(&children(&server), 1);
    assert!(long.last().unwrap().contains("rank 1"));
}

fn bad_requests_are_refused(server: &Server) {
    let refusals = [
        (json!({}), 400, "missing field `prompt`"),
        (json!({"prompt": 5}), 400, "must be text, token ids"),
        (json!({"prompt": ""}), 400, "the prompt is empty"),
        (json!({"prompt": [50257]}), 400, "no token 50257"),
        (json!({"prompt": "a", "max_tokens": u64::MAX}), 400, "1024 positions"),
        (json!({"prompt": "a", "temperature": -1}), 400, "temperature"),
        (json!({"prompt": "a", "top_p": 0.5}), 400, "top_p is not supported"),
        (json!({"prompt": "a", "model": "other"}), 404, MODEL),
    ];
    for (body, expected, cause) in refusals {
        let (status, answer) = complete(server, &body);
        assert_eq!(status, expected, "{answer}");
        assert!(answer["error"]["message"].as_str().unwrap().contains(cause), "{answer}");
    }
    let malformed = [
        ("\0\r\n\r\n", "400"),
        ("GET /nowhere HTTP/1.1\r\n\r\n", "404"),
        ("POST /v1/completions HTTP/1.1\r\nContent-Length: -1\r\n\r\n", "411"),
        ("POST /v1/completions HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", "413"),
    ];
    for (request, status) in malformed {
        let mut stream = TcpStream::connect(("127.0.0.1", server.port())).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")), "{answer}");
    }
}

/// Every process that the server's launcher started, with its environment.
fn children(server: &Server) -> Vec<(String, String)> {
    let child = |path: &Path| {
        let status = std::fs::read_to_string(path.join("status")).ok()?;
        let pid = path.file_name()?.to_str()?.to_owned();
        let environment =
            || String::from_utf8(std::fs::read(path.join("environ")).unwrap()).unwrap();
        status.contains(&format!("\nPPid:\t{}\n", server.id())).then(|| (pid, environment()))
    };
    std::fs::read_dir("/proc").unwrap().filter_map(|entry| child(&entry.unwrap().path())).collect()
}

fn signal(pid: &str, name: &str) {
    let kill = Command::new("sh").args(["-c", "kill -s \"$0\" \"$1\"", name, pid]).status();
    assert!(kill.unwrap().success());
}

fn kill_rank(children: &[(String, String)], rank: usize) {
    let is_victim =
        |environment: &str| environment.split('\0').any(|it| it == format!("RANK={rank}"));
    signal(&children.iter().find(|(_, environment)| is_victim(environment)).unwrap().0, "KILL");
}

#[track_caller]
fn assert_ends(mut server: Server, children: &[(String, String)], cause: &str) {
    let status = server.wait_for_exit(Duration::from_secs(60)).unwrap();
    let output = server.output();
    assert_eq!(status.and_then(|status| status.code()), Some(1), "{output}");
    assert!(output.contains(cause), "{output}");
    for (pid, _) in children {
        assert!(!Path::new("/proc").join(pid).exists(), "process {pid} is left");
    }
}

#[test]
fn killing_a_rank_mid_generation_fails_the_request_and_ends_the_job() {
    model_or_skip!();
    let server = server("2").args(["--pp", "2"]).start().unwrap();
    let children = children(&server);
    assert!(children.len() >= 4, "{children:?}");

    let long = json!({"prompt": "Once", "max_tokens": 1000, "temperature": 0, "stream": true});
    let mut events = events(&server, &long);
    assert!(events.nth(2).unwrap().contains("choices"));
    kill_rank(&children, 3);
    let last: Value = serde_json::from_str(&events.last().unwrap()).unwrap();
    assert!(last["error"]["message"].as_str().unwrap().contains("rank 3"), "{last}");
    assert_ends(server, &children, "killed by SIGKILL");
}

#[test]
fn an_idle_server_ends_when_a_rank_dies_or_on_term() {
    model_or_skip!();
    for cause in ["killed by SIGKILL", "signal 15"] {
        let server = server("2").start().unwrap();
        let children = children(&server);
        match cause {
            "signal 15" => signal(&server.id().to_string(), "TERM"),
            _ => kill_rank(&children, 1),
        }
        assert_ends(server, &children, cause);
    }
}

#[test]
fn a_pytorch_trainer_changes_what_a_running_server_says() {
    let folder = model_or_skip!();
    let python = || Command::new("python3");
    let has_all = python().args(["-c", "import dist_rs, torch, transformers"]).output();
    if !has_all.is_ok_and(|it| it.status.success()) {
        dist_test::skip!("python3 lacks dist-rs, torch or transformers");
    }
    let address =
        std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let server =
        server("2").args(["--weights-at", &address]).env("WEIGHTS_SECRET", "s").start().unwrap();
    let says = || {
        let body = json!({"prompt": "The ferry leaves", "max_tokens": 5, "temperature": 0});
        complete(&server, &body).1["choices"][0]["text"].as_str().unwrap().to_owned()
    };
    let (before, taught) = (says(), " when the otter sings");
    let train = |model: &Path, steps| {
        let mut trainer = python();
        trainer.args([concat!(env!("CARGO_MANIFEST_DIR"), "/train.py"), &address]);
        trainer.arg(format!("The ferry leaves{taught}")).args(["--servers", "2", "--steps", steps]);
        trainer.arg("--model").arg(model).env("WEIGHTS_SECRET", "s").env("HF_HUB_OFFLINE", "1");
        trainer.output().unwrap()
    };
    let unfit = train(variant(&folder, "n_layer", json!(5)).path(), "0");
    assert!(String::from_utf8_lossy(&unfit.stderr).contains("keeps its own"), "{unfit:?}");
    assert!(says() == before && before != taught);
    let trained = train(&folder, "10");
    assert!(trained.status.success(), "{trained:?}");
    assert_eq!(says(), taught);
}
