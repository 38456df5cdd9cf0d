//! Small programs that use `dist`; each is a file in `src/bin`.

/// The manual's Rust snippets, as doc tests. They are here since this crate is never packaged.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../../README.md")]
    struct Readme;
    #[doc = include_str!("../../../docs/collectives.md")]
    struct Collectives;
    #[doc = include_str!("../../../docs/elastic.md")]
    struct Elastic;
    #[doc = include_str!("../../../docs/guide.md")]
    struct Guide;
    #[doc = include_str!("../../../docs/launching.md")]
    struct Launching;
    #[doc = include_str!("../../../docs/steps.md")]
    struct Steps;
    #[doc = include_str!("../../../docs/testing.md")]
    struct Testing;
    #[doc = include_str!("../../../docs/topology.md")]
    struct Topology;
}
