/* Times a collective of MPI by the method of `podrun bench` (crates/cli/src/bench/timing.rs).
 * Usage: collectives NAME BYTES... Prints "bytes median_us" for each size.
 *
 * "update" is no collective: each rank adds to its own buffer, in huge pages. Any all-reduce must
 * read and write as much, so that measures the memory's bandwidth.
 *
 * Nor is "passes": each rank copies half of its buffer out, adds to the other half, and copies the
 * first back. An all-reduce of two private buffers does that, and moves it between cores too. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { BATCHES = 7, BATCH_BYTES = 16 << 20, MAX_CALLS_PER_BATCH = 2000, PAGE = 4096 };
static const double BATCH_BARRIER_SECS = 3e-3;
enum kind {
    ALL_REDUCE, SHARED_ALL_REDUCE, BROADCAST, ALL_GATHER, BARRIER, UPDATE, REDUCE_SCATTER, PASSES,
    KINDS
};
static const char *const NAMES[KINDS] = {"all-reduce", "shared-all-reduce", "broadcast",
                                         "all-gather", "barrier",           "update",
                                         "reduce-scatter", "passes"};
static int rank, ranks;

static int32_t pattern(size_t index, uint32_t round) {
    return (int32_t)((((uint32_t)index + round) * 2654435761u) >> 22);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static int ascending(const void *a, const void *b) {
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

/* The library's own allocator, and huge pages, as podrun's shared buffers have. */
static float *best_memory(size_t bytes) {
    char *memory;
    MPI_Alloc_mem((MPI_Aint)bytes, MPI_INFO_NULL, &memory);
    madvise(memory - (uintptr_t)memory % PAGE, bytes, MADV_HUGEPAGE);
    return (float *)memory;
}

/* Two streams and a prefetch keep more lines on their way than a plain loop, which is slower. */
static void update(float *buffer, int count) {
    enum { LINE = 16, AHEAD = 512 };
    float *halves[2] = {buffer, buffer + count / 2};
    for (int i = 0; i + LINE <= count / 2; i += LINE)
        for (int half = 0; half < 2; half++) {
            __builtin_prefetch(halves[half] + i + AHEAD);
            for (int lane = 0; lane < LINE; lane++) halves[half][i + lane] += 1;
        }
}

static void passes(float *buffer, int count) {
    enum { PIECE = 8 << 10 };
    static float memory[PIECE + PAGE] __attribute__((aligned(PAGE)));
    /* A copy is slow if both sides have nearly the same place in their pages. */
    float *restrict scratch = memory + ((uintptr_t)buffer + PAGE / 2) % PAGE / sizeof(float);
    for (int start = 0; start < count; start += 2 * PIECE) {
        int len = (count - start < 2 * PIECE ? count - start : 2 * PIECE) / 2;
        float *own = buffer + start, *other = own + len;
        memcpy(scratch, other, (size_t)len * sizeof(float));
        for (int i = 0; i < len; i++) scratch[i] = own[i] += scratch[i];
        memcpy(other, scratch, (size_t)len * sizeof(float));
    }
}

static int block_start(int count, int giver) {
    return giver * (count / ranks) + (giver < count % ranks ? giver : count % ranks);
}

static void reduce_scatter(float *buffer, float *block, int count) {
    int counts[ranks];
    for (int one = 0; one < ranks; one++)
        counts[one] = block_start(count, one + 1) - block_start(count, one);
    MPI_Reduce_scatter(buffer, block, counts, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void call(enum kind kind, float *buffer, float *gathered, int count) {
    switch (kind) {
    case REDUCE_SCATTER: reduce_scatter(buffer, gathered, count); break;
    case BROADCAST: MPI_Bcast(buffer, count, MPI_FLOAT, 0, MPI_COMM_WORLD); break;
    case ALL_GATHER:
        MPI_Allgather(buffer, count, MPI_FLOAT, gathered, count, MPI_FLOAT, MPI_COMM_WORLD);
        break;
    case BARRIER: MPI_Barrier(MPI_COMM_WORLD); break;
    case PASSES: passes(buffer, count); break;
    case UPDATE: update(buffer, count); break;
    default: MPI_Allreduce(MPI_IN_PLACE, buffer, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
}

static void check(const float *values, size_t count, uint32_t round, int factor, int addend) {
    size_t wrong = 0;
    for (size_t i = 0; i < count; i++)
        wrong += values[i] != (float)(factor * pattern(i, round) + addend);
    if (wrong) {
        fprintf(stderr, "%zu of %zu values are wrong\n", wrong, count);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static size_t most_calls(void) {
    double least = 1;
    for (int probe = 0; probe < 3; probe++) {
        double start = now();
        for (int count = 0; count < 4; count++) MPI_Barrier(MPI_COMM_WORLD);
        double spent = (now() - start) / 4;
        least = spent < least ? spent : least;
    }
    MPI_Allreduce(MPI_IN_PLACE, &least, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return least < BATCH_BARRIER_SECS ? (size_t)(BATCH_BARRIER_SECS / least) : 1;
}

static double median_seconds(enum kind kind, size_t bytes) {
    size_t count = bytes / sizeof(float), most = MAX_CALLS_PER_BATCH / (size_t)ranks;
    size_t calls = BATCH_BYTES / (bytes ? bytes : 1);
    size_t in_time = most_calls();
    most = in_time < most ? in_time : most;
    calls = calls < 1 ? 1 : calls > most ? most : calls;
    int is_special = kind == SHARED_ALL_REDUCE || kind == UPDATE;
    float *buffer = is_special ? best_memory(bytes) : calloc(count + 1, sizeof(float));
    float *gathered = calloc(kind == ALL_GATHER ? count * (size_t)ranks : count + 1, sizeof(float));
    if (!buffer || !gathered) MPI_Abort(MPI_COMM_WORLD, 1);
    double times[BATCHES + 1] = {0};
    uint32_t round = 0;
    for (int batch = 0; batch <= BATCHES; batch++) {
        for (size_t done = 0; done < calls; done++) {
            round++;
            for (size_t i = 0; i < count; i++) buffer[i] = (float)(pattern(i, round) + rank);
            MPI_Barrier(MPI_COMM_WORLD);
            double start = now();
            call(kind, buffer, gathered, (int)count);
            times[batch] += (now() - start) / (double)calls;
            MPI_Barrier(MPI_COMM_WORLD);
        }
        if (kind == ALL_GATHER)
            for (int giver = 0; giver < ranks; giver++)
                check(gathered + count * (size_t)giver, count, round, 1, giver);
        else if (kind == REDUCE_SCATTER) {
            int start = block_start((int)count, rank), end = block_start((int)count, rank + 1);
            check(gathered, (size_t)(end - start), round + (uint32_t)start, ranks,
                  ranks * (ranks - 1) / 2);
        } else if (kind == BROADCAST) check(buffer, count, round, 1, 0);
        else if (kind == UPDATE) check(buffer, count, round, 1, rank + 1);
        else if (kind != PASSES) check(buffer, count, round, ranks, ranks * (ranks - 1) / 2);
    }
    if (is_special) MPI_Free_mem(buffer);
    else free(buffer);
    free(gathered);
    MPI_Allreduce(MPI_IN_PLACE, times + 1, BATCHES, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    qsort(times + 1, BATCHES, sizeof(double), ascending);
    return times[1 + BATCHES / 2];
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    enum kind kind = 0;
    while (argc > 1 && kind < KINDS && strcmp(argv[1], NAMES[kind])) kind++;
    if (argc < 3 || kind == KINDS) MPI_Abort(MPI_COMM_WORLD, 2);
    for (int place = 2; place < argc; place++) {
        double seconds = median_seconds(kind, strtoull(argv[place], NULL, 10));
        if (rank == 0) printf("%s %f\n", argv[place], seconds * 1e6);
    }
    return MPI_Finalize();
}
