//! An OpenAI-compatible server on loopback. Requests share the generator's batches.

mod completions;
pub mod http;

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use http::Refusal;
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::Client;

const MOST_CONNECTIONS: usize = 64;
const POLL: Duration = Duration::from_millis(50);
/// How long requests in flight get, to finish or to hear of a failure, when the server stops.
const DRAIN: Duration = Duration::from_secs(5);

/// Each open connection holds a reference.
struct Service {
    model: String,
    client: Client,
}

/// Listens on `port` of 127.0.0.1. Port 0 picks a free one.
pub fn listen(port: u16) -> Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .with_context(|| format!("cannot listen on port {port}; choose another with --port"))
}

/// Serves under the name `model` while `run` runs the generator of `client`: until TERM or INT
/// arrives, or a rank fails.
pub fn serve(
    listener: TcpListener,
    model: &str,
    client: &Client,
    run: impl FnOnce() -> Result<()>,
) -> Result<()> {
    // A launcher sends TERM when a rank dies, and clients should still learn the cause.
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    crate::log(format_args!("serving {model} on http://{}", listener.local_addr()?));
    let service = Arc::new(Service { model: model.to_owned(), client: client.clone() });
    let (weak, waker) = (Arc::downgrade(&service), signals.handle());
    thread::spawn(move || accept(&listener, &weak));
    thread::scope(|threads| {
        threads.spawn(move || {
            signals.forever().next();
            let stopping = Instant::now();
            while Arc::strong_count(&service) > 1 && stopping.elapsed() < DRAIN {
                thread::sleep(POLL);
            }
            client.stop(Ok(()));
        });
        let outcome = run();
        waker.close();
        outcome
    })
}

fn accept(listener: &TcpListener, service: &Weak<Service>) {
    for stream in listener.incoming() {
        let Some(service) = service.upgrade() else { return };
        match stream {
            Ok(stream) if Arc::strong_count(&service) > MOST_CONNECTIONS + 1 => {
                let _ = Refusal::new(503, "too many connections are open").send(&stream);
            }
            Ok(stream) => drop(thread::Builder::new().spawn(move || answer(&stream, &service))),
            Err(_) => thread::sleep(POLL),
        }
    }
}

/// An error here means that the client has gone.
fn answer(stream: &TcpStream, service: &Service) -> std::io::Result<()> {
    let request = match http::read(stream) {
        Ok(request) => request,
        Err(refusal) => return refusal.send(stream),
    };
    match (request.method.as_str(), request.path.as_str()) {
        ("GET", "/health") => http::send(stream, 200, &json!({"status": "ok"})),
        ("GET", "/v1/models") => {
            let model =
                json!({"id": service.model, "object": "model", "created": 0, "owned_by": "local"});
            http::send(stream, 200, &json!({"object": "list", "data": [model]}))
        }
        ("POST", "/v1/completions") => completions::answer(stream, &request.body, service),
        _ => Refusal::new(404, "there are GET /health, GET /v1/models and POST /v1/completions")
            .send(stream),
    }
}
