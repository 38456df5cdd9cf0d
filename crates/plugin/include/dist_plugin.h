/* The C interface of a dist backend plugin, ABI version 1.
 *
 * A plugin is a shared library, libdist_NAME_plugin.so, that exports dist_plugin_v1.
 *
 * - A struct that can grow starts with its own size. Fields are only ever appended, and one that
 *   the other side's struct is too short to hold counts as zero. Ignoring an appended field is
 *   safe: a host gives meaning to one only for plugins whose table says that they know it.
 * - Lists of constants grow too. Fail with DIST_ERROR_UNSUPPORTED on an operation, dtype, reduction
 *   or kind of memory that you do not know. An unknown kind of error counts as DIST_ERROR_BACKEND.
 * - Any other change gets a new entry symbol.
 * - No memory changes owner. A pointer is valid until the call that got it returns, unless its
 *   comment says more. Results go through a dist_reply, which copies them.
 * - Any function may be called from any thread. None may throw, longjmp or exit.
 * - A plugin is never unloaded.
 */
#ifndef DIST_PLUGIN_H
#define DIST_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What functions return. Whoever returns DIST_FAILED has called reply->error. */
typedef int32_t dist_status;
enum { DIST_OK = 0, DIST_FAILED = 1, DIST_NONE = 2 };

/* From `run`, DIST_ERROR_INVALID_ARGUMENT and DIST_ERROR_UNSUPPORTED promise that nothing was sent,
 * and the group stays usable. Any other kind ends the group. */
enum {
    DIST_ERROR_BACKEND = 0, DIST_ERROR_INVALID_ARGUMENT = 1, DIST_ERROR_CONFIG = 2,
    DIST_ERROR_UNSUPPORTED = 3, DIST_ERROR_UNAVAILABLE = 4, DIST_ERROR_TIMEOUT = 5,
    DIST_ERROR_PEER_LOST = 6, DIST_ERROR_MISMATCH = 7, DIST_ERROR_ABORTED = 8,
    DIST_ERROR_UNAUTHORIZED = 9, DIST_ERROR_LIMIT_EXCEEDED = 10, DIST_ERROR_PROTOCOL = 11,
    DIST_ERROR_IO = 12, DIST_ERROR_REMOTE = 13
};

enum {
    DIST_BARRIER = 1, DIST_ALL_REDUCE = 2, DIST_REDUCE = 3, DIST_BROADCAST = 4,
    DIST_ALL_GATHER = 5, DIST_GATHER = 6, DIST_SCATTER = 7, DIST_REDUCE_SCATTER = 8,
    DIST_ALL_TO_ALL = 9, DIST_SEND = 10, DIST_RECV = 11
};

enum {
    DIST_BYTES = 0, DIST_F32 = 1, DIST_F64 = 2, DIST_F16 = 3, DIST_BF16 = 4, DIST_I8 = 5,
    DIST_U8 = 6, DIST_I32 = 7, DIST_U32 = 8, DIST_I64 = 9, DIST_U64 = 10, DIST_I16 = 11,
    DIST_U16 = 12, DIST_BOOL = 13, DIST_F8E4M3 = 14, DIST_F8E5M2 = 15
};

enum {
    DIST_SUM = 1, DIST_PRODUCT = 2, DIST_MIN = 3, DIST_MAX = 4, DIST_AVG = 5, DIST_AND = 6,
    DIST_OR = 7, DIST_XOR = 8
};

enum { DIST_MEMORY_HOST = 0, DIST_MEMORY_CUDA = 1 };
enum { DIST_SPLIT = 1, DIST_SHRINK = 2 };
enum { DIST_HAS_PEER = 1, DIST_HAS_SEQUENCE = 2, DIST_HAS_VENDOR_CODE = 4, DIST_HAS_REPORTER = 8 };
enum {
    DIST_LOG_ERROR = 1, DIST_LOG_WARN = 2, DIST_LOG_INFO = 3, DIST_LOG_DEBUG = 4, DIST_LOG_TRACE = 5
};

/* A timeout that never passes. */
#define DIST_FOREVER UINT64_MAX

/* Bytes, or UTF-8 text with no terminator. A null `ptr` is an absent value. */
typedef struct dist_bytes {
    const char *ptr;
    size_t len;
} dist_bytes;

typedef struct dist_error {
    size_t size;
    uint32_t kind;
    uint32_t has;         /* DIST_HAS_* flags */
    dist_bytes message;   /* the cause and, if there is one, the fix */
    dist_bytes group;     /* absent in a new error: the host adds the group and the call */
    dist_bytes operation;
    uint64_t sequence;
    size_t peer;          /* the global rank at fault */
    int64_t vendor_code;
    size_t reporter;      /* the global rank whose error this was, if it was passed on */
} dist_error;

/* Takes the result of one call, on the calling thread. */
typedef struct dist_reply {
    size_t size;
    void *self;
    void (*value)(void *self, dist_bytes value);
    void (*error)(void *self, const dist_error *error);
} dist_reply;

/* The host's services, valid for the life of the process. */
typedef struct dist_host {
    size_t size;
    uint32_t (*logs)(uint32_t level); /* nonzero if a message of this level would be shown */
    void (*log)(uint32_t level, dist_bytes message);
} dist_host;

/* Keys that all members of one group share, and nobody else. Delete what you set. */
typedef struct dist_store {
    size_t size;
    void *self;
    dist_status (*set)(void *self, dist_bytes key, dist_bytes value, const dist_reply *reply);
    /* Waits for the key, and replies with its value or fails: with why the group will never form,
     * if that is known, and otherwise with DIST_ERROR_TIMEOUT. */
    dist_status (*get)(void *self, dist_bytes key, uint64_t timeout_ns, const dist_reply *reply);
    /* Replies with the value, or returns DIST_NONE. */
    dist_status (*try_get)(void *self, dist_bytes key, const dist_reply *reply);
    dist_status (*add)(void *self, dist_bytes key, int64_t delta, int64_t *total,
                       const dist_reply *reply);
    /* An empty `expected` also matches an absent key. Replies with the value now stored, or
     * returns DIST_NONE. */
    dist_status (*compare_set)(void *self, dist_bytes key, dist_bytes expected, dist_bytes desired,
                               const dist_reply *reply);
    /* Returns DIST_NONE if there was no such key. */
    dist_status (*remove)(void *self, dist_bytes key, const dist_reply *reply);
} dist_store;

typedef struct dist_watch {
    size_t size;
    void *self;
    /* Never blocks. Returns DIST_OK, or fails with the failure that it watches for. */
    dist_status (*poll)(void *self, const dist_reply *reply);
    /* Ends what is watched, if that can be done. */
    void (*report)(void *self, const dist_error *cause);
} dist_watch;

typedef struct dist_device {
    uint32_t memory; /* DIST_MEMORY_* */
    uint32_t ordinal;
} dist_device;

typedef struct dist_param {
    dist_bytes key;
    dist_bytes value;
} dist_param;

typedef struct dist_options {
    size_t size;
    uint64_t timeout_ns;
    uint32_t deterministic; /* reduce in rank order */
    uint32_t check_device_calls;
    dist_device device;
    dist_bytes job;
    dist_bytes token;      /* the job's secret, or absent */
    dist_bytes host;       /* this host's name */
    dist_bytes address;    /* the IP address to listen on, as text */
    dist_bytes flight_dir; /* or absent */
    const dist_param *params;
    size_t param_count;
} dist_options;

/* One rank's request to join a group. Copies of the two watches may be used until `destroy`
 * returns. */
typedef struct dist_connect {
    size_t size;
    dist_bytes name;
    size_t rank;           /* this rank's index in `members` */
    const size_t *members; /* the global rank of each member; errors name ranks by these */
    size_t member_count;
    const dist_options *options;
    const dist_store *store;
    const dist_watch *host_failure;  /* for a device backend: the same group's host communicator;
                                      * for a host backend, while it connects: the other members */
    const dist_watch *world_failure; /* the first failure in any of this rank's groups */
} dist_connect;

/* One operation. The host has checked its lengths, counts, root and dtype on this rank, but has
 * not compared it with the other ranks' calls. Counts are in elements. */
typedef struct dist_op {
    size_t size;
    uint32_t kind;
    uint32_t dtype;
    uint32_t reduce; /* 0 in a kind that reduces nothing */
    uint32_t tag;
    dist_device device;
    void *stream;
    const void *input; /* meaningless in a scatter, but at the root */
    size_t input_count;
    void *output; /* is `input` or does not overlap it; gather and reduce write only the root's */
    size_t output_count;
    size_t peer;                 /* the root, or the other rank of a send or receive */
    size_t rows;                 /* only one more thing that the ranks must agree on */
    const size_t *input_counts;  /* each member's share of `input`; null if all are equal */
    const size_t *output_counts; /* the same for `output` */
    /* An older host lacks the rest: see `size`. */
    uint64_t label;    /* one more thing that the ranks must agree on; usually 0 */
    uint32_t in_place; /* in an all-gather or reduce-scatter: the shorter buffer is this rank's
                        * part of the longer */
} dist_op;

/* Step through a batch with this, since a newer host's dist_op may be longer than yours. */
static inline const dist_op *dist_op_at(const dist_op *ops, size_t index) {
    return (const dist_op *)((const char *)ops + index * ops->size);
}

typedef struct dist_context {
    size_t size;
    uint64_t sequence; /* of the batch's first collective, from 1; 0 for sends and receives */
    uint64_t timeout_ns;
} dist_context;

typedef struct dist_derivation {
    size_t size;
    uint32_t kind;      /* DIST_SPLIT or DIST_SHRINK; return DIST_NONE for any other */
    size_t colour;      /* split: this rank's, numbered from 0 */
    const size_t *lost; /* shrink: the ranks of the old group that take no part */
    size_t lost_count;
} dist_derivation;

/* DIST_AVG of integers gives the exact mean, rounded toward zero, or is refused. Without this
 * promise the host refuses such calls itself. */
enum { DIST_EXACT_INTEGER_AVG = 1 };
/* Ranks whose ops differ in `label` fail. Without this promise the host refuses labelled calls. */
enum { DIST_COMPARES_LABELS = 2 };
/* Ops may be `in_place`. Without this promise each is a broadcast or a reduce for each rank. */
enum { DIST_WORKS_IN_PLACE = 4 };

typedef struct dist_plugin {
    size_t size;
    dist_bytes name; /* valid for the life of the process */
    uint32_t memory; /* DIST_MEMORY_*: whose calls this backend runs */

    /* Replies with what was found, such as a version, or fails with why it cannot work here. */
    dist_status (*probe)(const dist_options *options, const dist_reply *reply);
    /* All members call this. */
    dist_status (*connect)(const dist_connect *request, void **communicator,
                           const dist_reply *reply);
    /* Runs collectives one after the other, or else sends and receives all at once. Only one
     * thread runs collectives at a time; others may send and receive meanwhile. Once it returns,
     * even with an error, it must never touch host buffers again. */
    dist_status (*run)(void *communicator, const dist_op *ops, size_t count,
                       const dist_context *context, const dist_reply *reply);
    /* Makes every wait, present and future, fail, on the other ranks too if it can. It may be
     * called any number of times; the first failure stands. */
    void (*abort)(void *communicator, const dist_error *cause);
    /* The last call on a communicator. It never waits for peers. */
    void (*destroy)(void *communicator);

    /* The rest may be null. */

    /* Fails with whatever has ended the communicator, even if no call has met it yet. */
    dist_status (*failure)(void *communicator, const dist_reply *reply);
    /* Fails with the error for waiting on `rank` of the group, if that is known to have left. */
    dist_status (*departure)(void *communicator, size_t rank, const dist_reply *reply);
    /* How long calls have waited for other ranks so far. */
    uint64_t (*waited_ns)(void *communicator);
    /* A collective. Gives zeroed memory, aligned to 8 bytes, that can be reduced with no staging
     * copy, or returns DIST_NONE on every rank. It may outlive the communicator. */
    dist_status (*alloc_shared)(void *communicator, size_t bytes, const dist_context *context,
                                void **memory, void **handle, const dist_reply *reply);
    void (*free_shared)(void *handle);
    /* A shortcut to a new communicator. If every rank returns DIST_NONE, `connect` is used. */
    dist_status (*derive)(void *communicator, const dist_derivation *how,
                          const dist_connect *request, void **derived, const dist_reply *reply);
    /* For a library that knows the job's processes before there is a store, as MPI does. Every
     * process calls `identify`, and then `broadcast`, which replies with rank 0's `message`. */
    dist_status (*identify)(uint64_t timeout_ns, size_t *rank, size_t *world_size,
                            const dist_reply *reply);
    dist_status (*broadcast)(dist_bytes message, uint64_t timeout_ns, const dist_reply *reply);

    uint64_t promises; /* flags, such as DIST_EXACT_INTEGER_AVG */
} dist_plugin;

/* Returns a table that lives as long as the process, or null after calling reply->error. It may
 * be called more than once. */
__attribute__((visibility("default"))) const dist_plugin *dist_plugin_v1(const dist_host *host,
                                                                        const dist_reply *reply);

#ifdef __cplusplus
}
#endif

#endif
