//! Trains a small network on 3 ranks, and checks the weights against those of one process.
//!
//! Each layer's gradients are averaged while the layers before it are still in the backward pass.
//! As in ZeRO, a rank updates only its own part of each layer. The layers have one size, so only
//! their labels tell their calls apart.

use std::error::Error;

use dist_runtime::{Call, Group, ReduceOp, Spawn, World};

const RANKS: usize = 3;
const LAYERS: usize = 4;
const WIDTH: usize = 24;
const BATCH: usize = 12;
const STEPS: usize = 40;
const RATE: f64 = 0.05;

/// For each layer, a square matrix.
type Layers = Vec<Vec<f64>>;

fn noise(seed: usize) -> f64 {
    (seed as f64 * 12.9898).sin()
}

/// The input of each layer, and then the output.
fn forward(weights: &Layers, sample: usize) -> Vec<Vec<f64>> {
    let mut all = vec![Vec::from_iter((0..WIDTH).map(|at| noise(sample * sample + at * 7)))];
    for layer in weights {
        let input = &all[all.len() - 1];
        let dot = |row: &[f64]| row.iter().zip(input).map(|(w, x)| w * x).sum::<f64>().tanh();
        all.push(layer.chunks(WIDTH).map(dot).collect());
    }
    all
}

/// Adds one sample's share to a layer's `gradient`, and returns the error at its input.
fn backward(layer: &[f64], values: &[Vec<f64>], error: &[f64], gradient: &mut [f64]) -> Vec<f64> {
    let mut earlier = vec![0.0; WIDTH];
    for (at, (weight, gradient)) in layer.iter().zip(gradient).enumerate() {
        let (row, column) = (at / WIDTH, at % WIDTH);
        let slope = error[row] * (1.0 - values[1][row].powi(2));
        *gradient += slope * values[0][column];
        earlier[column] += slope * weight;
    }
    earlier
}

/// Returns the loss of this rank's samples.
fn step(group: &Group, weights: &mut Layers) -> Result<f64, Box<dyn Error>> {
    let samples = (0..BATCH).skip(group.rank()).step_by(group.size());
    let values = Vec::from_iter(samples.map(|sample| forward(weights, sample)));
    // The network learns to halve its input.
    let miss = |it: &Layers| Vec::from_iter((0..WIDTH).map(|at| it[LAYERS][at] - it[0][at] / 2.0));
    let mut errors = Vec::from_iter(values.iter().map(miss));
    let loss = errors.iter().flatten().map(|error| error * error).sum();
    let mut gradients = vec![vec![0.0; WIDTH * WIDTH]; LAYERS];
    let share = WIDTH * WIDTH / group.size();
    group.try_scope(|scope| {
        let mut loans = Vec::new();
        for (index, (layer, gradient)) in weights.iter_mut().zip(&mut gradients).enumerate().rev() {
            for (values, error) in values.iter().zip(&mut errors) {
                *error = backward(layer, &values[index..], error, gradient);
            }
            let loan = scope.lend(gradient, |gradient| {
                Call::reduce_scatter_in_place(gradient, ReduceOp::Sum).label(index)
            })?;
            loans.push((index, layer, loan));
        }
        for (index, layer, loan) in loans {
            let own = layer.iter_mut().zip(loan.wait()?).skip(group.rank() * share).take(share);
            own.for_each(|(weight, gradient)| *weight -= RATE * *gradient / BATCH as f64);
            if layer.iter().any(|weight| !weight.is_finite()) {
                return Err(format!("layer {index} has diverged").into());
            }
            scope.start(Call::all_gather_in_place(layer).label(index))?;
        }
        Ok(loss)
    })
}

/// The weights, and each step's loss.
fn train(group: &Group) -> Result<(Layers, Vec<f64>), Box<dyn Error>> {
    let layer = |index| (0..WIDTH * WIDTH).map(|at| noise(at * at + index) / 4.0).collect();
    let mut weights: Layers = (0..LAYERS).map(layer).collect();
    let mut losses =
        (0..STEPS).map(|_| step(group, &mut weights)).collect::<Result<Vec<_>, _>>()?;
    group.all_reduce(&mut losses, ReduceOp::Sum)?;
    Ok((weights, losses))
}

fn main() -> Result<(), Box<dyn Error>> {
    let follow = |world: &World, ()| train(world).map(drop);
    dist_runtime::serve_spawned(follow);
    let (weights, losses) = Spawn::new(RANKS).lead(&(), follow, |world: &World| train(world))?;
    let (alone, _) = train(&Group::solo()?)?;
    let gaps = weights.iter().flatten().zip(alone.iter().flatten()).map(|(a, b)| (a - b).abs());
    if let Some(gap) = gaps.max_by(f64::total_cmp).filter(|&gap| gap > 1e-12) {
        return Err(format!("a weight is {gap:e} from that of one process").into());
    }
    println!(
        "the loss fell from {:.1} to {:.1}, and the weights are those of one process",
        losses[0],
        losses[STEPS - 1]
    );
    Ok(())
}
