//! Where a tensor's cells are, before a call and after it.

use candle_core::backend::BackendStorage;
use candle_core::shape::Dim;
use candle_core::{Layout, Shape};

use crate::dtype::Format;
use crate::{Error, Result};

pub(crate) fn axis_of(shape: &Shape, axis: impl Dim) -> Result<usize> {
    let lacks = |_| Error::invalid(format!("a tensor of shape {shape:?} has no such axis"));
    axis.to_index(shape, "").map_err(lacks)
}

/// `dims`, but with `len` along `axis`.
pub(crate) fn resized(dims: &[usize], axis: usize, len: usize) -> Vec<usize> {
    let mut dims = dims.to_vec();
    dims[axis] = len;
    dims
}

/// The view that goes through `parts` equal parts of `axis`, one after the other.
pub(crate) fn split(layout: &Layout, axis: usize, parts: usize) -> Result<Layout> {
    let (dims, strides) = (layout.dims(), layout.stride());
    let whole = dims[axis];
    if !whole.is_multiple_of(parts) {
        return Err(Error::invalid(format!(
            "axis {axis} of {dims:?} cannot be cut into {parts} equal parts"
        )));
    }
    let dims = [&[parts], &resized(dims, axis, whole / parts)[..]].concat();
    let strides = [&[whole / parts * strides[axis]], strides].concat();
    Ok(Layout::new(dims.into(), strides, layout.start_offset()))
}

/// `layout` counted in cells, with as few axes as its last ones merge into.
pub(crate) fn in_cells(layout: &Layout, format: Format) -> Result<Layout> {
    if format.cells(layout.dims())? == 0 {
        return Ok(Layout::contiguous(0));
    }
    let axes = layout.dims().iter().copied().zip(layout.stride().iter().copied());
    let (mut axes, mut run) = (Vec::from_iter(axes.filter(|&(dim, _)| dim > 1)), 1);
    while let Some((dim, _)) = axes.pop_if(|&mut (_, stride)| stride == run) {
        run *= dim;
    }
    for (_, stride) in &mut axes {
        *stride = format.cells(&[*stride])?;
    }
    axes.extend(Some((format.cells(&[run])?, 1)).filter(|&(cells, _)| cells > 1));
    let (dims, strides): (Vec<_>, _) = axes.into_iter().unzip();
    Ok(Layout::new(dims.into(), strides, format.cells(&[layout.start_offset()])?))
}

/// How many cells lie from the first of `layout` to its last.
pub(crate) fn span(layout: &Layout) -> usize {
    let axes = layout.dims().iter().zip(layout.stride());
    match layout.shape().elem_count() {
        0 => 0,
        _ => axes.map(|(dim, stride)| (dim - 1) * stride).sum::<usize>() + 1,
    }
}

/// Parts that arrive one after the other, and belong side by side along an axis.
pub(crate) struct Join {
    pub(crate) dims: Vec<usize>,
    pub(crate) cells: usize,
    /// The product of the dims before the axis.
    pub(crate) rows: usize,
    /// The cells in one row of each part.
    pub(crate) widths: Vec<usize>,
}

impl Join {
    /// For parts that have `dims`, but for their `lens` along `axis`.
    pub(crate) fn new(format: Format, dims: &[usize], axis: usize, lens: &[usize]) -> Result<Self> {
        let total = lens.iter().fold(0_usize, |total, &len| total.saturating_add(len));
        let dims = resized(dims, axis, total);
        let (cells, mut row) = (format.cells(&dims)?, dims[axis..].to_vec());
        let width = |&len| {
            row[0] = if cells == 0 { 0 } else { len };
            format.cells(&row)
        };
        let widths = lens.iter().map(width).collect::<Result<_>>()?;
        Ok(Self { rows: dims[..axis].iter().product(), dims, cells, widths })
    }

    /// What a group counts each part as.
    pub(crate) fn counts(&self, format: Format) -> Vec<usize> {
        self.widths.iter().map(|width| format.count(self.rows * width)).collect()
    }

    /// Whether the parts are in their places as they arrive.
    pub(crate) fn is_in_order(&self) -> bool {
        self.rows <= 1 || self.widths.iter().filter(|&&width| width > 0).count() <= 1
    }

    /// Copies each part of `from` to its place in `to`.
    pub(crate) fn apply<S: BackendStorage>(&self, from: &S, to: &mut S) -> Result<()> {
        let (rows, mut column) = (self.rows, 0);
        for &width in self.widths.iter().filter(|&&width| width > 0) {
            from.copy2d(to, rows, width, width, self.cells / rows, rows * column, column)?;
            column += width;
        }
        Ok(())
    }
}
