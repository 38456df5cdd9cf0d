//! Passes typed input to rank 0, whose own process group may not read the terminal.

use std::io::Write;
use std::process::ChildStdin;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

/// Returns at the end of input, or once the worker has closed its end.
pub(crate) fn forward(mut worker: ChildStdin) -> std::io::Result<()> {
    let terminal = std::io::stdin();
    let mut typed = [0; 4096];
    loop {
        let mut both =
            [PollFd::new(&terminal, PollFlags::IN), PollFd::new(&worker, PollFlags::empty())];
        retry_on_intr(|| poll(&mut both, None))?;
        if !both[1].revents().is_empty() {
            return Ok(());
        }
        // Reading from the background would suspend the launcher.
        if rustix::termios::tcgetpgrp(&terminal)? != rustix::process::getpgrp() {
            std::thread::sleep(std::time::Duration::from_millis(200));
            continue;
        }
        match retry_on_intr(|| rustix::io::read(&terminal, &mut typed))? {
            0 => return Ok(()),
            length => worker.write_all(&typed[..length])?,
        }
    }
}
