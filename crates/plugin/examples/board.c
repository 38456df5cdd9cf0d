/* A small dist backend in C: the ranks of one host post their data on a shared board.
 *
 *     cc -shared -fPIC -I../include board.c -o libdist_board_plugin.so
 *
 * It runs barrier, broadcast, even all-gather, and sums and maxima of f32 and f64, and refuses the
 * rest. It notices a dead rank only at the deadline.
 */
#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "dist_plugin.h"

#define TEXT(literal) {literal, sizeof literal - 1}

enum { CHUNK = 16384, MOST_RANKS = 64 };
static const size_t WIDTH[] = {1, 4, 8, 2, 2, 1, 1, 4, 4, 8, 8};

typedef struct {
    _Atomic uint64_t meetings;
    uint64_t call[4];
    union {
        float f32[CHUNK / sizeof(float)];
        double f64[CHUNK / sizeof(double)];
    } data;
} Slot;

typedef struct {
    _Atomic size_t aborted_by; /* a global rank plus one */
    Slot slots[MOST_RANKS];
} Board;

typedef struct {
    Board *board;
    size_t rank, size, members[MOST_RANKS];
} Comm;

static const dist_host *host;

static dist_status fail(const dist_reply *reply, uint32_t kind, const char *message) {
    dist_error error = {.size = sizeof error, .kind = kind, .message = {message, strlen(message)}};
    reply->error(reply->self, &error);
    return DIST_FAILED;
}

static dist_status blame(const dist_reply *reply, uint32_t kind, size_t rank, const char *what) {
    char message[96];
    dist_error error = {.size = sizeof error, .kind = kind, .has = DIST_HAS_PEER, .peer = rank};
    int len = snprintf(message, sizeof message, "rank %zu %s", rank, what);
    error.message = (dist_bytes){message, (size_t)len};
    reply->error(reply->self, &error);
    return DIST_FAILED;
}

static uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static dist_status failure(void *self, const dist_reply *reply) {
    size_t by = ((Comm *)self)->board->aborted_by;
    return by ? blame(reply, DIST_ERROR_ABORTED, by - 1, "aborted") : DIST_OK;
}

static dist_status meet(Comm *comm, uint64_t timeout_ns, const dist_reply *reply) {
    uint64_t started = now_ns(), meetings = ++comm->board->slots[comm->rank].meetings;
    for (size_t rank = 0; rank < comm->size; rank++) {
        while (comm->board->slots[rank].meetings < meetings) {
            if (failure(comm, reply)) return DIST_FAILED;
            if (now_ns() - started > timeout_ns)
                return blame(reply, DIST_ERROR_TIMEOUT, comm->members[rank],
                             "did not arrive in time");
            nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
        }
    }
    return DIST_OK;
}

static double combine(const dist_op *op, double a, double b) {
    if (op->reduce == DIST_SUM) return a + b;
    return isnan(a) || a > b || (a == b && signbit(b)) ? a : b;
}

/* Reads what the ranks have posted into bytes `at..at + len` of each part of the output. */
static void collect(const Comm *comm, const dist_op *op, size_t at, size_t len) {
    const Slot *slots = comm->board->slots;
    char *output = (char *)op->output + at;
    if (op->kind == DIST_ALL_GATHER) {
        for (size_t rank = 0; rank < comm->size; rank++)
            memcpy(output + rank * op->input_count * WIDTH[op->dtype], &slots[rank].data, len);
        return;
    }
    memcpy(output, &slots[op->peer].data, len);
    for (size_t rank = 1; op->kind == DIST_ALL_REDUCE && rank < comm->size; rank++) {
        for (size_t i = 0; i < len / WIDTH[op->dtype]; i++) {
            float *f32 = (float *)output;
            double *f64 = (double *)output;
            if (op->dtype == DIST_F32) f32[i] = (float)combine(op, f32[i], slots[rank].data.f32[i]);
            else f64[i] = combine(op, f64[i], slots[rank].data.f64[i]);
        }
    }
}

static dist_status run_one(Comm *comm, const dist_op *op, uint64_t timeout_ns,
                           const dist_reply *reply) {
    Slot *slots = comm->board->slots, *mine = &slots[comm->rank];
    size_t bytes = op->input_count * WIDTH[op->dtype], at = 0;
    uint64_t call[] = {op->kind << 16 | op->reduce << 8 | op->dtype,
                       op->input_count, op->peer, op->rows};
    memcpy(mine->call, call, sizeof call);
    do {
        size_t len = bytes - at < CHUNK ? bytes - at : CHUNK;
        memcpy(&mine->data, (const char *)op->input + at, len);
        if (meet(comm, timeout_ns, reply)) return DIST_FAILED;
        for (size_t rank = 1; rank < comm->size; rank++)
            if (memcmp(slots[rank].call, slots[0].call, sizeof call))
                return blame(reply, DIST_ERROR_MISMATCH, comm->members[rank],
                             "made a different call");
        collect(comm, op, at, len);
        if (meet(comm, timeout_ns, reply)) return DIST_FAILED;
        at += len;
    } while (at < bytes);
    return DIST_OK;
}

static dist_status run(void *self, const dist_op *ops, size_t count, const dist_context *context,
                       const dist_reply *reply) {
    /* A refusal promises that nothing was sent, so the whole batch is checked first. */
    for (size_t i = 0; i < count; i++) {
        const dist_op *op = dist_op_at(ops, i);
        int reduces = op->kind == DIST_ALL_REDUCE &&
                      (op->dtype == DIST_F32 || op->dtype == DIST_F64) &&
                      (op->reduce == DIST_SUM || op->reduce == DIST_MAX);
        int moves = op->kind == DIST_BARRIER || op->kind == DIST_BROADCAST ||
                    (op->kind == DIST_ALL_GATHER && !op->output_counts);
        if (!(reduces || moves) || op->dtype > DIST_U64)
            return fail(reply, DIST_ERROR_UNSUPPORTED, "the board backend lacks this call");
    }
    for (size_t i = 0; i < count; i++)
        if (run_one(self, dist_op_at(ops, i), context->timeout_ns, reply)) return DIST_FAILED;
    return DIST_OK;
}

/* A reply that keeps a store's value as a string, and passes an error on to our own caller. */
typedef struct {
    char text[64];
    const dist_reply *caller;
} Kept;

static void keep(void *self, dist_bytes value) {
    Kept *kept = self;
    snprintf(kept->text, sizeof kept->text, "%.*s", (int)value.len, value.ptr);
}

static void pass_on(void *self, const dist_error *error) {
    const dist_reply *caller = ((Kept *)self)->caller;
    caller->error(caller->self, error);
}

static void destroy(void *self) {
    munmap(((Comm *)self)->board, sizeof(Board));
    free(self);
}

/* Rank 0 makes a file, and names it in the store until everyone has mapped it. */
static dist_status join(const dist_connect *request, void **communicator, const dist_reply *reply) {
    const dist_store *store = request->store;
    const dist_bytes key = TEXT("board");
    uint64_t timeout_ns = request->options->timeout_ns;
    Kept path = {"/tmp/dist-board-XXXXXX", reply};
    dist_reply to_path = {sizeof to_path, &path, keep, pass_on};
    int leads = request->rank == 0;
    if (request->member_count > MOST_RANKS)
        return fail(reply, DIST_ERROR_LIMIT_EXCEEDED, "the board has room for 64 ranks");
    if (!leads && store->get(store->self, key, timeout_ns, &to_path)) return DIST_FAILED;

    int file = leads ? mkstemp(path.text) : open(path.text, O_RDWR);
    Board *board = MAP_FAILED;
    if (file >= 0 && ftruncate(file, sizeof(Board)) == 0)
        board = mmap(NULL, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (file >= 0) close(file);
    Comm *comm = board == MAP_FAILED ? NULL : malloc(sizeof *comm);
    dist_status status = DIST_OK;
    if (comm) {
        *comm = (Comm){.board = board, .rank = request->rank, .size = request->member_count};
        memcpy(comm->members, request->members, comm->size * sizeof(size_t));
    } else {
        status = fail(reply, DIST_ERROR_IO, "cannot map the board; are all ranks on one host?");
    }
    if (!status && leads)
        status = store->set(store->self, key, (dist_bytes){path.text, strlen(path.text)}, reply);
    if (!status) status = meet(comm, timeout_ns, reply);
    if (leads) unlink(path.text);
    if (!status && leads) status = store->remove(store->self, key, reply);
    if (status && comm) destroy(comm);
    if (status) return DIST_FAILED;
    host->log(DIST_LOG_DEBUG, (dist_bytes)TEXT("board: connected"));
    *communicator = comm;
    return DIST_OK;
}

static void abort_all(void *self, const dist_error *cause) {
    Comm *comm = self;
    size_t nobody = 0, by = cause->has & DIST_HAS_PEER ? cause->peer : comm->members[comm->rank];
    atomic_compare_exchange_strong(&comm->board->aborted_by, &nobody, by + 1);
}

static dist_status probe(const dist_options *options, const dist_reply *reply) {
    (void)options;
    reply->value(reply->self, (dist_bytes)TEXT("a shared file in /tmp"));
    return DIST_OK;
}

const dist_plugin *dist_plugin_v1(const dist_host *services, const dist_reply *reply) {
    static const dist_plugin plugin = {
        .size = sizeof plugin, .name = TEXT("board"), .memory = DIST_MEMORY_HOST,
        .probe = probe, .connect = join, .run = run, .abort = abort_all, .destroy = destroy,
        .failure = failure,
    };
    (void)reply;
    host = services;
    return &plugin;
}
