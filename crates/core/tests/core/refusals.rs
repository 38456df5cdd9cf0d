use dist_core::backend::{disagreement, name_ranks};
use dist_core::{Buf, BufMut, Call, DType, ErrorKind, Group, ReduceOp};

#[test]
fn a_refusal_names_the_cause_and_leaves_the_group_usable() {
    let group = Group::solo().unwrap();
    let (three, mut two, mut floats) = ([1_i32; 3], [0_i32; 2], [0.0_f32; 3]);
    let mut bytes = [0; 3];
    let raw = BufMut::from_bytes(&mut bytes, DType::Bytes).unwrap();
    for (outcome, cause) in [
        (
            group.all_reduce_into(&three, &mut two, ReduceOp::Sum),
            "has 3 elements but the output has 2",
        ),
        (
            group.all_gather(Buf::from(&three).untyped(), BufMut::from(&mut floats).untyped()),
            "the input is i32 but the output is f32",
        ),
        (group.all_reduce(&mut floats, ReduceOp::Xor), "f32 cannot be reduced by xor"),
        (group.all_reduce(raw, ReduceOp::Sum), "bytes cannot be reduced"),
        (group.broadcast(&mut two, 1), "root 1 is not a rank of this group"),
        (group.send(&three, 0, 0), "cannot send to or receive from itself"),
        (group.all_gather_uneven(&three, &mut two, &[3, 0]), "2 counts for 1 ranks"),
        (group.all_gather_uneven(&three, &mut two, &[usize::MAX]), "its counts add to"),
        (group.all_gather_inner(&three, &mut [0_i32; 3], 0), "does not have 0 rows"),
        (group.batch(&mut [Call::barrier(), Call::send(&three, 0, 0)]), "but not both"),
        (group.subgroup("pair", &[0, 0]).map(drop), "listed twice"),
        (group.subgroup("none", &[]).map(drop), "only members make this call"),
        (group.broadcast_value::<u8>(None, 0).map(drop), "the root must give a value"),
    ] {
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.to_string().contains(cause), "{error}");
    }
    group.barrier().unwrap();
}

#[test]
fn bytes_must_fit_their_dtype() {
    let words = [0_u64; 2];
    let bytes: &[u8] = bytemuck::cast_slice(&words);
    let problem = |range: std::ops::Range<usize>| Buf::from_bytes(&bytes[range], DType::F32).err();
    assert!(problem(0..6).unwrap().message().contains("not a whole number of f32"));
    assert!(problem(1..5).unwrap().message().contains("multiple of 4 bytes"));
    assert_eq!((problem(4..12), problem(1..1)), (None, None));
}

#[test]
fn a_disagreement_blames_only_a_minority() {
    assert_eq!(disagreement("count", [(0, 4), (1, 4)]), None);
    assert_eq!(disagreement("count", [(0, 4), (1, 5)]).unwrap().peer(), None);
    let error = disagreement("count", [(0, 4), (1, 4), (2, 5), (7, 4)]).unwrap();
    assert_eq!(error.peer(), Some(2));
    assert_eq!(
        error.with_call("all_reduce", Some(41)).with_group("attn.tp").to_string(),
        "mismatch: the count differs on rank 2 during all_reduce #41 on group attn.tp\n  \
         rank 2: 5\n  ranks 0-1, 7: 4"
    );
    assert!(name_ranks((0..1000).step_by(2)).ends_with("62, ... (500 in all)"));
}
