//! Small programs that use `dist`; each is a file in `src/bin`.
