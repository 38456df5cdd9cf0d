//! What tells a rank the dtype and shape of a tensor that it is about to get.

use dist_core::ErrorKind;

use crate::dtype::Format;
use crate::memory::{Input, Memory, Output, describe};
use crate::{Error, Result};

const MOST_AXES: usize = 29;

/// Whether the tensor is on the host, its dtype, its number of axes, and their lengths. Candle has
/// no `u64`, so a group never takes a tensor for a header, or a header for a tensor.
pub(crate) type Header = [u64; 3 + MOST_AXES];

pub(crate) const BLANK: Header = [0; 3 + MOST_AXES];

pub(crate) fn write(input: &Input<'_>, dims: &[usize]) -> Result<Header> {
    let axes = dims.len();
    if axes > MOST_AXES {
        let message = format!("the tensor has {axes} axes, and the most is {MOST_AXES}");
        return Err(Error::new(ErrorKind::LimitExceeded, message));
    }
    let mut header = BLANK;
    header[..3].copy_from_slice(&[input.memory.is_host().into(), input.format.code(), axes as u64]);
    header[3..].iter_mut().zip(dims).for_each(|(word, &dim)| *word = dim as u64);
    Ok(header)
}

/// Room in `memory` for the tensor that the global rank `sender` has described, and its dims.
pub(crate) fn read(
    header: &Header,
    sender: usize,
    memory: &Memory,
) -> Result<(Output, Vec<usize>)> {
    let blame = |kind, problem: &str| {
        let error = dist_core::Error::new(kind, format!("rank {sender} sends {problem}"));
        Err(error.with_peer(sender).into())
    };
    let [is_host, dtype, axes, dims @ ..] = header;
    let (0 | 1, Some(format), Some(dims)) =
        (is_host, Format::from_code(*dtype), dims.get(..*axes as usize))
    else {
        return blame(ErrorKind::Protocol, "something that is no tensor");
    };
    if (*is_host == 1) != memory.is_host() {
        let (theirs, ours) = (describe(*is_host == 1), describe(memory.is_host()));
        return blame(ErrorKind::Mismatch, &format!("a tensor on {theirs} to a receive on {ours}"));
    }
    let dims = Vec::from_iter(dims.iter().map(|&dim| dim as usize));
    Ok((memory.allocate(format, format.cells(&dims)?)?, dims))
}
