//! An OpenAI-compatible server whose behaviour the variable `FAKE` chooses.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

use dist_test::ServerCommand;
use serde_json::{Value, json};

/// Runs the shell's `prelude`, and then [`serve`] in this executable.
pub(crate) fn command(behaviour: &str, prelude: &str) -> ServerCommand {
    let script =
        format!("{prelude}\nPORT=$2 exec \"$0\" fake_server::serve --exact --ignored --nocapture");
    let shell = ServerCommand::new("sh").args(["-c", &script]);
    shell.args([std::env::current_exe().unwrap()]).env("FAKE", behaviour)
}

#[test]
#[ignore = "the server that other tests start"]
fn serve() {
    let (Ok(behaviour), Ok(port)) = (std::env::var("FAKE"), std::env::var("PORT")) else { return };
    let listener = TcpListener::bind(format!("127.0.0.1:{port}")).unwrap();
    println!("listening as {behaviour}");
    let started = Instant::now();
    for (served, stream) in listener.incoming().enumerate() {
        let mut stream = stream.unwrap();
        let (path, body) = read_request(&stream);
        let (status, text) = match (path.as_str(), behaviour.as_str()) {
            ("/health", "unready") => (503, String::new()),
            ("/health", "slow") if served < 3 => (503, String::new()),
            ("/health", _) => (200, String::new()),
            ("/v1/models", _) => {
                let name = if behaviour == "renamed" { "other" } else { "fake" };
                (
                    200,
                    json!({"data": [{"id": name, "created": started.elapsed().as_nanos()}]})
                        .to_string(),
                )
            }
            ("/v1/completions", "broken") => (500, "out of memory".to_owned()),
            ("/v1/completions", _) if body["model"].is_string() => {
                (200, complete(&body, &behaviour))
            }
            _ => (404, String::new()),
        };
        let length = text.len();
        let _ = write!(
            stream,
            "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{text}"
        );
    }
}

fn read_request(stream: &TcpStream) -> (String, Value) {
    let mut reader = BufReader::new(stream);
    let lines = reader.by_ref().lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let body = serde_json::from_reader(reader.take(length.unwrap_or(0))).unwrap_or_default();
    (head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default().to_owned(), body)
}

/// Echoes each prompt. A behaviour that names the kind of request changes the last answer.
fn complete(body: &Value, behaviour: &str) -> String {
    let prompt = &body["prompt"];
    let kind = match (prompt[0].is_string(), body["seed"].is_number()) {
        _ if body["stream"] == true => "stream",
        _ if body["echo"] == true => "own",
        _ if prompt[0].is_number() => "ids",
        (false, false) => "text",
        (false, true) => "seeded",
        (true, true) => "seeded-batch",
        (true, false) => "batch",
    };
    let prompts = prompt.as_array().filter(|all| all[0].is_string()).cloned();
    let mut texts: Vec<_> =
        prompts.unwrap_or(vec![prompt.clone()]).iter().map(Value::to_string).collect();
    if kind == behaviour {
        texts.last_mut().unwrap().push('!');
    }
    let chunk = |choices: Value| json!({"id": std::process::id(), "choices": choices});
    let mut choices: Vec<_> = texts.iter().enumerate().collect();
    if behaviour == "reordered" {
        choices.reverse();
    }
    if kind != "stream" {
        let choices = choices.iter().map(|(index, text)| json!({"index": index, "text": text}));
        return chunk(choices.collect()).to_string();
    }
    let mut events = String::new();
    for (index, text) in choices {
        let (start, end) = text.split_at(if behaviour == "reordered" { 2 } else { 5 });
        for piece in [start, end] {
            events += &format!("data: {}\n\n", chunk(json!([{"index": index, "text": piece}])));
        }
    }
    events + if behaviour == "cut" { "" } else { "data: [DONE]\n\n" }
}
