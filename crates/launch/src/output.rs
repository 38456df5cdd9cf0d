//! The workers' output: passed on in whole lines, written to files, and its end remembered.

use std::collections::{HashMap, VecDeque};
use std::io::{self, IsTerminal, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use dist_core::{Error, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};

use crate::events::Event;
use crate::log::Log;
use crate::start_thread;

/// A longer line is passed on in pieces.
const LONGEST_LINE: usize = 16 << 20;
const TAIL_LINES: usize = 10;
const TAIL_WIDTH: usize = 500;

/// What becomes of the workers' standard output and error. By default their lines go to the
/// launcher's, never torn.
///
/// Output that cannot be written fails the job: at once if it has no other place to go, and
/// otherwise when the job ends.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Output {
    /// Leave the streams as each command has them, so that workers see a terminal. Lines may
    /// then tear, a failure has no last lines, and the other fields do nothing.
    pub raw: bool,
    /// Start each line of standard output with `[rank N]`.
    pub tag_stdout: bool,
    /// Start each line of standard error with `[rank N]`.
    pub tag_stderr: bool,
    /// By local rank, for standard output and error. It goes before the two switches above.
    pub consoles: Vec<[Console; 2]>,
    /// In place of `[rank N]` and a space. `${rank}`, `${local_rank}`, `${role_name}` and
    /// `${hostname}` in it are replaced.
    pub tag: Option<String>,
    /// Also write `RUN/attempt_A/RANK/stdout.log` and `stderr.log` under this directory.
    pub log_dir: Option<PathBuf>,
}

/// How one stream of a rank shows on the launcher's own. The log gets it in any case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Console {
    /// As it is.
    Plain,
    /// With a tag before each line.
    Tagged,
    /// Not at all, but for the last lines of a rank that fails.
    Hidden,
}

/// A worker's last lines, from both its streams.
pub(crate) type Tail = VecDeque<String>;

struct Stream {
    rank: usize,
    has_neighbours: bool,
    /// `None` once it has ended.
    pipe: Option<PipeReader>,
    is_stderr: bool,
    to_terminal: bool,
    is_shared: bool,
    is_hidden: bool,
    tag: String,
    /// Why the launcher's own stream takes no more.
    blocked: Option<io::ErrorKind>,
    log: Option<Log>,
    unfinished: Vec<u8>,
}

/// The streams of one attempt's workers.
pub(crate) struct Relay {
    /// Whether a rank runs in this process. It may hold a stream's lock while it waits for a
    /// worker, so the relay takes none.
    pub(crate) shares_streams: bool,
    workers: usize,
    streams: Vec<Stream>,
    relayed: Relayed,
    events: Sender<Event>,
}

/// What became of one attempt's output.
#[derive(Default)]
pub(crate) struct Relayed {
    /// By rank.
    pub(crate) tails: HashMap<usize, Tail>,
    pub(crate) lost: Option<Error>,
    pub(crate) reader_left: bool,
}

/// A [`Relay`] at work on its thread.
pub(crate) struct Relaying {
    /// A byte for each addition, and one more to stop.
    bell: PipeWriter,
    additions: Sender<Vec<Stream>>,
    thread: JoinHandle<Relayed>,
}

impl Relay {
    pub(crate) fn new(workers: usize, events: Sender<Event>) -> Self {
        let (streams, relayed) = Default::default();
        Self { shares_streams: false, workers, streams, relayed, events }
    }

    /// Takes over the streams of `command`, which will be `rank`.
    pub(crate) fn attach(
        &mut self,
        command: &mut Command,
        (rank, local_rank): (usize, usize),
        tag: &str,
        output: &Output,
        logs: Option<&Path>,
    ) -> Result<()> {
        if output.raw {
            return Ok(());
        }
        for (is_stderr, tagged) in [(false, output.tag_stdout), (true, output.tag_stderr)] {
            let given = output.consoles.get(local_rank).map(|it| it[usize::from(is_stderr)]);
            let console = given.unwrap_or(if tagged { Console::Tagged } else { Console::Plain });
            let (pipe, writer) = io::pipe().map_err(|cause| Error::io("make a pipe", cause))?;
            let (name, to_terminal) = if is_stderr {
                command.stderr(writer);
                ("stderr.log", io::stderr().is_terminal())
            } else {
                command.stdout(writer);
                ("stdout.log", io::stdout().is_terminal())
            };
            let log = logs.map(|logs| Log::create(&logs.join(rank.to_string()), name));
            let log = log.transpose().inspect_err(|_| self.remove_empty_logs())?;
            self.streams.push(Stream {
                rank,
                has_neighbours: self.workers > 1,
                pipe: Some(pipe),
                is_stderr,
                to_terminal,
                is_shared: self.shares_streams,
                is_hidden: console == Console::Hidden,
                tag: if console == Console::Tagged { tag.into() } else { String::new() },
                blocked: None,
                log,
                unfinished: Vec::new(),
            });
        }
        Ok(())
    }

    pub(crate) fn start(self) -> Result<Relaying> {
        let (rung, bell) = io::pipe().map_err(|cause| Error::io("make a pipe", cause))?;
        let (additions, added) = mpsc::channel();
        let thread = start_thread("dist-output", move || self.run(&rung, &added))?;
        Ok(Relaying { bell, additions, thread })
    }

    fn run(mut self, mut rung: &PipeReader, added: &Receiver<Vec<Stream>>) -> Relayed {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let open = self.streams.iter().filter_map(|stream| stream.pipe.as_ref());
            let mut pipes: Vec<_> =
                open.chain([rung]).map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
            let polled = retry_on_intr(|| poll(&mut pipes, None));
            let mut ready: Vec<_> = pipes.iter().map(|pipe| !pipe.revents().is_empty()).collect();
            if polled.is_err() || ready.pop() == Some(true) {
                let Ok(streams) = added.try_recv() else { break };
                let _ = rung.read_exact(&mut [0]);
                self.streams.extend(streams);
                continue;
            }
            let open = self.streams.iter_mut().filter(|stream| stream.pipe.is_some());
            for (stream, _) in open.zip(ready).filter(|(_, ready)| *ready) {
                if let Err(error) = stream.read(&mut buffer, &mut self.relayed) {
                    if (stream.blocked.is_some() || stream.is_hidden) && !stream.is_logged() {
                        let _ = self.events.send(Event::OutputLost);
                        self.relayed.lost = Some(error);
                    } else if self.relayed.lost.is_none() {
                        dist_core::log::error!(
                            "{error}; the job goes on, but will count as failed"
                        );
                        self.relayed.lost = Some(error);
                    }
                }
            }
        }
        for stream in &mut self.streams {
            let finished = stream.finish(&mut self.relayed);
            self.relayed.lost = self.relayed.lost.take().or(finished.err());
        }
        if self.streams.iter().any(|stream| stream.log.is_some() && !stream.is_logged()) {
            self.remove_empty_logs();
        }
        self.relayed
    }

    /// Once a log has failed, an empty one may not mean that its rank was silent.
    fn remove_empty_logs(&self) {
        self.streams.iter().flat_map(|stream| &stream.log).for_each(Log::remove_if_empty);
    }
}

impl Relaying {
    /// Takes on the streams of a relay that was not started.
    pub(crate) fn add(&mut self, more: Relay) {
        if self.additions.send(more.streams).is_ok() {
            let _ = self.bell.write_all(b"+");
        }
    }

    /// Passes on what the ended workers left in their pipes.
    pub(crate) fn finish(mut self) -> Relayed {
        let _ = self.bell.write_all(b".");
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Stream {
    fn is_logged(&self) -> bool {
        self.log.as_ref().is_some_and(Log::is_whole)
    }

    /// The log and the launcher's stream each fail once at most, and are then left out.
    fn read(&mut self, buffer: &mut [u8], relayed: &mut Relayed) -> Result<()> {
        let bytes = match self.pipe.as_mut().map(|pipe| pipe.read(buffer)) {
            Some(Ok(length @ 1..)) => &buffer[..length],
            Some(Err(cause)) if cause.kind() == io::ErrorKind::Interrupted => return Ok(()),
            _ => {
                self.pipe = None;
                return Ok(());
            }
        };
        let logged = self.log.as_mut().map_or(Ok(()), |log| log.write(bytes));
        self.unfinished.extend_from_slice(bytes);
        // On a terminal, a progress bar's carriage return ends a line too.
        let ends_line = |&byte: &u8| byte == b'\n' || (byte == b'\r' && self.to_terminal);
        let length = match bytes.iter().rev().position(ends_line) {
            Some(after) => self.unfinished.len() - after,
            None if self.unfinished.len() > LONGEST_LINE => self.unfinished.len(),
            None => return logged,
        };
        self.pass_on(length, relayed).and(logged)
    }

    /// Takes only what is there now: a process that escaped could keep the pipe open for ever.
    fn finish(&mut self, relayed: &mut Relayed) -> Result<()> {
        let read = match self.pipe.as_ref().map(rustix::io::ioctl_fionread) {
            Some(Ok(waiting @ 1..)) => self.read(&mut vec![0; waiting as usize], relayed),
            _ => Ok(()),
        };
        let shared = self.has_neighbours;
        if !self.unfinished.is_empty() && (shared || self.is_stderr || !self.tag.is_empty()) {
            self.unfinished.push(b'\n');
        }
        let passed_on = self.pass_on(self.unfinished.len(), relayed);
        read.and(passed_on).and(self.log.as_mut().map_or(Ok(()), Log::sync))
    }

    fn pass_on(&mut self, length: usize, relayed: &mut Relayed) -> Result<()> {
        let tail = relayed.tails.entry(self.rank).or_default();
        let lines: Vec<_> =
            self.unfinished[..length].split_inclusive(|&byte| byte == b'\n').collect();
        for line in &lines[lines.len().saturating_sub(TAIL_LINES)..] {
            let line = line.trim_ascii_end().rsplit(|&byte| byte == b'\r').next().unwrap_or(line);
            tail.push_back(
                String::from_utf8_lossy(&line[..line.len().min(TAIL_WIDTH)]).into_owned(),
            );
        }
        tail.drain(..tail.len().saturating_sub(TAIL_LINES));
        let pieces: Vec<_> = lines.iter().flat_map(|&line| [self.tag.as_bytes(), line]).collect();
        let (name, written) = match self.is_stderr {
            _ if self.blocked.is_some() || self.is_hidden => ("", Ok(())),
            true if self.is_shared => ("error", write_whole(io::stderr(), &pieces.concat())),
            false if self.is_shared => ("output", write_whole(io::stdout(), &pieces.concat())),
            true => ("error", write_after_buffer(io::stderr().lock(), &pieces.concat())),
            false => ("output", write_after_buffer(io::stdout().lock(), &pieces.concat())),
        };
        self.unfinished.drain(..length);
        self.blocked = self.blocked.or(written.as_ref().err().map(io::Error::kind));
        if self.blocked != Some(io::ErrorKind::BrokenPipe) {
            return written.map_err(|cause| Error::io(format!("write standard {name}"), cause));
        }
        // As in any pipeline, the writer learns that its reader has gone.
        if !self.is_logged() {
            (self.pipe, relayed.reader_left) = (None, true);
        }
        Ok(())
    }
}

fn write_after_buffer(mut stream: impl Write + AsFd, bytes: &[u8]) -> io::Result<()> {
    stream.flush()?;
    write_whole(stream, bytes)
}

/// `write_all`, for a stream that another program may have made non-blocking.
fn write_whole(stream: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(&stream, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN | Errno::INTR) => {
                retry_on_intr(|| poll(&mut [PollFd::new(&stream, PollFlags::OUT)], None))?;
            }
            Err(cause) => return Err(cause.into()),
        }
    }
    Ok(())
}
