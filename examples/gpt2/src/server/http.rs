//! As much of HTTP/1.1 as the server needs: one request for each connection.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

const MOST_BYTES: usize = 1 << 20;
/// How long a client may take to send its request, or to accept a piece of the answer.
const PATIENCE: Duration = Duration::from_secs(30);

/// A whole request.
#[derive(Debug, PartialEq)]
pub struct Request {
    /// Such as `POST`.
    pub method: String,
    /// Without the query.
    pub path: String,
    /// As many bytes as `Content-Length` says.
    pub body: Vec<u8>,
}

/// An error for the client.
#[derive(Debug, PartialEq)]
pub struct Refusal {
    /// The HTTP status.
    pub status: u16,
    message: String,
}

impl Refusal {
    pub(super) fn new(status: u16, message: impl Display) -> Self {
        Self { status, message: format!("{message:#}") }
    }

    pub(super) fn body(&self) -> Value {
        let kind = if self.status < 500 { "invalid_request_error" } else { "server_error" };
        json!({"error": {"message": self.message, "type": kind, "code": self.status}})
    }

    pub(super) fn send(&self, stream: &TcpStream) -> io::Result<()> {
        send(stream, self.status, &self.body())
    }
}

pub(super) fn read(mut stream: &TcpStream) -> Result<Request, Refusal> {
    let (started, mut received, mut chunk) = (Instant::now(), Vec::new(), [0; 16 << 10]);
    loop {
        if let Some(request) = parse(&received)? {
            return Ok(request);
        }
        // No time left is an error too.
        let limited = stream.set_read_timeout(Some(PATIENCE.saturating_sub(started.elapsed())));
        match limited.and_then(|()| stream.read(&mut chunk)) {
            Ok(0) | Err(_) => return Err(Refusal::new(408, "the request did not arrive whole")),
            Ok(count) => received.extend_from_slice(&chunk[..count]),
        }
    }
}

/// The request at the start of what has been `received`. `None` means that more is to come.
pub fn parse(received: &[u8]) -> Result<Option<Request>, Refusal> {
    let too_large = || Refusal::new(413, "a request can have at most 1 MiB");
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut head = httparse::Request::new(&mut headers);
    let httparse::Status::Complete(start) =
        head.parse(received).map_err(|cause| Refusal::new(400, cause))?
    else {
        return if received.len() > MOST_BYTES { Err(too_large()) } else { Ok(None) };
    };
    let header = |name| head.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
    let length = match header("content-length") {
        Some(length) => String::from_utf8_lossy(length.value).trim().parse::<usize>().ok(),
        None => header("transfer-encoding").is_none().then_some(0),
    };
    let length = length.ok_or_else(|| Refusal::new(411, "the request needs a Content-Length"))?;
    if length > MOST_BYTES {
        return Err(too_large());
    }
    Ok(received.get(start..start + length).map(|body| Request {
        method: head.method.unwrap_or_default().to_owned(),
        path: head.path.and_then(|path| path.split('?').next()).unwrap_or_default().to_owned(),
        body: body.to_vec(),
    }))
}

fn write(mut stream: &TcpStream, text: &str) -> io::Result<()> {
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.write_all(text.as_bytes())
}

pub(super) fn send(stream: &TcpStream, status: u16, body: &Value) -> io::Result<()> {
    let body = format!("{body}\n");
    let headers = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
    write(stream, &format!("HTTP/1.1 {status} \r\nConnection: close\r\n{headers}\r\n\r\n{body}"))
}

/// Server-sent events. They go in chunks, so that a client can tell a cut stream from a whole one.
pub(super) struct Events<'a>(&'a TcpStream);

impl<'a> Events<'a> {
    pub(super) fn begin(stream: &'a TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let headers = "Content-Type: text/event-stream\r\nTransfer-Encoding: chunked";
        write(stream, &format!("HTTP/1.1 200 \r\nConnection: close\r\n{headers}\r\n\r\n"))?;
        Ok(Self(stream))
    }

    pub(super) fn send(&self, data: impl Display) -> io::Result<()> {
        let event = format!("data: {data}\n\n");
        write(self.0, &format!("{:x}\r\n{event}\r\n", event.len()))
    }

    pub(super) fn end_with(self, data: impl Display) -> io::Result<()> {
        self.send(data)?;
        write(self.0, "0\r\n\r\n")
    }
}
