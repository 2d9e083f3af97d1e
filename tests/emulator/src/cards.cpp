// The imaginary machine: its settings, and which of its cards a process sees.
#include "nogpu.h"

#include <algorithm>
#include <sstream>

namespace nogpu {

void die(const std::string& what) {
  perror(("nogpu: " + what).c_str());
  abort();
}

double setting(const char* name, double fallback) {
  const char* text = getenv(name);
  return text && *text ? atof(text) : fallback;
}

size_t real_bytes() {
  static size_t bytes = setting("NOGPU_REAL_MIB", 1) * MiB;
  return bytes;
}
size_t nominal_capacity() {
  static size_t bytes = setting("NOGPU_MEMORY_GIB", 80) * 1024 * MiB;
  return bytes;
}
// The driver keeps the rest: published runs that filled an A100 of 81,920 MiB stopped at about 81,220.
size_t capacity() { return size_t(nominal_capacity() * 0.9915) / MiB * MiB; }
int card_count() { return std::min<int>(setting("NOGPU_DEVICES", 1), MAX_CARDS); }
int& current_device() {
  thread_local int device = 0;
  return device;
}

static std::string format(const char* pattern, int number) {
  char text[64];
  snprintf(text, sizeof text, pattern, number);
  return text;
}
std::string card_uuid(int card) { return format("GPU-%02x000000-0000-0000-0000-000000000000", card + 1); }
std::string card_bus_id(int card) { return format("00000000:%02X:00.0", card + 1); }

const std::vector<int>& visible_cards() {
  static const auto& cards = *new auto([] {
    std::vector<int> found;
    const char* list = getenv("CUDA_VISIBLE_DEVICES");
    for (int card = 0; !list && card < card_count(); card++) found.push_back(card);
    std::istringstream items(list ? list : "");
    for (std::string item; getline(items, item, ',');) {
      int card = 0;
      while (card < card_count() && item != std::to_string(card) &&
             !(item.size() > 4 && card_uuid(card).starts_with(item)))
        card++;
      if (card == card_count()) break;  // CUDA ignores everything from the first bad entry on
      found.push_back(card);
    }
    return found;
  }());
  return cards;
}

}  // namespace nogpu
