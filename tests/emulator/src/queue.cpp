// The device's queue of work, and its clock.
#include "nogpu.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <mutex>

namespace nogpu {

namespace {
struct Queue {
  std::mutex mutex;
  double busy_until = 0, busy_seconds = 0;
  uint64_t waits_done = 0;
  std::deque<std::function<bool()>> waits;
};
Queue& queue() {
  static auto& one = *new Queue;
  return one;
}
double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }
}  // namespace

void enqueue_seconds(double seconds) {
  std::lock_guard threads(queue().mutex);
  static double speedup = setting("NOGPU_SPEEDUP", 0);
  queue().busy_seconds += seconds;
  if (speedup) queue().busy_until = std::max(queue().busy_until, now()) + seconds / speedup;
}

// All the work queued so far, in an A100's seconds, whatever NOGPU_SPEEDUP is and however slow the host.
API double nogpu_busy_seconds() { return queue().busy_seconds; }

// For the stand-in for flash-attn, which is Python.
API void nogpu_flash_attention(double flops) { enqueue_seconds(pace::LAUNCH + flops / pace::FLASH_ATTENTION); }

void enqueue_wait(std::function<bool()> done) {
  std::lock_guard threads(queue().mutex);
  queue().waits.push_back(std::move(done));
}

Mark mark() {
  std::lock_guard threads(queue().mutex);
  return {std::max(queue().busy_until, now()), queue().waits_done + queue().waits.size()};
}

bool reached(Mark goal) {
  auto& q = queue();
  std::lock_guard threads(q.mutex);
  for (; !q.waits.empty() && q.waits.front()(); q.waits_done++) q.waits.pop_front();
  return q.waits_done >= goal.waits && now() >= goal.time;
}

void block_until(const std::function<bool()>& done) {
  for (int pause_us = 10; !done(); pause_us = std::min(pause_us * 2, 1000)) usleep(pause_us);
}

}  // namespace nogpu
