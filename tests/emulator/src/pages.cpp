// Address space that takes no RAM until it is written, and ways to avoid writing it.
#include "nogpu.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace nogpu {

void* map_lazy(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) die("no address space (is `ulimit -v` or `-d` set?)");
  return start;
}

void* map_shared(const std::string& name, size_t bytes, int* keep_fd) {
  // The ledger belongs to one machine. Collectives may join several.
  const char* fabric = name == "ledger" ? nullptr : getenv("NOGPU_FABRIC");
  const char* folder = fabric ? fabric : getenv("NOGPU_STATE");
  if (!folder) die("NOGPU_STATE is not set; start through `run`");
  int fd = open((folder + ("/" + name)).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (fd < 0 || ftruncate(fd, bytes)) die(name);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (start == MAP_FAILED) die(name);
  if (keep_fd)
    *keep_fd = fd;
  else
    close(fd);
  return start;
}

// Comparing first keeps zeros copied onto zeros from taking host memory.
void move_bytes(void* to, const void* from, size_t bytes) {
  if (bytes && bytes <= real_bytes() && memcmp(to, from, bytes)) memmove(to, from, bytes);
}

void fill_bytes(void* to, int value, size_t bytes) {
  if (bytes <= real_bytes()) return void(memset(to, value, bytes));
  if (value) return;
  // Dropped pages read as zero, so large zeroing is both true and free.
  uintptr_t page = getpagesize(), begin = uintptr_t(to), end = begin + bytes;
  uintptr_t first = std::min(end, (begin + page - 1) / page * page), last = std::max(first, end / page * page);
  madvise((void*)first, last - first, MADV_DONTNEED);
  for (auto [from, until] : {std::pair{begin, first}, {last, end}})
    if (!all_zero((void*)from, until - from)) memset((void*)from, 0, until - from);
}

}  // namespace nogpu
