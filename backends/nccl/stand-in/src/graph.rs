//! Graphs, and the captures that make them.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use crate::lock;
use crate::work::{Mark, Work};

/// Each piece of work, and the earlier ones that it waits for.
#[derive(Clone, Default)]
pub(crate) struct Graph(Vec<(Work, BTreeSet<usize>)>);

impl Graph {
    /// Whatever has no order runs at once.
    pub(crate) fn run(&self) {
        let marks = &Vec::from_iter(self.0.iter().map(|_| Mark::default()));
        std::thread::scope(|scope| {
            for ((work, after), done) in self.0.iter().zip(marks) {
                scope.spawn(move || {
                    after.iter().for_each(|&earlier| marks[earlier].wait());
                    work();
                    done.pass();
                });
            }
        });
    }
}

/// A point in a capture: where a stream has got to, or where an event was recorded.
#[derive(Clone)]
pub(crate) struct Capture {
    pub(crate) id: u64,
    /// `None` once the capture has ended.
    graph: Arc<Mutex<Option<Graph>>>,
    after: BTreeSet<usize>,
}

impl Capture {
    pub(crate) fn new(id: u64) -> Self {
        Self { id, graph: Arc::new(Mutex::new(Some(Graph::default()))), after: BTreeSet::new() }
    }

    pub(crate) fn is_open(&self) -> bool {
        lock(&self.graph).is_some()
    }

    pub(crate) fn push(&mut self, work: Work) {
        let mut graph = lock(&self.graph);
        let nodes = &mut graph.as_mut().expect("the capture is open").0;
        nodes.push((work, self.after.clone()));
        self.after.insert(nodes.len() - 1);
    }

    pub(crate) fn wait_for(&mut self, other: &Self) {
        self.after.extend(&other.after);
    }

    pub(crate) fn end(self) -> Graph {
        let graph = lock(&self.graph).take().expect("the capture is open");
        crate::require(self.after.len() == graph.0.len(), "every stream must rejoin its capture");
        graph
    }
}
