//! `POST /v1/completions`.

use std::io;
use std::net::TcpStream;
use std::time::UNIX_EPOCH;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Service;
use super::http::{self, Events, Refusal};
use crate::{Client, Completion, Event, Options};

const MOST_PROMPTS: usize = 64;

#[derive(Deserialize)]
struct Request {
    model: Option<String>,
    prompt: Prompts,
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    seed: Option<i64>,
    stream: Option<bool>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "the prompt must be text, token ids, or a list of either")]
enum Prompts {
    Text(String),
    Tokens(Vec<u32>),
    Texts(Vec<String>),
    TokenLists(Vec<Vec<u32>>),
}

/// Whether an option that is not implemented asks for nothing.
fn is_neutral(name: &str, value: &Value) -> bool {
    match name {
        "n" | "best_of" | "top_p" => value.is_null() || *value == 1.0,
        "presence_penalty" | "frequency_penalty" => value.is_null() || *value == 0.0,
        "user" => true,
        _ => value.is_null() || *value == false || *value == json!([]) || *value == json!({}),
    }
}

impl Request {
    /// The tokens of each prompt.
    fn prompts(&self, client: &Client) -> Result<Vec<Vec<u32>>> {
        for (name, value) in &self.others {
            ensure!(is_neutral(name, value), "{name} is not supported; leave it out");
        }
        let prompts = match &self.prompt {
            Prompts::Text(text) => vec![client.encode(text)?],
            Prompts::Tokens(tokens) => vec![tokens.clone()],
            Prompts::Texts(texts) => {
                texts.iter().map(|text| client.encode(text)).collect::<Result<_>>()?
            }
            Prompts::TokenLists(lists) => lists.clone(),
        };
        ensure!(prompts.len() <= MOST_PROMPTS, "a request can have at most {MOST_PROMPTS} prompts");
        Ok(prompts)
    }
}

pub(super) fn answer(stream: &TcpStream, body: &[u8], service: &Service) -> io::Result<()> {
    let request: Request = match serde_json::from_slice(body) {
        Ok(request) => request,
        Err(cause) => return Refusal::new(400, cause).send(stream),
    };
    if request.model.as_ref().is_some_and(|model| *model != service.model) {
        return Refusal::new(404, format!("the only model is {}", service.model)).send(stream);
    }
    let options = Options {
        max_tokens: request.max_tokens.unwrap_or(16),
        temperature: request.temperature.unwrap_or(1.0),
        seed: request.seed.map(i64::cast_unsigned),
    };
    let prompts = match request.prompts(&service.client) {
        Ok(prompts) => prompts,
        Err(cause) => return Refusal::new(400, cause).send(stream),
    };
    let news = match service.client.generate(&prompts, options) {
        Ok(news) => news,
        Err(cause) => return Refusal::new(400, cause).send(stream),
    };
    let envelope = json!({
        "id": format!("cmpl-{:x}", rand::random::<u64>()),
        "object": "text_completion",
        "created": UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        "model": service.model,
    });
    if request.stream == Some(true) {
        return stream_all(Events::begin(stream)?, envelope, news);
    }
    match complete_all(envelope, &prompts, news) {
        Ok(answer) => http::send(stream, 200, &answer),
        Err(cause) => Refusal::new(500, cause).send(stream),
    }
}

fn choice(index: usize, text: &str, ended: Option<&Completion>) -> Value {
    let reason = ended.map(|completion| if completion.stopped { "stop" } else { "length" });
    json!({"index": index, "text": text, "logprobs": null, "finish_reason": reason})
}

fn complete_all(
    mut answer: Value,
    prompts: &[Vec<u32>],
    news: impl Iterator<Item = Result<(usize, Event)>>,
) -> Result<Value> {
    let (mut choices, mut generated) = (Vec::new(), 0);
    for event in news {
        let (index, Event::End(completion)) = event? else { continue };
        generated += completion.tokens.len();
        choices.push(choice(index, &completion.text, Some(&completion)));
    }
    let given: usize = prompts.iter().map(Vec::len).sum();
    answer["choices"] = choices.into();
    answer["usage"] = json!({"prompt_tokens": given, "completion_tokens": generated, "total_tokens": given + generated});
    Ok(answer)
}

fn stream_all(
    events: Events<'_>,
    mut chunk: Value,
    news: impl Iterator<Item = Result<(usize, Event)>>,
) -> io::Result<()> {
    for event in news {
        chunk["choices"] = json!([match event {
            Ok((index, Event::Text(text))) => choice(index, &text, None),
            Ok((index, Event::End(completion))) => choice(index, "", Some(&completion)),
            Err(cause) => return events.end_with(Refusal::new(500, cause).body()),
        }]);
        events.send(&chunk)?;
    }
    events.end_with("[DONE]")
}
