//! Joins the job, passes one barrier and exits. `cargo xtask bench startup` times it.

fn main() -> dist_runtime::Result<()> {
    dist_runtime::init()?.barrier()
}
