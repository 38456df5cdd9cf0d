//! NCCL's functions.

use std::cell::RefCell;
use std::ffi::c_char;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;

use crate::gpu::{self, Gpu};
use crate::handshake::{Directions, Fault};
use crate::kernels::{self, Kind, Task};
use crate::stream::{On, PER_THREAD, Stream};
use crate::version::VERSION;
use crate::wire::{Lane, Wire};
use crate::work::Mark;
use crate::{leak, lock, require, wait_until};

const SUCCESS: i32 = 0;
const INTERNAL_ERROR: i32 = 3;
const INVALID_ARGUMENT: i32 = 4;
const REMOTE_ERROR: i32 = 6;
const IN_PROGRESS: i32 = 7;

type Handle = &'static Comm;
type Call = (Handle, &'static Stream, Task);

thread_local! {
    static GROUP: RefCell<Option<Vec<Call>>> = const { RefCell::new(None) };
}

#[repr(C)]
struct Id([u8; 128]);

#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
}

struct Comm {
    id: String,
    gpu: &'static Gpu,
    wire: Wire,
    state: Mutex<State>,
    blocking: AtomicBool,
    freed: AtomicBool,
    children: AtomicUsize,
    connected: Mutex<Directions>,
    /// A split or shrink in progress, which stops when its parent does.
    unborn: Mutex<Option<Handle>>,
    /// Held by each kernel that is enqueued or part of a graph.
    users: Arc<()>,
}

#[derive(Default)]
struct State {
    job: Option<Job>,
    error: i32,
    revoked: bool,
    /// The end of the last kernel. A communicator runs one at a time, whatever the streams.
    last: Option<Mark>,
}

enum Job {
    Launch {
        polls_left: u8,
        stream: &'static Stream,
        tasks: Vec<Task>,
    },
    /// A thread, and what follows if it succeeds.
    Thread(JoinHandle<i32>, Option<Box<Job>>),
}

impl Comm {
    fn new(id: String, gpu: &'static Gpu, rank: usize, size: usize) -> Handle {
        let (state, blocking, freed, children, connected, unborn, users) = Default::default();
        leak(Self {
            id,
            gpu,
            wire: Wire::new(rank, size),
            state,
            blocking,
            freed,
            children,
            connected,
            unborn,
            users,
        })
    }

    #[track_caller]
    fn enter(&self) -> MutexGuard<'_, State> {
        require(!self.freed.load(SeqCst), "the communicator has been freed");
        let state = self.state.try_lock();
        require(state.is_ok(), "only one thread at a time may use a communicator");
        state.unwrap()
    }

    #[track_caller]
    fn start(&'static self, job: impl FnOnce() -> Job) -> i32 {
        let mut state = self.enter();
        require(state.job.is_none(), "a call must wait until the last is no longer in progress");
        state.job = Some(job());
        drop(state);
        let mut code = IN_PROGRESS;
        while code == IN_PROGRESS && self.blocking.load(SeqCst) {
            std::thread::yield_now();
            code = self.poll();
        }
        code
    }

    #[track_caller]
    fn start_thread(&'static self, body: impl FnOnce() -> i32 + Send + 'static) -> i32 {
        self.start(|| Job::Thread(std::thread::spawn(body), None))
    }

    fn stall(&self, fault: &str) {
        wait_until(|| !self.gpu.has(fault) || self.wire.is_stopped());
    }

    fn connect(&'static self) -> i32 {
        self.stall("connecting hangs");
        if self.wire.connect(&self.id) { SUCCESS } else { INTERNAL_ERROR }
    }

    fn shake_hands(&self, new: &Directions) -> i32 {
        match new.connect(&self.wire) {
            Ok(()) => SUCCESS,
            Err(Fault::Stopped | Fault::Truncated) => INTERNAL_ERROR,
            Err(Fault::Garbled) => {
                lock(&self.gpu.faults).push("a kernel crashed".into());
                SUCCESS
            }
        }
    }

    fn poll(&'static self) -> i32 {
        let mut state = self.enter();
        match state.job.take() {
            Some(Job::Launch { polls_left: 0, stream, tasks })
                if !self.gpu.has("enqueuing hangs") =>
            {
                self.launch(&mut state, stream, tasks);
            }
            Some(Job::Launch { polls_left, stream, tasks }) => {
                let polls_left = polls_left.saturating_sub(1);
                state.job = Some(Job::Launch { polls_left, stream, tasks });
            }
            Some(Job::Thread(thread, next)) if thread.is_finished() => {
                state.error = thread.join().unwrap();
                state.job = next.filter(|_| state.error == SUCCESS).map(|next| *next);
            }
            job => state.job = job,
        }
        match state.job {
            Some(_) => IN_PROGRESS,
            None if self.gpu.has("the network failed") => REMOTE_ERROR,
            None => state.error,
        }
    }

    fn launch(&'static self, state: &mut State, stream: &'static Stream, tasks: Vec<Task>) {
        require(!state.revoked, "a revoked communicator takes no calls");
        if self.gpu.has("launching fails") {
            state.error = INTERNAL_ERROR;
            return;
        }
        let (user, done) = (self.users.clone(), Mark::default());
        let captured = stream.capture().is_some();
        let before = (!captured).then(|| state.last.replace(done.clone())).flatten();
        stream.push(move || {
            let _held = &user;
            before.iter().for_each(Mark::wait);
            self.stall("kernels hang");
            let fills = self.gpu.has("kernels fill the GPU");
            wait_until(|| !fills || !self.gpu.full.swap(true, SeqCst) || self.wire.is_stopped());
            kernels::run(&self.wire, &tasks, captured);
            self.gpu.full.store(false, SeqCst);
            done.pass();
        });
    }

    fn stop(&self) {
        self.wire.set_stopped(true);
        let job = self.enter().job.take();
        if let Some(Job::Thread(thread, _)) = job {
            wait_until(|| {
                lock(&self.unborn).iter().for_each(|child| child.wire.set_stopped(true));
                thread.is_finished()
            });
        }
    }

    fn free(&self) -> i32 {
        drop(self.enter());
        self.freed.store(true, SeqCst);
        wait_until(|| Arc::strong_count(&self.users) == 1 && !self.gpu.has("freeing hangs"));
        self.wire.close();
        SUCCESS
    }

    /// Connects the child that consists of these `ranks`, and then hands it over, failed or not.
    fn bear(&self, name: String, ranks: &[usize], new_comm: &AtomicPtr<Comm>) -> i32 {
        let rank = ranks.iter().position(|&rank| rank == self.wire.rank).expect("a member");
        let child = Self::new(format!("{}/{name}", self.id), self.gpu, rank, ranks.len());
        *lock(&self.unborn) = Some(child);
        let code = child.connect();
        *lock(&self.unborn) = None;
        new_comm.store(std::ptr::from_ref(child).cast_mut(), SeqCst);
        code
    }
}

impl Config {
    fn check(&self) {
        let valid = self.magic == 0xcafe_beef && self.size >= 48 && self.version >= 21400;
        require(valid && matches!(self.blocking, 0 | 1), "the configuration must be filled in");
    }
}

fn add(comm: Handle, on: On, task: Task) -> i32 {
    drop(comm.enter());
    require(task.peer < comm.wire.size, "a root or peer must be a rank");
    if comm.gpu.has("calls are rejected") {
        return INVALID_ARGUMENT;
    }
    // A new thread launches each call of a non-blocking communicator.
    let is_another_threads = on == PER_THREAD && !comm.blocking.load(SeqCst);
    let call = (comm, if is_another_threads { Stream::create() } else { Stream::named(on) }, task);
    let grouped = GROUP.with_borrow_mut(|group| group.as_mut().map(|group| group.push(call)));
    grouped.map_or_else(|| submit(&[call]), |()| SUCCESS)
}

fn submit(calls: &[Call]) -> i32 {
    let Some(&(comm, stream, _)) = calls.first() else { return SUCCESS };
    require(std::ptr::eq(comm.gpu, stream.gpu), "a stream must be on its communicator's GPU");
    let tasks: Vec<_> = calls.iter().map(|(_, _, task)| *task).collect();
    let new = lock(&comm.connected).add(comm.wire.rank, &tasks);
    let launch = Job::Launch { polls_left: 2, stream, tasks };
    comm.start(|| match new {
        Some(new) => {
            Job::Thread(std::thread::spawn(move || comm.shake_hands(&new)), Some(Box::new(launch)))
        }
        None => launch,
    })
}

fn task(kind: Kind, input: u64, output: u64, count: usize, dtype: i32) -> Task {
    Task { kind, input, output, count, dtype, op: 0, peer: 0 }
}

export! {
    fn ncclGetVersion(version: &mut i32) -> i32 {
        *version = VERSION.get();
        SUCCESS
    }
    fn ncclGetErrorString(code: i32) -> *const c_char {
        match code {
            REMOTE_ERROR => c"the network is down",
            INVALID_ARGUMENT => c"invalid argument",
            _ => c"internal error",
        }
        .as_ptr()
    }
    fn ncclGetLastError(_: usize) -> *const c_char { c"the stand-in was told to fail".as_ptr() }
    fn ncclGetUniqueId(id: &mut Id) -> i32 {
        id.0[120..].copy_from_slice(&RandomState::new().hash_one(std::process::id()).to_le_bytes());
        SUCCESS
    }

    fn ncclCommInitRankConfig(
        out: &mut Option<Handle>, size: i32, id: Id, rank: i32, config: &Config,
    ) -> i32 {
        config.check();
        let id = format!("dist-stand-in-{:x}", crate::arithmetic::bits(&id.0[120..]));
        let comm = *out.insert(Comm::new(id, gpu::current(), rank as usize, size as usize));
        comm.blocking.store(config.blocking == 1, SeqCst);
        comm.start_thread(move || comm.connect())
    }
    fn ncclCommSplit(
        comm: Handle, colour: i32, key: i32, new_comm: &'static AtomicPtr<Comm>, config: &Config,
    ) -> i32 {
        config.check();
        let name = format!("{}.{colour}", comm.children.fetch_add(1, SeqCst));
        comm.start_thread(move || {
            let mine = [colour.to_be_bytes(), key.to_be_bytes()].concat();
            let Some(all) = comm.wire.all_gather(Lane::Split, &mine) else { return INTERNAL_ERROR };
            let mut ranks = Vec::from_iter((0..all.len()).filter(|&it| all[it][..4] == mine[..4]));
            ranks.sort_by_key(|&rank| &all[rank]);
            if colour < 0 { SUCCESS } else { comm.bear(name, &ranks, new_comm) }
        });
        // NCCL 2.28 says this even though the split is in progress.
        SUCCESS
    }
    fn ncclCommRevoke(comm: Handle, _: i32) -> i32 {
        let settled = matches!(*comm.enter(), State { job: None, error: SUCCESS, .. });
        require(settled, "revoking uses the freed job of a call that is in flight or has failed");
        comm.stop();
        comm.enter().revoked = true;
        let last = comm.enter().last.clone();
        comm.start_thread(move || {
            last.iter().for_each(Mark::wait);
            comm.wire.close();
            comm.wire.set_stopped(false);
            SUCCESS
        })
    }
    fn ncclCommShrink(
        comm: Handle, lost: *const i32, count: i32, new_comm: &'static AtomicPtr<Comm>,
        config: &Config, _: i32,
    ) -> i32 {
        config.check();
        require(count > 0 && comm.enter().revoked, "a shrink needs a quiet parent and a lost rank");
        // SAFETY: the caller passes that many ranks.
        let lost = unsafe { std::slice::from_raw_parts(lost, count as usize) };
        let ranks = Vec::from_iter((0..comm.wire.size).filter(|&it| !lost.contains(&(it as i32))));
        comm.start_thread(move || match comm.bear("shrunk".into(), &ranks, new_comm) {
            _ if comm.gpu.has("shrinking fails") => INTERNAL_ERROR,
            code => code,
        })
    }
    fn ncclCommGetAsyncError(comm: Handle, state: &mut i32) -> i32 {
        *state = comm.poll();
        SUCCESS
    }
    fn ncclCommFinalize(comm: Handle) -> i32 {
        require(!comm.enter().revoked, "a revoked communicator cannot be finalized");
        comm.start_thread(move || {
            wait_until(|| Arc::strong_count(&comm.users) == 1 || comm.wire.is_stopped());
            SUCCESS
        })
    }
    fn ncclCommDestroy(comm: Handle) -> i32 {
        require(comm.enter().job.is_none(), "a busy communicator cannot be destroyed");
        comm.free()
    }
    fn ncclCommAbort(comm: Handle) -> i32 {
        comm.stop();
        comm.free()
    }

    fn ncclGroupStart() -> i32 {
        require(GROUP.replace(Some(Vec::new())).is_none(), "the last group was not ended");
        SUCCESS
    }
    fn ncclGroupEnd() -> i32 { submit(&GROUP.take().expect("a group was started")) }
    fn ncclAllReduce(
        input: u64, output: u64, count: usize, dtype: i32, op: i32, comm: Handle, on: On,
    ) -> i32 {
        add(comm, on, Task { op, ..task(Kind::AllReduce, input, output, count, dtype) })
    }
    fn ncclReduce(
        input: u64, output: u64, count: usize, dtype: i32, op: i32, root: i32, comm: Handle, on: On,
    ) -> i32 {
        let peer = root as usize;
        add(comm, on, Task { op, peer, ..task(Kind::Reduce, input, output, count, dtype) })
    }
    fn ncclReduceScatter(
        input: u64, output: u64, count: usize, dtype: i32, op: i32, comm: Handle, on: On,
    ) -> i32 {
        add(comm, on, Task { op, ..task(Kind::ReduceScatter, input, output, count, dtype) })
    }
    fn ncclBroadcast(
        input: u64, output: u64, count: usize, dtype: i32, root: i32, comm: Handle, on: On,
    ) -> i32 {
        let peer = root as usize;
        add(comm, on, Task { peer, ..task(Kind::Broadcast, input, output, count, dtype) })
    }
    fn ncclAllGather(
        input: u64, output: u64, count: usize, dtype: i32, comm: Handle, on: On,
    ) -> i32 {
        add(comm, on, task(Kind::AllGather, input, output, count, dtype))
    }
    fn ncclSend(input: u64, count: usize, dtype: i32, to: i32, comm: Handle, on: On) -> i32 {
        add(comm, on, Task { peer: to as usize, ..task(Kind::Send, input, 0, count, dtype) })
    }
    fn ncclRecv(output: u64, count: usize, dtype: i32, from: i32, comm: Handle, on: On) -> i32 {
        add(comm, on, Task { peer: from as usize, ..task(Kind::Recv, 0, output, count, dtype) })
    }
}
