//! Each way for a file to be no usable plugin is an error that names the file and the cause.

use std::path::Path;

use dist_core::{Backend, ErrorKind, GroupOptions};

use crate::{assert_says, compile, load, unruly_file};

#[track_caller]
fn assert_refused(path: &Path, phrases: &[&str]) {
    let error = load(path).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert_says(&error, &[path.to_str().unwrap()]);
    assert_says(&error, phrases);
}

/// A plugin with this table, whose functions all fail with status 7 and no error.
fn with_table(fields: &str) -> String {
    format!(
        r#"#include "dist_plugin.h"
        static int seven(void) {{ return 7; }}
        #define ALL .name = {{"x", 1}}, .probe = (void *)seven, .connect = (void *)seven, \
            .run = (void *)seven, .abort = (void *)seven, .destroy = (void *)seven
        static const struct {{ dist_plugin table; char more[64]; }} it = {{{{ {fields} }}, "new"}};
        const dist_plugin *dist_plugin_v1(const dist_host *host, const dist_reply *reply) {{
            return &it.table;
        }}"#
    )
}

#[test]
fn files_that_are_no_libraries() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("libdist_x_plugin.so");
    assert_refused(&file, &["No such file"]);
    assert_refused(directory.path(), &["not a regular file"]);
    assert_refused(Path::new("libc.so.6"), &["give its directory"]);
    for text in [String::new(), "version https://git-lfs\n".repeat(50)] {
        std::fs::write(&file, text).unwrap();
        assert_refused(&file, &["no shared library"]);
    }
}

#[test]
#[cfg(all(target_os = "linux", target_pointer_width = "64", target_endian = "little"))]
fn a_half_copied_plugin() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("half.so");
    std::fs::write(&file, &std::fs::read(unruly_file()).unwrap()[..100_000]).unwrap();
    assert_refused(&file, &["cut short, at 100000"]);
}

#[test]
fn libraries_that_are_no_plugins_of_this_version() {
    let directory = tempfile::tempdir().unwrap();
    let refusing = r#"#include "dist_plugin.h"
        const dist_plugin *dist_plugin_v1(const dist_host *host, const dist_reply *reply) {
            reply->error(reply->self, &(dist_error){sizeof(dist_error), .message = {"no fabric", 9}});
            return 0;
        }"#;
    let cases = [
        ("int other;".to_owned(), "no dist plugin: it does not export dist_plugin_v1"),
        ("void dist_plugin_v2(void) {}".into(), "ABI version 2, and this program has version 1"),
        ("void *dist_plugin_v1(void) { return 0; }".into(), "gave no reason"),
        (refusing.into(), "no fabric"),
        (with_table("ALL"), "is the table's `size` set?"),
        (with_table(".size = offsetof(dist_plugin, run), ALL"), "has no `run`"),
        (with_table(".size = sizeof(dist_plugin), ALL, .memory = 9"), "memory of kind 9"),
    ];
    for (index, (source, phrase)) in cases.iter().enumerate() {
        let Some(file) = compile(directory.path(), &format!("{index}.so"), source, &[]) else {
            dist_test::skip!("needs a C compiler");
        };
        assert_refused(&file, &[phrase]);
    }
}

#[test]
fn tables_from_older_and_newer_headers_load() {
    let directory = tempfile::tempdir().unwrap();
    for (name, size) in [("old.so", "offsetof(dist_plugin, failure)"), ("new.so", "sizeof it")] {
        let source = with_table(&format!(".size = {size}, ALL"));
        let Some(file) = compile(directory.path(), name, &source, &[]) else {
            dist_test::skip!("needs a C compiler");
        };
        let error = load(&file).unwrap().probe(&GroupOptions::default()).unwrap_err();
        assert_eq!((error.kind(), error.vendor_code()), (ErrorKind::Backend, Some(7)));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_missing_dependency_or_symbol_is_named() {
    let directory = tempfile::tempdir().unwrap();
    let here = directory.path();
    if compile(here, "libfabrik.so", "void fabrik(void) {}", &[]).is_none() {
        dist_test::skip!("needs a C compiler");
    }
    let source = "void fabrik(void); void dist_plugin_v1(void) { fabrik(); }";
    let linked = compile(here, "a.so", source, &["-L", here.to_str().unwrap(), "-lfabrik"]);
    assert_refused(&linked.unwrap(), &["libfabrik.so", "LD_LIBRARY_PATH"]);
    assert_refused(&compile(here, "b.so", source, &[]).unwrap(), &["undefined symbol: fabrik"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_panic_while_starting() {
    // A copy, since the original may have started already.
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("copy.so");
    std::fs::copy(unruly_file(), &file).unwrap();
    let thread = std::thread::Builder::new().name("panic-at-start".into());
    let load = move || assert_refused(&file, &["it panicked: asked to at start"]);
    thread.spawn(load).unwrap().join().unwrap();
}
