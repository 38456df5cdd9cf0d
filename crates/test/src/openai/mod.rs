//! Two settings of an OpenAI-compatible server, which must answer alike.

mod answer;

use dist_core::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::server::client;
use crate::{Server, ServerCommand};

/// Starts two servers in turn, sends both the same requests, and compares the answers.
///
/// The requests are the model list, a text prompt, token ids, seeded sampling of one prompt and
/// of several, a batch, and a streamed batch. Ids, times and how a stream is cut into chunks may
/// differ; everything else must be equal, and every answer must have status 200.
#[derive(Clone, Debug)]
pub struct Comparison {
    settings: [ServerCommand; 2],
    prompt: String,
    token_ids: Vec<u32>,
    max_tokens: usize,
    /// Name, path and JSON text.
    own_requests: Vec<[String; 3]>,
}

struct Request {
    name: String,
    path: String,
    /// `None` for a GET.
    body: Option<Value>,
}

impl Comparison {
    /// Compares the servers that these commands start. Only one runs at a time, and each answer
    /// may take as long as the command's [`deadline`](ServerCommand::deadline).
    pub fn new(first: ServerCommand, second: ServerCommand) -> Self {
        Self {
            settings: [first, second],
            prompt: "The quickest way across the river is".to_owned(),
            token_ids: vec![40, 41, 42, 43],
            max_tokens: 8,
            own_requests: Vec::new(),
        }
    }

    /// The text that the built-in requests complete.
    #[must_use]
    pub fn prompt(self, prompt: impl Into<String>) -> Self {
        Self { prompt: prompt.into(), ..self }
    }

    /// The prompt of the request with token ids. The default is 40, 41, 42, 43.
    #[must_use]
    pub fn token_ids(self, token_ids: impl Into<Vec<u32>>) -> Self {
        Self { token_ids: token_ids.into(), ..self }
    }

    /// How many tokens the built-in requests ask for. The default is 8.
    #[must_use]
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Adds a POST of the JSON object `body` to `path`. If it has no `model`, it gets the first
    /// one that the server lists.
    #[must_use]
    pub fn request(mut self, name: &str, path: &str, body: &str) -> Self {
        self.own_requests.push([name, path, body].map(str::to_owned));
        self
    }

    /// Runs the comparison. The first difference is a `Mismatch` that shows both settings.
    pub fn run(&self) -> Result<()> {
        let requests = self.requests()?;
        let [first, second] = &self.settings;
        let (ours, theirs) = (answers(first, &requests)?, answers(second, &requests)?);
        for (request, (ours, theirs)) in requests.iter().zip(ours.iter().zip(&theirs)) {
            if let Some((place, ours, theirs)) =
                answer::first_difference("answer", Some(ours), Some(theirs))
            {
                let Request { name, path, body } = request;
                let body = body.as_ref().map(Value::to_string).unwrap_or_default();
                let message = format!(
                    "the settings differ on \"{name}\", at {place}\n  request: {path} {body}\n  \
                     {first}\n    gives {ours}\n  {second}\n    gives {theirs}"
                );
                return Err(Error::new(ErrorKind::Mismatch, message));
            }
        }
        Ok(())
    }

    fn requests(&self) -> Result<Vec<Request>> {
        let prompt = &self.prompt;
        let several = json!([prompt, format!("Tell me. {prompt}"), prompt]);
        let completions = [
            ("a text prompt", json!({"prompt": prompt, "temperature": 0})),
            ("token ids", json!({"prompt": self.token_ids, "temperature": 0})),
            ("seeded sampling", json!({"prompt": prompt, "temperature": 1, "seed": 7})),
            (
                "seeded sampling of several prompts",
                json!({"prompt": several, "temperature": 1, "seed": 7}),
            ),
            ("a batch", json!({"prompt": several, "temperature": 0})),
            ("a streamed batch", json!({"prompt": several, "temperature": 0, "stream": true})),
        ];
        let request =
            |name: &str, path: &str, body| Request { name: name.into(), path: path.into(), body };
        let mut requests = vec![request("the model list", "/v1/models", None)];
        for (name, mut body) in completions {
            body["max_tokens"] = self.max_tokens.into();
            requests.push(request(name, "/v1/completions", Some(body)));
        }
        for [name, path, body] in &self.own_requests {
            let body = serde_json::from_str(body).map_err(|cause| {
                let message = format!("the body of request \"{name}\" is no JSON object: {cause}");
                Error::new(ErrorKind::InvalidArgument, message)
            })?;
            requests.push(request(name, path, Some(Value::Object(body))));
        }
        Ok(requests)
    }
}

/// Starts a server, asks it everything and stops it. The first request is the model list.
fn answers(command: &ServerCommand, requests: &[Request]) -> Result<Vec<Value>> {
    let server = command.start()?;
    let mut answers: Vec<Value> = Vec::new();
    for request in requests {
        let model = answers.first().map(|list| &list["data"][0]["id"]);
        let answer = ask(&server, command, request, model).map_err(|problem| {
            let message = format!("the request \"{}\" failed: {problem}", request.name);
            server.explain(command, &Error::new(ErrorKind::Protocol, message))
        })?;
        answers.push(answer);
    }
    Ok(answers)
}

fn ask(
    server: &Server,
    command: &ServerCommand,
    request: &Request,
    model: Option<&Value>,
) -> Result<Value, String> {
    let (client, url) = (client(command.deadline), server.url(&request.path));
    let response = match request.body.clone() {
        None => client.get(url).call(),
        Some(mut body) => {
            if body.get("model").is_none() {
                body["model"] = model.cloned().into();
            }
            client.post(url).content_type("application/json").send(body.to_string())
        }
    };
    let mut response = response.map_err(|cause| cause.to_string())?;
    let text = response.body_mut().read_to_string().map_err(|cause| cause.to_string())?;
    if response.status() != 200 {
        return Err(format!("status {}: {text}", response.status()));
    }
    match &request.body {
        None => answer::model_list(&text),
        Some(body) if body["stream"] == true => answer::stream(&text),
        Some(_) => answer::whole(&text),
    }
}
