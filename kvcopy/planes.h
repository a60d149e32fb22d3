/* The inner loops: each copies a plane of rows x columns runs of contiguous bytes. */
#include <stdint.h>
#include <string.h>

/* SSE2 is part of x86-64, so nothing is detected at run time. */
#if !defined(KV_PORTABLE) && (defined(__SSE2__) || (defined(_M_X64) && !defined(_M_ARM64EC)))
#define KV_SSE2 1
#include <emmintrin.h>
#endif

#ifdef _MSC_VER
#define ALWAYS_INLINE static __forceinline
#else
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#endif

enum {
    LINE = 64,             /* bytes in a cache line */
    MIN_STREAM_RUN = 512,  /* shorter runs are mostly partial lines, which stream slowly */
    TILE_COLUMNS = 64
};

#ifdef KV_SSE2
ALWAYS_INLINE __m128i load(const char *src) { return _mm_loadu_si128((const __m128i *)src); }

/* Writes whole lines past the cache, which saves reading each one first. */
static void stream_run(char *dst, const char *src, ptrdiff_t bytes)
{
    ptrdiff_t at = (ptrdiff_t)((0 - (uintptr_t)dst) % LINE);
    memcpy(dst, src, (size_t)at);
    for (; at + LINE <= bytes; at += LINE) {
        __m128i a = load(src + at), b = load(src + at + 16);
        __m128i c = load(src + at + 32), d = load(src + at + 48);
        _mm_stream_si128((__m128i *)(dst + at), a);
        _mm_stream_si128((__m128i *)(dst + at + 16), b);
        _mm_stream_si128((__m128i *)(dst + at + 32), c);
        _mm_stream_si128((__m128i *)(dst + at + 48), d);
    }
    memcpy(dst + at, src + at, (size_t)(bytes - at));
}

static void finish_streaming(void) { _mm_sfence(); }

/* Transposes 8 x 8 two-byte elements. Three perfect shuffles swap the row and column bits. */
ALWAYS_INLINE void transpose_block(char *dst, ptrdiff_t dst_stride, const char *src,
                                   ptrdiff_t src_stride)
{
    __m128i lines[8], mixed[8];
    for (int i = 0; i < 8; i++)
        lines[i] = load(src + i * src_stride);
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < 4; i++) {
            mixed[2 * i] = _mm_unpacklo_epi16(lines[i], lines[i + 4]);
            mixed[2 * i + 1] = _mm_unpackhi_epi16(lines[i], lines[i + 4]);
        }
        for (int i = 0; i < 8; i++)
            lines[i] = mixed[i];
    }
    for (int i = 0; i < 8; i++)
        _mm_storeu_si128((__m128i *)(dst + i * dst_stride), lines[i]);
}
#else
static void stream_run(char *dst, const char *src, ptrdiff_t bytes)
{
    memcpy(dst, src, (size_t)bytes);
}

static void finish_streaming(void) {}

ALWAYS_INLINE void transpose_block(char *dst, ptrdiff_t dst_stride, const char *src,
                                   ptrdiff_t src_stride)
{
    for (int row = 0; row < 8; row++)
        for (int column = 0; column < 8; column++)
            memcpy(dst + row * dst_stride + 2 * column, src + column * src_stride + 2 * row, 2);
}
#endif

static void copy_long_runs(char *dst, const char *src, kv_axis rows, kv_axis columns,
                           ptrdiff_t run, int stream)
{
    for (ptrdiff_t row = 0; row < rows.length; row++)
        for (ptrdiff_t column = 0; column < columns.length; column++) {
            char *to = dst + row * rows.dst_stride + column * columns.dst_stride;
            const char *from = src + row * rows.src_stride + column * columns.src_stride;
            if (stream && run >= MIN_STREAM_RUN)
                stream_run(to, from, run);
            else
                memcpy(to, from, (size_t)run);
        }
}

/* A run of `move` to 2 * `move` bytes is two moves that may overlap. `move` is a constant.
   There is no software prefetch: it slowed the scattered writes of a transposed cache. */
ALWAYS_INLINE void copy_short_runs(char *dst, const char *src, kv_axis rows, kv_axis columns,
                                   ptrdiff_t run, ptrdiff_t move)
{
    for (ptrdiff_t row = 0; row < rows.length; row++)
        for (ptrdiff_t column = 0; column < columns.length; column++) {
            char *to = dst + row * rows.dst_stride + column * columns.dst_stride;
            const char *from = src + row * rows.src_stride + column * columns.src_stride;
            memcpy(to, from, (size_t)move);
            if (run > move)
                memcpy(to + run - move, from + run - move, (size_t)move);
        }
}

/* Two-byte elements, where the source is contiguous along rows and the destination along columns.
   Both lengths are at least 8. A last block that does not fit is moved back, and rewrites bytes. */
static void copy_transposed(char *dst, const char *src, kv_axis rows, kv_axis columns)
{
    for (ptrdiff_t tile = 0; tile < columns.length; tile += TILE_COLUMNS)
        for (ptrdiff_t r = 0; r < rows.length; r += 8)
            for (ptrdiff_t c = tile; c < tile + TILE_COLUMNS && c < columns.length; c += 8) {
                ptrdiff_t row = r + 8 <= rows.length ? r : rows.length - 8;
                ptrdiff_t column = c + 8 <= columns.length ? c : columns.length - 8;
                transpose_block(dst + row * rows.dst_stride + 2 * column, rows.dst_stride,
                                src + column * columns.src_stride + 2 * row, columns.src_stride);
            }
}

static void copy_plane(char *dst, const char *src, kv_axis rows, kv_axis columns, ptrdiff_t run,
                       int stream)
{
    if (run > 32)
        copy_long_runs(dst, src, rows, columns, run, stream);
    else if (run >= 16)
        copy_short_runs(dst, src, rows, columns, run, 16);
    else if (run >= 8)
        copy_short_runs(dst, src, rows, columns, run, 8);
    else if (run >= 4)
        copy_short_runs(dst, src, rows, columns, run, 4);
    else if (run == 2 && rows.src_stride == 2 && columns.dst_stride == 2 && rows.length >= 8 &&
             columns.length >= 8)
        copy_transposed(dst, src, rows, columns);
    else if (run >= 2)
        copy_short_runs(dst, src, rows, columns, run, 2);
    else
        copy_short_runs(dst, src, rows, columns, 1, 1);
}
