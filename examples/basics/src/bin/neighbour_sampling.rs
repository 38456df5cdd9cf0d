//! Samples neighbourhoods of a graph that is split over two servers, for clients that join late,
//! and checks the result against the same sampling in one process.
//!
//! `cargo run -p dist-examples --bin neighbour_sampling`

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use dist_rpc::{Agent, Among, HandlerError, Method, Role, Roles, Router, Rpc};
use dist_runtime::World;

type Node = u32;
/// The sampled neighbours of each node that was visited.
type Sample = BTreeMap<Node, Vec<Node>>;
type AnyResult<T> = Result<T, HandlerError>;

const ROLES: Roles = Roles::serving(2, 3);
const NODES: Node = 10_000;
const PARTITIONS: usize = 4;
/// How many neighbours to keep at each hop.
const FAN_OUT: [usize; 2] = [5, 3];
const SEEDS_PER_CLIENT: Node = 64;

/// Between servers: one hop from nodes that the callee holds.
const HOP: Method<(Vec<Node>, usize), Sample> = Method::new("hop");
/// For clients: all hops from these seeds.
const SAMPLE: Method<Vec<Node>, Vec<Sample>> = Method::new("sample");
const DONE: Method<(), ()> = Method::new("done");

fn scramble(a: Node, b: Node) -> Node {
    let mixed = (u64::from(a) << 32 | u64::from(b)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as Node
}

fn partition_of(node: Node) -> usize {
    node as usize % PARTITIONS
}

/// The neighbours of some or all nodes of a made-up graph.
struct Graph(BTreeMap<Node, Vec<Node>>);

impl Graph {
    fn load(partitions: &[usize]) -> Self {
        let edges = |node| (0..scramble(node, NODES) % 20).map(move |i| scramble(node, i) % NODES);
        let held = (0..NODES).filter(|&node| partitions.contains(&partition_of(node)));
        Self(held.map(|node| (node, edges(node).collect())).collect())
    }

    /// The choice depends on the node alone, not on who makes it or when.
    fn hop(&self, nodes: &[Node], fan_out: usize) -> AnyResult<Sample> {
        let sample = |&node: &Node| {
            let mut kept =
                self.0.get(&node).ok_or(format!("node {node} is not held here"))?.clone();
            kept.sort_by_key(|&neighbour| scramble(neighbour, node));
            kept.truncate(fan_out);
            Ok((node, kept))
        };
        nodes.iter().map(sample).collect()
    }
}

fn all_hops(
    mut frontier: Vec<Node>,
    hop: impl Fn(&[Node], usize) -> AnyResult<Sample>,
) -> AnyResult<Vec<Sample>> {
    let next = |fan_out| {
        let sample = hop(&frontier, fan_out)?;
        frontier = sample.values().flatten().copied().collect();
        Ok(sample)
    };
    FAN_OUT.into_iter().map(next).collect()
}

/// Asks a holder of each partition, all at once.
fn routed_hop(agent: &Agent, router: &Router, nodes: &[Node], fan_out: usize) -> AnyResult<Sample> {
    let ask = |partition| {
        let held = nodes.iter().copied().filter(|&node| partition_of(node) == partition);
        agent.start(router.pick(partition)?, &HOP, &(held.collect(), fan_out))
    };
    let mut sample = Sample::new();
    for reply in (0..PARTITIONS).map(ask).collect::<Result<Vec<_>, _>>()? {
        sample.extend(reply.wait()?);
    }
    Ok(sample)
}

fn seeds(client: usize) -> Vec<Node> {
    (0..SEEDS_PER_CLIENT).map(|i| scramble(NODES + client as Node, i) % NODES).collect()
}

fn member(world: &World) -> AnyResult<dist_rpc::Builder> {
    let (job, (role, rank)) = (world.job(), ROLES.locate(world.rank())?);
    let builder = Rpc::builder(role, rank, ROLES).dynamic();
    Ok(builder.credentials(job.credentials().clone()).address(job.address()))
}

fn serve(world: &World) -> AnyResult<()> {
    let router = Arc::new(OnceLock::new());
    let (done, clients_done) = mpsc::channel();
    // Clients may call as soon as the servers have met, so their handlers go in first.
    let rpc = member(world)?
        .expose(&DONE, move |_, ()| Ok(done.send(())?))
        .expose(&SAMPLE, {
            let router = Arc::clone(&router);
            move |call, seeds| {
                all_hops(seeds, |nodes, n| routed_hop(call.agent(), router.wait(), nodes, n))
            }
        })
        .join(&*world.job().store())?;

    // Both servers hold partition 2, and the router alternates between them.
    let held = [&[0, 1, 2][..], &[2, 3]][rpc.me().rank];
    let graph = Graph::load(held);
    rpc.register(&HOP, move |_, (nodes, fan_out)| graph.hop(&nodes, fan_out))?;
    let partitions = rpc.share_partitions(Among::Role, PARTITIONS, held)?;
    router.get_or_init(|| Router::new(&rpc, partitions));

    for _ in 0..ROLES.clients {
        clients_done.recv_timeout(Duration::from_secs(180))?;
    }
    Ok(rpc.shutdown()?)
}

fn sample_remotely(world: &World, client: usize) -> AnyResult<Vec<Sample>> {
    std::thread::sleep(Duration::from_millis(100) * (1 + client as u32));
    let rpc = member(world)?.join(&*world.job().store())?;
    let server = ROLES.servers_for(client)?.start;
    let sample = rpc.call((Role::Server, server), &SAMPLE, &seeds(client))?;
    for server in 0..ROLES.servers {
        rpc.call((Role::Server, server), &DONE, &())?;
    }
    rpc.shutdown()?;
    Ok(sample)
}

fn run_member(world: &World, (): ()) -> Result<Option<Vec<Sample>>, Box<dyn std::error::Error>> {
    let result = match ROLES.locate(world.rank())? {
        (Role::Client, client) => sample_remotely(world, client).map(Some),
        _ => serve(world).map(|()| None),
    };
    result.map_err(|error| error as _)
}

fn main() -> AnyResult<()> {
    let samples = dist_runtime::spawn(ROLES.total(), &(), run_member)?;
    let whole = Graph::load(&Vec::from_iter(0..PARTITIONS));
    for (client, sample) in samples.into_iter().flatten().enumerate() {
        if sample != all_hops(seeds(client), |nodes, fan_out| whole.hop(nodes, fan_out))? {
            return Err(format!("client {client} got another sample than one process does").into());
        }
        let edges = sample.iter().flat_map(Sample::values).flatten().count();
        println!("client {client}: {edges} edges, the same as in one process");
    }
    Ok(())
}
