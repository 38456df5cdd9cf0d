//! Sends and receives. A tensor is two messages: its header on the host, and then its cells.
//!
//! A failure between the two ends the group, or the next tensor would get this one's header.

use candle_core::{Device, Tensor};
use dist_core::{Call, ErrorKind, Group};

use crate::header::{self, Header};
use crate::memory::{Input, Memory};
use crate::{Error, Result, autograd};

/// Sends `tensor` to rank `to`, which calls [`recv`] or [`send_recv`].
///
/// It may wait for that call. On a GPU the tag must be 0.
#[track_caller]
pub fn send(group: &Group, tensor: &Tensor, to: usize, tag: u32) -> Result<()> {
    let (input, header) = prepare(group, tensor, tag).map_err(|it| it.refusing("send", group))?;
    let (cells, _mark) = input.lend()?;
    group.send(&header, to, tag)?;
    group.send(cells, to, tag).map_err(|error| Error::from(error).ending(group))
}

/// The oldest tensor with `tag` from rank `from`, with the dtype and shape that it was sent with.
///
/// Sender and receiver must both use the CPU, or both a GPU.
#[track_caller]
pub fn recv(group: &Group, from: usize, tag: u32, device: &Device) -> Result<Tensor> {
    let memory = Memory::of(group, device).and_then(|it| check_tag(&it, tag).map(|()| it));
    let (memory, mut header) = (memory.map_err(|it| it.refusing("recv", group))?, header::BLANK);
    group.recv(&mut header, from, tag)?;
    let (mut output, dims) =
        header::read(&header, group.members()[from], &memory).map_err(|it| it.ending(group))?;
    group.recv(output.lend()?.0, from, tag).map_err(|it| Error::from(it).ending(group))?;
    autograd::result("recv", None, output, &dims)
}

/// Sends `tensor` to rank `to` while it receives one from rank `from`, on the same device.
///
/// Ranks that swap tensors or pass them round a ring need this, since each [`send`] may wait.
#[track_caller]
pub fn send_recv(
    group: &Group,
    tensor: &Tensor,
    to: usize,
    from: usize,
    tag: u32,
) -> Result<Tensor> {
    const CALL: &str = "send_recv";
    let (input, ours) = prepare(group, tensor, tag).map_err(|it| it.refusing(CALL, group))?;
    let mut theirs = header::BLANK;
    group.batch(&mut [Call::send(&ours, to, tag), Call::recv(&mut theirs, from, tag)])?;
    let (mut output, dims) = header::read(&theirs, group.members()[from], &input.memory)
        .map_err(|error| error.ending(group))?;
    group
        .batch(&mut [Call::send(input.lend()?.0, to, tag), Call::recv(output.lend()?.0, from, tag)])
        .map_err(|error| Error::from(error).ending(group))?;
    drop(input);
    autograd::result(CALL, Some(tensor), output, &dims)
}

fn prepare<'a>(group: &Group, tensor: &'a Tensor, tag: u32) -> Result<(Input<'a>, Header)> {
    let input = Input::new(group, tensor, tensor.layout())?;
    check_tag(&input.memory, tag)?;
    let header = header::write(&input, tensor.dims())?;
    Ok((input, header))
}

/// The backend would refuse only the cells, when the header has gone.
fn check_tag(memory: &Memory, tag: u32) -> Result<()> {
    if tag == 0 || memory.is_host() {
        return Ok(());
    }
    let message = format!("on a GPU messages match by order alone, so use tag 0 and not {tag}");
    Err(Error::new(ErrorKind::Unsupported, message))
}
