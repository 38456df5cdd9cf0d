//! Taking new weights from a trainer, which is another job.
//!
//! The server's ranks come first in the joint world, and the trainer's one rank last. It broadcasts
//! a length and then a checkpoint in the safetensors format. Rank 0 answers whether it is served.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dist_runtime::{Engine, ErrorKind, Init, ReduceOp, World};

use crate::{Client, Stage, log};

const RETRY_AFTER: Duration = Duration::from_secs(1);

/// The checkpoints that this rank has received, each with the number that rank 0 gave it.
pub struct Updates(Receiver<(u64, Vec<u8>)>);

impl Updates {
    /// Waits for one trainer after another at `address`, if there is one. Rank 0 has the `client`.
    pub fn start(engine: &Engine, address: Option<String>, client: Option<Client>) -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let Some(address) = address else { return Ok(Self(receiver)) };
        let secret = std::env::var("WEIGHTS_SECRET").ok().filter(|it| !it.trim().is_empty());
        let secret =
            secret.context("--weights-at needs WEIGHTS_SECRET, the same as the trainer's")?;
        let (own, mut number) = (engine.world().clone(), 0);
        thread::spawn(move || {
            loop {
                let init = Init::new().backend("cpu").set("warn_after", "3650d");
                let init = init.rank(own.rank()).world_size(own.size() + 1);
                let outcome = match init.connect_jobs(&own, &address, &secret) {
                    Err(error) if error.kind() == ErrorKind::Timeout => continue,
                    Err(error) => Err(error.into()),
                    Ok(joint) => receive(&joint, &mut number, &sender, client.as_ref()),
                };
                if let Err(error) = outcome {
                    log(format_args!("rank {} keeps its weights: {error:#}", own.rank()));
                    thread::sleep(RETRY_AFTER);
                }
            }
        });
        Ok(Self(receiver))
    }

    /// All ranks call this in one step. They switch only if all can use the checkpoint.
    pub(crate) fn apply(&self, number: u64, engine: &Engine, stage: &mut Stage) -> Result<bool> {
        let received = self.0.try_iter().find(|it| it.0 == number).context("it has not come");
        let new = received.and_then(|(_, checkpoint)| stage.with_weights(&checkpoint, engine));
        let mut all_can = [new.is_ok()];
        engine.world().all_reduce(&mut all_can, ReduceOp::And)?;
        match new {
            Ok(new) if all_can[0] => *stage = new,
            Ok(_) => {}
            Err(error) => log(format_args!("cannot use the trainer's checkpoint: {error:#}")),
        }
        Ok(all_can[0])
    }
}

fn receive(
    joint: &World,
    number: &mut u64,
    received: &Sender<(u64, Vec<u8>)>,
    client: Option<&Client>,
) -> Result<()> {
    let (trainer, mut length, mut checkpoint) = (joint.size() - 1, [0_usize], Vec::new());
    joint.broadcast(&mut length, trainer)?;
    checkpoint.try_reserve_exact(length[0])?;
    checkpoint.resize(length[0], 0_u8);
    joint.broadcast(&mut checkpoint, trainer)?;
    *number += 1;
    let mut agreed = [*number];
    joint.broadcast(&mut agreed, 0)?;
    received.send((agreed[0], checkpoint))?;
    // From here on every rank has it.
    joint.barrier()?;
    let mut is_served = [client.is_some_and(|client| client.update(agreed[0]))];
    joint.broadcast(&mut is_served, 0)?;
    ensure!(is_served[0], "the checkpoint does not fit the model");
    Ok(())
}
