//! How other threads give the [`Generator`](crate::Generator) prompts, and get their text.

use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use tokenizers::Tokenizer;

use crate::Config;
use crate::sequence::{Event, Options, Sequence};

/// What the generator is told.
pub enum Order {
    /// Continue these.
    Generate(Vec<Sequence>),
    /// Switch to the checkpoint with this number, and say whether that worked.
    Update(u64, Sender<bool>),
    /// Return this.
    Stop(Result<()>),
}

/// The tokenizer, and a line to the generator.
#[derive(Clone)]
pub struct Client {
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) config: Config,
    orders: Sender<Order>,
    /// Why the generator has stopped.
    outcome: Arc<OnceLock<String>>,
}

impl Client {
    /// A client for the model in `folder`, and the orders for its generator.
    pub fn new(folder: &Path) -> Result<(Self, Receiver<Order>)> {
        let path = folder.join("tokenizer.json");
        let tokenizer = Tokenizer::from_file(&path).map_err(Error::from_boxed);
        let tokenizer = tokenizer.with_context(|| format!("cannot use {}", path.display()))?.into();
        let (config, (orders, inbox)) = (Config::read(folder)?, mpsc::channel());
        Ok((Self { tokenizer, config, orders, outcome: Arc::default() }, inbox))
    }

    /// The tokens of `text`.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode(text, false).map_err(Error::from_boxed)?.get_ids().to_vec())
    }

    /// Refuses what the model cannot do, before any rank has begun.
    fn check(&self, prompt: &[u32], options: Options) -> Result<()> {
        let (words, positions) = (self.config.vocab_size, self.config.n_positions);
        let Options { max_tokens, temperature, .. } = options;
        ensure!(!prompt.is_empty(), "the prompt is empty");
        ensure!((0.0..=100.0).contains(&temperature), "the temperature must be 0 to 100");
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= words) {
            bail!("there is no token {token}; the model's are 0 to {}", words - 1);
        }
        ensure!(
            prompt.len().saturating_add(max_tokens) <= positions,
            "a prompt of {} tokens and {max_tokens} more pass the model's {positions} positions",
            prompt.len()
        );
        Ok(())
    }

    /// Continues all `prompts` at once, or refuses them all. Gives the events of each in turn, with
    /// its index. Dropping the result ends them.
    pub fn generate(
        &self,
        prompts: &[Vec<u32>],
        options: Options,
    ) -> Result<impl Iterator<Item = Result<(usize, Event)>>> {
        prompts.iter().try_for_each(|prompt| self.check(prompt, options))?;
        let (sequences, events): (Vec<_>, Vec<_>) =
            prompts.iter().map(|prompt| Sequence::new(prompt, options)).unzip();
        // If the generator has stopped, the events say why.
        _ = self.orders.send(Order::Generate(sequences.into_iter().flatten().collect()));
        Ok(events.into_iter().enumerate().flat_map(move |(index, events)| {
            let next = move || {
                let event = events.recv().map_err(|_| anyhow!("{}", self.outcome.wait()))?;
                Ok((index, event))
            };
            let goes_on = |it: &Result<_>| matches!(it, Ok((_, Event::Text(_))));
            let mut is_open = true;
            std::iter::from_fn(move || is_open.then(&next).inspect(|it| is_open = goes_on(it)))
        }))
    }

    /// Waits until the sequences that have begun are done, and all ranks have switched or refused.
    pub(crate) fn update(&self, number: u64) -> bool {
        let (answer, answered) = mpsc::channel();
        _ = self.orders.send(Order::Update(number, answer));
        answered.recv().unwrap_or(false)
    }

    /// Has the generator return `outcome`.
    pub fn stop(&self, outcome: Result<()>) {
        _ = self.orders.send(Order::Stop(outcome));
    }

    pub(crate) fn set_outcome(&self, outcome: &Result<()>) {
        let stopped = || "the server is stopping".to_owned();
        _ = self.outcome.set(outcome.as_ref().map_or_else(|it| format!("{it:#}"), |()| stopped()));
    }
}
