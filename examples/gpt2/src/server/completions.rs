//! `POST /v1/completions`.

use std::io;
use std::net::TcpStream;
use std::ops::ControlFlow;
use std::time::UNIX_EPOCH;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Service;
use super::http::{self, Events, Refusal};
use crate::{Completion, Generator, Options};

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
    /// The tokens of each prompt, if the whole request can be served.
    fn prompts(&self, options: Options, generator: &Generator) -> Result<Vec<Vec<u32>>> {
        for (name, value) in &self.others {
            ensure!(is_neutral(name, value), "{name} is not supported; leave it out");
        }
        let prompts = match &self.prompt {
            Prompts::Text(text) => vec![generator.encode(text)?],
            Prompts::Tokens(tokens) => vec![tokens.clone()],
            Prompts::Texts(texts) => {
                texts.iter().map(|text| generator.encode(text)).collect::<Result<_>>()?
            }
            Prompts::TokenLists(lists) => lists.clone(),
        };
        ensure!(prompts.len() <= MOST_PROMPTS, "a request can have at most {MOST_PROMPTS} prompts");
        prompts.iter().try_for_each(|prompt| generator.check(prompt, options))?;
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
    let Ok(mut generator) = service.generator.lock() else {
        return Refusal::new(500, "an earlier request panicked").send(stream);
    };
    let prompts = match request.prompts(options, &generator) {
        Ok(prompts) => prompts,
        Err(cause) => return Refusal::new(400, cause).send(stream),
    };
    let envelope = json!({
        "id": format!("cmpl-{:x}", rand::random::<u64>()),
        "object": "text_completion",
        "created": UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        "model": service.model,
    });
    if request.stream == Some(true) {
        return stream_all(Events::begin(stream)?, envelope, &prompts, options, &mut generator);
    }
    match complete_all(envelope, &prompts, options, &mut generator) {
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
    options: Options,
    generator: &mut Generator,
) -> Result<Value> {
    let (mut choices, mut generated) = (Vec::new(), 0);
    for (index, prompt) in prompts.iter().enumerate() {
        let completion = generator.generate(prompt, options, |_| ControlFlow::Continue(()))?;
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
    prompts: &[Vec<u32>],
    options: Options,
    generator: &mut Generator,
) -> io::Result<()> {
    let mut send = |choice: Value| {
        chunk["choices"] = json!([choice]);
        events.send(&chunk)
    };
    for (index, prompt) in prompts.iter().enumerate() {
        let on_text = |text: &str| match send(choice(index, text, None)) {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        };
        match generator.generate(prompt, options, on_text) {
            Ok(completion) => send(choice(index, "", Some(&completion)))?,
            Err(cause) => return events.end_with(Refusal::new(500, cause).body()),
        }
    }
    events.end_with("[DONE]")
}
