/* The pool as a Python module. _pool.pyi documents it. */
#include <Python.h>
#include <stdlib.h>

#include "../../native/callback.h"
#include "../../native/redirect.h"
#include "paging.h"
#include "pool.h"

static PyObject *attach(PyObject *module, PyObject *unused) {
    /* `free` goes first: it passes foreign pointers on, so it is harmless alone. */
    return PyBool_FromLong(redirect_import("libc10.so", "free", pool_free) &&
                           redirect_import("libc10.so", "posix_memalign", pool_allocate));
}

static PyObject *start(PyObject *module, PyObject *arguments) {
    long long evict_above, refuse_above;
    PyObject *callback;
    if (!PyArg_ParseTuple(arguments, "LLO", &evict_above, &refuse_above, &callback)) return NULL;
    if (!pool_start(evict_above, refuse_above, callback_call)) Py_RETURN_FALSE;
    callback_set(callback);
    Py_RETURN_TRUE;
}

static PyObject *pause_pool(PyObject *module, PyObject *unused) {
    /* The watchdog may be waiting for the GIL. */
    Py_BEGIN_ALLOW_THREADS
    pool_pause();
    Py_END_ALLOW_THREADS
    callback_set(NULL);
    Py_RETURN_NONE;
}

static PyObject *stop(PyObject *module, PyObject *unused) {
    pool_stop();
    Py_RETURN_NONE;
}

static PyObject *leave_headroom(PyObject *module, PyObject *bytes) {
    long long count = PyLong_AsLongLong(bytes);
    if (PyErr_Occurred()) return NULL;
    pool_leave_headroom(count);
    Py_RETURN_NONE;
}

static PyObject *leave_next_untouched(PyObject *module, PyObject *unused) {
    pool_leave_next_untouched();
    Py_RETURN_NONE;
}

static PyObject *counts(PyObject *module, PyObject *unused) {
    PoolCounts now = pool_counts();
    return Py_BuildValue("LLLLLLL", (long long)now.blocks.live_bytes, (long long)now.blocks.cached_bytes,
                         (long long)now.blocks.stitched_bytes, (long long)now.blocks.faulted_bytes,
                         (long long)now.resident_bytes, (long long)now.peak_resident_bytes,
                         (long long)now.blocks.building_nanoseconds);
}

static PyObject *take_refusal(PyObject *module, PyObject *unused) {
    int64_t bytes = pool_take_refusal();
    return bytes < 0 ? Py_NewRef(Py_None) : PyLong_FromLongLong(bytes);
}

static PyObject *take_rise(PyObject *module, PyObject *unused) { return PyLong_FromLongLong(pool_take_rise()); }

static PyObject *block_size(PyObject *module, PyObject *address) {
    void *pointer = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred()) return NULL;
    pool_lock();
    size_t size = blocks_live_size(pointer);
    pool_unlock();
    return PyLong_FromSize_t(size);
}

static PyObject *set_hash(PyObject *module, PyObject *arguments) {
    unsigned long long function, block_bytes;
    if (!PyArg_ParseTuple(arguments, "KK", &function, &block_bytes)) return NULL;
    paging_set_hash((Hash)function, block_bytes);
    Py_RETURN_NONE;
}

static PyObject *read_memory(PyObject *module, PyObject *arguments) {
    unsigned long long address;
    Py_buffer into;
    if (!PyArg_ParseTuple(arguments, "Kw*", &address, &into)) return NULL;
    /* Getting the GIL back takes longer than a small copy. */
    PyThreadState *thread = into.len > 128 << 10 ? PyEval_SaveThread() : NULL;
    paging_read_memory(into.buf, (char *)address, into.len);
    if (thread) PyEval_RestoreThread(thread);
    PyBuffer_Release(&into);
    Py_RETURN_NONE;
}

static PyObject *map_file(PyObject *module, PyObject *arguments) {
    unsigned long long owner, token, start, size, offset, expected;
    int is_borrowed, file;
    if (!PyArg_ParseTuple(arguments, "KKKKpiKK", &owner, &token, &start, &size, &is_borrowed, &file, &offset,
                          &expected))
        return NULL;
    pool_lock();
    Paged range = {(void *)owner, (char *)start, size, is_borrowed, token};
    bool mapped = paging_map_file(range, file, offset, expected);
    pool_unlock();
    return PyBool_FromLong(mapped);
}

static PyObject *restore(PyObject *module, PyObject *arguments) {
    unsigned long long owner, token, staging;
    if (!PyArg_ParseTuple(arguments, "KKK", &owner, &token, &staging)) return NULL;
    pool_lock();
    int64_t written = paging_restore((void *)owner, token, (char *)staging);
    pool_unlock();
    return PyLong_FromLongLong(written);
}

static PyObject *written_bytes(PyObject *module, PyObject *arguments) {
    unsigned long long owner, token;
    if (!PyArg_ParseTuple(arguments, "KK", &owner, &token)) return NULL;
    pool_lock();
    int64_t written = paging_written_bytes((void *)owner, token);
    pool_unlock();
    return PyLong_FromLongLong(written);
}

static PyObject *release_pages(PyObject *module, PyObject *arguments) {
    unsigned long long owner, token, at, size, offset, known;
    int file;
    if (!PyArg_ParseTuple(arguments, "KKKKiKK", &owner, &token, &at, &size, &file, &offset, &known)) return NULL;
    uint64_t checksum = known;
    pool_lock();
    int error = paging_release((void *)owner, token, at, size, file, offset, &checksum);
    pool_unlock();
    return Py_BuildValue("iK", error, (unsigned long long)checksum);
}

static PyObject *overlaps_another(PyObject *module, PyObject *arguments) {
    unsigned long long owner, start, size;
    if (!PyArg_ParseTuple(arguments, "KKK", &owner, &start, &size)) return NULL;
    pool_lock();
    bool overlaps = paging_overlaps_another((Paged){(void *)owner, (char *)start, size, true, 0});
    pool_unlock();
    return PyBool_FromLong(overlaps);
}

static PyObject *forget(PyObject *module, PyObject *arguments) {
    unsigned long long owner, token;
    if (!PyArg_ParseTuple(arguments, "KK", &owner, &token)) return NULL;
    pool_lock();
    paging_forget((void *)owner, token);
    pool_unlock();
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"attach", attach, METH_NOARGS, NULL},
    {"start", start, METH_VARARGS, NULL},
    {"pause", pause_pool, METH_NOARGS, NULL},
    {"stop", stop, METH_NOARGS, NULL},
    {"leave_headroom", leave_headroom, METH_O, NULL},
    {"leave_next_untouched", leave_next_untouched, METH_NOARGS, NULL},
    {"counts", counts, METH_NOARGS, NULL},
    {"take_refusal", take_refusal, METH_NOARGS, NULL},
    {"take_rise", take_rise, METH_NOARGS, NULL},
    {"block_size", block_size, METH_O, NULL},
    {"set_hash", set_hash, METH_VARARGS, NULL},
    {"read_memory", read_memory, METH_VARARGS, NULL},
    {"map_file", map_file, METH_VARARGS, NULL},
    {"restore", restore, METH_VARARGS, NULL},
    {"written_bytes", written_bytes, METH_VARARGS, NULL},
    {"release_pages", release_pages, METH_VARARGS, NULL},
    {"overlaps_another", overlaps_another, METH_VARARGS, NULL},
    {"forget", forget, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_pool", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__pool(void) { return PyModule_Create(&definition); }
