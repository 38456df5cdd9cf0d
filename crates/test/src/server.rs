//! An HTTP server that lives as long as a value does.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use dist_core::{Error, ErrorKind, Result};
use dist_launch::ProcessTree;
use rustix::net::{self, AddressFamily, SocketType};

use crate::output::Output;

/// How to start a server. `Display` shows its variables, program and arguments.
#[derive(Clone, Debug)]
pub struct ServerCommand {
    program: OsString,
    arguments: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    port_flag: String,
    health_path: String,
    pub(crate) deadline: Duration,
    grace: Duration,
}

impl ServerCommand {
    /// Runs `program`, with `--port N` after its arguments.
    pub fn new(program: impl Into<OsString>) -> Self {
        Self {
            program: program.into(),
            arguments: Vec::new(),
            variables: Vec::new(),
            port_flag: "--port".to_owned(),
            health_path: "/health".to_owned(),
            deadline: Duration::from_secs(240),
            grace: Duration::from_secs(10),
        }
    }

    /// Adds arguments. No shell sees them.
    #[must_use]
    pub fn args(mut self, arguments: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Sets a variable, on top of the test's own environment.
    #[must_use]
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// The flag that takes the port. The default is `--port`.
    #[must_use]
    pub fn port_flag(self, flag: impl Into<String>) -> Self {
        Self { port_flag: flag.into(), ..self }
    }

    /// The path that answers 200 once the server is ready. The default is `/health`.
    #[must_use]
    pub fn health_path(self, path: impl Into<String>) -> Self {
        Self { health_path: path.into(), ..self }
    }

    /// How long the server may take to get ready. The default is 240 s.
    #[must_use]
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// How long the server has between TERM and KILL. The default is 10 s.
    #[must_use]
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// Starts the server on a free port of 127.0.0.1, and waits until it is healthy.
    ///
    /// It fails as soon as the process exits, even with status 0, or else at the deadline; the
    /// error holds the server's output. The port stays reserved meanwhile, so the server must
    /// bind it with `SO_REUSEADDR`, as nearly all do.
    pub fn start(&self) -> Result<Server> {
        if let Some(argument) = self.arguments.iter().find(|argument| self.sets_port(argument)) {
            let message = format!(
                "the arguments set a port with {argument:?}; remove that, since a free one is chosen"
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let (reservation, port) =
            reserve_port().map_err(|cause| Error::io("find a free port", cause))?;
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).arg(&self.port_flag).arg(port.to_string());
        command.envs(self.variables.iter().cloned()).stdin(Stdio::null());
        let output = Output::capture(&mut command)?;
        let tree = ProcessTree::spawn(&mut command)?;
        // Only Linux lets the server bind a port that is still held.
        let _reservation = cfg!(target_os = "linux").then_some(reservation);
        let mut server = Server { tree, output, port, grace: self.grace };
        match self.wait_until_healthy(&mut server) {
            Ok(()) => Ok(server),
            Err(error) => Err(server.explain(self, &error)),
        }
    }

    fn sets_port(&self, argument: &OsStr) -> bool {
        argument.to_string_lossy().split('=').next() == Some(&self.port_flag)
    }

    fn wait_until_healthy(&self, server: &mut Server) -> Result<()> {
        let (started, url) = (Instant::now(), server.url(&self.health_path));
        let mut last = "nothing".to_owned();
        while let Some(left) = self.deadline.checked_sub(started.elapsed()) {
            match client(left.min(Duration::from_secs(5))).get(&url).call() {
                Ok(response) if response.status() == 200 => return Ok(()),
                Ok(response) => last = response.status().to_string(),
                // The deadline cut this attempt short, so the one before says more.
                Err(_) if started.elapsed() >= self.deadline && last != "nothing" => {}
                Err(cause) => last = cause.to_string(),
            }
            if let Some(status) = server.wait_for_exit(Duration::from_millis(50))? {
                let message = format!("the server exited ({status}) before {url} answered 200");
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
        }
        let message = format!(
            "{url} did not answer 200 within {:?}; its last answer was {last}",
            self.deadline
        );
        Err(Error::new(ErrorKind::Timeout, message))
    }
}

impl fmt::Display for ServerCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, value) in &self.variables {
            write!(f, "{}={} ", name.display(), value.display())?;
        }
        write!(f, "{}", self.program.display())?;
        self.arguments.iter().try_for_each(|argument| write!(f, " {}", argument.display()))
    }
}

/// A socket that is bound but does not listen. The kernel gives its port to nobody who asks for a
/// free one, yet a server that is told the number can bind it.
fn reserve_port() -> io::Result<(OwnedFd, u16)> {
    #[cfg(target_os = "linux")]
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, net::SocketFlags::CLOEXEC, None)?;
    #[cfg(not(target_os = "linux"))]
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None)?;
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0))?;
    net::sockopt::set_socket_reuseaddr(&socket, true)?;
    let port = SocketAddrV4::try_from(net::getsockname(&socket)?)?.port();
    Ok((socket, port))
}

/// A client that stays on loopback: it uses no proxy and follows no redirect.
pub(crate) fn client(timeout: Duration) -> ureq::Agent {
    let config = ureq::Agent::config_builder().proxy(None).max_redirects(0);
    config.http_status_as_error(false).timeout_global(Some(timeout)).build().into()
}

/// A healthy server. Dropping it sends TERM to its process group and, once it has exited or its
/// grace is over, KILL to all its descendants. They are also killed if the test is.
#[derive(Debug)]
pub struct Server {
    tree: ProcessTree,
    output: Output,
    port: u16,
    grace: Duration,
}

impl Server {
    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The URL of `path`, such as `/v1/models`.
    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}/{}", self.port, path.trim_start_matches('/'))
    }

    /// The id of the process that was started.
    pub fn id(&self) -> u32 {
        self.tree.id()
    }

    /// The last 64 KiB of its standard output and error.
    pub fn output(&self) -> String {
        self.output.text()
    }

    /// Waits for the process to end by itself. `None` means that it still runs after `timeout`.
    pub fn wait_for_exit(&mut self, timeout: Duration) -> Result<Option<ExitStatus>> {
        self.tree.wait_for_exit(timeout)
    }

    /// `error`, with the command and the output so far.
    pub(crate) fn explain(&self, command: &ServerCommand, error: &Error) -> Error {
        let message = format!("{error}\n---- output of {command} ----\n{}", self.output());
        Error::new(error.kind(), message)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // If this fails, dropping the tree tries again.
        let _ = self.tree.terminate(self.grace);
    }
}
