use candle_core::{DType, Device, Tensor};
use dist_gpt2::glue;

#[test]
fn tensors_of_any_dtype_and_layout_go_through_calls() {
    dist_test::ranks(2, |world| {
        let rank = world.rank();
        for dtype in [DType::F32, DType::BF16, DType::I64] {
            let numbers =
                |tensor: &Tensor| tensor.flatten_all()?.to_dtype(DType::U32)?.to_vec1::<u32>();
            let first = 10 * rank as u32;
            let matrix =
                Tensor::arange(first, first + 6, &Device::Cpu)?.reshape((2, 3))?.to_dtype(dtype)?;

            let part = matrix.get(1)?.narrow(0, 1, rank + 1)?;
            assert_eq!(numbers(&glue::all_gather(world, &part, &[1, 2])?)?, [4, 14, 15]);

            match rank {
                0 => glue::send(world, &matrix.t()?, 1)?,
                _ => {
                    assert_eq!(numbers(&glue::recv(world, (3, 2), dtype, 0)?)?, [0, 3, 1, 4, 2, 5])
                }
            }

            glue::all_reduce(world, &matrix.get(1)?)?;
            assert_eq!(numbers(&matrix)?, [first, first + 1, first + 2, 16, 18, 20]);
            assert!(glue::all_reduce(world, &matrix.t()?).is_err());
        }
        Ok(())
    });
}

#[test]
fn the_manual_quotes_the_source() {
    let source = include_str!("../../src/glue.rs");
    let blocks: Vec<_> = include_str!("../../../../docs/gpt2.md").split("```rust\n").collect();
    assert!(blocks.len() > 1);
    for block in &blocks[1..] {
        let quote = block.split("```").next().unwrap();
        assert!(source.contains(quote), "{quote}");
    }
}
