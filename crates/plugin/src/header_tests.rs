//! The header and the Rust side agree, as the C compiler sees it.

use std::process::Command;

use dist_core::{DType, OpKind, ReduceOp};

use crate::abi;
use crate::convert::KINDS;

/// `PeerLost` or `all_reduce` as the header spells it.
fn constant(name: &str) -> String {
    let words = name.char_indices().map(|(index, letter)| {
        let gap = if index > 0 && letter.is_uppercase() { "_" } else { "" };
        format!("{gap}{}", letter.to_ascii_uppercase())
    });
    format!("DIST_{}", words.collect::<String>())
}

#[test]
fn every_size_offset_and_constant_matches_the_header() {
    let mut facts = abi::layout();
    facts.extend(OpKind::ALL.iter().map(|&it| (constant(it.name()), it as usize)));
    facts.extend(DType::ALL.iter().map(|&it| (constant(it.name()), it as usize)));
    facts.extend(ReduceOp::ALL.iter().map(|&it| (constant(it.name()), it as usize)));
    facts.extend(KINDS.iter().enumerate().map(|(code, it)| (constant(&format!("{it:?}")), code)));
    macro_rules! constants {
        ($($name:ident),*) => {
            facts.extend([$((format!("DIST_{}", stringify!($name)), abi::$name as usize)),*])
        };
    }
    constants!(OK, FAILED, NONE, MEMORY_HOST, MEMORY_CUDA, SPLIT, SHRINK);
    constants!(HAS_PEER, HAS_SEQUENCE, HAS_VENDOR_CODE);

    let mut source = include_str!("../include/dist_plugin.h").to_owned();
    for (expression, value) in facts {
        source += &format!("_Static_assert({expression} == {value}, \"{expression}\");\n");
    }
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("facts.c");
    std::fs::write(&file, source).unwrap();
    let flags = ["-std=c11", "-Wall", "-Wpedantic", "-Werror", "-Wno-unused", "-fsyntax-only"];
    let Ok(output) = Command::new("cc").args(flags).arg(file).output() else {
        dist_test::skip!("needs a C compiler");
    };
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
