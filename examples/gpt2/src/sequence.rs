//! One prompt, and what has been generated for it so far.

use std::mem::take;
use std::ops::ControlFlow;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::Client;
use crate::model::Piece;

/// How to continue a prompt.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The most tokens to generate.
    pub max_tokens: usize,
    /// 0 is greedy.
    pub temperature: f32,
    /// Makes sampling repeatable.
    pub seed: Option<u64>,
}

/// What was generated for one prompt.
#[derive(Debug, Default)]
pub struct Completion {
    /// The new tokens, with the end-of-text token if there was one.
    pub tokens: Vec<u32>,
    /// Their text.
    pub text: String,
    /// Whether the model ended the text itself.
    pub stopped: bool,
    /// The time from the first token to the last.
    pub decoding: Duration,
    /// Rank 0's part of that time in tensor-parallel collectives.
    pub in_collectives: Duration,
}

/// News of one prompt.
pub enum Event {
    /// The next piece of its text.
    Text(String),
    /// Its last event.
    End(Completion),
}

/// A prompt in the generator's hands.
pub struct Sequence {
    pub(crate) id: u64,
    options: Options,
    seeds: SmallRng,
    /// What the model has not seen yet, and how much it has.
    unseen: Vec<u32>,
    seen: usize,
    completion: Completion,
    /// Tokens are bytes, so one may end in the middle of a character.
    unsaid: Vec<u32>,
    /// When the first token came, and the time in collectives until then.
    began: Option<(Instant, Duration)>,
    events: Sender<Event>,
}

impl Sequence {
    /// `None` if there is nothing to generate.
    pub(crate) fn new(prompt: &[u32], options: Options) -> (Option<Self>, Receiver<Event>) {
        let (events, receiver) = mpsc::channel();
        if options.max_tokens == 0 {
            _ = events.send(Event::End(Completion::default()));
            return (None, receiver);
        }
        let seeds = SmallRng::seed_from_u64(options.seed.unwrap_or_else(rand::random));
        let (id, unseen, (seen, completion, unsaid, began)) =
            (rand::random(), prompt.to_vec(), Default::default());
        (
            Some(Self { id, options, seeds, unseen, seen, completion, unsaid, began, events }),
            receiver,
        )
    }

    /// Its part of the next step, and the temperature and seed for its next token.
    pub(crate) fn next_piece(&mut self) -> (Piece, (f32, u64)) {
        let piece =
            Piece { sequence: self.id, tokens: take(&mut self.unseen), position: self.seen };
        self.seen += piece.tokens.len();
        (piece, (self.options.temperature, self.seeds.random()))
    }

    /// Takes its next token. It ends too if nobody listens any more.
    pub(crate) fn add(
        &mut self,
        token: u32,
        in_collectives: Duration,
        client: &Client,
    ) -> Result<ControlFlow<()>> {
        let (began, spent) = *self.began.get_or_insert((Instant::now(), in_collectives));
        let completion = &mut self.completion;
        if !completion.tokens.is_empty() {
            (completion.decoding, completion.in_collectives) =
                (began.elapsed(), in_collectives - spent);
        }
        for tokens in [&mut completion.tokens, &mut self.unseen, &mut self.unsaid] {
            tokens.push(token);
        }
        completion.stopped = Some(token) == client.config.eos_token_id;
        let mut is_last = completion.stopped || completion.tokens.len() == self.options.max_tokens;

        let text = client.tokenizer.decode(&self.unsaid, true).map_err(Error::from_boxed)?;
        if is_last || !text.ends_with(char::REPLACEMENT_CHARACTER) {
            self.unsaid.clear();
            completion.text += &text;
            is_last |= self.events.send(Event::Text(text)).is_err();
        }
        if !is_last {
            return Ok(ControlFlow::Continue(()));
        }
        _ = self.events.send(Event::End(take(completion)));
        Ok(ControlFlow::Break(()))
    }
}
