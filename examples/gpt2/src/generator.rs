//! The generation loop on rank 0, and the loop in which the other ranks follow it.

use std::collections::VecDeque;
use std::mem::take;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender};

use anyhow::{Context, Result, anyhow};
use dist_runtime::topology::Axis;
use dist_runtime::{Engine, StepLeader, StepWorker, Ticket};
use serde::{Deserialize, Serialize};

use crate::client::{Client, Order};
use crate::model::Piece;
use crate::sequence::Sequence;
use crate::{Stage, Updates, sampling};

#[derive(Serialize, Deserialize)]
enum Step {
    Pass(Pass),
    /// Switch to the checkpoint with this number.
    Update(u64),
}

/// One pass of a batch through the model.
#[derive(Clone, Serialize, Deserialize)]
struct Pass {
    pieces: Vec<Piece>,
    /// The temperature and the seed for each piece's next token.
    draws: Vec<(f32, u64)>,
    /// The sequences whose caches can go.
    ended: Vec<u64>,
}

impl Pass {
    /// This rank's share of it. One rank gets the next tokens.
    fn run(&self, stage: &mut Stage) -> Result<Option<Vec<u32>>> {
        stage.forget(&self.ended);
        let choose = |(logits, &(temperature, seed)): (&Vec<f32>, _)| {
            sampling::choose(logits, temperature, seed)
        };
        let logits = stage.forward(&self.pieces)?;
        Ok(logits.map(|logits| logits.iter().zip(&self.draws).map(choose).collect()))
    }
}

/// Runs rank 0's steps until it finishes. Every other rank calls this.
pub fn follow(engine: &Engine, mut stage: Stage, updates: &Updates) -> Result<()> {
    let mut steps = StepWorker::<Step, Vec<u32>>::new(engine.world())?;
    while let Some(step) = steps.recv()? {
        match step {
            Step::Pass(pass) => {
                pass.run(&mut stage)?.map_or(Ok(()), |tokens| steps.reply(&tokens))?
            }
            Step::Update(number) => _ = updates.apply(number, engine, &mut stage)?,
        }
    }
    Ok(())
}

/// A batch that has passed rank 0.
struct Batch {
    sequences: Vec<Sequence>,
    ticket: Ticket<Vec<u32>>,
    /// Its next tokens, if rank 0 chose them.
    chosen: Option<Vec<u32>>,
}

/// Rank 0: it forms batches, leads the steps, and computes its own shard too.
pub struct Generator<'a> {
    engine: &'a Engine,
    updates: Updates,
    /// No sequence begins while one waits, so that each has one set of weights.
    update: Option<(u64, Sender<bool>)>,
    stage: Stage,
    steps: StepLeader<Step, Vec<u32>>,
    /// The rank that chooses the tokens, unless this one does.
    chooser: Option<usize>,
    batch_size: usize,
    stages: usize,
    /// Not begun, between two steps, and in the pipeline. The oldest are first.
    waiting: VecDeque<Sequence>,
    ready: VecDeque<Sequence>,
    in_flight: VecDeque<Batch>,
    ended: Vec<u64>,
}

impl<'a> Generator<'a> {
    /// Opens the step queue, while the other ranks call [`follow`].
    pub fn new(
        engine: &'a Engine,
        stage: Stage,
        updates: Updates,
        batch_size: usize,
    ) -> Result<Self> {
        let pipeline = engine.place().group(Axis::Pp);
        let (stages, chooser) = (pipeline.len(), pipeline.last().copied().filter(|&rank| rank > 0));
        let (update, waiting, ready, in_flight, ended) = Default::default();
        let steps = StepLeader::new(engine.world())?;
        Ok(Self {
            engine,
            updates,
            update,
            stage,
            steps,
            chooser,
            batch_size,
            stages,
            waiting,
            ready,
            in_flight,
            ended,
        })
    }

    /// Generates for `client`, whose `orders` these are, until it stops this or a rank fails.
    pub fn run(mut self, client: &Client, orders: Receiver<Order>) -> Result<()> {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.serve(client, &orders)));
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("the generator panicked")));
        client.set_outcome(&outcome);
        outcome.inspect_err(|error| self.steps.abort(&error.to_string()))?;
        // It fails if a signal has ended the other ranks already.
        _ = self.steps.finish();
        Ok(())
    }

    fn serve(&mut self, client: &Client, orders: &Receiver<Order>) -> Result<()> {
        let reporter = client.clone();
        self.steps.on_failure(move |error| reporter.stop(Err(error.into())))?;
        loop {
            let is_idle = self.waiting.is_empty() && self.begun() == 0 && self.update.is_none();
            let first = is_idle.then(|| orders.recv()).transpose()?;
            for order in first.into_iter().chain(orders.try_iter()) {
                match order {
                    Order::Generate(sequences) => self.waiting.extend(sequences),
                    Order::Update(number, answer) => self.update = Some((number, answer)),
                    Order::Stop(outcome) => return outcome,
                }
            }
            let begun = self.begun();
            if let Some((number, answer)) = self.update.take_if(|_| begun == 0) {
                self.steps.send(&Step::Update(number))?;
                _ = answer.send(self.updates.apply(number, self.engine, &mut self.stage)?);
            }
            // One more batch than stages, so that rank 0 has the next at hand.
            let room =
                if self.update.is_some() { 0 } else { self.batch_size * (self.stages + 1) - begun };
            self.ready.extend(self.waiting.drain(..room.min(self.waiting.len())));
            let must_wait = self.ready.is_empty() || self.in_flight.len() > self.stages;
            match self.in_flight.front() {
                Some(oldest) if must_wait || oldest.ticket.is_done() => self.end_oldest(client)?,
                _ if must_wait => {}
                _ => self.begin_batch()?,
            }
        }
    }

    fn begun(&self) -> usize {
        self.ready.len() + self.in_flight.iter().map(|it| it.sequences.len()).sum::<usize>()
    }

    fn begin_batch(&mut self) -> Result<()> {
        // A few sequences are spread, so that each stage has a batch.
        let size = self.begun().div_ceil(self.stages).min(self.batch_size).min(self.ready.len());
        let mut sequences = Vec::from_iter(self.ready.drain(..size));
        let (pieces, draws) = sequences.iter_mut().map(Sequence::next_piece).unzip();
        let pass = Pass { pieces, draws, ended: take(&mut self.ended) };
        let ticket = self.steps.request_from(&Step::Pass(pass.clone()), self.chooser.as_slice())?;
        let chosen = pass.run(&mut self.stage)?;
        self.in_flight.push_back(Batch { sequences, ticket, chosen });
        Ok(())
    }

    fn end_oldest(&mut self, client: &Client) -> Result<()> {
        let Some(Batch { sequences, ticket, chosen }) = self.in_flight.pop_front() else {
            return Ok(());
        };
        let mut replies = ticket.wait()?;
        let tokens = chosen.or(replies.pop()).context("no rank chose the tokens")?;
        for (mut sequence, token) in sequences.into_iter().zip(tokens) {
            match sequence.add(token, self.stage.time_in_collectives(), client)? {
                ControlFlow::Continue(()) => self.ready.push_back(sequence),
                ControlFlow::Break(()) => self.ended.push(sequence.id),
            }
        }
        Ok(())
    }
}
