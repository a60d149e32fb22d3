/* Turns each pair into the fewest loops that cover it, and shares those among threads. */
#include <stddef.h>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <process.h>
#include <windows.h>
#else
#include <pthread.h>
#endif

#include "kernel.h"
#include "planes.h"

enum { THREAD_LIMIT = 16 };

/* One thread's part of a call. */
typedef struct {
    const kv_plan *plan;
    ptrdiff_t src_start, dst_start, count;
    ptrdiff_t part, parts;
    int stream;
} share;

static void copy_loops(char *dst, const char *src, const kv_axis *loops, int depth, ptrdiff_t run,
                       int stream)
{
    static const kv_axis once = {1, 0, 0};
    if (depth <= 2) {
        copy_plane(dst, src, depth == 2 ? loops[0] : once, depth ? loops[depth - 1] : once, run,
                   stream);
        return;
    }
    for (ptrdiff_t i = 0; i < loops->length; i++)
        copy_loops(dst + i * loops->dst_stride, src + i * loops->src_stride, loops + 1, depth - 1,
                   run, stream);
}

/* Drops axes of length one and joins those that continue each other. Returns the loops left. */
static int collapse(const kv_pair *pair, ptrdiff_t count, kv_axis *loops)
{
    int depth = 0;
    for (int i = 0; i < pair->rank; i++) {
        kv_axis axis = pair->axes[i];
        if (i == pair->token_axis)
            axis.length = count;
        if (axis.length == 1)
            continue;
        if (depth && loops[depth - 1].src_stride == axis.length * axis.src_stride &&
            loops[depth - 1].dst_stride == axis.length * axis.dst_stride)
            axis.length *= loops[--depth].length;
        loops[depth++] = axis;
    }
    return depth;
}

static void copy_pair(const kv_pair *pair, const share *work, ptrdiff_t part)
{
    const kv_axis *tokens = &pair->axes[pair->token_axis];
    const char *src = pair->src + work->src_start * tokens->src_stride;
    char *dst = pair->dst + work->dst_start * tokens->dst_stride;
    ptrdiff_t run = pair->element_bytes;
    kv_axis loops[KV_MAX_RANK];
    int depth = collapse(pair, work->count, loops);

    if (depth && work->parts > 1) {
        ptrdiff_t begin = loops->length * part / work->parts;
        loops->length = loops->length * (part + 1) / work->parts - begin;
        if (!loops->length)
            return;
        src += begin * loops->src_stride;
        dst += begin * loops->dst_stride;
    } else if (part) {
        return;
    }
    if (depth && loops[depth - 1].src_stride == run && loops[depth - 1].dst_stride == run)
        run *= loops[--depth].length;
    copy_loops(dst, src, loops, depth, run, work->stream);
}

static void copy_share(const share *work)
{
    /* Parts rotate from pair to pair, which evens out loops that do not divide. */
    for (ptrdiff_t i = 0, part = work->part; i < work->plan->pair_count; i++) {
        copy_pair(&work->plan->pairs[i], work, part);
        if (++part == work->parts)
            part = 0;
    }
    if (work->stream)
        finish_streaming();
}

#ifdef _WIN32
typedef HANDLE thread;

static unsigned __stdcall thread_main(void *work)
{
    copy_share(work);
    return 0;
}

static int start_thread(thread *handle, share *work)
{
    *handle = (HANDLE)_beginthreadex(NULL, 0, thread_main, work, 0, NULL);
    return *handle != NULL;
}

static void join_thread(thread handle)
{
    WaitForSingleObject(handle, INFINITE);
    CloseHandle(handle);
}
#else
typedef pthread_t thread;

static void *thread_main(void *work)
{
    copy_share(work);
    return NULL;
}

static int start_thread(thread *handle, share *work)
{
    return pthread_create(handle, NULL, thread_main, work) == 0;
}

static void join_thread(thread handle) { pthread_join(handle, NULL); }
#endif

void kv_copy(const kv_plan *plan, ptrdiff_t src_start, ptrdiff_t dst_start, ptrdiff_t count)
{
    ptrdiff_t bytes = plan->token_bytes * count;
    if (!bytes)
        return;
    ptrdiff_t parts = (bytes + plan->scattered_runs * LINE) / plan->bytes_per_thread;
    if (parts > plan->max_threads)
        parts = plan->max_threads;
    if (parts > THREAD_LIMIT)
        parts = THREAD_LIMIT;
    if (parts < 1)
        parts = 1;

    share shares[THREAD_LIMIT];
    thread threads[THREAD_LIMIT];
    int started = 0;
    for (ptrdiff_t part = parts - 1; part >= 0; part--) {
        share work = {plan, src_start, dst_start, count, part, parts, bytes >= plan->stream_bytes};
        shares[part] = work;
        /* The caller does the first part, and any for which no thread could be had. */
        if (part && start_thread(&threads[started], &shares[part]))
            started++;
        else
            copy_share(&shares[part]);
    }
    while (started)
        join_thread(threads[--started]);
}
