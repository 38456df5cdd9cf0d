//! The header and the Rust side agree, as the C compiler sees it, and version 1 stays as it is.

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

/// C expressions, and the value that each has on the Rust side.
fn facts() -> Vec<(String, usize)> {
    let mut facts = abi::layout();
    facts.extend(OpKind::ALL.iter().map(|&it| (constant(it.name()), it as usize)));
    facts.extend(DType::ALL.iter().map(|&it| (constant(it.name()), it as usize)));
    facts.extend(ReduceOp::ALL.iter().map(|&it| (constant(it.name()), it as usize)));
    let kinds = KINDS.iter().map(|kind| constant(&format!("Error{kind:?}")));
    facts.extend(kinds.zip(0..));
    macro_rules! constants {
        ($($name:ident),*) => {
            facts.extend([$((format!("DIST_{}", stringify!($name)), abi::$name as usize)),*])
        };
    }
    constants!(OK, FAILED, NONE, MEMORY_HOST, MEMORY_CUDA, SPLIT, SHRINK);
    constants!(HAS_PEER, HAS_SEQUENCE, HAS_VENDOR_CODE, HAS_REPORTER, EXACT_INTEGER_AVG);
    constants!(COMPARES_LABELS, WORKS_IN_PLACE);
    facts
}

/// Built plugins rely on these, so lines may be added to the file but never changed.
#[test]
#[cfg(target_pointer_width = "64")]
fn nothing_of_version_1_has_moved() {
    let facts = std::collections::HashMap::<_, _>::from_iter(facts());
    for line in include_str!("../tests/fixtures/abi-v1.txt").lines() {
        let pinned = match line.split(' ').collect::<Vec<_>>()[..] {
            [expression, value] => vec![(expression.to_owned(), value)],
            [name, field, offset, size] => vec![
                (format!("offsetof({name}, {field})"), offset),
                (format!("sizeof((({name} *)0)->{field})"), size),
            ],
            _ => panic!("{line:?} is neither `EXPRESSION VALUE` nor `STRUCT FIELD OFFSET SIZE`"),
        };
        for (expression, value) in pinned {
            assert_eq!(facts.get(&expression), Some(&value.parse().unwrap()), "{expression}");
        }
    }
}

#[test]
fn every_size_offset_and_constant_matches_the_header() {
    let mut source = include_str!("../include/dist_plugin.h").to_owned();
    for (expression, value) in facts() {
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
