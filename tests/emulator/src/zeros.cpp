// Finds zeros without reading them where it can: faulting in a 7B model's pages would take longer than training it.
#include "nogpu.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

namespace nogpu {
namespace {

const size_t PAGE = getpagesize();

// How many bytes from `start` on read as zero until they are written: anonymous memory, or a hole in a file.
size_t blank_bytes(uintptr_t start) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; getline(maps, line);) {
    size_t from, to, offset, inode;
    int path = 0;
    if (strtoul(line.c_str() + line.find('-') + 1, nullptr, 16) <= start) continue;
    if (sscanf(line.c_str(), "%zx-%zx %*s %zx %*s %zu %n", &from, &to, &offset, &inode, &path) < 4) return 0;
    if (!inode) return to - start;
    int fd = open(line.c_str() + path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return 0;
    offset += start - from;
    off_t data = lseek(fd, offset, SEEK_DATA);
    size_t hole = data >= 0 ? data - offset : errno == ENXIO ? SIZE_MAX : 0;
    close(fd);
    return std::min(hole, to - start);
  }
  return 0;
}

// One entry a page, nonzero for those that are in memory or in swap.
std::vector<uint64_t> touched_pages(uintptr_t start, size_t count) {
  std::vector<uint64_t> pages(count, ~0ul);
  int fd = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  pread(fd, pages.data(), count * sizeof pages[0], start / PAGE * sizeof pages[0]);
  close(fd);
  for (auto& page : pages) page >>= 62;
  return pages;
}

}  // namespace

bool all_zero(const void* start, size_t bytes) {
  return !bytes || (!*(char*)start && !memcmp(start, (char*)start + 1, bytes - 1));
}

size_t leading_zeros(const void* data, size_t bytes) {
  uintptr_t start = uintptr_t(data), end = start + bytes, at = std::min(end, start / PAGE * PAGE + PAGE);
  if (!all_zero(data, at - start)) return 0;
  // Asking the kernel costs a millisecond, which only a large range repays.
  auto touched = touched_pages(at, bytes > 4 * MiB ? std::min(blank_bytes(at), end - at) / PAGE : 0);
  for (size_t page = 0; at < end; page++, at += PAGE)
    if ((page >= touched.size() || touched[page]) && !all_zero((void*)at, std::min(PAGE, end - at))) return at - start;
  return bytes;
}

}  // namespace nogpu
