// Timed mode's disk. It serves the reads and writes of files that go straight to or from pinned memory.
#include "disk.h"

#include <dlfcn.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/uio.h>

#include "machine.h"

using namespace model_gpu;

namespace {

bool has_disk() { return !settings().is_computing && settings().disk_bytes_per_second > 0; }

template <typename Function>
Function* real(Function*, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

// Takes the disk's time. As on the link, only small amounts are really moved, so a file is all but empty.
ssize_t transfer(int file, const void* buffer, size_t size_bytes, off64_t offset, bool is_write, auto move) {
  // This comes before the lock, which a forked child may have inherited shut.
  if (!has_disk() || reinterpret_cast<uintptr_t>(buffer) % getpagesize()) return move();
  if (!LockedMachine()->pinned.contains(buffer)) return move();
  LockedMachine machine;
  struct stat status;
  if (fstat(file, &status) || !S_ISREG(status.st_mode)) return move();
  ssize_t moved_bytes = size_bytes;
  if (size_bytes <= settings().largest_real_copy_bytes) {
    moved_bytes = move();
  } else if (!is_write) {
    moved_bytes = std::clamp<ssize_t>(status.st_size - offset, 0, size_bytes);
  } else if (offset + moved_bytes > status.st_size && ftruncate(file, offset + moved_bytes)) {
    return -1;
  }
  if (moved_bytes <= 0) return moved_bytes;
  if (role == Role::kUnknown && gettid() != getpid()) role = Role::kServesDisk;
  disk_calls += role == Role::kServesDisk;
  (is_write ? machine->counts.bytes_to_disk : machine->counts.bytes_from_disk) += moved_bytes;
  HostTime& host = machine->host;
  double seconds = moved_bytes / settings().disk_bytes_per_second;
  host.wait_until(machine->disk.book(host.now_seconds(), seconds, host.shared_seconds()));
  return moved_bytes;
}

}  // namespace

// Python's `os.preadv` calls one of the first two, by the age of its C library.
ssize_t preadv64(int file, const iovec* buffers, int count, off64_t offset) {
  return preadv64v2(file, buffers, count, offset, 0);
}

ssize_t preadv64v2(int file, const iovec* buffers, int count, off64_t offset, int flags) {
  static auto* read = real(preadv64v2, "preadv64v2");
  auto move = [&] { return read(file, buffers, count, offset, flags); };
  return count == 1 ? transfer(file, buffers->iov_base, buffers->iov_len, offset, false, move) : move();
}

ssize_t pwrite64(int file, const void* buffer, size_t size_bytes, off64_t offset) {
  static auto* write = real(pwrite64, "pwrite64");
  return transfer(file, buffer, size_bytes, offset, true, [&] { return write(file, buffer, size_bytes, offset); });
}

int statvfs64(const char* path, struct statvfs64* status) noexcept {
  static auto* describe = real(statvfs64, "statvfs64");
  int result = describe(path, status);
  if (!result && has_disk() && status->f_frsize) {
    status->f_blocks = status->f_bfree = status->f_bavail = settings().disk_bytes / status->f_frsize;
  }
  return result;
}
