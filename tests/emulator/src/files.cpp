// Long runs of zeros are written as holes, so that a full-size checkpoint takes no disk. It reads back the same.
#include "nogpu.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

using namespace nogpu;

namespace {

constexpr size_t BLOCK = MiB / 4;

bool takes_holes(int fd) {
  struct stat status;
  return !fstat(fd, &status) && S_ISREG(status.st_mode) && !(fcntl(fd, F_GETFL) & (O_APPEND | O_DIRECT));
}

// Moves past `bytes` of the file and clears what it held there. False if the file system cannot.
bool skip(int fd, size_t bytes) {
  off_t offset = lseek(fd, 0, SEEK_CUR);
  return !fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes) && lseek(fd, bytes, SEEK_CUR) >= 0;
}

}  // namespace

// safetensors comes through here.
API ssize_t write(int fd, const void* data, size_t bytes) {
  static auto real_write = (decltype(&write))dlsym(RTLD_NEXT, "write");
  if (bytes < BLOCK || !takes_holes(fd)) return real_write(fd, data, bytes);
  size_t done = 0;
  while (done < bytes) {
    // The last byte is always written, since a hole at the end would not lengthen the file.
    size_t zeros = leading_zeros((char*)data + done, bytes - done - 1);
    if (zeros >= BLOCK / 2 && skip(fd, zeros)) done += zeros;
    ssize_t written = real_write(fd, (char*)data + done, std::min(bytes - done, BLOCK));
    if (written <= 0) return done ? done : written;
    done += written;
  }
  return done;
}

// torch.save comes through here: a C++ stream sends its buffer and the tensor in one call.
API ssize_t writev(int fd, const iovec* parts, int count) {
  static auto real_writev = (decltype(&writev))dlsym(RTLD_NEXT, "writev");
  if (count != 2 || parts[1].iov_len < BLOCK || !takes_holes(fd)) return real_writev(fd, parts, count);
  ssize_t first = write(fd, parts[0].iov_base, parts[0].iov_len);
  if (first != ssize_t(parts[0].iov_len)) return first;
  ssize_t second = write(fd, parts[1].iov_base, parts[1].iov_len);
  return second < 0 && first ? first : first + second;
}
