//! A trainer updates the weights of a running server. Each is a job under its own launcher.
//!
//! ```sh
//! export WEIGHTS_SECRET=$(openssl rand -hex 16)
//! distctl run -n 2 update_weights serve 127.0.0.1:29600      # answers each number typed
//! distctl run -n 3 update_weights train 127.0.0.1:29600 2 7  # sends 2 server ranks version 7
//! ```
//!
//! A further argument makes the trainer pause halfway for that many seconds. Kill it then: the
//! server goes on with its old weights, and takes the next trainer's.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dist_runtime::{Init, ReduceOp, Result, World};

const LAYERS: usize = 8;
const WIDTH: usize = 1 << 14;
const USAGE: &str = "set WEIGHTS_SECRET, and run `update_weights serve ADDRESS` or \
                     `update_weights train ADDRESS SERVER_RANKS VERSION [PAUSE]`";

struct Weights {
    /// Random, since a trainer that restarts may send other weights under the same version.
    id: u64,
    version: u64,
    layers: Vec<Vec<u64>>,
}

/// The trainer's rank 0 is rank 0 of the joint world, and the server's ranks follow it.
struct Meeting {
    address: String,
    secret: String,
}

impl Meeting {
    fn join(&self, own: &World, rank: usize, servers: usize) -> Result<World> {
        Init::new().rank(rank).world_size(1 + servers).connect_jobs(
            own,
            &self.address,
            &self.secret,
        )
    }
}

fn train(own: &World, meeting: &Meeting, servers: usize, version: u64, pause: u64) -> Result<()> {
    // Each rank works out some of the layers.
    let mut weights = vec![0; LAYERS * WIDTH];
    for layer in (own.rank()..LAYERS).step_by(own.size()) {
        (layer * WIDTH..(layer + 1) * WIDTH).for_each(|at| weights[at] = version + at as u64);
    }
    own.all_reduce(&mut weights, ReduceOp::Sum)?;
    if own.rank() == 0 {
        let joint = meeting.join(own, 0, servers)?;
        joint.broadcast(&mut [RandomState::new().hash_one(version), version], 0)?;
        for (index, layer) in weights.chunks_mut(WIDTH).enumerate() {
            if index == LAYERS / 2 {
                println!("halfway, pid {}", std::process::id());
                std::thread::sleep(Duration::from_secs(pause));
            }
            joint.broadcast(layer, 0)?;
        }
        joint.barrier()?;
    }
    own.barrier()
}

/// Fills a second copy, which is added to `whole` once it is.
fn receive(own: &World, meeting: &Meeting, whole: &Mutex<Vec<Arc<Weights>>>) -> Result<()> {
    let joint = meeting.join(own, 1 + own.rank(), own.size())?;
    let (mut header, mut layers) = ([0; 2], vec![vec![0; WIDTH]; LAYERS]);
    joint.broadcast(&mut header, 0)?;
    layers.iter_mut().try_for_each(|layer| joint.broadcast(layer, 0))?;
    let [id, version] = header;
    whole.lock().unwrap().push(Arc::new(Weights { id, version, layers }));
    // Earlier copies are kept until every rank is known to have this one.
    joint.barrier()?;
    whole.lock().unwrap().retain(|weights| weights.id == id);
    Ok(())
}

fn serve(own: &World, meeting: Meeting) -> Result<()> {
    let mut weights = Arc::new(Weights { id: 0, version: 0, layers: vec![vec![1; WIDTH]; LAYERS] });
    let whole = Arc::new(Mutex::new(Vec::new()));
    let updater = (own.clone(), whole.clone());
    std::thread::spawn(move || {
        loop {
            if let Err(error) = receive(&updater.0, &meeting, &updater.1) {
                // One write, so that the ranks do not tear each other's lines.
                let line = format!("no update: {error}\n");
                eprint!("{line}");
                std::thread::sleep(Duration::from_millis(200));
            }
        }
    });

    let mut typed = std::io::stdin().lines().map_while(Result::ok).flat_map(|it| it.trim().parse());
    let patient = own.with_timeout(Duration::MAX);
    loop {
        let request: Option<Option<u64>> = (own.rank() == 0).then(|| typed.next());
        let Some(input) = patient.broadcast_value(request.as_ref(), 0)? else { return Ok(()) };
        // A trainer can die with only some ranks done, so they take the newest that all have.
        let mine = whole.lock().unwrap().clone();
        let ids = own.all_gather_value(&Vec::from_iter(mine.iter().map(|it| it.id)))?;
        let common = mine.into_iter().rfind(|it| ids.iter().all(|ids| ids.contains(&it.id)));
        weights = common.unwrap_or(weights);
        let share = weights.layers.iter().flatten().skip(own.rank()).step_by(own.size());
        let output = share.fold(0, |sum: u64, weight| sum.wrapping_add(weight.wrapping_mul(input)));
        if let Some(outputs) = own.gather_value(&output, 0)? {
            println!("{input}: {outputs:?} by version {}", weights.version);
        }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args = Vec::from_iter(std::env::args().skip(1));
    let [role, address, numbers @ ..] = &args[..] else { return Err(USAGE.into()) };
    let secret = std::env::var("WEIGHTS_SECRET").map_err(|_| USAGE)?;
    let meeting = Meeting { address: address.clone(), secret };
    let own = dist_runtime::init()?;
    match (role.as_str(), numbers) {
        ("serve", []) => Ok(serve(&own, meeting)?),
        ("train", [servers, version, pause @ ..]) => {
            let pause = pause.first().map_or(Ok(0), |pause| pause.parse())?;
            Ok(train(&own, &meeting, servers.parse()?, version.parse()?, pause)?)
        }
        _ => Err(USAGE.into()),
    }
}
