// Who holds how much of each card, shared by every process under one `run`.
#include "nogpu.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <mutex>

namespace nogpu {

// A process owns a row by a record lock. The kernel drops it at death, so even SIGKILL frees the card.
namespace {
constexpr int ROWS = 64;
struct Ledger {
  int fd, own = -1;
  size_t (*rows)[MAX_CARDS] = (decltype(rows))map_shared("ledger", ROWS * sizeof *rows, &fd);
  std::mutex mutex;

  static struct flock row_lock(int row) {
    return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = row, .l_len = 1};
  }
  int owner(int row) {
    auto lock = row_lock(row);
    fcntl(fd, F_GETLK, &lock);
    return lock.l_type != F_UNLCK ? lock.l_pid : row == own ? getpid() : 0;
  }
  size_t& mine(int device) {
    for (int row = 0; own < 0; row++) {
      if (row == ROWS) die("too many processes hold a card");
      if (auto lock = row_lock(row); fcntl(fd, F_SETLK, &lock) == 0) memset(rows[own = row], 0, sizeof *rows);
    }
    return rows[own][visible_cards().at(device)];
  }
};
Ledger& ledger() {
  static auto& one = *new Ledger;
  return one;
}  // leaked: torch frees during exit
}  // namespace

std::vector<Holder> holders(int card) {
  std::vector<Holder> found;
  for (int row = 0; row < ROWS; row++)
    if (size_t bytes = ledger().rows[row][card])
      if (int pid = ledger().owner(row)) found.push_back({pid, bytes});
  return found;
}

size_t used(int card) {
  size_t total = 0;
  for (auto holder : holders(card)) total += holder.bytes;
  return total;
}

bool has_context(int device) { return ledger().own >= 0 && ledger().mine(device); }

// The default context is what two published runs show in nvidia-smi beyond torch's cache: 477 and 553 MiB.
bool charge(int device, size_t bytes) {
  std::lock_guard threads(ledger().mutex);
  flock(ledger().fd, LOCK_EX);
  size_t& mine = ledger().mine(device);
  auto take = [&](size_t more) { return used(visible_cards()[device]) + more <= capacity() && (mine += more); };
  bool fits = (mine || take(std::max(1., setting("NOGPU_CONTEXT_MIB", 512) * MiB))) && take(bytes);
  flock(ledger().fd, LOCK_UN);
  return fits;
}

void refund(int device, size_t bytes) {
  std::lock_guard threads(ledger().mutex);
  ledger().mine(device) -= bytes;
}

}  // namespace nogpu
