//! Kernels that combine the ranks' floats in rank order.
//!
//! They are PTX, which the driver compiles, so no CUDA toolkit is needed. Each takes five 64-bit
//! arguments: `output`, `slots`, `count`, `stride` and `ranks` (at least 2). Thread `i` combines
//! element `i` of the `ranks` slots, which start `stride` bytes apart. Every instruction names its
//! rounding, which forbids the compiler to fuse or reorder it.

use dist_core::{DType, ReduceOp};

/// What there is a kernel for. Integers need none: their results do not depend on the order.
pub(crate) fn kinds() -> impl Iterator<Item = (DType, ReduceOp)> {
    let ops = [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max, ReduceOp::Avg];
    let floats = [DType::F32, DType::F64, DType::F16, DType::BF16];
    floats.into_iter().flat_map(move |dtype| ops.map(|op| (dtype, op)))
}

pub(crate) fn name(dtype: DType, op: ReduceOp) -> String {
    format!("fold_{dtype}_{op}")
}

pub(crate) fn module() -> String {
    let header = ".version 6.0\n.target sm_60\n.address_size 64\n".to_owned();
    kinds().fold(header, |text, (dtype, op)| text + &kernel(dtype, op))
}

fn kernel(dtype: DType, op: ReduceOp) -> String {
    let (name, size) = (name(dtype, op), dtype.size());
    let wide = if dtype == DType::F64 { "f64" } else { "f32" };
    let (first, next, store) = (load(dtype, "%total"), load(dtype, "%next"), store(dtype));
    let combine = match op {
        ReduceOp::Product => format!("mul.rn.{wide} %total, %total, %next;"),
        // `min` and `max` drop a NaN, and a sum keeps it.
        ReduceOp::Min | ReduceOp::Max => format!(
            "setp.nan.{wide} %p, %total, %next;
    @%p add.rn.{wide} %total, %total, %next;
    @!%p {op}.{wide} %total, %total, %next;"
        ),
        _ => format!("add.rn.{wide} %total, %total, %next;"),
    };
    let finish = match op {
        ReduceOp::Avg => format!(
            "cvt.rn.{wide}.u64 %next, %ranks;
    div.rn.{wide} %total, %total, %next;"
        ),
        _ => String::new(),
    };
    format!(
        "
.visible .entry {name}(.param .u64 output, .param .u64 slots, .param .u64 count, \
.param .u64 stride, .param .u64 ranks)
{{
    .reg .pred %p;
    .reg .b16 %half;
    .reg .b32 %a, %b;
    .reg .b64 %index, %at, %count, %stride, %rank, %ranks;
    .reg .{wide} %total, %next;
    mov.u32 %a, %ctaid.x;
    mov.u32 %b, %ntid.x;
    mul.wide.u32 %at, %a, %b;
    mov.u32 %a, %tid.x;
    cvt.u64.u32 %index, %a;
    add.u64 %index, %index, %at;
    ld.param.u64 %count, [count];
    setp.ge.u64 %p, %index, %count;
    @%p bra DONE;
    ld.param.u64 %stride, [stride];
    ld.param.u64 %ranks, [ranks];
    ld.param.u64 %at, [slots];
    mad.lo.u64 %at, %index, {size}, %at;
    {first}
    mov.u64 %rank, 1;
NEXT:
    add.u64 %at, %at, %stride;
    {next}
    {combine}
    add.u64 %rank, %rank, 1;
    setp.ge.u64 %p, %rank, %ranks;
    @!%p bra NEXT;
    {finish}
    ld.param.u64 %at, [output];
    mad.lo.u64 %at, %index, {size}, %at;
    {store}
DONE:
    ret;
}}
"
    )
}

fn load(dtype: DType, register: &str) -> String {
    match dtype {
        DType::F16 => format!(
            "ld.b16 %half, [%at];
    cvt.f32.f16 {register}, %half;"
        ),
        DType::BF16 => format!(
            "ld.b16 %half, [%at];
    cvt.u32.u16 %a, %half;
    shl.b32 %a, %a, 16;
    mov.b32 {register}, %a;"
        ),
        _ => format!("ld.{dtype} {register}, [%at];"),
    }
}

fn store(dtype: DType) -> String {
    match dtype {
        DType::F16 => "cvt.rn.f16.f32 %half, %total;
    st.b16 [%at], %half;"
            .to_owned(),
        // Rounds to even by hand, because GPUs before Ampere have no such conversion.
        DType::BF16 => "mov.b32 %a, %total;
    shr.u32 %b, %a, 16;
    and.b32 %b, %b, 1;
    add.u32 %a, %a, %b;
    add.u32 %a, %a, 32767;
    shr.u32 %a, %a, 16;
    setp.nan.f32 %p, %total, %total;
    @%p mov.u32 %a, 32704;
    cvt.u16.u32 %half, %a;
    st.b16 [%at], %half;"
            .to_owned(),
        _ => format!("st.{dtype} [%at], %total;"),
    }
}
