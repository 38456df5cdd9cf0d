//! What a seed stands for: a job, and the fault that befalls it.

use std::time::Duration;

use dist_core::{DType, ReduceOp};

/// How many ways the world is divided at once. The first is the world itself.
pub(super) const DIVISIONS: usize = 3;

const STEPS: usize = 18;
/// A longer message waits for its receive.
const EAGER_BYTES: usize = 1 << 20;

/// SplitMix64.
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % bound as u64) as usize
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Below `2^bits`, with each magnitude as likely as the next.
    pub(crate) fn magnitude(&mut self, bits: usize) -> usize {
        let bound = 2 << self.below(bits);
        self.below(bound)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Operation {
    Barrier,
    AllReduce,
    SharedAllReduce,
    Reduce,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    ReduceScatter,
    AllToAll,
    UnevenAllToAll,
    /// Each rank sends to the next and receives from the one before.
    Ring,
}

const OPERATIONS: [Operation; 15] = {
    use Operation::*;
    [
        Barrier,
        AllReduce,
        SharedAllReduce,
        Reduce,
        Broadcast,
        AllGather,
        Gather,
        Scatter,
        ReduceScatter,
        AllToAll,
        UnevenAllToAll,
        Ring,
        Ring,
        Ring,
        Ring,
    ]
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Call {
    pub(super) operation: Operation,
    pub(super) dtype: DType,
    pub(super) count: usize,
    pub(super) reduce: ReduceOp,
    /// Taken modulo the group's size.
    pub(super) root: usize,
}

impl Call {
    /// In small chunks a large collective would take too long.
    fn draw(random: &mut Random, has_large_chunks: bool) -> Self {
        let operation = random.pick(&OPERATIONS);
        let dtype = random.pick(&[DType::I32, DType::I64, DType::F32, DType::F64]);
        let is_large = match operation {
            Operation::Ring => random.below(4) == 0,
            Operation::Broadcast | Operation::AllGather => has_large_chunks && random.below(8) == 0,
            _ => false,
        };
        Self {
            operation,
            dtype,
            count: random.magnitude(12) + usize::from(is_large) * EAGER_BYTES / dtype.size(),
            reduce: random.pick(&[ReduceOp::Sum, ReduceOp::Max]),
            root: random.below(64),
        }
    }

    /// A call that differs in one respect, if every rank is sure to find out in this very call.
    fn spoil(self, random: &mut Random) -> Option<Self> {
        use Operation::*;
        let other = if self.operation == AllGather { Broadcast } else { AllGather };
        let dtype = if self.dtype == DType::F32 { DType::I32 } else { DType::F32 };
        let reduce = if self.reduce == ReduceOp::Sum { ReduceOp::Max } else { ReduceOp::Sum };
        Some(match (self.operation, random.below(5)) {
            (Ring | SharedAllReduce, _) => return None,
            (Barrier, _) | (_, 0) => Self { operation: other, ..self },
            (UnevenAllToAll, _) | (_, 1) => Self { dtype, ..self },
            (AllReduce | Reduce | ReduceScatter, 2) => Self { reduce, ..self },
            (Reduce | Broadcast | Gather | Scatter, 3) => Self { root: self.root + 1, ..self },
            _ => Self { count: self.count + 1 + random.magnitude(12), ..self },
        })
    }
}

/// How one rank makes a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Manner {
    Blocking,
    /// It is waited for this many steps later, or after the last.
    Started(usize),
    /// It is started and never waited for.
    Dropped,
}

impl Manner {
    /// One for each rank. Often they are all the same.
    fn draw(random: &mut Random, size: usize) -> Vec<Self> {
        let is_mixed = random.below(3) == 0;
        let mut draw = || match random.below(8) {
            0..3 => Self::Blocking,
            3 => Self::Dropped,
            _ => Self::Started(random.below(8)),
        };
        let common = draw();
        (0..size).map(|_| if is_mixed { draw() } else { common }).collect()
    }
}

#[derive(Debug)]
pub(super) enum Step {
    /// Replaces a division's groups with those of the ranks that have one colour.
    Divide { division: usize, colours: Vec<u64>, by_split: bool },
    /// Every rank makes the call in its group of the division.
    Call { division: usize, call: Call, manners: Vec<Manner> },
}

/// What a forked child does with its copies of the handles.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Child {
    Drops,
    Calls,
    /// It keeps them, past its parent's death and until the run ends.
    Outlives,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Fork {
    pub(super) rank: usize,
    pub(super) step: usize,
    pub(super) child: Child,
}

impl Fork {
    fn draw(random: &mut Random, plan: &Plan) -> Option<Self> {
        let (rank, step) = (random.below(plan.size()), random.below(STEPS));
        let is_killed = matches!(plan.fault, Fault::Kill | Fault::KillAndRecover);
        match random.below(6) {
            0 | 1 if is_killed => {
                let step = random.below(plan.moment + 1);
                Some(Self { rank: plan.victim, step, child: Child::Outlives })
            }
            // Nobody would be left to wait for the child.
            _ if rank == plan.victim && plan.fault.is_fatal() => None,
            2 => Some(Self { rank, step, child: Child::Drops }),
            3 => Some(Self { rank, step, child: Child::Calls }),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    None,
    Kill,
    /// A kill, after which the others shrink the world and go on.
    KillAndRecover,
    KillInInit,
    Exit,
    Abort,
    ShortPause,
    /// A pause that outlasts the deadline.
    Suspend,
    Mismatch(Call),
    /// A collective is refused on the victim alone, which goes on.
    Refusal,
}

impl Fault {
    pub(super) fn name(self) -> String {
        format!("{self:?}").chars().take_while(char::is_ascii_alphabetic).collect()
    }

    /// Whether the victim never reports.
    pub(super) fn is_fatal(self) -> bool {
        matches!(
            self,
            Self::Kill | Self::KillAndRecover | Self::KillInInit | Self::Exit | Self::Suspend
        )
    }
}

#[derive(Debug)]
pub(super) struct Plan {
    /// Each rank's host.
    pub(super) hosts: Vec<usize>,
    pub(super) settings: Vec<(&'static str, &'static str)>,
    pub(super) fault: Fault,
    pub(super) victim: usize,
    /// The fault strikes `delay` after the victim reaches this step.
    pub(super) moment: usize,
    pub(super) delay: Duration,
    pub(super) steps: Vec<Step>,
    pub(super) fork: Option<Fork>,
}

impl Plan {
    pub(super) fn new(seed: u64) -> Self {
        let random = &mut Random(seed);
        let size = random.pick(&[2, 3, 3, 4, 4, 4, 5, 5, 6, 7, 9]);
        let layout = random.below(3);
        let hosts = (0..size).map(|rank| [0, rank, random.below(3)][layout]).collect();
        let choices: [(_, &[_]); 8] = [
            ("deterministic", &["false", "false", "true"]),
            ("cpu.chunk_bytes", &["1024", "131072"]),
            ("cpu.one_shot_bytes", &["64", "32768"]),
            ("cpu.zero_copy_bytes", &["64", "16384"]),
            ("cpu.tcp_chunk_bytes", &["2048", "524288"]),
            ("cpu.tcp_one_shot_bytes", &["64", "32768"]),
            ("cpu.tcp_peers", &["2", "3", "128", "128"]),
            ("cpu.stash_bytes", &["0", "4096", "1073741824", "1073741824"]),
        ];
        let settings = choices.map(|(key, values)| (key, random.pick(values))).to_vec();
        let victim = random.below(size);
        let has_large_chunks = !settings.iter().any(|(_, it)| matches!(*it, "1024" | "2048"));
        let (steps, has_company) = draw_steps(random, size, victim, has_large_chunks);
        let moment = random.below(steps.len());
        let fault = match (random.below(100), &steps[moment]) {
            (0..3, _) => Fault::KillInInit,
            (3..9, _) => Fault::Suspend,
            (9..15, _) => Fault::None,
            (15..25, _) => Fault::ShortPause,
            (25..33, _) => Fault::Exit,
            (33..41, _) => Fault::Abort,
            (41..54, _) => Fault::KillAndRecover,
            (54..66, Step::Call { call, .. })
                if has_company[moment] && call.operation != Operation::Ring =>
            {
                Fault::Refusal
            }
            (66..92, Step::Call { call, .. }) if has_company[moment] => {
                call.spoil(random).map_or(Fault::Kill, Fault::Mismatch)
            }
            _ => Fault::Kill,
        };
        let micros =
            if fault == Fault::KillInInit { random.below(30_000) } else { random.magnitude(13) };
        let delay = Duration::from_micros(micros as u64);
        let plan = Self { hosts, settings, fault, victim, moment, delay, steps, fork: None };
        Self { fork: Fork::draw(random, &plan), ..plan }
    }

    /// Whether a call that is made in `step` must be waited for, for the fault to be found in time.
    pub(super) fn needs_result_of(&self, step: usize) -> bool {
        match self.fault {
            Fault::Mismatch(_) | Fault::Refusal => step == self.moment,
            // Those have the long timeout.
            Fault::Suspend => step < self.moment,
            _ => false,
        }
    }

    pub(super) fn size(&self) -> usize {
        self.hosts.len()
    }
}

/// The steps, and for each whether `victim` has a group of more than itself in it.
fn draw_steps(
    random: &mut Random,
    size: usize,
    victim: usize,
    has_large_chunks: bool,
) -> (Vec<Step>, Vec<bool>) {
    let mut divisions: [Option<Vec<u64>>; DIVISIONS] = Default::default();
    divisions[0] = Some(vec![0; size]);
    let draw = |_| {
        let division = random.below(DIVISIONS);
        match &divisions[division] {
            Some(colours) if division == 0 || random.below(6) > 0 => {
                let company = colours.iter().filter(|&&it| it == colours[victim]).count() > 1;
                let call = Call::draw(random, has_large_chunks);
                (Step::Call { division, call, manners: Manner::draw(random, size) }, company)
            }
            _ => {
                let (most, by_split) = (1 + random.below(3), random.below(2) == 0);
                let colours: Vec<_> = (0..size).map(|_| random.below(most) as u64).collect();
                divisions[division] = Some(colours.clone());
                (Step::Divide { division, colours, by_split }, false)
            }
        }
    };
    (0..STEPS).map(draw).unzip()
}
