/* PyTorch's allocator gets a copy of its table of virtual methods in which some are ours. The Itanium C++ ABI
 * fixes that table's layout, and these positions in it are the same from torch 2.11 to 2.14.
 *
 * A request that we can't or mustn't serve goes on to the original method, under a cap that leaves out our
 * memory. So refusals are PyTorch's own errors, and graphs and `MemPool` get PyTorch's private pools. */
#include "allocator.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#define CUDA 1
#define METHODS 64
#define SEGMENT_BYTES ((int64_t)20 << 20) /* PyTorch may round a request up by this after checking its cap. */

typedef struct {
    int8_t device_type, device_index;
    int64_t id;
} CudaStream;

typedef struct {
    uint64_t first, second;
} PoolId;

typedef struct {
    int8_t type, index;
} Device;

/* One that takes requests just now: that of a graph being captured, or a `MemPool` in use. */
typedef struct {
    int8_t device;
    PoolId id;
    pthread_t thread;
    Stream stream; /* The one that its graph captures, or NULL if it has no graph. */
} PrivatePool;

typedef void (*Deleter)(void *);

typedef union {
    void *words[2 + METHODS];
    struct {
        void *offset_and_type[2], *destructors[2];
        DataPtr (*allocate)(void *, size_t);
        void *is_simple_data_ptr;
        Deleter (*raw_deleter)(void *);
        void *copy_data, *initialized;
        void (*empty_cache)(void *, PoolId);
        void *record_any_stream;
        DeviceStats *(*get_stats)(DeviceStats *, void *, int8_t); /* On x86-64 a struct's place comes first. */
        void (*reset_totals)(void *, int8_t);
        void (*reset_peaks)(void *, int8_t);
        void *get_memory_info;
        void *(*raw_alloc)(void *, size_t);
        void *(*raw_alloc_with_stream)(void *, size_t, Stream);
        void (*raw_delete)(void *, void *);
        void *init;
        double (*get_fraction)(void *, int8_t);
        void (*set_fraction)(void *, double, int8_t);
        void *segment_sizes, *enable, *is_enabled;
        void (*cache_info)(void *, int8_t, size_t *);
        void *get_base_allocation;
        void (*record_stream)(void *, const DataPtr *, CudaStream);
        void *snapshot;
        void (*begin_private_pool)(void *, int8_t, PoolId, void *);
        void (*end_private_pool)(void *, int8_t, PoolId);
    };
} Methods;

static Methods theirs, ours;
static void *allocator;
static int8_t (*current_device)(void);
static CudaStream (*current_cuda_stream)(int8_t);
static Stream (*handle_of)(const CudaStream *);
static bool (*is_profiling)(void);
static void (*tell_profiler)(void *, int64_t, size_t, size_t, Device);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Gpu gpus[MAX_DEVICES];
static int gpu_count; /* One more than the highest index that has been opened. */
static PrivatePool *private_pools;
static size_t private_pool_count;
static bool is_forked_child;

_Thread_local Destination destination;
static _Thread_local int callback_depth;

Gpu *allocator_lock(int device) {
    pthread_mutex_lock(&lock);
    return &gpus[device];
}

void allocator_unlock(void) { pthread_mutex_unlock(&lock); }

static void lock_for_fork(void) { pthread_mutex_lock(&lock); }

static void unlock_in_child(void) {
    is_forked_child = true;
    allocator_unlock();
}

static int8_t index_of(const Gpu *gpu) { return gpu - gpus; }

static Stream current_stream(int8_t device) {
    CudaStream stream = current_cuda_stream(device);
    return handle_of(&stream);
}

static bool is_in_bindings(void *code) {
    Dl_info place;
    return dladdr(code, &place) && strstr(place.dli_fname, "libtorch_python");
}

/* Figures */

static void read_theirs(Gpu *gpu) {
    DeviceStats raw;
    statistics_consume(&gpu->statistics, theirs.get_stats(&raw, allocator, index_of(gpu)));
}

/* Brings the figures up to date with the pool's mappings, and with any new peak. */
static void update_figures(Gpu *gpu) {
    Statistics *statistics = &gpu->statistics;
    for (int kind = SMALL; kind <= ARENA; kind++) {
        const Heap *heap = &gpu->pool.heaps[kind];
        int sizes = kind == SMALL ? SMALL_SIZES : LARGE_SIZES;
        int64_t bytes = heap->mapped_bytes - statistics->ours.stats[RESERVED_BYTES][sizes].current;
        int64_t mappings = heap->mappings.count - statistics->ours.stats[SEGMENTS][sizes].current;
        if (!bytes) continue;
        statistics_add(statistics, RESERVED_BYTES, kind == SMALL, bytes);
        statistics_add(statistics, SEGMENTS, kind == SMALL, mappings);
        *(bytes > 0 ? &statistics->ours.maps : &statistics->ours.unmaps) += 1;
    }
    if (statistics_may_have_peaked(statistics)) {
        read_theirs(gpu);
        statistics_update_peaks(statistics);
    }
}

/* Counts a block that was taken, for a `sign` of 1, or freed, for -1. It lets go of the lock. */
static void count_and_unlock(Gpu *gpu, void *address, size_t requested, int sign) {
    Statistics *statistics = &gpu->statistics;
    int64_t change = sign * (int64_t)pool_rounded(requested);
    int64_t changes[STATS] = {[BLOCKS] = sign, [ACTIVE] = sign, [BLOCK_BYTES] = change, [ACTIVE_BYTES] = change,
                              [ASKED_BYTES] = sign * (int64_t)requested};
    for (int stat = 0; stat < STATS; stat++)
        if (changes[stat]) statistics_add(statistics, stat, requested <= SMALL_BYTES, changes[stat]);
    if (sign > 0) update_figures(gpu);
    if (!callback_depth && (gpu->rise += change) > gpu->highest_rise) gpu->highest_rise = gpu->rise;
    size_t live = gpu->pool.live_bytes + statistics->theirs.stats[BLOCK_BYTES][ALL_SIZES].current;
    size_t reserved = pool_mapped_bytes(&gpu->pool) + statistics->theirs.stats[RESERVED_BYTES][ALL_SIZES].current;
    allocator_unlock();
    if (is_profiling()) tell_profiler(address, change, live, reserved, (Device){CUDA, index_of(gpu)});
}

/* The limit */

static double users_fraction_of(const Gpu *gpu) {
    return gpu->forwarding ? gpu->users_fraction : theirs.get_fraction(allocator, index_of(gpu));
}

static int64_t limit_of(const Gpu *gpu) {
    int64_t users_bytes = users_fraction_of(gpu) * gpu->card_bytes;
    return users_bytes < gpu->limit_bytes ? users_bytes : gpu->limit_bytes;
}

int64_t allocator_allowance(Gpu *gpu) {
    read_theirs(gpu);
    int64_t their_bytes = gpu->statistics.theirs.stats[RESERVED_BYTES][ALL_SIZES].current;
    return limit_of(gpu) - their_bytes - (int64_t)pool_mapped_bytes(&gpu->pool);
}

static size_t allowance_of(const Pool *pool) {
    Gpu *gpu = (Gpu *)pool;
    /* What PyTorch's allocator is adding on another thread isn't in its figures yet. */
    int64_t bytes = gpu->forwarding ? 0 : allocator_allowance(gpu);
    return bytes > 0 ? bytes : 0;
}

static bool has_private_pool(const Gpu *gpu) {
    for (size_t at = 0; at < private_pool_count; at++)
        if (private_pools[at].device == index_of(gpu)) return true;
    return false;
}

/* Returns whether the pool may work on this stream just now. A hole keeps its stream's handle, so that has to
 * be one of PyTorch's, which are never destroyed. Those have the number 0, or an odd one. */
static bool may_use(const Gpu *gpu, Stream stream) {
    CudaStream current = current_cuda_stream(index_of(gpu));
    return !has_private_pool(gpu) && (!stream || (stream == handle_of(&current) && current.id & 1));
}

/* Returns whether this thread may wait for a device, which would break any capture. The default stream can't
 * be captured, and another thread may be about to begin on any other. A forked child has no use of CUDA. */
static bool may_wait(void) {
    if (is_forked_child) return false;
    for (size_t at = 0; at < private_pool_count; at++) {
        PrivatePool each = private_pools[at];
        if (each.stream && (!pthread_equal(each.thread, pthread_self()) || gpu_is_capturing(each.device, each.stream)))
            return false;
    }
    return true;
}

void allocator_shrink(Gpu *gpu, size_t bytes, bool is_flush) {
    if (!may_wait()) return;
    gpu->has_freed = false;
    if (!pool_shrink(&gpu->pool, bytes)) return;
    gpu->statistics.ours.synchronizations++;
    gpu->statistics.ours.flushes += is_flush;
    update_figures(gpu);
}

static bool call_back(Gpu *gpu, size_t size, bool is_in_pool) {
    MakeRoom make_room = gpu->make_room;
    if (!make_room) return false;
    gpu->callbacks++;
    allocator_unlock();
    Destination outer = destination;
    callback_depth++, destination = IN_POOL;
    bool has_helped = make_room(size, is_in_pool);
    callback_depth--, destination = outer;
    allocator_lock(index_of(gpu));
    return has_helped;
}

/* Requests */

static void end_forwarding(Gpu **forwarded) {
    Gpu *gpu = allocator_lock(index_of(*forwarded));
    if (!--gpu->forwarding) theirs.set_fraction(allocator, gpu->users_fraction, index_of(gpu));
    read_theirs(gpu);
    statistics_update_peaks(&gpu->statistics);
    allocator_unlock();
}

static void cap_theirs(const Gpu *gpu) {
    int64_t cap_bytes = limit_of(gpu) - (int64_t)pool_mapped_bytes(&gpu->pool);
    if (gpu->limit_bytes != NO_LIMIT) cap_bytes -= SEGMENT_BYTES;
    theirs.set_fraction(allocator, cap_bytes > 0 ? (double)cap_bytes / gpu->card_bytes : 0, index_of(gpu));
}

/* Has PyTorch's allocator serve a request, or throw. It lets go of the lock. */
static void *forward_and_unlock(Gpu *gpu, size_t size, Stream stream, DataPtr *pointer) {
    gpu->users_fraction = users_fraction_of(gpu);
    gpu->forwarding++;
    cap_theirs(gpu);
    allocator_unlock();
    __attribute__((cleanup(end_forwarding))) Gpu *forwarded = gpu;
    if (!pointer) return theirs.raw_alloc_with_stream(allocator, size, stream);
    return (*pointer = theirs.allocate(allocator, size)).address;
}

static uintptr_t take_from_pool(Gpu *gpu, size_t size, Stream stream) {
    uintptr_t address;
    Need need = destination == IN_POOL_FOR_GOOD ? LASTING : ORDINARY;
    while (!(address = pool_take(&gpu->pool, size, stream, need))) {
        update_figures(gpu);
        if (!call_back(gpu, pool_rounded(size), true)) break;
        if (has_private_pool(gpu)) return 0;
    }
    if (address || (address = pool_take(&gpu->pool, size, stream, LAST_RESORT)) || !may_wait()) return address;
    allocator_shrink(gpu, SIZE_MAX, true);
    allocator_unlock();
    theirs.empty_cache(allocator, (PoolId){0});
    allocator_lock(index_of(gpu));
    address = pool_take(&gpu->pool, size, stream, LAST_RESORT);
    if (!address) allocator_shrink(gpu, SIZE_MAX, false);
    return address;
}

static void make_room_beside_pool(Gpu *gpu, size_t size) {
    int64_t bytes = size + 2 * SEGMENT_BYTES;
    while (allocator_allowance(gpu) < bytes && may_wait()) {
        if (call_back(gpu, bytes, false)) continue;
        allocator_shrink(gpu, SIZE_MAX, true);
        return;
    }
}

/* A device can't reach mapped memory of another unless it is told, whatever peer access PyTorch turns on. */
static void admit(int device) {
    for (Gpu *gpu = gpus; gpu < gpus + gpu_count; gpu++) {
        uint64_t peer = gpu->reachable_by & ~gpu->pool.heaps[ARENA].peers & (uint64_t)1 << device;
        for (int kind = SMALL; peer && kind <= ARENA; kind++) heap_share(&gpu->pool.heaps[kind], peer);
    }
}

static void release(void *address);

/* Serves a request on the current device, and fills `pointer` if there is one. */
static void *serve(size_t size, const Stream *given_stream, DataPtr *pointer) {
    int8_t device = current_device();
    Stream stream = given_stream ? *given_stream : current_stream(device);
    Gpu *gpu = allocator_lock(device);
    admit(device);
    if (!gpu->is_serving && gpu->has_freed) allocator_shrink(gpu, SIZE_MAX, false);
    if (!size || size > (size_t)gpu->card_bytes || (!gpu->is_serving && !pool_mapped_bytes(&gpu->pool))) {
        allocator_unlock();
        if (!pointer) return theirs.raw_alloc_with_stream(allocator, size, stream);
        return (*pointer = theirs.allocate(allocator, size)).address;
    }
    void *address = NULL;
    if (!gpu->is_serving || !may_use(gpu, stream) || destination == IN_PYTORCH) make_room_beside_pool(gpu, size);
    else address = (void *)take_from_pool(gpu, size, stream);
    if (!address) return forward_and_unlock(gpu, size, stream, pointer);
    count_and_unlock(gpu, address, size, 1);
    if (pointer) *pointer = (DataPtr){address, release, address, CUDA, device};
    return address;
}

/* Returns the device whose pool an address is in, with the lock held, or else NULL. */
static Gpu *lock_owner(void *address) {
    allocator_lock(0);
    for (Gpu *gpu = gpus; gpu < gpus + gpu_count; gpu++)
        if (pool_contains(&gpu->pool, (uintptr_t)address)) return gpu;
    allocator_unlock();
    return NULL;
}

static void release(void *address) {
    Gpu *gpu = lock_owner(address);
    size_t requested = gpu ? pool_give(&gpu->pool, (uintptr_t)address) : 0;
    if (requested) {
        gpu->has_freed = true;
        if (!is_forked_child && !private_pool_count) pool_mark_last_free(&gpu->pool);
        return count_and_unlock(gpu, address, requested, -1);
    }
    if (gpu) allocator_unlock();
    theirs.raw_delete(allocator, address); /* It throws if the block is nobody's. */
}

bool allocator_has_place(Gpu *gpu, size_t size) {
    Stream stream = current_stream(index_of(gpu));
    bool has_place = !may_use(gpu, stream) || pool_has_place(&gpu->pool, size, stream);
    update_figures(gpu);
    return has_place;
}

bool allocator_move(Gpu *gpu, DataPtr *pointer, Range barred) {
    Stream stream = current_stream(index_of(gpu));
    if (pointer->deleter != release || pointer->context != pointer->address || !may_use(gpu, stream)) return false;
    uintptr_t address = pool_move(&gpu->pool, (uintptr_t)pointer->address, barred, stream);
    if (address) pointer->address = pointer->context = (void *)address;
    return address;
}

bool allocator_close_gaps(Gpu *gpu) {
    Stream stream = current_stream(index_of(gpu));
    if (!may_wait() || !may_use(gpu, stream)) return false;
    gpu->statistics.ours.synchronizations++;
    bool has_changed = pool_close_gaps(&gpu->pool, stream);
    update_figures(gpu);
    return has_changed;
}

/* The methods */

static DataPtr allocate(void *self, size_t size) {
    DataPtr pointer;
    serve(size, NULL, &pointer);
    return pointer;
}

static void *raw_alloc(void *self, size_t size) { return serve(size, NULL, NULL); }

static void *raw_alloc_with_stream(void *self, size_t size, Stream stream) { return serve(size, &stream, NULL); }

static void raw_delete(void *self, void *address) { release(address); }

/* Native code frees what `allocate` gave it with this. PyTorch's bindings never call it: they compare it with
 * the deleters of a private pool's tensors, which are the original. */
static Deleter raw_deleter(void *self) {
    return is_in_bindings(__builtin_return_address(0)) ? theirs.raw_deleter(self) : release;
}

static void record_stream(void *self, const DataPtr *pointer, CudaStream stream) {
    Stream handle = handle_of(&stream);
    Gpu *gpu = lock_owner(pointer->address);
    if (!gpu) return theirs.record_stream(self, pointer, stream);
    pool_record_stream(&gpu->pool, (uintptr_t)pointer->address, stream.device_index, handle);
    allocator_unlock();
}

static void empty_cache(void *self, PoolId pool) {
    theirs.empty_cache(self, pool);
    if (pool.first || pool.second || destination == IN_PYTORCH) return;
    allocator_lock(0);
    for (Gpu *gpu = gpus; gpu < gpus + gpu_count; gpu++)
        if (gpu->is_open) allocator_shrink(gpu, SIZE_MAX, false);
    allocator_unlock();
}

static DeviceStats *get_stats(DeviceStats *raw, void *self, int8_t device) {
    theirs.get_stats(raw, self, device);
    statistics_merge(&allocator_lock(device)->statistics, raw);
    allocator_unlock();
    return raw;
}

static void reset_peaks(void *self, int8_t device) {
    theirs.reset_peaks(self, device);
    Gpu *gpu = allocator_lock(device);
    read_theirs(gpu);
    statistics_reset_peaks(&gpu->statistics);
    allocator_unlock();
}

static void reset_totals(void *self, int8_t device) {
    theirs.reset_totals(self, device);
    statistics_reset_totals(&allocator_lock(device)->statistics);
    allocator_unlock();
}

/* These two hide the cap that another thread's request is being forwarded under. */
static double get_fraction(void *self, int8_t device) {
    if (device < 0 || device >= MAX_DEVICES) return theirs.get_fraction(self, device);
    LOCKED(gpu, device);
    return users_fraction_of(gpu);
}

static void set_fraction(void *self, double fraction, int8_t device) {
    if (device < 0 || device >= MAX_DEVICES) return theirs.set_fraction(self, fraction, device);
    LOCKED(gpu, device);
    if (!gpu->forwarding || !(0 <= fraction && fraction <= 1)) return theirs.set_fraction(self, fraction, device);
    gpu->users_fraction = fraction;
    cap_theirs(gpu);
}

/* cuDNN asks this how large a workspace it may try in a search. With all that the card has free, it would have
 * everything evicted, and might choose an algorithm that leaves no room for anything else. */
static void cache_info(void *self, int8_t device, size_t *largest_bytes) {
    theirs.cache_info(self, device, largest_bytes);
    LOCKED(gpu, device);
    if (gpu->is_open && gpu->limit_bytes != NO_LIMIT) *largest_bytes = limit_of(gpu) / 4;
}

static void begin_private_pool(void *self, int8_t device, PoolId pool, void *filter) {
    theirs.begin_private_pool(self, device, pool, filter);
    /* A graph begins its own pool, and `use_mem_pool` is a binding. */
    Stream captured = is_in_bindings(__builtin_return_address(0)) ? NULL : current_stream(device);
    PrivatePool begun = {device, pool, pthread_self(), captured};
    allocator_lock(device);
    private_pools = resized(private_pools, (private_pool_count + 1) * sizeof begun);
    private_pools[private_pool_count++] = begun;
    allocator_unlock();
}

static void end_private_pool(void *self, int8_t device, PoolId pool) {
    theirs.end_private_pool(self, device, pool);
    allocator_lock(device);
    /* It isn't listed if it began before the methods were replaced. */
    for (size_t at = private_pool_count; at--;) {
        PrivatePool each = private_pools[at];
        if (each.device != device || each.id.first != pool.first || each.id.second != pool.second) continue;
        private_pools[at] = private_pools[--private_pool_count];
        break;
    }
    allocator_unlock();
}

bool allocator_install(const char *path) {
    if (allocator) return true;
    void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    if (!library) return false;
    void ***const *instance = dlsym(library, "_ZN3c104cuda20CUDACachingAllocator9allocatorE");
    current_device = dlsym(library, "_ZN3c104cuda14current_deviceEv");
    current_cuda_stream = dlsym(library, "_ZN3c104cuda20getCurrentCUDAStreamEa");
    handle_of = dlsym(library, "_ZNK3c104cuda10CUDAStream6streamEv");
    is_profiling = dlsym(library, "_ZN3c1022memoryProfilingEnabledEv");
    tell_profiler = dlsym(library, "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE");
    if (!instance || !current_device || !current_cuda_stream || !handle_of || !is_profiling || !tell_profiler)
        return false;

    allocator = *instance;
    memcpy(&theirs, **instance - 2, sizeof theirs);
    ours = theirs;
    ours.allocate = allocate, ours.raw_deleter = raw_deleter, ours.raw_delete = raw_delete;
    ours.raw_alloc = raw_alloc, ours.raw_alloc_with_stream = raw_alloc_with_stream;
    ours.record_stream = record_stream, ours.empty_cache = empty_cache;
    ours.get_stats = get_stats, ours.reset_peaks = reset_peaks, ours.reset_totals = reset_totals;
    ours.get_fraction = get_fraction, ours.set_fraction = set_fraction, ours.cache_info = cache_info;
    ours.begin_private_pool = begin_private_pool, ours.end_private_pool = end_private_pool;
    pthread_atfork(lock_for_fork, allocator_unlock, unlock_in_child);
    __atomic_store_n(*instance, ours.words + 2, __ATOMIC_RELEASE);
    return true;
}

bool allocator_open(Gpu *gpu, int64_t card_bytes, uint64_t reachable_by, uint64_t devices_in_use) {
    if (gpu->is_open) return true;
    int device = index_of(gpu);
    if (!pool_open(&gpu->pool, device, card_bytes, allowance_of)) return false;
    gpu->is_open = true, gpu->card_bytes = card_bytes, gpu->limit_bytes = NO_LIMIT, gpu->reachable_by = reachable_by;
    if (device >= gpu_count) gpu_count = device + 1;
    for (; devices_in_use; devices_in_use &= devices_in_use - 1) admit(__builtin_ctzll(devices_in_use));
    return true;
}
