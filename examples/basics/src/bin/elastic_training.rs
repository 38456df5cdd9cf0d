//! Data-parallel training that outlives lost ranks and hosts, and takes new ones in.
//!
//! `elastic_training STEPS MILLISECONDS [exit]` sleeps that long in each step, in place of a large
//! model. With `exit` it leaves failures to a launcher that restarts it.

use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use dist_runtime::ErrorKind::{Aborted, PeerLost, Timeout};
use dist_runtime::{Group, ReduceOp, Result};

const WEIGHTS: usize = 64;
const BATCH: usize = 48;
/// Gradients are added as whole multiples of this, so that their sum is the same on any ranks.
const UNIT: f64 = 1e-12;
const WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
struct State {
    step: u64,
    /// How many groups have trained.
    generation: u64,
    weights: Vec<f64>,
}

/// Fits a line to samples that are new in each step.
fn train(group: &Group, state: &mut State) -> Result<()> {
    let mut gradient = [0_i64; WEIGHTS];
    for sample in (0..BATCH).skip(group.rank()).step_by(group.size()) {
        let seed = (state.step as usize * BATCH + sample) * WEIGHTS;
        let input: [f64; WEIGHTS] = std::array::from_fn(|at| ((seed + at) as f64).powi(2).sin());
        let gaps = state.weights.iter().enumerate().map(|(at, weight)| weight - at as f64);
        let error: f64 = gaps.zip(input).map(|(gap, x)| gap * x).sum();
        gradient.iter_mut().zip(input).for_each(|(sum, x)| *sum += (error * x / UNIT) as i64);
    }
    group.all_reduce(&mut gradient, ReduceOp::Sum)?;
    for (weight, sum) in state.weights.iter_mut().zip(gradient) {
        *weight -= 0.002 * sum as f64 * UNIT / BATCH as f64;
    }
    state.step += 1;
    Ok(())
}

/// The state of the rank that is furthest. Some may have finished the step that failed on others,
/// and a newcomer has none.
fn agree(group: &Group, own: Option<&State>) -> Result<Option<State>> {
    let progress = group.all_gather_value(&own.map(|it| (it.generation, it.step)))?;
    let root = (0..group.size()).max_by_key(|&rank| progress[rank]).unwrap_or(0);
    let Some((generation, step)) = progress[root] else { return Ok(None) };
    let weights = group.broadcast_value(own.map(|it| &it.weights), root)?;
    Ok(Some(State { step, generation: generation + 1, weights }))
}

/// Trains until there are `steps`, or until the group has grown.
fn run(
    group: &Group,
    own: &mut Option<State>,
    steps: u64,
    pace: Duration,
) -> Result<Option<Group>> {
    *own = agree(group, own.as_ref())?;
    let Some(state) = own else { return Ok(None) };
    let first = state.step;
    while state.step < steps {
        train(group, state)?;
        if group.rank() == 0 && state.step == first + 1 {
            println!("generation {}: ranks {:?}, step {first}", state.generation, group.members());
        }
        std::thread::sleep(pace);
        if state.step < steps && group.has_newcomers()? {
            return group.grow(WAIT).map(Some);
        }
    }
    Ok(None)
}

fn main() -> Result<(), Box<dyn Error>> {
    let argument = |index| std::env::args().nth(index).unwrap_or_default();
    let usage = |_| "usage: elastic_training STEPS MILLISECONDS [exit]";
    let (steps, pace) = (argument(1).parse().map_err(usage)?, argument(2).parse().map_err(usage)?);
    let world = dist_runtime::init()?;
    let fresh = State { weights: vec![0.0; WEIGHTS], ..State::default() };
    let mut state = Some(fresh).filter(|_| !world.job().is_newcomer());
    let mut group = world.group().clone();
    drop(world);
    loop {
        group = match run(&group, &mut state, steps, Duration::from_millis(pace)) {
            Ok(Some(grown)) => grown,
            Ok(None) => break,
            Err(error)
                if matches!(error.kind(), PeerLost | Timeout | Aborted)
                    && argument(3) != "exit" =>
            {
                // One write, so that the ranks do not tear each other's lines.
                let line = format!("{error}\n");
                eprint!("{line}");
                group.shrink(WAIT)?
            }
            Err(error) => return Err(error.into()),
        };
    }
    let State { weights, .. } = state.ok_or("every rank that had the weights is lost")?;
    let mut checksum = DefaultHasher::new();
    weights.iter().for_each(|weight| weight.to_bits().hash(&mut checksum));
    println!(
        "finished: the last weight is {:.3}, checksum {:x}",
        weights[WEIGHTS - 1],
        checksum.finish()
    );
    Ok(())
}
