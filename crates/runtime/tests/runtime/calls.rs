//! What the conformance suite, with its untyped buffers, cannot show of calls and scopes.

use dist_runtime::ReduceOp::{And, Max, Or, Sum};
use dist_runtime::{Buf, BufMut, Call, DType, Error, ErrorKind, Group};

use crate::assert_says;

#[test]
fn bools_sizes_and_short_integers_are_elements() {
    dist_test::ranks(3, |world| {
        let rank = world.rank();
        let mut flags = world.alloc_shared::<bool>(3)?;
        flags[1..].copy_from_slice(&[rank == 1, true]);
        let mut all = [true; 3];
        world.all_reduce_into(&flags, &mut all, And)?;
        world.all_reduce(&mut flags, Or)?;
        assert_eq!(
            [all, [flags[0], flags[1], flags[2]]],
            [[false, false, true], [false, true, true]]
        );
        let (mut sizes, mut signed, mut unsigned) = ([rank; 3], [-(rank as i16)], [40_000_u16]);
        world.all_gather_in_place(&mut sizes)?;
        world.all_reduce(&mut signed, Max)?;
        world.all_reduce(&mut unsigned, Sum)?;
        assert_eq!((sizes, signed, unsigned), ([0, 1, 2], [0], [54_464]));
        Ok(())
    });
}

#[test]
fn what_has_no_meaning_is_refused_with_the_reason() {
    assert_says(&Buf::from_bytes(&[1, 2], DType::Bool).unwrap_err(), &["zeros and ones"]);
    assert_says(&BufMut::from_bytes(&mut [255], DType::Bool).unwrap_err(), &["zeros and ones"]);
    dist_test::ranks(2, |world| {
        let mut floats = [0x38];
        let refusals = [
            (world.all_reduce(&mut [true], Sum), "bool cannot be reduced by sum"),
            (
                world.all_reduce(BufMut::from_bytes(&mut floats, DType::F8E4M3)?, Max),
                "f8e4m3 cannot",
            ),
            (world.all_gather_in_place(&mut [0; 3]), "3 elements cannot be cut into 2"),
            (world.reduce_scatter_in_place(&mut [0; 1], Sum), "1 elements cannot be cut into 2"),
            (world.run(Call::send(&[0], 1 - world.rank(), 0).label("kv")), "give a message a tag"),
        ];
        refusals.into_iter().for_each(|(it, words)| assert_says(&it.unwrap_err(), &[words]));
        Ok(world.barrier()?)
    });
}

#[test]
fn a_call_in_place_finds_its_part_in_each_group_that_runs_it() {
    dist_test::ranks(2, |world| {
        let mut parts = [1 + world.rank() as u8; 2];
        let mut calls = [Call::all_gather_in_place(&mut parts)];
        Group::solo()?.batch(&mut calls)?;
        world.batch(&mut calls)?;
        assert_eq!(parts, [1, 2]);
        Ok(())
    });
}

#[test]
fn a_buffer_is_used_again_within_its_scope() {
    dist_test::ranks(2, |world| {
        let (mut first, mut second) = (vec![1_u64; 100_000], vec![2; 100_000]);
        world.scope(|scope| {
            let sum = |buffer| scope.lend(buffer, |it: &mut Vec<u64>| Call::all_reduce(it, Sum));
            let mut loans = [sum(&mut first)?, sum(&mut second)?];
            for _ in 0..3 {
                let [older, newer] = loans;
                let buffer = older.wait()?;
                buffer.iter_mut().for_each(|it| *it += 1);
                loans = [newer, sum(buffer)?];
            }
            Ok(())
        })?;
        assert!(first == [14; 100_000] && second == [10; 100_000]);
        Ok(())
    });
}

#[test]
fn a_scope_returns_the_programs_own_error_and_converts_ours() {
    #[derive(Debug, PartialEq)]
    enum Own {
        Diverged,
        Dist(ErrorKind),
    }

    impl From<Error> for Own {
        fn from(error: Error) -> Self {
            Self::Dist(error.kind())
        }
    }

    dist_test::ranks(2, |world| {
        let (rank, mut never) = (world.rank(), [0]);
        let group = world.subgroup("doomed", &[0, 1])?;
        world.barrier()?;
        let outcome = group.try_scope(|scope| {
            scope.start(Call::recv(&mut never, 1 - rank, 0))?;
            if rank == 0 { Err(Own::Diverged) } else { Ok(()) }
        });
        assert_eq!(
            outcome,
            Err(if rank == 0 { Own::Diverged } else { Own::Dist(ErrorKind::Aborted) })
        );
        Ok(())
    });
}
