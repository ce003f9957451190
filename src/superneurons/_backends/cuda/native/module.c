/* The GPUs' pools as a Python module. _pool.pyi documents it. */
#include "../../native/callback.h"

#include "allocator.h"
#include "directions.h"
#include "packing.h"

#define PARSE(...) \
    if (!PyArg_ParseTuple(arguments, __VA_ARGS__)) return NULL

static bool is_open(long device) {
    if (device < 0 || device >= MAX_DEVICES) return false;
    LOCKED(gpu, device);
    return gpu->is_open;
}

/* Converts an argument to a device's index, or raises. */
static int an_open_device(PyObject *argument, void *index) {
    long device = PyLong_AsLong(argument);
    if (is_open(device)) return *(int *)index = device, true;
    if (!PyErr_Occurred()) PyErr_Format(PyExc_RuntimeError, "The pool of cuda:%ld hasn't been opened.", device);
    return false;
}

static PyObject *open_pool(PyObject *module, PyObject *arguments) {
    const char *library;
    int device;
    long long card_bytes;
    unsigned long long reachable_by, in_use;
    PARSE("siLKK", &library, &device, &card_bytes, &reachable_by, &in_use);
    if (device < 0 || device >= MAX_DEVICES || !gpu_open(device) || !allocator_install(library)) Py_RETURN_FALSE;
    LOCKED(gpu, device);
    return PyBool_FromLong(allocator_open(gpu, card_bytes, reachable_by, in_use));
}

static PyObject *start(PyObject *module, PyObject *arguments) {
    int device;
    PyObject *callback;
    PARSE("O&O", an_open_device, &device, &callback);
    if (callback != Py_None) callback_set(callback);
    LOCKED(gpu, device);
    gpu->is_serving = true, gpu->make_room = callback != Py_None ? callback_call : NULL;
    Py_RETURN_NONE;
}

static PyObject *set_limit(PyObject *module, PyObject *arguments) {
    int device;
    long long limit_bytes, spare_bytes, mapping_bytes;
    PARSE("O&LLL", an_open_device, &device, &limit_bytes, &spare_bytes, &mapping_bytes);
    LOCKED(gpu, device);
    if (!gpu->make_room) Py_RETURN_NONE;
    gpu->limit_bytes = limit_bytes, gpu->pool.spare_bytes = spare_bytes;
    gpu->pool.heaps[ARENA].most_mapping_bytes = mapping_bytes;
    Py_RETURN_NONE;
}

static PyObject *pause_pool(PyObject *module, PyObject *arguments) {
    int device;
    PARSE("O&", an_open_device, &device);
    Gpu *gpu = allocator_lock(device);
    bool had_callback = gpu->make_room;
    gpu->limit_bytes = NO_LIMIT, gpu->make_room = NULL, gpu->pool.spare_bytes = 0;
    allocator_unlock();
    if (had_callback) callback_set(NULL); /* Otherwise it is another device's. */
    Py_RETURN_NONE;
}

static PyObject *stop(PyObject *module, PyObject *arguments) {
    int device;
    PARSE("i", &device);
    /* A process that is exiting needn't wait for the GPU, which may be stuck in a collective. */
    if (!Py_IsInitialized() || !is_open(device)) Py_RETURN_NONE;
    Py_BEGIN_ALLOW_THREADS
    Gpu *gpu = allocator_lock(device);
    if (!gpu->make_room) {
        gpu->is_serving = false, gpu->has_freed = true;
        pool_begin_step(&gpu->pool);
        allocator_shrink(gpu, SIZE_MAX, false);
    }
    allocator_unlock();
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *send_requests(PyObject *module, PyObject *arguments) {
    int where;
    PARSE("i", &where);
    destination = where;
    Py_RETURN_NONE;
}

static PyObject *counts(PyObject *module, PyObject *arguments) {
    int device;
    PARSE("O&", an_open_device, &device);
    Gpu *gpu = allocator_lock(device);
    long long allowance = allocator_allowance(gpu), live = gpu->pool.live_bytes;
    long long free_bytes = gpu->pool.heaps[ARENA].free_bytes, mapped = pool_mapped_bytes(&gpu->pool);
    long long their_live = gpu->statistics.theirs.stats[ACTIVE_BYTES][ALL_SIZES].current;
    long long their_reserved = gpu->statistics.theirs.stats[RESERVED_BYTES][ALL_SIZES].current;
    long long pauses = gpu->callbacks + gpu->statistics.ours.maps, advised = gpu->pool.advised;
    allocator_unlock();
    return Py_BuildValue("LLLLLLLL", live, free_bytes, mapped, their_live, their_reserved, allowance, pauses, advised);
}

static PyObject *take_rise(PyObject *module, PyObject *arguments) {
    int device;
    PARSE("O&", an_open_device, &device);
    LOCKED(gpu, device);
    long long bytes = gpu->highest_rise;
    gpu->rise = gpu->highest_rise = 0;
    return PyLong_FromLongLong(bytes);
}

static PyObject *contains(PyObject *module, PyObject *arguments) {
    int device;
    unsigned long long address;
    PARSE("O&K", an_open_device, &device, &address);
    LOCKED(gpu, device);
    return PyBool_FromLong(pool_contains(&gpu->pool, address));
}

static PyObject *has_place(PyObject *module, PyObject *arguments) {
    int device;
    long long size_bytes;
    PARSE("O&L", an_open_device, &device, &size_bytes);
    LOCKED(gpu, device);
    return PyBool_FromLong(allocator_has_place(gpu, size_bytes));
}

static PyObject *move(PyObject *module, PyObject *arguments) {
    int device;
    unsigned long long pointer, begin, end;
    PARSE("O&KKK", an_open_device, &device, &pointer, &begin, &end);
    LOCKED(gpu, device);
    return PyBool_FromLong(allocator_move(gpu, (DataPtr *)(uintptr_t)pointer, (Range){begin, end}));
}

static PyObject *idle_bytes(PyObject *module, PyObject *arguments) {
    int device;
    PARSE("O&", an_open_device, &device);
    LOCKED(gpu, device);
    return PyLong_FromSize_t(pool_idle_bytes(&gpu->pool));
}

static PyObject *shrink(PyObject *module, PyObject *arguments) {
    int device, is_flush;
    long long size_bytes;
    PARSE("O&Lp", an_open_device, &device, &size_bytes, &is_flush);
    Py_BEGIN_ALLOW_THREADS
    allocator_shrink(allocator_lock(device), size_bytes, is_flush);
    allocator_unlock();
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *close_gaps(PyObject *module, PyObject *arguments) {
    int device;
    PARSE("O&", an_open_device, &device);
    bool has_changed;
    Py_BEGIN_ALLOW_THREADS
    has_changed = allocator_close_gaps(allocator_lock(device));
    allocator_unlock();
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(has_changed);
}

/* It goes through PyTorch's binding, since C can't catch the exception that a broken context throws. */
static PyObject *empty_theirs(PyObject *module, PyObject *unused) {
    PyObject *cuda = PyImport_ImportModule("torch.cuda");
    if (!cuda) return NULL;
    Destination outer = destination;
    destination = IN_PYTORCH;
    PyObject *result = PyObject_CallMethod(cuda, "empty_cache", NULL);
    destination = outer;
    Py_DECREF(cuda);
    return result;
}

/* It keeps the GIL throughout, so that no other thread begins an op between the copy and the exchange. */
static PyObject *copy_and_exchange(PyObject *module, PyObject *arguments) {
    unsigned long long source_place, target_place, size_bytes;
    PARSE("KKK", &source_place, &target_place, &size_bytes);
    DataPtr *source = (DataPtr *)(uintptr_t)source_place, *target = (DataPtr *)(uintptr_t)target_place;
    int device = target->device_index;
    LOCKED(gpu, device);
    gpu_synchronize(device);
    gpu_copy(device, NULL, (uintptr_t)target->address, (uintptr_t)source->address, size_bytes);
    gpu_synchronize(device);
    DataPtr earlier = *source;
    *source = *target, *target = earlier;
    Py_RETURN_NONE;
}

static PyObject *layout(PyObject *module, PyObject *arguments) {
    int device;
    PARSE("O&", an_open_device, &device);
    LOCKED(gpu, device);
    size_t size = pool_list(&gpu->pool, NULL) * sizeof(Extent);
    PyObject *extents = PyBytes_FromStringAndSize(NULL, size);
    if (extents) pool_list(&gpu->pool, (Extent *)PyBytes_AsString(extents));
    return extents;
}

static PyObject *read_log(PyObject *module, PyObject *arguments) {
    int device;
    PARSE("O&", an_open_device, &device);
    LOCKED(gpu, device);
    int64_t count = gpu->pool.log_count < MAX_REQUESTS ? gpu->pool.log_count : 0;
    return PyBytes_FromStringAndSize((const char *)gpu->pool.log, count * sizeof(Request));
}

static PyObject *begin_step(PyObject *module, PyObject *arguments) {
    int device;
    PARSE("O&", an_open_device, &device);
    LOCKED(gpu, device);
    pool_begin_step(&gpu->pool);
    Py_RETURN_NONE;
}

static PyObject *advise(PyObject *module, PyObject *arguments) {
    int device;
    PyObject *table;
    PARSE("O&S", an_open_device, &device, &table);
    LOCKED(gpu, device);
    pool_advise(&gpu->pool, (const Advice *)PyBytes_AsString(table), PyBytes_Size(table) / sizeof(Advice));
    Py_RETURN_NONE;
}

static PyObject *pack(PyObject *module, PyObject *arguments) {
    PyObject *table;
    PARSE("O!", &PyByteArray_Type, &table);
    Request *blocks = (Request *)PyByteArray_AsString(table);
    return PyBool_FromLong(pack_lowest_first(blocks, PyByteArray_Size(table) / sizeof *blocks));
}

static PyObject *infer_directions(PyObject *module, PyObject *unused) {
    return PyBool_FromLong(directions_infer());
}

static PyMethodDef methods[] = {
    {"open", open_pool, METH_VARARGS},
    {"start", start, METH_VARARGS},
    {"set_limit", set_limit, METH_VARARGS},
    {"pause", pause_pool, METH_VARARGS},
    {"stop", stop, METH_VARARGS},
    {"send_requests", send_requests, METH_VARARGS},
    {"counts", counts, METH_VARARGS},
    {"take_rise", take_rise, METH_VARARGS},
    {"contains", contains, METH_VARARGS},
    {"has_place", has_place, METH_VARARGS},
    {"move", move, METH_VARARGS},
    {"idle_bytes", idle_bytes, METH_VARARGS},
    {"shrink", shrink, METH_VARARGS},
    {"close_gaps", close_gaps, METH_VARARGS},
    {"empty_theirs", empty_theirs, METH_NOARGS},
    {"copy_and_exchange", copy_and_exchange, METH_VARARGS},
    {"layout", layout, METH_VARARGS},
    {"read_log", read_log, METH_VARARGS},
    {"begin_step", begin_step, METH_VARARGS},
    {"advise", advise, METH_VARARGS},
    {"pack", pack, METH_VARARGS},
    {"infer_directions", infer_directions, METH_NOARGS},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_pool", NULL, -1, methods};

PyMODINIT_FUNC PyInit__pool(void) { return PyModule_Create(&definition); }
