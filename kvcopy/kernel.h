/* The extension's interface. cffi parses this file too, so it has no includes or guard. */

#define KV_MAX_RANK 8

typedef struct {
    ptrdiff_t length;
    ptrdiff_t src_stride; /* in bytes, of either sign */
    ptrdiff_t dst_stride;
} kv_axis;

typedef struct {
    const char *src;
    char *dst;
    ptrdiff_t element_bytes;
    int rank;
    int token_axis;
    kv_axis axes[KV_MAX_RANK]; /* outermost first */
} kv_pair;

typedef struct {
    const kv_pair *pairs;
    ptrdiff_t pair_count;
    ptrdiff_t token_bytes; /* of one token, over all pairs */
    ptrdiff_t scattered_runs; /* each costs a cache line, however few tokens it holds */
    ptrdiff_t max_threads;
    ptrdiff_t bytes_per_thread;
    ptrdiff_t stream_bytes;
} kv_plan;

/* The ranges must be in bounds, and no byte that is written may be read or written twice. */
void kv_copy(const kv_plan *plan, ptrdiff_t src_start, ptrdiff_t dst_start, ptrdiff_t count);
