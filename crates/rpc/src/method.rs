//! Methods and their handlers.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use dist_core::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::limits::NAME_BYTES;
use crate::pages::CallersPages;
use crate::{Agent, Member, invalid};
use dist_core::codec::Payload;

/// Any error that a handler returns. The caller gets its text, and that of its sources.
pub type HandlerError = Box<dyn std::error::Error + Send + Sync>;

/// A handler's name, with its argument type `A` and result type `R`. Callers and callees share it.
pub struct Method<A, R> {
    pub(crate) name: Cow<'static, str>,
    types: PhantomData<fn(A) -> R>,
}

impl<A, R> Method<A, R> {
    /// A method with a fixed name, for a `const`.
    pub const fn new(name: &'static str) -> Self {
        Self { name: Cow::Borrowed(name), types: PhantomData }
    }

    /// A method whose name is known only at run time.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: Cow::Owned(name.into()), types: PhantomData }
    }

    /// The name by which it is called.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl<A, R> Clone for Method<A, R> {
    fn clone(&self) -> Self {
        Self { name: self.name.clone(), types: PhantomData }
    }
}

impl<A, R> fmt::Debug for Method<A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Method").field(&self.name).finish()
    }
}

/// What a handler knows about the call that it serves.
pub struct Context<'a> {
    pub(crate) agent: &'a Agent,
    pub(crate) caller: &'a Member,
    pub(crate) pages: &'a CallersPages<'a>,
}

impl fmt::Debug for Context<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({} calls {})", self.caller, self.agent.me())
    }
}

impl Context<'_> {
    /// This process's agent, for making calls in turn.
    pub fn agent(&self) -> &Agent {
        self.agent
    }

    /// Who called.
    pub fn caller(&self) -> &Member {
        self.caller
    }
}

pub(crate) type Handler = Arc<dyn Fn(&Context<'_>, Payload) -> Result<Payload> + Send + Sync>;

pub(crate) fn erase<A: DeserializeOwned, R: Serialize>(
    handler: impl Fn(&Context<'_>, A) -> Result<R, HandlerError> + Send + Sync + 'static,
) -> Handler {
    Arc::new(move |context, arguments| {
        let result = handler(context, arguments.decode(|| "the arguments".into())?);
        Payload::encode(&result.map_err(|error| {
            let chain =
                std::iter::successors(Some(&*error as &dyn std::error::Error), |e| e.source());
            let texts: Vec<_> = chain.map(ToString::to_string).collect();
            Error::new(ErrorKind::Remote, texts.join(": "))
        })?)
    })
}

pub(crate) fn check_name(of: &str, name: &str) -> Result<()> {
    match name.len() {
        1..=NAME_BYTES => Ok(()),
        bytes => Err(invalid(format!("a {of}'s name needs 1 to {NAME_BYTES} bytes, not {bytes}"))),
    }
}
