#include "pool.h"

#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "paging.h"

#define MIB ((int64_t)1 << 20)
/* Small tensors go to malloc, and the limit is checked once for this many bytes of them. */
#define SMALL_BYTES_PER_CHECK (MIB / 4)
/* The fastest that other code can fault pages in, which bounds how long the watchdog may sleep. */
#define FAULT_BYTES_PER_NANOSECOND 16
#define SHEDDING_HEADROOM (64 * MIB)
#define MOST_SLACK (16 * MIB)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static pthread_t owner;
static _Atomic enum { STOPPED, PAUSED, RUNNING } state;
static bool has_watchdog, is_watchdog_evicting;
static Reclaim reclaim;
static int statm = -1;
static int64_t evict_above, refuse_above, peak_resident, peak_live, refusal = -1;
static int64_t rise_base, rise, small_unchecked;
static int64_t file_resident, file_resident_when_shed;
static _Atomic int64_t freed_to_malloc;
static _Thread_local bool reclaiming, leaves_next_untouched;

static int64_t resident(void) {
    static int64_t last_bytes;
    char text[128], *next;
    ssize_t length = pread(statm, text, sizeof text - 1, 0);
    /* Zero would look like a process with all of its budget to spare. */
    if (length <= 0) return last_bytes;
    text[length] = 0;
    strtoll(text, &next, 10);
    int64_t bytes = strtoll(next, &next, 10) * sysconf(_SC_PAGESIZE);
    file_resident = strtoll(next, NULL, 10) * sysconf(_SC_PAGESIZE);
    if (file_resident < file_resident_when_shed) file_resident_when_shed = file_resident;
    if (bytes > peak_resident) peak_resident = bytes;
    return last_bytes = bytes;
}

static void trim_malloc(void) {
    freed_to_malloc = 0;
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

/* Reading a paged tensor from outside an op brings its pages back one by one, as a file's. */
static bool shed_paged_reads(void) {
    if (!paging_is_in_use() || file_resident < file_resident_when_shed + MIB) return false;
    paging_shed();
    resident();
    file_resident_when_shed = file_resident;
    return true;
}

/* Drops the lock meanwhile: evicting frees blocks, and may wait for other threads that do. */
static bool call_back(int64_t bytes, bool is_needed) {
    int64_t live_before = block_counts.live_bytes;
    Reclaim callback = reclaim;
    reclaiming = true;
    pthread_mutex_unlock(&lock);
    bool freed = callback(bytes, is_needed);
    pthread_mutex_lock(&lock);
    reclaiming = false;
    rise_base -= live_before - block_counts.live_bytes;
    return freed;
}

/* Evicts until `size` more bytes fit, counting cached pages as free. Returns the resident size. */
static int64_t make_room(int64_t size) {
    for (bool can_evict = !reclaiming;;) {
        int64_t now = resident();
        int64_t excess = now - block_counts.cached_bytes + size - evict_above;
        if (excess <= 0 || state != RUNNING) return now;
        if (shed_paged_reads()) continue;
        if (freed_to_malloc >= MIB) trim_malloc();
        else if (can_evict) can_evict = call_back(excess, true);
        else return now;
    }
}

/* Only the thread that started the pool is refused, or asked for more than is needed. */
static bool is_owners_request(void) {
    return state == RUNNING && !reclaiming && pthread_equal(pthread_self(), owner);
}

/* A pool that is exactly full gives up tails to fault in a body, and then a body to fault in tails.
 * Room for the cached tails ends that, but is worth only what was going to be evicted anyway. */
static int64_t evict_for_slack(int64_t now, int64_t size) {
    int64_t tails = blocks_cached_tail_bytes();
    int64_t excess = now - block_counts.cached_bytes + size - evict_above;
    int64_t wanted = excess + (tails < MOST_SLACK ? tails : MOST_SLACK);
    if (excess > 0 || wanted <= 0 || !is_owners_request()) return now;
    call_back(wanted, false);
    return make_room(size);
}

static bool must_refuse(int64_t now, int64_t size) {
    if (!is_owners_request()) return false;
    if (now - block_counts.cached_bytes + size <= refuse_above) return false;
    trim_malloc();
    if (resident() - block_counts.cached_bytes + size <= refuse_above) return false;
    refusal = size;
    return true;
}

static void *allocate_block(size_t size) {
    void *address = blocks_reuse(size);
    if (address) return address;
    int64_t now = evict_for_slack(make_room(size), size);
    if (must_refuse(now, size)) return NULL;
    if ((address = blocks_reuse(size))) return address;

    /* A generous limit is no reason to hoard: stay near the most that was ever live. */
    int64_t live = block_counts.live_bytes + size;
    int64_t most = live > peak_live ? live : peak_live;
    int64_t worth_holding = most + most / 16 + (most / 16 < 32 * MIB ? most / 16 : 32 * MIB);
    int64_t growth = worth_holding - block_counts.live_bytes - block_counts.cached_bytes;
    address = blocks_build(size, growth < evict_above - now ? growth : evict_above - now);
    resident();
    return address;
}

static bool admit_small(size_t bytes) {
    small_unchecked += bytes;
    if (small_unchecked < SMALL_BYTES_PER_CHECK) return true;
    small_unchecked = 0;
    int64_t now = make_room(bytes);
    blocks_release(now + bytes - evict_above);
    return !must_refuse(resident(), bytes);
}

void pool_leave_next_untouched(void) { leaves_next_untouched = true; }

int pool_allocate(void **result, size_t alignment, size_t bytes) {
    if (leaves_next_untouched) {
        leaves_next_untouched = false;
        return posix_memalign(result, PAGE_BYTES, bytes);
    }
    if (state == STOPPED || bytes > (size_t)1 << 56) return posix_memalign(result, alignment, bytes);
    pthread_mutex_lock(&lock);
    size_t size = blocks_size_for(bytes, alignment);
    bool admitted = size ? (*result = allocate_block(size)) != NULL : admit_small(bytes);
    if (block_counts.live_bytes > peak_live) peak_live = block_counts.live_bytes;
    if (block_counts.live_bytes - rise_base > rise) rise = block_counts.live_bytes - rise_base;
    pthread_mutex_unlock(&lock);
    if (!admitted) return ENOMEM;
    return size ? 0 : posix_memalign(result, alignment, bytes);
}

void pool_free(void *address) {
    if (blocks_may_own(address) || paging_is_in_use()) {
        pthread_mutex_lock(&lock);
        paging_on_free(address);
        bool ours = blocks_retire(address);
        if (ours && state == STOPPED) blocks_release(INT64_MAX);
        pthread_mutex_unlock(&lock);
        if (ours) return;
    }
    if (state != STOPPED) freed_to_malloc += malloc_usable_size(address);
    free(address);
}

/* The interpreter, NumPy and library code grow without passing through the pool. */
static void *watch(void *unused) {
    pthread_mutex_lock(&lock);
    while (state != STOPPED) {
        /* Each look stalls a compute thread, so the usual one reads the resident size only once. */
        int64_t now = resident();
        /* Such reads can outrun the disk's speed by far, so they go long before the limit is near. */
        if (state == RUNNING && now > evict_above - SHEDDING_HEADROOM && shed_paged_reads()) now = resident();
        if (now > evict_above) {
            blocks_release(now - evict_above);
            is_watchdog_evicting = true;
            now = make_room(0);
            is_watchdog_evicting = false;
            pthread_cond_broadcast(&changed);
            blocks_release(now - evict_above);
        }

        int64_t nanoseconds = (refuse_above - now) / FAULT_BYTES_PER_NANOSECOND;
        /* With nothing cached and nothing evictable, looking again soon would only take the GIL. */
        if (now > evict_above && !block_counts.cached_bytes) nanoseconds = 5000000;
        nanoseconds = nanoseconds < 500000 ? 500000 : nanoseconds > 100000000 ? 100000000 : nanoseconds;
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        nanoseconds += until.tv_nsec;
        until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
        pthread_cond_timedwait(&changed, &lock, &until);
    }
    has_watchdog = false;
    pthread_mutex_unlock(&lock);
    return unused;
}

/* The thread takes no signals, which the program expects on its own threads. */
static bool start_watchdog(void) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, watch, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (started) pthread_detach(thread);
    return started;
}

void pool_lock(void) { pthread_mutex_lock(&lock); }

void pool_unlock(void) { pthread_mutex_unlock(&lock); }

static void stop(void) {
    if (state != STOPPED) close(statm);
    statm = -1;
    state = STOPPED;
    blocks_release(INT64_MAX);
}

/* A child has no watchdog, and is not what the budget measures. */
static void after_fork_in_child(void) {
    stop();
    has_watchdog = is_watchdog_evicting = false;
    changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    pthread_mutex_unlock(&lock);
}

static void initialize(void) {
    blocks_init();
    pthread_atfork(pool_lock, pool_unlock, after_fork_in_child);
}

static bool leave_stopped_state(void) {
    /* A watchdog that hasn't yet noticed the last stop simply carries on. */
    if (!has_watchdog && !(has_watchdog = start_watchdog())) return false;
    if ((statm = open("/proc/self/statm", O_RDONLY | O_CLOEXEC)) < 0) return false;
    peak_live = 0;
    freed_to_malloc = MIB; /* it may hold any amount from before */
    return true;
}

bool pool_start(int64_t evict_line, int64_t refuse_line, Reclaim callback) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, initialize);
    pthread_mutex_lock(&lock);
    bool started = state == PAUSED || (state == STOPPED && leave_stopped_state());
    if (started) {
        evict_above = evict_line;
        refuse_above = refuse_line;
        reclaim = callback;
        owner = pthread_self();
        blocks_release(resident() - evict_above);
        peak_resident = 0;
        refusal = -1;
        state = RUNNING;
        /* The watchdog chose how long to sleep by the old lines. */
        pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&lock);
    return started;
}

void pool_pause(void) {
    pthread_mutex_lock(&lock);
    if (state == RUNNING) state = PAUSED;
    while (is_watchdog_evicting) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
}

void pool_stop(void) {
    pthread_mutex_lock(&lock);
    if (state == PAUSED) stop();
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

void pool_leave_headroom(int64_t bytes) {
    pthread_mutex_lock(&lock);
    if (state != STOPPED) blocks_release(resident() + bytes - evict_above);
    pthread_mutex_unlock(&lock);
}

PoolCounts pool_counts(void) {
    pthread_mutex_lock(&lock);
    int64_t now = state == STOPPED ? 0 : resident();
    PoolCounts counts = {block_counts, now, peak_resident};
    pthread_mutex_unlock(&lock);
    return counts;
}

int64_t pool_take_refusal(void) {
    pthread_mutex_lock(&lock);
    int64_t bytes = refusal;
    refusal = -1;
    pthread_mutex_unlock(&lock);
    return bytes;
}

int64_t pool_take_rise(void) {
    pthread_mutex_lock(&lock);
    int64_t bytes = rise;
    rise = 0;
    rise_base = block_counts.live_bytes;
    pthread_mutex_unlock(&lock);
    return bytes;
}
